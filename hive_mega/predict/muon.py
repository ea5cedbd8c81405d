"""What Muon adds to a step's time, and the memory that it takes meanwhile."""

from collections.abc import Iterator

from hive_mega.planning.hardware import Hardware
from hive_mega.planning.memory import StageWeights
from hive_mega.planning.muon import Matrix

# Memory traffic beyond AdamW's, per element that a rank holds, and in copies of one that it orthogonalises.
HELD_BYTES, OWNED_PASSES = 36, 8


def muon_seconds(weights: StageWeights, hardware: Hardware, update_bytes_per_s: float) -> float:
    """In each round all ranks send, compute and send back, and each of the three waits for the slowest."""
    layout, element_bytes = weights.layout, weights.config.element_bytes
    ranks = layout.replicas * layout.tensor
    per_byte = (
        (ranks - 1) / ranks / hardware.link(ranks)
    )  # Some matrices have no piece on their owner's node.
    flop_per_s = hardware.flop_per_s / hardware.slowness.head  # The head's products are never FP8 either.

    def computing(matrix: Matrix) -> float:
        passes = OWNED_PASSES * element_bytes * matrix.elements / hardware.memory_bytes_per_s
        return matrix.flop / flop_per_s + passes

    seconds = HELD_BYTES * weights.muon_elements / layout.replicas / update_bytes_per_s
    for shares in weights.muon_rounds:
        moved = max(sum(each.elements + each.returned for each in share) for share in shares)
        seconds += max(sum(map(computing, share)) for share in shares) + element_bytes * moved * per_byte
    return seconds


def muon_bytes(weights: StageWeights) -> float:
    """Its buffers, which come when the activations have gone."""
    element_bytes = weights.config.element_bytes

    def peaks(shares: list[list[Matrix]]) -> Iterator[float]:
        returned = [sum(each.returned for each in share) for share in shares]
        yield (4 + element_bytes) * sum(returned) / len(shares)  # A rank's own elements, also in fp32.
        for share, elements in zip(shares, returned, strict=True):
            squares = sum(min(each.rows, each.columns) ** 2 for each in share)
            yield element_bytes * (3 * elements + 3 * squares)

    return max((peak for shares in weights.muon_rounds for peak in peaks(shares)), default=0)
