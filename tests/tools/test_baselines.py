"""The benchmarks' baselines really train: each takes the step that plain torch takes."""

import numpy as np
import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param

from benchmarks.baseline import BASELINES, BaselineTrainer, check_comparable, group_by_length
from hive_mega import HiveModel
from hive_mega.cluster.launcher import Launch
from hive_mega.config import Request
from hive_mega.errors import UserError
from hive_mega.job.preparation import prepare_job
from hive_mega.parallel.topology import connect
from hive_mega.planning.depths import draw_depths
from tests.support.plain_hive import PlainHive
from tests.support.ranks import run_ranks
from tests.support.world import read_arrays

DEPTH, RANKS, WEIGHT = 10, 2, "core.1.mlp.fc.weight"


def test_lora_is_not_compared_with_baselines_that_train_in_full(world):
    with_lora = world.config(3, {"train.lora_rank": 2})
    check_comparable(with_lora, [])
    with pytest.raises(UserError, match="the baselines have no LoRA"):
        check_comparable(with_lora, ["zero1"])


def job_of(world):
    overrides = world.overrides({"run.dir": world.folder / "unused"})
    return prepare_job(Request.parse("tiny", 3, overrides=overrides), RANKS)


def check_step(world, name):
    job, launch = job_of(world), Launch.from_environment()
    shares = (
        np.flatnonzero(job.corpus.lengths(np.arange(len(job.corpus))).tiles)[:4].reshape(RANKS, 2).tolist()
    )
    HiveModel.draw_state = lambda self, tokens: torch.zeros(*tokens, 80)
    plain, losses = PlainHive(world.model, read_arrays(world.init)), []
    for samples in ([job.corpus[index] for index in ids] for ids in shares):
        total = sum(plain.summed_loss(each, DEPTH, torch.zeros(len(each.input_ids), 80)) for each in samples)
        losses.append(total / sum(int(each.supervised.sum()) for each in samples))
    sum(losses).backward()
    with connect(launch, job.layout) as topology:
        trainer = BaselineTrainer(job, BASELINES[name], topology)
        trainer.use_rows(2)
        loss = trainer.micro_step(trainer.pad([job.corpus[index] for index in shares[launch.rank]]), DEPTH)
        stepped = safe_get_full_fp32_param(trainer.engine.module.model.get_parameter(WEIGHT))
    assert loss.item() == pytest.approx(losses[launch.rank].item(), rel=1e-4)
    # Adam's first step is against the sign of both ranks' gradient.
    moved, gradient = stepped - plain.weights[WEIGHT], plain.weights[WEIGHT].grad
    assert (moved.sign() == -gradient.sign()).float().mean() > 0.99


@pytest.mark.parametrize("name", BASELINES)
def test_a_baseline_computes_the_plain_loss_and_follows_its_gradient(world, name):
    run_ranks(RANKS, check_step, world, name)


def test_the_baselines_get_our_samples_and_our_total_depth(world):
    job, steps = job_of(world), range(1, 6)
    ids = np.concatenate([job.corpus.order(0).batch(step, 4) for step in steps])
    ours = job.corpus.lengths(ids).tokens @ np.concatenate([draw_depths(job.config, step) for step in steps])
    groups = group_by_length(job, steps, size=4)
    assert sorted(np.concatenate([group.ids for group in groups])) == sorted(ids)
    assert sum(job.corpus.lengths(each.ids).tokens.sum() * each.depth for each in groups) == pytest.approx(
        ours, rel=0.01
    )
