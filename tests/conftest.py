import os
from pathlib import Path

import pytest

os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", AWS_EC2_METADATA_DISABLED="true")
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Ranks are forked, so no import may start CUDA.


def pytest_configure(config):
    # Most tests start more ranks than a machine has GPUs.
    if config.option.markexpr != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["OMP_NUM_THREADS"] = "1"  # Ranks and pytest's workers share the cores.
    for fixtures in ("inference_fixtures", "run_fixtures"):  # Only now, since they import torch.
        config.pluginmanager.import_plugin(f"tests.support.{fixtures}")


@pytest.fixture(scope="session")
def real_data():
    """Other people's images and tokenizer, which are not part of the project."""
    folder = Path(os.environ.get("HIVE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("needs real data; set HIVE_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def world(tmp_path_factory):
    from tests.support.world import World

    return World.create(tmp_path_factory.mktemp("world"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The same with the other family of backbones."""
    from tests.support.plain_llama import SHAPE
    from tests.support.world import World

    return World.create(tmp_path_factory.mktemp("llama"), SHAPE)
