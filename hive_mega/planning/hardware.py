"""What devices and their links can do, and from that how long a segment or a transfer takes."""

import math
from dataclasses import dataclass, replace

from hive_mega.config import Config
from hive_mega.planning.cost import EVEN, Slowness
from hive_mega.planning.layout import Layout
from hive_mega.planning.segments import Segment, Value

LINK_SMS = 2  # What a GPU sets aside for its transfers to each other stage.


@dataclass(frozen=True)
class Hardware:
    flop_per_s: float  # What one device sustains in the blocks, going forward.
    slowness: Slowness
    segment_overhead_s: float
    block_overhead_s: float  # Of each pass through a block, whatever its tokens.
    memory_bytes: float
    most_tokens: int  # In a micro-batch, where memory would allow more.
    memory_bytes_per_s: float
    devices_per_node: int
    node_bytes_per_s: float  # From a device to the others of its node.
    network_bytes_per_s: float  # From a device to other nodes.
    latency_s: float  # Of a send.
    hop_s: float  # Of each hop inside a collective.
    pace_beside_collective: float  # Of the computation.
    link_share: float  # Of the device, set aside for each other stage.

    def link(self, span: int) -> float:
        """Bytes per second between ranks that lie among `span` consecutive ones."""
        return self.node_bytes_per_s if span <= self.devices_per_node else self.network_bytes_per_s

    def scaled(self, share: float) -> "Hardware":
        """Computing at this share of its rate."""
        overheads = {name: getattr(self, name) / share for name in ("segment_overhead_s", "block_overhead_s")}
        return replace(self, flop_per_s=share * self.flop_per_s, **overheads)

    def sustaining(self, flop_per_s: float) -> "Hardware":
        """With a measured mean rate over all kinds of work."""
        return replace(self, flop_per_s=flop_per_s, slowness=EVEN, block_overhead_s=0)


# They order the trainer's work, and never change its result. An H100's are estimates: they are fitted to
# `tools/benchmark.py estimate`, and a test holds them to it.
H100 = Hardware(
    flop_per_s=675e12,
    slowness=Slowness(backward=1.12, attention=1.9, vision=1.3),
    segment_overhead_s=5e-5,
    block_overhead_s=2e-4,
    memory_bytes=85e9,
    most_tokens=8192,
    memory_bytes_per_s=2.95e12,
    devices_per_node=8,
    node_bytes_per_s=360e9,
    network_bytes_per_s=45e9,
    latency_s=2e-5,
    hop_s=1.5e-6,
    pace_beside_collective=0.75,
    link_share=LINK_SMS / 132,
)
H100_FP8 = replace(
    H100,
    flop_per_s=1065e12,
    slowness=Slowness(backward=1.3, attention=3, vision=2.1, head=1.6),
    block_overhead_s=1.3e-4,
)
CPU_CORE = Hardware(
    flop_per_s=400e9,
    slowness=EVEN,
    segment_overhead_s=7e-3,
    block_overhead_s=0,
    memory_bytes=math.inf,
    most_tokens=3072,
    memory_bytes_per_s=20e9,
    devices_per_node=1,
    node_bytes_per_s=2e9,
    network_bytes_per_s=2e9,
    latency_s=2e-4,
    hop_s=2e-4,
    pace_beside_collective=0,
    link_share=0,
)


def typical_hardware(device_type: str, config: Config) -> Hardware:
    if device_type == "cpu":
        return CPU_CORE
    return H100_FP8 if config.uses_fp8 else H100


@dataclass(frozen=True)
class Speeds:
    hardware: Hardware
    layout: Layout
    row_bytes: int  # Of one token's hidden state.

    def compute_seconds(self, segment: Segment, backward: bool) -> float:
        hardware, tensor, cost = self.hardware, self.layout.tensor, segment.cost
        flop = (cost.split_flop / tensor + cost.whole_flop) * (cost.backward if backward else 1)
        # Either way through a block, tensor-parallel ranks all-reduce each token's state twice.
        reduced_bytes = 2 * cost.block_tokens * self.row_bytes * 2 * (tensor - 1) / tensor
        rate = hardware.flop_per_s * (1 - hardware.link_share * (self.layout.stages - 1))
        overhead = hardware.segment_overhead_s + hardware.block_overhead_s * len(segment.blocks) / tensor
        return overhead + flop / rate + reduced_bytes / hardware.link(tensor)

    def transfer_seconds(self, value: Value) -> float:
        return self.hardware.latency_s + value.rows * self.row_bytes / self.hardware.link(self.layout.ranks)
