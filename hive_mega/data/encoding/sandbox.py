"""Renders a chat template as transformers does, in jinja's sandbox, and with a limit on its work."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sized
from datetime import date
from inspect import unwrap
from typing import Any, ClassVar, NoReturn

from jinja2 import TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import MAX_RANGE, ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from hive_mega.data.encoding.faults import BadRecord, Reason

TODAY = date(2024, 7, 26)  # For `strftime_now`, so that data does not depend on the day.
# Work is counted in characters made. A time limit would make the data depend on the machine.
FREE_WORK, WORK_PER_CHARACTER, STEP_WORK = 5_000_000, 100, 100
BUDGET = "the budget"  # No template can spell this as a variable.


class Template:
    """Any failure is a `BadRecord`."""

    def __init__(self, source: str) -> None:
        try:
            tree = _Meter().visit(ENVIRONMENT.parse(source))
            self._template = ENVIRONMENT.from_string(tree.set_environment(ENVIRONMENT))
        except (TemplateError, RecursionError, SyntaxError) as error:
            raise BadRecord(Reason.TEMPLATE, str(error)) from None

    def render(self, **variables: Any) -> str:
        budget, pieces = _Budget(FREE_WORK + WORK_PER_CHARACTER * len(repr(variables))), []
        try:
            for piece in self._template.generate({**variables, BUDGET: budget}):
                budget.spend(len(piece))
                pieces.append(piece)
        except Exception as error:  # A template is a program, and can fail in every way that Python can.
            raise BadRecord(Reason.TEMPLATE, str(error) or type(error).__name__) from None
        return "".join(pieces)


class _Budget:
    def __init__(self, work: int) -> None:
        self._left = work

    def spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0:
            raise TemplateError("it runs too long, or makes too much text")


def _size(value: Any) -> int:
    return value.bit_length() if isinstance(value, int) else len(value) if isinstance(value, Sized) else 0


@pass_context
def _made(context: Context, value: Any) -> Any:
    context[BUDGET].spend(STEP_WORK + _size(value))
    return value


@pass_context
def _steps(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        context[BUDGET].spend(STEP_WORK)
        yield item


@pass_context
def _argument(context: Context, value: Any) -> Any:
    """A number may be a width to pad to."""
    if isinstance(value, int):
        context[BUDGET].spend(max(0, value - MAX_RANGE))
    return value


@pass_context
def _pattern(context: Context, text: Any) -> Any:
    """Text to format with. A width is paid for beforehand, and so may not come from an argument."""
    if isinstance(text, str):
        if re.search(r"%[^a-zA-Z%]*\*|\{[^}]*\{[^{]*\}[^{]*\}", text.replace("{{", "")):
            raise TemplateError("it takes a format's width from an argument")
        context[BUDGET].spend(sum(map(int, re.findall(r"\d+", text))))
    return text


def _through(node: nodes.Expr, meter: Callable[..., Any]) -> nodes.Filter:
    return nodes.Filter(node, meter.__name__, [], [], None, None, lineno=node.lineno)


class _Meter(NodeTransformer):
    """Makes every loop, call and growing value draw on the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through(node.iter, _steps)  # type: ignore[arg-type]
        if isinstance(node, nodes.CallBlock):  # Its call must stay a call.
            node.call = node.call.node  # type: ignore[assignment]
        if isinstance(node, nodes.Mod):
            node.left = _through(node.left, _pattern)
        if isinstance(node, nodes.Filter) and node.name == "format" and node.node:
            node.node = _through(node.node, _pattern)
        if isinstance(node, nodes.Call | nodes.Filter):
            node.args = [_through(each, _argument) for each in node.args]
            for keyword in node.kwargs:
                keyword.value = _through(keyword.value, _argument)
        if isinstance(node, nodes.Call | nodes.Filter | nodes.Add | nodes.Concat | nodes.Mod):
            return _through(node, _made)
        return node


class _Generation(Extension):
    """`{% generation %}` only marks the answers, which we find in any template."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["*", "**"])

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """These two are paid for beforehand, since one of them alone can fill the memory."""
        for value, times in ((left, right), (right, left)):
            if isinstance(times, int) and (operator == "**" or not isinstance(value, int)):
                context[BUDGET].spend(_size(value) * max(0, times))
        context[BUDGET].spend(_size(left) * _size(right))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (
            isinstance(getattr(method := unwrap(function), "__self__", None), str)
            and "format" in method.__name__
        ):
            _pattern(context, method.__self__)
        return super().call(context, function, *args, **kwargs)


def _raise(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """jinja's own escapes HTML."""
    options = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


ENVIRONMENT = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
ENVIRONMENT.filters |= {"tojson": _to_json} | {
    each.__name__: each for each in (_made, _steps, _argument, _pattern)
}
ENVIRONMENT.globals |= {"raise_exception": _raise, "strftime_now": TODAY.strftime}
