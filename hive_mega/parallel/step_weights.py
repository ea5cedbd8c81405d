"""Has each part of the model ready just before its first use, and sends its gradients off after its last.

So both transfers run beside the computation. All replicas start their collectives in the same order,
whatever their micro-batches, and only the moments differ.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from itertools import count

from hive_mega.config.anatomy import Part
from hive_mega.kernels.linear import ResidentLinear
from hive_mega.kernels.resident import resident_layers
from hive_mega.model.hive import HiveModel
from hive_mega.parallel.stopwatch import Stopwatch
from hive_mega.parallel.zero import Zero3
from hive_mega.planning.timetable import Compute, Operation

PARTS_OF_SEGMENT: dict[str, tuple[Part, ...]] = {
    "vision": ("vision",),
    "prelude": ("vocabulary", "prelude"),
    "drive": ("drive",),
    "core": ("entry", "core", "rule"),
    "coda": ("norm", "coda", "head", "vocabulary"),
}
GATHER_ORDER = tuple(dict.fromkeys(part for parts in PARTS_OF_SEGMENT.values() for part in parts))
REDUCTION_ORDER: tuple[Part, ...] = (
    *("coda", "head", "norm", "rule", "entry", "core"),
    *("drive", "prelude", "vocabulary", "vision"),
)
# The coda's gradients are ready long before the others. They wait until only so many rounds are left: by
# then the replicas are level, and none spins for another. On a ring they wait for the core's last round.
ROUNDS_BESIDE_CODA = 2


class StepWeights:
    def __init__(self, model: HiveModel, zero: Zero3) -> None:
        self._model, self._buckets = model, zero.buckets
        self._is_stale = True

    def changed(self, frozen_too: bool = False) -> None:
        """Call when the partitions have new values."""
        self._is_stale = True
        for layers in self._layers.values():
            for layer in layers:
                if frozen_too or any(weight.requires_grad for weight in layer.parameters()):
                    layer.release()

    @contextmanager
    def serving(
        self, program: list[Operation], backward: bool, stopwatch: Stopwatch
    ) -> Iterator[Callable[[Compute], AbstractContextManager]]:
        """Yields what must surround each computation. With `backward`, `finish_reductions` must follow."""
        computes = [op for op in program if isinstance(op, Compute)]
        complete_after = _completions(computes, on_ring=len(computes) < len(program))
        last_back = {(op.segment.micro_batch, op.segment.part): op for op in computes if op.backward}
        unready, unreduced = set(GATHER_ORDER), deque(REDUCTION_ORDER if backward else ())
        turns = count()

        def reduce_complete_parts(turn: int) -> None:
            while unreduced and complete_after[unreduced[0]] <= turn:
                for bucket in self._buckets[unreduced.popleft()]:
                    bucket.start_reduction()

        @contextmanager
        def around(op: Compute) -> Iterator[None]:
            parts = PARTS_OF_SEGMENT[op.segment.part]
            for part in (part for part in parts if part in unready):
                self._finish_gather(part, stopwatch)
                for layer in self._layers.get(part, ()):
                    layer.prepare(backward)
                unready.remove(part)
            yield
            # A reduction settles its own gradients: each matrix beside the transfer of the one before.
            reduce_complete_parts(next(turns))
            if op is last_back.get((op.segment.micro_batch, op.segment.part)):
                for part in parts:
                    self._settle(part)

        self._start_gathers()
        yield around
        for part in unready:
            self._finish_gather(part, stopwatch)
        reduce_complete_parts(len(computes))

    def finish_reductions(self) -> None:
        for part in REDUCTION_ORDER:
            for bucket in self._buckets[part]:
                bucket.finish_reduction()

    @cached_property
    def _layers(self) -> dict[Part, list[ResidentLinear]]:
        return {part: resident_layers(module) for part, module in self._model.parts().items()}

    def _start_gathers(self) -> None:
        for part in GATHER_ORDER if self._is_stale else ():
            for bucket in self._buckets[part]:
                bucket.start_gather()
        self._is_stale = False

    def _finish_gather(self, part: Part, stopwatch: Stopwatch) -> None:
        with stopwatch.phase("communication"):
            for bucket in self._buckets[part]:
                bucket.finish_gather()

    def _settle(self, part: Part) -> None:
        for bucket in self._buckets[part]:
            for gradient, _ in bucket.gradients:
                gradient.settle()


def _completions(computes: list[Compute], on_ring: bool) -> dict[Part, int]:
    """For each part, the index of the computation after which its reduction may start."""
    back = [(turn, op.segment.part) for turn, op in enumerate(computes) if op.backward]
    last = dict.fromkeys(REDUCTION_ORDER, len(computes) if not back else 0)
    last |= {part: turn for turn, segment in back for part in PARTS_OF_SEGMENT[segment]}
    rounds = [turn for turn, segment in back if segment == "core"]
    late_rounds = rounds[-1 if on_ring else -1 - ROUNDS_BESIDE_CODA :]
    return last | {"coda": max([last["coda"], *late_rounds[:1]])}
