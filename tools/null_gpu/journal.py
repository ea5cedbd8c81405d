"""What this process has asked of its null GPU."""

import ctypes
from enum import IntEnum
from functools import cache
from typing import NamedTuple

Call = IntEnum(
    "Call",
    "KERNEL PRODUCT DRIVER_KERNEL DEVICE_COPY HOST_COPY "
    "RECORD_EVENT WAIT_EVENT SYNC_EVENT SYNC_STREAM SYNC_DEVICE "
    "OPEN_COMMUNICATOR ALL_REDUCE REDUCE_SCATTER ALL_GATHER BROADCAST REDUCE SEND RECEIVE GRAPH",
    start=0,
)
KERNELS = {Call.KERNEL, Call.PRODUCT, Call.DRIVER_KERNEL, Call.DEVICE_COPY}
SYNCHRONISATIONS = {Call.SYNC_EVENT, Call.SYNC_STREAM, Call.SYNC_DEVICE}
COLLECTIVES = {Call.ALL_REDUCE, Call.REDUCE_SCATTER, Call.ALL_GATHER, Call.BROADCAST, Call.REDUCE}
TRANSFERS = {Call.SEND, Call.RECEIVE}


class Entry(NamedTuple):
    call: Call
    nanoseconds: int = 0  # The process's processor time.
    device: int = 0
    stream: int = 0
    handle: int = 0  # An event, or a communicator.
    size: int = 0  # A copy's bytes, a collective's whole tensor's, a kernel's threads, or a graph's kernels.
    rank: int = 0  # In the communicator.
    ranks: int = 0
    peer: int = 0
    group: int = 0  # Collectives that share one, other than 0, start as one kernel.
    sms: int = 0  # The most that it may take, or 0 for no limit.


@cache
def _count() -> ctypes.c_long:
    return ctypes.c_long.in_dll(ctypes.CDLL(None), "null_gpu_entries")


def position() -> int:
    return _count().value


def entries_since(first: int) -> list[Entry]:
    row = ctypes.c_int64 * len(Entry._fields)
    journal = ctypes.POINTER(row).in_dll(ctypes.CDLL(None), "null_gpu_journal")
    return [Entry(Call(each[0]), *each[1:]) for each in journal[first : position()]]
