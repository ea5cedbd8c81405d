"""When each stage computes, sends and receives: found by simulating the step, then followed as data.

Every stage's program is its part of one global order in which each transfer comes after what it
carries is made and before that is used. So no program can deadlock, even if every transfer blocks
until its peer arrives and transfers are matched only by their order, as NCCL's are.
"""

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from hive_mega.planning.hardware import Speeds
from hive_mega.planning.segments import Segment, Value

# More would not fill a ring any better, and a single stage takes its micro-batches one at a time.
MAX_IN_FLIGHT_PER_LINK = 8


class Compute(NamedTuple):
    segment: Segment
    backward: bool
    start: float
    end: float


class Transfer(NamedTuple):
    value: Value
    gradient: bool
    source: int
    target: int


Operation = Compute | Transfer


@dataclass(frozen=True)
class Timetable:
    programs: list[list[Operation]]  # One per stage.
    seconds: float

    def busy_seconds(self, stage: int) -> float:
        return sum(op.end - op.start for op in self.programs[stage] if isinstance(op, Compute))


@dataclass(eq=False, slots=True)
class _Task:
    segment: Segment
    backward: bool
    seconds: float
    successors: list[tuple["_Task", Value | None]] = field(default_factory=list)
    unmet: int = 0
    ready_at: float = 0.0
    remaining: float = 0.0  # The time from its start to its micro-batch's end, if nothing waits.


def build_timetable(
    graphs: Sequence[list[Segment]], stages: int, kept_limit: float, speeds: Speeds
) -> Timetable:
    """A micro-batch starts once every stage can keep its activations within `kept_limit`, or if it is alone.

    The one with the most work left goes first, which keeps the ring full to the end.
    """
    chains = [_link_tasks(segments, speeds) for segments in graphs]
    waiting = deque(sorted(range(len(chains)), key=lambda index: -chains[index][0].remaining))
    needs = [np.bincount([s.stage for s in graph], [s.cost.kept for s in graph], stages) for graph in graphs]
    programs: list[list[Operation]] = [[] for _ in range(stages)]
    ready: list[list[_Task]] = [[] for _ in range(stages)]
    free_at = [0.0] * stages
    running: list[tuple[float, int, float, _Task]] = []
    in_flight: set[int] = set()
    now, has_room = 0.0, True

    def may_start(index: int) -> bool:
        kept = np.sum([needs[each] for each in (*in_flight, index)], axis=0)
        return not in_flight or (
            len(in_flight) < MAX_IN_FLIGHT_PER_LINK * (stages - 1) and float(kept.max()) <= kept_limit
        )

    while waiting or in_flight:
        while has_room and waiting and (has_room := may_start(waiting[0])):
            first = chains[waiting[0]][0]
            in_flight.add(waiting.popleft())
            ready[first.segment.stage].append(first)
        for stage, tasks in enumerate(ready):
            if tasks and free_at[stage] <= now:
                task = max(tasks, key=lambda t: (t.ready_at <= now, t.remaining))
                tasks.remove(task)
                start = max(now, task.ready_at)
                free_at[stage] = start + task.seconds
                heapq.heappush(running, (free_at[stage], stage, start, task))

        # Operations are listed as tasks end. A receive thus precedes the task that runs while it arrives.
        now, stage, start, task = heapq.heappop(running)
        programs[stage].append(Compute(task.segment, task.backward, start, now))
        for successor, value in task.successors:
            target, arrival = successor.segment.stage, now
            if value is not None and target != stage:
                transfer = Transfer(value, task.backward, stage, target)
                programs[stage].append(transfer)
                programs[target].append(transfer)
                arrival += speeds.transfer_seconds(value)
            successor.ready_at = max(successor.ready_at, arrival)
            successor.unmet -= 1
            if not successor.unmet:
                ready[target].append(successor)
        if not task.successors:
            in_flight.remove(task.segment.micro_batch)
            has_room = True
    return Timetable(programs, now)


def _link_tasks(segments: list[Segment], speeds: Speeds) -> list[_Task]:
    """One micro-batch's tasks: the forward passes, then the backward passes in reverse."""

    def task(segment: Segment, backward: bool) -> _Task:
        return _Task(segment, backward, speeds.compute_seconds(segment, backward))

    def link(before: _Task, after: _Task, value: Value | None) -> None:
        before.successors.append((after, value))
        after.unmet += 1

    forward = {segment: task(segment, False) for segment in segments}
    backward = {segment: task(segment, True) for segment in segments[::-1] if segment.has_backward}
    readers = defaultdict(list)
    for segment in segments:
        for value in segment.inputs:
            readers[value].append(segment)
    for segment in segments:
        for value in segment.outputs:
            for reader in readers[value]:
                link(forward[segment], forward[reader], value)
                if value.needs_gradient and reader in backward:
                    link(backward[reader], backward[segment], value)
    if backward:
        link(forward[segments[-1]], backward[segments[-1]], None)

    tasks = [*forward.values(), *backward.values()]
    remaining = 0.0
    for each in reversed(tasks):
        each.remaining = remaining = remaining + each.seconds
    return tasks
