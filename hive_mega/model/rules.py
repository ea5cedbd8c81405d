"""Users' own rules for the state. Settings and checkpoints hold only a rule's name, and import nothing."""

from typing import TypeVar

from torch import Tensor, nn

from hive_mega.errors import UserError


class Rule(nn.Module):
    """Makes the next state from the last one and the core's output. Without a rule, that output is it."""

    def __init__(self, width: int) -> None:
        super().__init__()

    def forward(self, state: Tensor, proposal: Tensor) -> Tensor:
        """All three are (..., width). Each token must be treated alone, and with no random draw."""
        raise NotImplementedError


RuleClass = TypeVar("RuleClass", bound=type[Rule])
_registered: dict[str, type[Rule]] = {}


def register(rule: RuleClass) -> RuleClass:
    """A decorator that lets `model.rule`, checkpoints and exports name this class."""
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise UserError(f"only a subclass of hive_mega.Rule can be registered, not {rule!r}")
    _registered[rule.__name__] = rule
    return rule


def create_rule(name: str, width: int) -> Rule:
    if name not in _registered:
        raise UserError(
            f"model.rule={name} is not registered in this program; define or import that class, under "
            f"@hive_mega.register, before the model opens. Registered: {', '.join(_registered) or 'none'}"
        )
    rule = _registered[name](width)
    for buffer, _ in rule.named_buffers():
        raise UserError(f"{name}.{buffer} is a buffer; make it a parameter with requires_grad=False")
    weights = list(rule.named_parameters(remove_duplicate=False))
    for index, (own, weight) in enumerate(weights):
        if not weight.ndim:
            raise UserError(f"{name}.{own} has no dimension; give it the shape (1,)")
        if any(weight is earlier for _, earlier in weights[:index]):
            raise UserError(f"{name}.{own} is a second name for one of its weights; keep only one")
    return rule
