"""These tests run the CUDA code on the null GPU. The long ones need `pytest -m long`."""

import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest import mock

import pytest

from benchmarks.workload import drawn_workload
from null_gpu.environment import build_transformer_engine, environment, why_unavailable
from tests.cuda.watching import launch


@pytest.fixture(scope="session")
def null_environment(pytestconfig):
    if reason := why_unavailable():
        pytest.skip(reason)
    if pytestconfig.option.markexpr == "long":
        build_transformer_engine()
    return os.environ | environment() | {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


@pytest.fixture(scope="session")
def on_null_gpu(null_environment):
    """Calls a function on real ranks, or on the first of `among` that is alone. Returns each one's result."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, null_environment):
            pool.submit(int).result()
        yield lambda function, *arguments, ranks=1, among=None: pool.submit(
            launch, ranks, among, function, arguments
        ).result()


@pytest.fixture(scope="session")
def paper(tmp_path_factory):
    """Drawn samples for the paper's stages 1 and 3."""
    return {stage: drawn_workload("paper", stage, tmp_path_factory.mktemp("paper"), 512) for stage in (1, 3)}
