"""Lets one process be a rank of a large job. The other ranks have always arrived, and say what it says."""

from typing import Any

import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  It registers the backend "fake".

NCCL_ID_BYTES = 128


class EchoStore(dist.Store):
    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks = ranks

    def set(self, key: str, value: Any) -> None:
        pass

    def get(self, key: str) -> bytes:
        return bytes(NCCL_ID_BYTES)

    def add(self, key: str, value: int) -> int:
        return self.ranks

    def wait(self, *arguments: Any) -> None:
        pass

    def check(self, keys: list[str]) -> bool:
        return False

    def clone(self) -> "EchoStore":
        return self


def connect_alone(_torch: Any) -> None:
    init_process_group, new_group = dist.init_process_group, dist.new_group
    stores = []  # torch keeps only the C++ half of a store alive.

    def init_alone(backend: str, **options: Any) -> None:
        stores.append(EchoStore(options["world_size"]))
        options["store"] = stores[-1]
        init_process_group(backend, **options)

    def new_group_alone(*arguments: Any, **options: Any) -> Any:
        if options.get("backend") == "gloo":
            options["backend"] = "fake"
        return new_group(*arguments, **options)

    dist.init_process_group, dist.new_group = init_alone, new_group_alone  # type: ignore[assignment]


def watch_alone(watchdog: Any) -> None:
    def join_alone(launch: Any) -> dist.Store:
        store = dist.HashStore()
        store.add("left", launch.ranks - 1)
        return store

    watchdog._join = join_alone
