"""Runs code on the null GPU twice: once undisturbed, for the host's time, and once to price each call."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from triton import JITFunction

from estimator.operations import price_inductor_kernel, price_operation, price_written_kernel
from estimator.rule import Price
from null_gpu import journal
from null_gpu.journal import COLLECTIVES, TRANSFERS, Call, Entry

# Watching changes a few of autograd's copies, and never these.
LANDMARKS = {Call.PRODUCT, Call.DRIVER_KERNEL, Call.SYNC_DEVICE, *COLLECTIVES, *TRANSFERS}


class TracedCall(NamedTuple):
    entry: Entry
    host_seconds: float  # Since the call before.
    price: Price | None  # Of a kernel.


def trace(work: Callable[[], object], cudnn: bool = True) -> list[TracedCall]:
    """`work` must have run before, and always do the same. `cudnn`: whether dense attention takes cuDNN."""
    gc.collect()
    _, plain = _record(work)
    with _Pricing(cudnn) as pricing, pricing.of_triton_kernels():
        first, watched = _record(work)
    landmarks = [index for index, entry in enumerate(watched) if entry.call in LANDMARKS]
    times = [entry.nanoseconds / 1e9 for entry in plain if entry.call in LANDMARKS]
    assert len(times) == len(landmarks), "the work did not repeat itself"
    gaps = np.diff(np.interp(range(len(watched)), landmarks, times), prepend=times[0]).tolist()
    return [
        TracedCall(entry, gap, pricing.prices.get(index))
        for index, (entry, gap) in enumerate(zip(watched, gaps, strict=True), first)
    ]


def _record(work: Callable[[], object]) -> tuple[int, list[Entry]]:
    first = journal.position()
    torch.cuda.synchronize()
    work()
    torch.cuda.synchronize()
    return first, journal.entries_since(first)


class _Pricing(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, cudnn: bool) -> None:
        super().__init__()
        self.cudnn = cudnn
        self.prices: dict[int, Price] = {}  # By position in the journal.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, journal.position()
        if any(each not in (torch.Tensor, torch.nn.Parameter) for each in types):
            return NotImplemented  # The subclass turns it into plain operations, which come back here.
        if not isinstance(operation, OpOverload):
            return operation(*args, **kwargs)
        if custom := torch._library.custom_ops._maybe_get_opdef(operation):
            with self:
                return custom._init_fn(*args, **kwargs)
        result = operation(*args, **kwargs)
        entries = enumerate(journal.entries_since(first), first)
        if kernels := [index for index, entry in entries if entry.call in journal.KERNELS]:
            named = dict(zip((each.name for each in operation._schema.arguments), args, strict=False))
            price = price_operation(operation, named | kwargs, result, self.cudnn)
            self.prices |= dict.fromkeys(kernels, price._replace(seconds=price.seconds / len(kernels)))
        return result

    @contextmanager
    def of_triton_kernels(self) -> Iterator[None]:
        run_inductors, run_written = CachingAutotuner.run, JITFunction.run

        def inductors(kernel: CachingAutotuner, *arguments: Any, **options: Any) -> None:
            run_inductors(kernel, *arguments, **options)
            self._price_last_launch(partial(price_inductor_kernel, kernel, arguments))

        def written(kernel: JITFunction, *arguments: Any, **options: Any) -> None:
            compiled = run_written(kernel, *arguments, **options)
            self._price_last_launch(partial(price_written_kernel, compiled, arguments))

        with (
            mock.patch.object(CachingAutotuner, "run", inductors),
            mock.patch.object(JITFunction, "run", written),
        ):
            yield

    def _price_last_launch(self, price: Callable[[int], Price]) -> None:
        last = journal.position() - 1
        [launch] = journal.entries_since(last)
        assert launch.call == Call.DRIVER_KERNEL
        self.prices[last] = price(launch.size)
