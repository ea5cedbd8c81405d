"""Replays a trace as a GPU would: the host runs ahead, each stream keeps its order, and streams overlap."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from more_itertools import map_reduce

from estimator import rule
from estimator.trace import TracedCall
from null_gpu.journal import COLLECTIVES, KERNELS, TRANSFERS, Call, Entry

WAITING_FOR_HOST, WAITING_FOR_COLLECTIVES = "waiting_for_host", "waiting_for_collectives"
SLOWED_BY_COLLECTIVES, HOST_COPIES = "slowed_by_collectives", "host_copies"


@dataclass(eq=False, slots=True)
class _Task:
    kind: str = ""  # What its time counts as. Records of events and waits for them have none.
    seconds_left: float = 0.0
    after: "_Task | None" = None
    done: bool = False


def replay(calls: Sequence[TracedCall]) -> dict[str, float]:
    """The seconds from the first call to the last one's end, by what the GPU spent them on."""
    gpu, groups = _Gpu(), set()
    events: dict[int, _Task] = {}
    exchanges = map_reduce(
        (each.entry for each in calls if each.entry.call in TRANSFERS), lambda each: each.group
    )
    for entry, host_seconds, price in calls:
        gpu.run(seconds=host_seconds + _driver_seconds(entry))
        if entry.call in KERNELS:
            assert price, "a kernel was launched that the tracer did not see"
            gpu.enqueue(entry.stream, _Task(price.kind, price.seconds + rule.KERNEL_GAP_SECONDS))
        elif entry.call == Call.HOST_COPY:
            gpu.enqueue(entry.stream, _Task(HOST_COPIES, entry.size / rule.HOST_LINK_BYTES_PER_S))
        elif entry.call in COLLECTIVES:
            both_ways = entry.call == Call.ALL_REDUCE
            seconds = rule.collective_seconds(entry.size, entry.ranks, both_ways)
            if not entry.group or entry.group not in groups:
                seconds += rule.collective_latency(entry.ranks, both_ways)
            groups.add(entry.group)
            gpu.enqueue(entry.stream, _Task(WAITING_FOR_COLLECTIVES, seconds))
        elif entry.call in TRANSFERS and entry.group:  # All of a group are one all-to-all.
            if transfers := exchanges.pop(entry.group, None):
                gpu.run(seconds=rule.LIBRARY_CALL_SECONDS)
                gpu.enqueue(entry.stream, _Task(WAITING_FOR_COLLECTIVES, _exchange_seconds(transfers)))
        elif entry.call == Call.RECORD_EVENT:
            events[entry.handle] = gpu.enqueue(entry.stream, _Task())
        elif entry.call == Call.WAIT_EVENT:
            gpu.enqueue(entry.stream, _Task(after=events.get(entry.handle)))
        elif entry.call == Call.SYNC_EVENT:
            gpu.finish(events.get(entry.handle))
        elif entry.call in (Call.SYNC_STREAM, Call.SYNC_DEVICE):
            for stream in [entry.stream] if entry.call == Call.SYNC_STREAM else list(gpu.streams):
                gpu.finish(gpu.enqueue(stream, _Task()))
        else:
            raise ValueError(f"one rank's trace cannot price {entry.call.name}")
    return dict(gpu.seconds.most_common())


def _exchange_seconds(transfers: list[Entry]) -> float:
    with_others = [each for each in transfers if each.peer != each.rank]
    moved = max(sum(each.size for each in with_others if each.call == way) for way in TRANSFERS)
    return rule.exchange_seconds(moved, transfers[0].ranks)


def _driver_seconds(entry: Entry) -> float:
    """What the real driver would add to the host's time."""
    if entry.call == Call.PRODUCT or entry.call in COLLECTIVES:
        return rule.LIBRARY_CALL_SECONDS
    return rule.LAUNCH_SECONDS * (entry.call in KERNELS or entry.call == Call.HOST_COPY)


class _Gpu:
    def __init__(self) -> None:
        self.streams: defaultdict[int, deque[_Task]] = defaultdict(deque)
        self.seconds: Counter[str] = Counter()
        self._launched: deque[_Task] = deque()

    def enqueue(self, stream: int, task: _Task) -> _Task:
        if task.kind:
            self._launched.append(task)
            if len(self._launched) > rule.LAUNCH_QUEUE:
                self.finish(self._launched.popleft())
        self.streams[stream].append(task)
        return task

    def run(self, seconds: float) -> None:
        while seconds > 0:
            seconds -= self._advance(seconds)

    def finish(self, task: _Task | None) -> None:
        while task and self._running() and not task.done:
            self._advance(math.inf)

    def _advance(self, most_seconds: float) -> float:
        """Until a task ends. Tasks that need the same part of the GPU share it."""
        running = self._running()
        collectives = [task for task in running if task.kind == WAITING_FOR_COLLECTIVES]
        copies = [task for task in running if task.kind == HOST_COPIES]
        kernels = [task for task in running if task not in collectives and task not in copies]
        pace = rule.PACE_BESIDE_COLLECTIVE if collectives else 1
        rates = {task: 1 / len(tasks) for tasks in (collectives, copies) for task in tasks}
        rates |= {task: pace / len(kernels) for task in kernels}
        seconds = min([most_seconds, *(task.seconds_left / rate for task, rate in rates.items())])
        for task, rate in rates.items():
            task.seconds_left -= seconds * rate
        shares = [(task.kind, rates[task]) for task in kernels] + [(SLOWED_BY_COLLECTIVES, 1 - pace)]
        waited_for = next((task.kind for task in collectives + copies), WAITING_FOR_HOST)
        for kind, share in shares if kernels else [(waited_for, 1)]:
            self.seconds[kind] += seconds * share  # type: ignore[assignment]
        return seconds

    def _running(self) -> list[_Task]:
        """Retires what has ended, which may release other streams, and returns each stream's task at work."""

        def is_free(task: _Task) -> bool:
            return task.after is None or task.after.done

        retired = True
        while retired:
            retired = False
            for stream, tasks in list(self.streams.items()):
                while tasks and is_free(tasks[0]) and tasks[0].seconds_left < 1e-12:
                    tasks.popleft().done = retired = True
                if not tasks:
                    del self.streams[stream]
        return [tasks[0] for tasks in self.streams.values() if is_free(tasks[0])]
