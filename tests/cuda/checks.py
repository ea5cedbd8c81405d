"""What must hold for every job on the null GPU."""

import numpy as np
import pytest

from hive_mega.config import Request
from hive_mega.data.corpus import Corpus
from null_gpu.journal import COLLECTIVES, SYNCHRONISATIONS, TRANSFERS, Call
from tests.cuda.watching import (
    assert_collectives_match,
    assert_no_waiting_while_computing,
    count,
    watch_steps,
)

CARD_GIB = 81079 / 1024


def varied_steps(corpus, replicas):
    """For each replica: few and many tiles, short and long, shallow and deep, and then many micro-batches."""
    lengths = corpus.lengths(np.arange(len(corpus)))
    by_size = np.lexsort((lengths.tokens, lengths.tiles)).tolist()
    shares = [
        ([by_size[0]], [2]),
        ([by_size[-1]], [40]),
        (by_size[:2], [3, 9]),
        (by_size[-3:-1], [1, 1]),
        (by_size[:: len(by_size) // 12][:12], [33] * 9 + [10, 4, 1]),
    ]
    return [(ids * replicas, depths * replicas) for ids, depths in shares]


def check_every_step(watched):
    assert_no_waiting_while_computing(watched)
    assert (watched.new_graphs, watched.graph_breaks) == (0, [])


def check_at_paper_size(on_null_gpu, workload, gpus, batch=256):
    workload = workload.changed(f"train.global_batch={batch}", "data.workers=0")
    config = workload.config()
    steps = varied_steps(Corpus(config.data.train, config.data), gpus)
    [watched] = on_null_gpu(watch_steps, workload.request, [*steps, 1], True, among=gpus)
    check_every_step(watched)
    # Tokens and samples. A width that is left open would rule out wide loads.
    assert watched.most_symbols == 2 * config.compile
    if not config.train.offload:  # One wait for the loss and the norm, and one for the step's time.
        assert {count(entries, SYNCHRONISATIONS) for entries in watched.steps} == {2}
    peaks, predicted = np.array(watched.peak_bytes).T / 2**30
    print("GiB at the peaks:", peaks.round(1), "as planned:", predicted.round(1))
    assert peaks.max() < CARD_GIB and predicted == pytest.approx(peaks, rel=0.1)
    if config.train.trains_backbone and config.parallel.tensor * config.parallel.pipeline == 1 < gpus:
        check_overlap(watched.computing[-1], config.model.backbone.blocks)
    return watched


def check_overlap(entries, blocks):
    """The first product need not wait for the last gather, nor the first reduction for the last product."""
    calls = [entry.call for entry in entries]
    products = [index for index, call in enumerate(calls) if call == Call.PRODUCT]
    gathers = [entry for entry in entries if entry.call == Call.ALL_GATHER]
    waits = [
        each
        for each in entries[: products[0]]
        if each.call == Call.WAIT_EVENT and each.stream != gathers[0].stream
    ]
    assert 0 < len(waits) < len(gathers) / 2
    assert calls.index(Call.REDUCE_SCATTER) < products[-1]
    assert count(entries, COLLECTIVES) < 15 * blocks


def check_layout(on_null_gpu, world, folder, ranks, settings, stage=3):
    overrides = world.overrides({"run.dir": folder} | settings)
    request = Request.parse("tiny", stage, overrides=overrides)
    # The run's own steps leave some replicas without images. The last leaves some without a sample.
    all_watched = on_null_gpu(watch_steps, request, [1, 2, 3, 4, ([1], [12])], ranks=ranks)
    assert_collectives_match([watched.entries for watched in all_watched])
    stages = settings.get("parallel.pipeline", 1)
    for watched in all_watched:
        check_every_step(watched)
        link_sms = {entry.sms for entry in watched.entries if entry.call in TRANSFERS}
        product_sms = {
            entry.sms for step in watched.computing for entry in step if entry.call == Call.PRODUCT
        }
        if stages > 1:  # A transfer spins until its peer comes, so products must not count on its SMs.
            assert link_sms == {2} and product_sms == {132 - 2 * (stages - 1)}
    return all_watched
