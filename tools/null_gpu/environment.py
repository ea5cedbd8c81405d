"""Builds the null GPU's driver, and says how to start a process on it."""

import hashlib
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from filelock import FileLock

from hive_mega.errors import UserError
from null_gpu.adaptations import ALONE

MOST_GPUS = 4096
HERE = Path(__file__).resolve().parent
CACHE = (HERE.parents[1] / "build" / "null-gpu").resolve()  # The driver, kernels and Transformer Engine.
TE = CACHE / "te"
PACKAGES = Path(sysconfig.get_path("purelib"))
HEADERS = PACKAGES / "nvidia" / "cu13" / "include", PACKAGES / "triton" / "backends" / "nvidia" / "include"


def why_unavailable() -> str | None:
    if not shutil.which(_compiler()):
        return f"the null GPU needs a C compiler, and there is no {_compiler()}"
    if not all(folder.is_dir() for folder in HEADERS):
        return "the null GPU needs a torch that was built for CUDA 13"
    return None


def environment() -> dict[str, str]:
    """Variables that put a new Python process on a node of eight null GPUs."""
    if reason := why_unavailable():
        raise UserError(reason)
    driver = _build_driver()
    paths = [HERE / "startup", HERE.parent, TE / "site", os.environ.get("PYTHONPATH")]
    return {
        "LD_PRELOAD": str(driver),
        "LD_LIBRARY_PATH": str(driver.parent),
        "TRITON_LIBCUDA_PATH": str(driver.parent),
        "CURAND_HOME": str(TE / "curand"),
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
        "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # Or the allocator asks NVML about the fabric.
        # Kernels that were tuned without a clock must never reach a real GPU's cache.
        "TORCHINDUCTOR_CACHE_DIR": str(CACHE / "inductor"),
        "TRITON_CACHE_DIR": str(CACHE / "triton"),
        "PYTORCH_KERNEL_CACHE_PATH": str(CACHE),
        "CUDA_CACHE_DISABLE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }


def one_rank_of(gpus: int) -> dict[str, str]:
    """Further variables, for the first rank of a job whose other ranks do not exist."""
    if not 0 < gpus <= MOST_GPUS:
        raise UserError(f"--gpus must be from 1 to {MOST_GPUS}")
    launch = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": gpus, "LOCAL_WORLD_SIZE": min(gpus, 8), ALONE: 1}
    return {name: str(value) for name, value in launch.items()}


@contextmanager
def lone_ranks(gpus: int, at_once: int) -> Iterator[ProcessPoolExecutor]:
    """Runs each task in a fresh process, as the first rank of so many GPUs."""
    # Trying what fits runs out of memory, which the allocator would announce page by page.
    variables = environment() | one_rank_of(gpus) | {"TORCH_CPP_LOG_LEVEL": "ERROR"}
    with mock.patch.dict(os.environ, variables):
        pool = ProcessPoolExecutor(at_once, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def build_transformer_engine() -> None:
    with FileLock(CACHE / "te.lock"):
        if not any(TE.glob("site/transformer_engine/transformer_engine_torch*.so")):
            subprocess.run([HERE / "build_te.sh", TE, sys.executable], check=True)


def _compiler() -> str:
    return os.environ.get("CC", "cc")


def _build_driver() -> Path:
    source = HERE / "driver.c"
    folder = CACHE / f"driver-{hashlib.sha256(source.read_bytes()).hexdigest()[:12]}"
    driver, nvml = folder / "libcuda.so.1", folder / "libnvidia-ml.so.1"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not nvml.exists():
            options = ["-std=gnu17", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{driver.name}"]
            includes = [f"-I{each}" for each in HEADERS]
            subprocess.run([_compiler(), *options, *includes, source, "-o", driver], check=True)
            nvml.symlink_to(driver.name)
    return driver
