"""OpenMP gets an idle team, and so stops spinning, while another process wants this one's cores."""

import os
import queue
import subprocess
import sys
import threading
import time

import psutil
import torch

from hive_mega.kernels import crowding
from tests.support.ranks import run_ranks


def follow_the_crowd():
    readings, process = queue.Queue(), psutil.Process()
    crowding._taken_by_others = lambda cores: readings.get()
    torch.set_num_threads(cores := len(os.sched_getaffinity(0)))
    before = torch.ones(2**20).sum()
    threading.Thread(target=crowding._watch, args=[cores], daemon=True).start()
    alone = process.num_threads()
    for taken, threads in ((1, alone + cores), (0, alone), (1, alone + cores)):
        readings.put(taken)
        while process.num_threads() != threads:
            time.sleep(0.01)
        assert torch.ones(2**20).sum() == before


def test_the_idle_team_comes_and_goes_with_the_crowd():
    run_ranks(1, follow_the_crowd, timeout=120)


def test_a_busy_neighbour_is_seen():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            assert any(crowding._taken_by_others(os.sched_getaffinity(0)) > 0.5 for _ in range(50))
        finally:
            neighbour.kill()
