"""Gradients that add up in fp32 whatever their weight's type.

They live beside `.grad`, which stays None: torch.compile refuses a weight whose `.grad` has another type.
"""

from collections.abc import Callable, Sequence
from itertools import count
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

Operand = tuple[Tensor, ...]  # A matrix as a precision's products take it.


class Term(NamedTuple):
    """One use of a linear layer. It adds grad.T @ x to the weight's gradient."""

    grad: Operand
    x: Operand


Accumulate = Callable[[Tensor, Sequence[Term], bool], None]

_by_ticket: WeakValueDictionary[int, "MainGrad"] = WeakValueDictionary()
_numbers = count()


class MainGrad:
    """A step's first contribution overwrites the total, which is therefore never cleared."""

    def __init__(self, total: Tensor) -> None:
        self.total = total
        self.ticket = torch.tensor(
            next(_numbers), device="cpu"
        )  # Stands for this object in a compiled graph.
        _by_ticket[int(self.ticket)] = self
        self.defers, self._is_empty = False, True
        self._terms: list[Term] = []

    def take_terms(self, accumulate: Accumulate, defer: bool) -> None:
        """Deferred terms wait for `settle`, which multiplies them as one."""
        self._accumulate, self.defers = accumulate, defer

    def add(self, gradient: Tensor) -> None:
        (self.total.copy_ if self._is_empty else self.total.add_)(gradient)
        self._is_empty = False

    def add_term(self, term: Term) -> None:
        self._terms.append(term)
        if not self.defers:
            self.settle()

    def settle(self) -> None:
        if self._terms:
            self._accumulate(self.total, self._terms, self._is_empty)
            self._terms, self._is_empty = [], False

    def finish(self) -> Tensor:
        """The whole sum, zero if nothing came. The next contribution starts a new one."""
        self.settle()
        if self._is_empty:
            self.total.zero_()
        self._is_empty = True
        return self.total


def attach_main_grad(parameter: Tensor, total: Tensor | None = None) -> MainGrad:
    gradient = MainGrad(torch.empty_like(parameter, dtype=torch.float32) if total is None else total)
    parameter.main_grad = gradient  # type: ignore[attr-defined]
    parameter.register_post_accumulate_grad_hook(_move_to_main_grad)
    return gradient


def main_grad(parameter: Tensor) -> MainGrad | None:
    """None for a frozen weight."""
    return getattr(parameter, "main_grad", None)


@torch.library.custom_op("hive::add_term", mutates_args=("ticket",))
def add_term(ticket: Tensor, grad: list[Tensor], x: list[Tensor]) -> None:
    """It may keep its arguments, so a compiled graph must not reuse their memory (see compiling.py)."""
    _by_ticket[int(ticket)].add_term(Term(tuple(grad), tuple(x)))


def _move_to_main_grad(parameter: Tensor) -> None:
    if parameter.grad is not None:
        parameter.main_grad.add(parameter.grad)  # type: ignore[attr-defined]
        parameter.grad = None
