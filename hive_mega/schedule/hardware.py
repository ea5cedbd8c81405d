"""What devices and their links can do, and from that how long a segment or a transfer takes."""

from dataclasses import dataclass

from hive_mega.schedule.layout import Layout
from hive_mega.schedule.segments import Segment, Value

LINK_SMS = 2  # What a GPU sets aside for its transfers to each other stage.


@dataclass(frozen=True)
class Hardware:
    flop_per_s: float  # What one device sustains inside a segment.
    segment_overhead_s: float
    memory_bytes_per_s: float
    devices_per_node: int
    node_bytes_per_s: float  # From a device to the others of its node.
    network_bytes_per_s: float  # From a device to other nodes.
    latency_s: float  # Of a send.
    hop_s: float  # Of each hop inside a collective.

    def link(self, span: int) -> float:
        """Bytes per second between ranks that lie among `span` consecutive ones."""
        return self.node_bytes_per_s if span <= self.devices_per_node else self.network_bytes_per_s


# The trainer needs only rough figures: they order its work, and never change its result.
H100 = Hardware(
    flop_per_s=640e12,
    segment_overhead_s=1e-4,
    memory_bytes_per_s=3e12,
    devices_per_node=8,
    node_bytes_per_s=300e9,
    network_bytes_per_s=50e9,
    latency_s=2e-5,
    hop_s=1.5e-6,
)
CPU_CORE = Hardware(
    flop_per_s=400e9,
    segment_overhead_s=7e-3,
    memory_bytes_per_s=20e9,
    devices_per_node=1,
    node_bytes_per_s=2e9,
    network_bytes_per_s=2e9,
    latency_s=2e-4,
    hop_s=2e-4,
)
TYPICAL = {"cuda": H100, "cpu": CPU_CORE}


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
        return (
            hardware.segment_overhead_s + flop / hardware.flop_per_s + reduced_bytes / hardware.link(tensor)
        )

    def transfer_seconds(self, value: Value) -> float:
        return self.hardware.latency_s + value.rows * self.row_bytes / self.hardware.link(self.layout.ranks)
