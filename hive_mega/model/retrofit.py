"""How a parent's layers become a prelude, a core and a coda. None is dropped, and their order stays."""

from collections.abc import Mapping

from hive_mega.config import BackboneConfig
from hive_mega.errors import UserError
from hive_mega.model.vision import MERGERS
from hive_mega.model.weights import Weights, renamed

STACKS = {"prelude_blocks": "prelude", "core_blocks": "core", "coda_blocks": "coda"}
# Those of TinyLlama's published retrofit, whose core is 8 of 22 layers, and whose coda is 4.
CORE_SHARE, CODA_SHARE = 3 / 8, 1 / 5


def choose_blocks(layers: int, chosen: Mapping[str, int]) -> dict[str, int]:
    """By the keys of `STACKS`. What is left over goes to the core or, if that is chosen, to the prelude."""
    core, coda = max(1, round(CORE_SHARE * layers)), round(CODA_SHARE * layers)
    usual = {"coda_blocks": coda, "prelude_blocks": layers - core - coda, "core_blocks": core}
    blocks, free = dict(chosen), [key for key in usual if key not in chosen]
    for key in free:
        left = max(0, layers - sum(blocks.values()))
        blocks[key] = left if key == free[-1] else min(usual[key], max(0, left - ("core_blocks" in free)))
    if sum(blocks.values()) != layers or min(blocks.values()) < 0 or not blocks["core_blocks"]:
        given = ", ".join(f"model.backbone.{key}={count}" for key, count in chosen.items())
        raise UserError(
            f"its {layers} layers do not split by {given or 'the default'}: prelude, core and coda must "
            "hold them all, and the core at least one"
        )
    return blocks


def block_names(config: BackboneConfig) -> list[str]:
    """The prefix of each layer's weights."""
    return [f"{stack}.{index}." for key, stack in STACKS.items() for index in range(getattr(config, key))]


def with_blocks(weights: Weights, old: BackboneConfig, new: BackboneConfig) -> Weights:
    moves = dict(zip(block_names(old), block_names(new), strict=True))
    others = {name: each for name, each in weights.items() if not name.startswith(tuple(moves))}
    return others | renamed(weights, moves)


def is_added(name: str) -> bool:
    """Whether that weight is the loop's own, and so none of a parent's."""
    return name.startswith(("adapter_state.", MERGERS))
