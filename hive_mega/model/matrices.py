"""Which weights Muon takes for matrices, and which of those are several, one below the other."""

from hive_mega.model.traits import ABSENT, Traits
from hive_mega.model.vision import ENCODER


def is_matrix(name: str, shape: tuple[int, ...], traits: Traits) -> bool:
    """Not the embedding or the head, whose rows are tokens, nor norms that are stacked."""
    is_linear_map = len(shape) == 2 and (traits.decays or name.endswith(".weight"))
    return is_linear_map and traits.part not in ("vocabulary", "head")


def stacked_rows(name: str, shape: tuple[int, ...], traits: Traits, units: range | None) -> list[int]:
    """The rows of each matrix in that weight, such as queries, keys and values, in a shard of these units."""
    if (split := traits.split) and split.dim == 0:
        entries = split.entries[:, units.start : units.stop] if units is not None else split.entries
        return (entries != ABSENT).sum(dim=(1, 2)).tolist()
    if name.startswith(ENCODER) and name.endswith(".attn.qkv.weight"):  # timm's layers declare no split.
        return [shape[0] // 3] * 3
    return [shape[0]]
