from collections import Counter, deque

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from hive_mega.config import BackboneConfig, cue_taps, load_config
from hive_mega.errors import UserError
from hive_mega.job.planner import planner_for
from hive_mega.planning.balance import balance, packings
from hive_mega.planning.depths import draw_depths, merger_shares
from hive_mega.planning.hardware import H100
from hive_mega.planning.layout import Layout, choose_layout
from hive_mega.planning.order import Lengths
from hive_mega.planning.timetable import Compute, Transfer


def paper_planner(layout, *overrides, stage=3):
    return planner_for(load_config("paper", stage, None, overrides), layout, H100)


def drawing(draw, batch, seed=0):
    return load_config(
        "paper", 3, None, [f"depth.draw={draw}", f"train.global_batch={batch}", f"run.seed={seed}"]
    )


def paper_lengths(random, count):
    tiles = random.choice([0, 1, 3], count, p=[0.1, 0.45, 0.45])
    text = np.minimum(random.lognormal(6, 0.8, count).astype(int) + 20, 2048 - 256 * tiles)
    return Lengths(256 * tiles + text, text // 2, tiles)


@pytest.mark.parametrize("draw", ["per_sample", "per_step"])
def test_each_place_in_the_batch_has_the_papers_depth_distribution(draw):
    random = np.random.default_rng(0)
    papers = 1 + random.poisson(random.lognormal(np.log(32) - 0.125, 0.5, 200_000))
    config = drawing(draw, 8, seed=1)
    depths = np.array([draw_depths(config, step) for step in range(5000)])
    for place in (0, 7):
        assert stats.ks_2samp(depths[:, place], papers).pvalue > 0.01
    assert (depths <= 11).mean() == pytest.approx(0.045, abs=0.003)
    assert depths.mean() == pytest.approx(33, abs=0.6)


def test_per_step_shares_the_deep_draw_and_keeps_shallow_samples_in_every_step():
    for step in range(50):
        depths = draw_depths(drawing("per_step", 256), step)
        assert len(set(depths[depths > 11])) == 1
        assert 11 <= (depths <= 11).sum() <= 12


@pytest.mark.parametrize(("settings", "full"), [([], 33), (["depth.fixed=9", "model.vision.taps=[]"], 9)])
def test_a_ramp_raises_the_mean_depth_along_the_published_curve(settings, full):
    plain = ["depth.draw=per_sample", "train.global_batch=4096", *settings]
    ramped = load_config("paper", 3, None, [*plain, "depth.ramp=0.75"])
    assert set(draw_depths(ramped, 1, 0)) == {1}
    for progress in (0.1, 0.4, 0.7):
        curve = 1 + (full - 1) * (1 - (1 - progress / 0.75) ** 0.5)
        assert draw_depths(ramped, 5, progress).mean() == pytest.approx(curve, abs=0.55)
    assert (draw_depths(ramped, 5, 0.75) == draw_depths(load_config("paper", 3, None, plain), 5)).all()


def test_a_least_depth_raises_only_the_draws_below_it():
    plain, raised = (load_config("tiny", 3, None, [f"depth.least={least}"]) for least in (1, 3))
    assert draw_depths(plain, 1).min() < 3
    assert (draw_depths(raised, 1) == draw_depths(plain, 1).clip(3)).all()


def test_planned_depths_are_independent_of_length():
    planner, random, members = paper_planner(Layout(8)), np.random.default_rng(0), []
    for step in range(40):
        lengths = Lengths(*np.sort(paper_lengths(random, 256)))  # The worst case: a batch sorted by length.
        plan = planner.plan_step(np.arange(256), lengths, draw_depths(drawing("per_sample", 256), step))
        members += [
            each
            for r in range(8)
            for batch in planner.plan_replica(plan, r).micro_batches
            for each in batch.members
        ]
    assert abs(stats.spearmanr([m.tokens for m in members], [m.depth for m in members]).statistic) < 0.03


@pytest.mark.parametrize(
    "depth",
    [
        ["depth.fixed=2"],
        ["depth.fixed=10"],
        ["depth.mean=5", "depth.grad_window=1"],
        ["depth.mean=12"],
        ["depth.mean=3", "depth.least=3"],
        ["depth.mean=3", "depth.grad_window=1", "model.vision.cues=persistent"],
    ],
)
def test_the_mergers_shares_are_what_planned_steps_give(depth):
    overrides, count = [*depth, "train.global_batch=4096"], 4096
    config, planner = load_config("paper", 3, None, overrides), paper_planner(Layout(), *overrides)
    lengths = Lengths(*np.tile([[300], [10], [1]], count))
    counted = planner.merger_samples(planner.plan_step(np.arange(count), lengths, draw_depths(config, 1)))
    assert merger_shares(config.depth, 4, config.model.vision.cues_persist) == pytest.approx(
        np.divide(counted, count), abs=1e-3
    )


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.integers(0, 600), st.integers(1, 200), st.integers(0, 100))
def test_balancing_and_packing_place_each_item_once_within_their_bounds(count, groups, seed):
    sizes = np.random.default_rng(seed).lognormal(0, 1, count)
    shares = balance(sizes, groups)
    assert len(shares) == groups and sorted(np.concatenate(shares)) == list(range(count))
    assert max(sizes[share].sum() for share in shares) <= sizes.sum() / groups + sizes.max(initial=0)
    for bins in packings(range(count), sizes, budget=5):
        assert sorted(item for each in bins for item in each) == list(range(count))
        assert all(len(each) == 1 or sizes[each].sum() <= 5 + 1e-9 for each in bins)


def test_short_loops_spread_their_cues():
    blocks = (6, 12, 18, 24)
    used = {depth: [blocks[tap] for tap in cue_taps(depth, 4)] for depth in (1, 2, 3, 4, 32)}
    assert used == {1: [6], 2: [6, 18], 3: [6, 12, 18], 4: [*blocks], 32: [*blocks]}
    assert not cue_taps(5, taps=0)


@pytest.mark.parametrize(("stage", "gflop"), [(3, 174), (1, 143)])
def test_the_language_models_arithmetic_per_token(stage, gflop):
    cost, count = paper_planner(Layout(), stage=stage).cost, 4096
    depths = draw_depths(drawing("per_sample", count), 0)
    one, two = (
        cost.training(Lengths(*np.tile([[1000], [1000], [tiles]], count)), depths).mean() for tiles in (1, 2)
    )
    assert (2 * one - two) / 1000 / 1e9 == pytest.approx(gflop, abs=1)


def test_the_papers_plan_for_64_ranks_is_balanced():
    config, random = load_config("paper", 3), np.random.default_rng(0)
    planner = planner_for(config, Layout(64), H100)
    plans = (
        planner.plan_step(np.arange(256), paper_lengths(random, 256), draw_depths(config, step))
        for step in range(30)
    )
    assert min(plan.balance for plan in plans) >= 0.95


def run_with_blocking_transfers(programs):
    """NCCL at its strictest: a transfer waits for its peer's, and they match by order alone."""
    queues, holds = [deque(program) for program in programs], [set() for _ in programs]
    while any(queues):
        remaining = sum(map(len, queues))
        for stage, queue in enumerate(queues):
            while queue and isinstance(op := queue[0], Compute):
                segment = queue.popleft().segment
                reads, writes = (
                    (segment.outputs, segment.inputs) if op.backward else (segment.inputs, segment.outputs)
                )
                needed = [
                    value
                    for value in reads
                    if value.name != "loss" and (value.needs_gradient or not op.backward)
                ]
                assert {(value, op.backward) for value in needed} <= holds[stage]
                holds[stage] |= {(value, op.backward) for value in writes}
            if queue and (send := queue[0]).source == stage and queues[send.target]:
                receive = queues[send.target][0]
                if isinstance(receive, Transfer) and receive.source == stage:
                    assert (send.value, send.gradient) == (receive.value, receive.gradient)
                    assert (send.value, send.gradient) in holds[stage]
                    holds[send.target].add((send.value, send.gradient))
                    queue.popleft(), queues[send.target].popleft()
        assert sum(map(len, queues)) < remaining, "deadlock"


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    depths=st.lists(st.integers(1, 14), min_size=1, max_size=10),
    stages=st.sampled_from([1, 2, 3, 4, "literal"]),
    replicas=st.integers(1, 3),
    budget=st.sampled_from([1, 700, 3072]),
    stage=st.sampled_from([1, 3]),
    training=st.booleans(),
    seed=st.integers(0, 100),
)
def test_every_timetable_does_all_the_work_without_deadlock(
    depths, stages, replicas, budget, stage, training, seed
):
    placement, stages = ("literal", 3) if stages == "literal" else ("ring", stages)
    overrides = [f"parallel.placement={placement}", f"train.micro_batch_tokens={budget}"]
    planner = paper_planner(Layout(replicas, 1, stages), *overrides, stage=stage)
    lengths = paper_lengths(np.random.default_rng(seed), len(depths))
    step, planned = planner.plan_step(np.arange(len(depths)), lengths, np.array(depths)), []
    for replica in range(replicas):
        plan = planner.plan_replica(step, replica, training)
        run_with_blocking_transfers(plan.timetable.programs)
        computes = [op for program in plan.timetable.programs for op in program if isinstance(op, Compute)]
        passes = Counter()
        for op in computes:
            passes[op.segment.micro_batch, op.backward] += len(op.segment.blocks) * (
                op.segment.part == "core"
            )
        for index, batch in enumerate(plan.micro_batches):
            trains = training and (stage == 3 or batch.tiles > 0)
            assert (passes[index, False], passes[index, True]) == (
                4 * batch.rounds,
                4 * min(batch.rounds, 8) * trains,
            )
            assert batch.tokens <= budget or len(batch.members) == 1
            planned += batch.members
    assert sorted(planned) == step.members


def test_activations_in_flight_are_bounded_however_large_the_batch():
    planner = paper_planner(Layout(1, 1, 4))
    step = planner.plan_step(np.arange(96), paper_lengths(np.random.default_rng(0), 96), np.full(96, 9))
    for program in planner.plan_replica(step, 0).timetable.programs:
        kept = np.cumsum(
            [op.segment.cost.kept * (-1) ** op.backward for op in program if isinstance(op, Compute)]
        )
        assert 0 < kept.max() <= planner.budget.kept_bytes < H100.memory_bytes


@pytest.mark.parametrize(
    ("ranks", "tensor", "stages", "message"),
    [
        (8, 3, 1, "8, is not a multiple of 3. Nearest possible: parallel.tensor=2 parallel.pipeline=1"),
        (8, 1, 8, "only 4 blocks. Nearest possible: parallel.tensor=1 parallel.pipeline=4"),
        (64, 64, 1, "only 55 heads. Nearest possible: parallel.tensor=32"),
    ],
)
def test_an_impossible_layout_is_refused_with_the_nearest(ranks, tensor, stages, message):
    with pytest.raises(UserError, match=message):
        choose_layout(ranks, tensor, stages, BackboneConfig(), literal=False)
