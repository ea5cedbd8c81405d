"""Users' own rules for the state. Settings and checkpoints hold only a rule's name, and import nothing."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from functools import cache

import torch
from more_itertools import all_unique
from torch import Tensor, nn

from hive_mega.errors import UserError
from hive_mega.model.traits import declared_traits


class Rule(nn.Module):
    """Makes the next state from the last one and the core's output. Without a rule, that output is it."""

    def __init__(self, width: int | None = None) -> None:
        super().__init__()

    def forward(self, state: Tensor, proposal: Tensor) -> Tensor:
        """All three are (tokens, width)."""
        raise NotImplementedError("a rule needs a forward(state, proposal)")


_registered: dict[str, type[Rule]] = {}


def register[RuleClass: type[Rule]](rule: RuleClass) -> RuleClass:
    """A decorator that lets `model.rule`, checkpoints and exports name this class."""
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise UserError(f"only a subclass of hive_mega.Rule can be registered, not {rule!r}")
    known = _registered.get(rule.__name__, rule)  # A notebook may define it again, but no other file.
    if len({getattr(sys.modules.get(each.__module__), "__file__", None) for each in (known, rule)}) > 1:
        raise UserError(f"{known.__module__} has registered a {rule.__name__} already; rename one of them")
    _registered[rule.__name__] = rule
    return rule


def find_rule(name: str) -> type[Rule]:
    if name not in _registered:
        raise UserError(
            f"model.rule={name} is not registered in this program; define or import that class, under "
            f"@hive_mega.register, before the model opens. Registered: {', '.join(_registered) or 'none'}"
        )
    return _registered[name]


def check_rule(name: str | None, width: int) -> None:
    """Refuses what could not be stored, or would give another result on another layout."""
    if name and (fault := _first_fault(find_rule(name), width)):  # type: ignore[arg-type]
        raise UserError(f"model.rule={name} {fault}")


def check_rule_weights(defined: Mapping[str, tuple[int, ...]], stored: Mapping[str, tuple[int, ...]]) -> None:
    """Both are shapes by name. Only the class's name is stored, and its code may have been edited since."""
    for name in sorted(each for each in defined.keys() | stored.keys() if each.startswith("rule.")):
        if defined.get(name) != stored.get(name):
            raise UserError(
                f"the rule's class is not the one that was saved: {name} was {stored.get(name, 'absent')}, "
                f"and is {defined.get(name, 'absent')}. Restore it, or start anew from a model without it"
            )


@cache
def _first_fault(kind: type[Rule], width: int) -> str | None:
    try:
        with torch.device("meta"):
            kind(width)
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.no_grad():
            torch.default_generator.manual_seed(0)
            rule = kind(width)
            return next(_storage_faults(rule), None) or next(_behaviour_faults(rule, width), None)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [each for each in frames if not each.filename.startswith((__file__, *torch.__path__))]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        return f"fails{place}: {type(error).__name__}: {error}".splitlines()[0]


def _storage_faults(rule: Rule) -> Iterator[str]:
    for module in rule.modules():
        for name, value in (module._buffers | vars(module)).items():
            if isinstance(value, Tensor):
                yield f"keeps a tensor in {name}; make it in forward, or a parameter with requires_grad=False"
    weights = dict(rule.named_parameters(remove_duplicate=False))
    for name, weight in weights.items():
        if not (weight.ndim and weight.is_floating_point()):
            yield f"has a parameter, {name}, that needs floating-point values and a shape such as (1,)"
    if not all_unique(map(id, weights.values())):
        yield "has two names for one parameter; keep only one"
    if any(traits.role != "backbone" for _, traits in declared_traits(rule, "rule", "rule")):
        yield "sets a role, but a rule trains with the backbone"


def _behaviour_faults(rule: Rule, width: int) -> Iterator[str]:
    for weight in rule.parameters():  # Zeros would hide a fault.
        weight.add_(torch.rand_like(weight) / weight.shape[-1])
    inputs = torch.randn(2, 16, width)
    result = rule(*(given := inputs.clone()))
    if result.shape != inputs[0].shape:
        yield f"turns states of shape {tuple(inputs[0].shape)} into {tuple(result.shape)}"
    if not given.equal(inputs):
        yield "changes its inputs in place"
    if not rule(*inputs).allclose(result, equal_nan=True):
        yield "gives another result for the same inputs; it may draw nothing at random, and keep no count"
    if not rule(*inputs[:, 5:9]).allclose(result[5:9], rtol=1e-4, atol=1e-4, equal_nan=True):
        yield "mixes its tokens, which belong to different samples; treat each alone"
