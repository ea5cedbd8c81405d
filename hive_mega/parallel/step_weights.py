"""Has each part of the model ready just before its first use, and sends its gradients off after its last.

So both transfers run beside the computation. All replicas start their collectives in the same order,
whatever their micro-batches, and only the moments differ.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property

from torch import nn

from hive_mega.kernels.linear import ResidentLinear
from hive_mega.model.resident import resident_layers
from hive_mega.parallel.stopwatch import Stopwatch
from hive_mega.parallel.zero import Zero3
from hive_mega.schedule.timetable import Compute, Operation

PARTS_OF_SEGMENT = {
    "vision": ("vision",),
    "prelude": ("vocabulary", "prelude"),
    "drive": ("adapter_input",),
    "core": ("adapter_state", "core"),
    "coda": ("final_norm", "coda", "vocabulary"),
}
GATHER_ORDER = tuple(dict.fromkeys(part for parts in PARTS_OF_SEGMENT.values() for part in parts))
# The coda is ready first but waits for the core: by then the replicas are level, and none spins for another.
REDUCTION_ORDER = (
    "adapter_state",
    "coda",
    "final_norm",
    "core",
    "adapter_input",
    "prelude",
    "vocabulary",
    "vision",
)


class StepWeights:
    def __init__(self, model: nn.Module, zero: Zero3) -> None:
        self._model, self._buckets = model, zero.buckets
        self._is_stale = True

    def changed(self, frozen_too: bool = False) -> None:
        """Call when the partitions have new values."""
        self._is_stale = True
        for layers in self._layers.values():
            for layer in layers:
                if frozen_too or layer.weight.requires_grad:
                    layer.release()

    @contextmanager
    def serving(
        self, program: list[Operation], backward: bool, stopwatch: Stopwatch
    ) -> Iterator[Callable[[Compute], AbstractContextManager]]:
        """Yields what must surround each computation. With `backward`, `finish_reductions` must follow."""
        passes_back = [op for op in program if isinstance(op, Compute) and op.backward]
        last_of_step = {part: op for op in passes_back for part in PARTS_OF_SEGMENT[op.segment.part]}
        last_of_micro_batch = {(op.segment.micro_batch, op.segment.part): op for op in passes_back}
        unready, unreduced = set(GATHER_ORDER), deque(REDUCTION_ORDER if backward else ())

        def reduce_finished_parts() -> None:
            while unreduced and unreduced[0] not in last_of_step:
                for bucket in self._buckets[unreduced.popleft()]:
                    bucket.start_reduction()

        @contextmanager
        def around(op: Compute) -> Iterator[None]:
            parts = PARTS_OF_SEGMENT[op.segment.part]
            for part in (part for part in parts if part in unready):
                self._finish_gather(part, stopwatch)
                for layer in self._layers[part]:
                    layer.prepare(backward)
                unready.remove(part)
            yield
            if op is last_of_micro_batch.get((op.segment.micro_batch, op.segment.part)):
                for part in parts:
                    # The last time, the reduction settles it: each matrix beside the transfer of another.
                    if op is last_of_step[part]:
                        del last_of_step[part]
                    else:
                        self._settle(part)
                reduce_finished_parts()

        self._start_gathers()
        yield around
        for part in unready:
            self._finish_gather(part, stopwatch)
        reduce_finished_parts()

    def finish_reductions(self) -> None:
        for part in REDUCTION_ORDER:
            for bucket in self._buckets[part]:
                bucket.finish_reduction()

    @cached_property
    def _layers(self) -> dict[str, list[ResidentLinear]]:
        return {part: resident_layers(self._model.get_submodule(part)) for part in GATHER_ORDER}

    def _start_gathers(self) -> None:
        for part in GATHER_ORDER if self._is_stale else ():
            for bucket in self._buckets[part]:
                bucket.start_gather()
        self._is_stale = False

    def _finish_gather(self, part: str, stopwatch: Stopwatch) -> None:
        with stopwatch.phase("communication"):
            for bucket in self._buckets[part]:
                bucket.finish_gather()

    def _settle(self, part: str) -> None:
        for bucket in self._buckets[part]:
            for gradient, _ in bucket.gradients:
                gradient.settle()
