"""Runs inside processes on the null GPU, and reports what they ask of it."""

import os
import pickle
import re
import sys
import tempfile
from collections import defaultdict
from itertools import combinations, groupby
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from torch._inductor.codecache import PyCodeCache

from benchmarks.timing import compiled_graphs
from hive_mega.cluster.launcher import Launch
from hive_mega.job.preparation import prepare_job
from hive_mega.parallel.topology import connect
from hive_mega.planning.memory import OUTSIDE_BYTES
from hive_mega.predict.predictor import Predictor
from hive_mega.train.loop import Training
from hive_mega.train.rehearsal import fullest_work
from null_gpu import absent_ranks, journal
from null_gpu.environment import TE, one_rank_of
from null_gpu.journal import COLLECTIVES, SYNCHRONISATIONS, TRANSFERS, Call
from tests.support.ranks import run_ranks


def launch(ranks, among, function, arguments):
    with tempfile.TemporaryDirectory() as folder:
        run_ranks(ranks, _as_rank, Path(folder), among, function, arguments, timeout=900)
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(ranks)]


def _as_rank(folder, among, function, arguments):
    sys.path.append(str(TE / "site"))  # A child takes pytest's path, whatever its PYTHONPATH says.
    if among:
        from hive_mega.cluster import watchdog

        os.environ.update(one_rank_of(among))
        absent_ranks.connect_alone(torch)
        absent_ranks.watch_alone(watchdog)
    (folder / os.environ["RANK"]).write_bytes(pickle.dumps(function(*arguments)))


class Watched(NamedTuple):
    entries: list  # The whole journal.
    computing: list  # The calls of each step, until it waits for its gradients' reduction.
    steps: list  # And of each whole step.
    new_graphs: int  # Since the trainer was built.
    graph_breaks: list
    most_symbols: int  # Sizes that one compiled graph leaves open.
    peak_bytes: list  # Of each step, as torch reserved it and as `hive-mega plan` predicts it.


def most_symbols():
    sources = (Path(module.__file__).read_text() for module in PyCodeCache.modules)
    shapes = (" ".join(re.findall(r"assert_size_stride\w*\(.*", source)) for source in sources)
    return max((len(set(re.findall(r"\bs\d+\b", each))) for each in shapes), default=0)


def watch_steps(request, steps, fullest=False):
    """`steps` has (ids, depths) for a step of those samples, or the number of one of the run's own."""
    launch = Launch.from_environment()
    job = prepare_job(request, launch.ranks)
    with connect(launch, job.layout) as topology:
        training = Training(job, topology)
        feed, weights, graphs = training.feed, training.trainer.sharded.weights, compiled_graphs()
        predictor = Predictor(job.config, job.layout, training.planner.speeds.hardware)
        works = [
            feed.training_work(step) if isinstance(step, int) else feed.work(1, *map(np.array, step), True)
            for step in steps
        ]
        finish, computing, whole, peaks = weights.finish_reductions, [], [], []

        def note_and_finish():
            computing.append(journal.entries_since(first))
            finish()

        for work in works + [fullest_work(feed)] * fullest:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            first = journal.position()
            with mock.patch.object(weights, "finish_reductions", note_and_finish):
                training.step(iter([work]))
            whole.append(journal.entries_since(first))
            predicted = predictor.memory_bytes(topology.place.stage, work.own.timetable)
            peaks.append((torch.cuda.max_memory_reserved() + OUTSIDE_BYTES, predicted))
    breaks = list(torch._dynamo.utils.counters["graph_break"])
    return Watched(
        journal.entries_since(0), computing, whole, compiled_graphs() - graphs, breaks, most_symbols(), peaks
    )


def watch_command(arguments):
    from hive_mega import cli

    cli.main([str(each) for each in arguments])
    return journal.entries_since(0)


def count(entries, calls):
    return sum(entry.call in calls for entry in entries)


def assert_no_waiting_while_computing(watched):
    assert any(count(entries, {Call.PRODUCT}) for entries in watched.computing)
    assert [count(entries, SYNCHRONISATIONS) for entries in watched.computing] == [0] * len(watched.steps)


def assert_collectives_match(journals):
    """Every member opens each communicator on its own GPU, and the members' calls pair up in order."""
    members = defaultdict(dict)
    for local_rank, entries in enumerate(journals):
        for entry in entries:
            if entry.call in COLLECTIVES | TRANSFERS | {Call.OPEN_COMMUNICATOR}:
                assert entry.device == local_rank
                members[entry.handle].setdefault(entry.rank, []).append(entry)
    assert members
    for by_rank in members.values():
        first = next(iter(by_rank.values()))[0]
        assert sorted(by_rank) == list(range(first.ranks)), "a member never joined"
        for one, other in combinations(by_rank, 2):
            assert _shared_with(other, by_rank[one]) == _shared_with(one, by_rank[other])


def _shared_with(peer, entries):
    """A transfer concerns only its two ends, and those that start together have no order."""
    shared = (entry for entry in entries if entry.call not in TRANSFERS or entry.peer == peer)
    together = groupby(shared, lambda entry: (entry.call in TRANSFERS and entry.group) or object())
    return [sorted(map(_same_for_all_members, each)) for _, each in together]


def _same_for_all_members(entry):
    if entry.call in TRANSFERS:
        return "transfer", entry.size, (entry.rank, entry.peer)[:: 1 if entry.call == Call.SEND else -1]
    return entry.call, entry.size, entry.peer
