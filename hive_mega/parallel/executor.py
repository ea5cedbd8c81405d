"""Follows one stage's program of a timetable. Without pipelining that is just each segment in turn."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from hive_mega.parallel.stopwatch import Stopwatch
from hive_mega.planning.memory import OPEN_SENDS
from hive_mega.planning.segments import Segment, Value
from hive_mega.planning.timetable import Compute, Operation, Transfer

RunSegment = Callable[[Segment, list[Tensor]], Sequence[Tensor]]


class Executor:
    """Every value is a detached leaf, so each segment has a graph of its own and can go backward alone."""

    def __init__(self, run_segment: RunSegment, stopwatch: Stopwatch, width: int, dtype: torch.dtype) -> None:
        self.run_segment, self.stopwatch, self.topology = run_segment, stopwatch, stopwatch.topology
        self.width, self.dtype = width, dtype
        self._values: dict[Value, Tensor] = {}
        self._graphs: dict[Segment, Sequence[Tensor]] = {}
        self._arriving: dict[Value, dist.Work] = {}
        self._sends: deque[dist.Work] = deque()

    def run(self, program: list[Operation], around: Callable[[Compute], AbstractContextManager]) -> None:
        last_use = {value: index for index, operation in enumerate(program) for value in _touched(operation)}
        expiring = defaultdict(list)
        for value, index in last_use.items():
            expiring[index].append(value)
        for index, operation in enumerate(program):
            if isinstance(operation, Compute):
                with around(operation):
                    self._compute(operation)
            elif operation.source == self.topology.place.stage:
                self._send(operation)
            else:
                self._receive(operation)
            for value in expiring[index]:
                del self._values[value]
        while self._sends:
            self._wait(self._sends.popleft())

    def _compute(self, operation: Compute) -> None:
        segment = operation.segment
        for value in _touched(operation):
            if value in self._arriving:
                self._wait(self._arriving.pop(value))
        with record_function(f"{segment.part}.{'backward' if operation.backward else 'forward'}"):
            (self._backward if operation.backward else self._forward)(segment)

    def _forward(self, segment: Segment) -> None:
        with torch.set_grad_enabled(segment.has_backward):
            outputs = self.run_segment(segment, [self._values[value] for value in segment.inputs])
        for value, output in zip(segment.outputs, outputs, strict=True):
            self._values[value] = output.detach().requires_grad_(value.needs_gradient)
        if segment.has_backward:
            self._graphs[segment] = outputs

    def _backward(self, segment: Segment) -> None:
        pairs = zip(self._graphs.pop(segment), segment.outputs, strict=True)
        outputs, gradients = zip(
            *[
                (output, _gradient(self._values[value]) if output.ndim else None)
                for output, value in pairs
                if value.needs_gradient
            ],
            strict=True,
        )
        torch.autograd.backward(outputs, gradients)

    def _send(self, transfer: Transfer) -> None:
        value = self._values[transfer.value]
        tensor = _gradient(value) if transfer.gradient else value.detach()
        self._sends.append(self.topology.links[transfer.target].start(dist.isend, tensor.contiguous()))
        if len(self._sends) > OPEN_SENDS:
            self._wait(self._sends.popleft())

    def _receive(self, transfer: Transfer) -> None:
        value = transfer.value
        buffer = torch.empty(value.rows, self.width, dtype=self.dtype, device=self.topology.device)
        self._arriving[value] = self.topology.links[transfer.source].start(dist.irecv, buffer)
        if transfer.gradient:
            self._values[value].grad = buffer
        else:
            self._values[value] = buffer.detach().requires_grad_(value.needs_gradient)

    def _wait(self, work: dist.Work) -> None:
        with self.stopwatch.phase("waiting"):
            work.wait()


def _gradient(value: Tensor) -> Tensor:
    """A user's rule need not read all that it is given."""
    return torch.zeros_like(value) if value.grad is None else value.grad


def _touched(operation: Operation) -> tuple[Value, ...]:
    if isinstance(operation, Transfer):
        return (operation.value,)
    segment = operation.segment
    return segment.outputs if operation.backward else segment.inputs + segment.outputs
