"""What each rank says about itself, and which of them is to blame when the job stands still."""

import socket
import sys
import threading
import traceback
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

from more_itertools import map_reduce

# A thread whose innermost frame is in one of these is waiting for other ranks.
COMMUNICATION = ("torch.distributed", "torch.cuda", "deepspeed.comm", "hive_mega.parallel.executor")
STACK_FRAMES = 16


class Status(NamedTuple):
    beat: int
    progress: int  # Counts the activities begun, which are the same on all ranks.
    activity: str
    host: str
    waits_for_others: bool
    stack: str

    @classmethod
    def of_this_rank(cls, beat: int, progress: int, activity: str) -> Self:
        frames = sys._current_frames()
        waits = any(
            frame.f_globals.get("__name__", "").startswith(COMMUNICATION) for frame in frames.values()
        )
        stack = "".join(
            f"  thread {thread.name}:\n"
            + "".join(
                f'    File "{frame.f_code.co_filename}", line {line}, in {frame.f_code.co_name}\n'
                for frame, line in reversed(list(traceback.walk_stack(frames[thread.ident]))[:STACK_FRAMES])
            )
            for thread in threading.enumerate()
            if thread.ident in frames and not thread.daemon
        )
        return cls(beat, progress, activity, socket.gethostname(), waits, stack)


def laggards(statuses: Mapping[int, Status]) -> list[int]:
    """The ranks that wait for no other; among those, or if all wait, the ones furthest behind."""
    lag = {rank: (status.waits_for_others, status.progress) for rank, status in statuses.items()}
    worst = min(lag.values())
    return [rank for rank in lag if lag[rank] == worst]


def name_ranks(ranks: Iterable[int], statuses: Mapping[int, Status]) -> str:
    by_host = map_reduce(ranks, lambda rank: statuses[rank].host, lambda rank: f"rank {rank}")
    return ", ".join(f"{', '.join(names)} on {host}" for host, names in by_host.items())


def dump_stacks(statuses: Mapping[int, Status]) -> str:
    """Ranks that stand at the same place share one entry."""
    groups = map_reduce(statuses, lambda rank: statuses[rank].stack).items()
    return "".join(f"last stack of {name_ranks(ranks, statuses)}:\n{stack}" for stack, ranks in groups)
