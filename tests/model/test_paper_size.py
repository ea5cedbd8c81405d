"""What tiny models hide, checked at the paper's shapes on the meta device."""

import pytest
import torch

from hive_mega import HiveModel
from hive_mega.config import ModelConfig, load_config
from hive_mega.job.planner import planner_for
from hive_mega.model.weights import LazyTensor
from hive_mega.parallel.buckets import share_collectives
from hive_mega.parallel.shards import shard_of
from hive_mega.parallel.step_weights import GATHER_ORDER, REDUCTION_ORDER
from hive_mega.parallel.zero import GROUP_ELEMENTS, parameter_groups
from hive_mega.planning.hardware import H100
from hive_mega.planning.layout import Layout, check_fp8_shapes

CONFIG = load_config("paper", 3)
BACKBONE = CONFIG.model.backbone
MODEL = HiveModel.on_meta(ModelConfig(backbone=BACKBONE, vision=CONFIG.model.vision))
PARAMETERS, TRAITS = dict(MODEL.named_parameters()), MODEL.traits()


def count(keep):
    return sum(parameter.numel() for name, parameter in PARAMETERS.items() if keep(name, parameter))


def test_parameter_counts():
    assert count(lambda name, each: not name.startswith("vision.") and each.ndim == 2) == 3_564_718_080
    assert count(lambda name, _: name.startswith("vision.encoder.")) == 304_012_288
    stage_1 = load_config("paper", 1).train
    merger = 2 * 4096 + (4096 + 1) * 4096 + (4096 + 1) * 5280
    assert count(lambda name, _: TRAITS[name].trains(stage_1)) == 5 * merger


@pytest.mark.parametrize("tensor", [2, 4, 8])
def test_shards_cover_each_parameter_by_whole_heads_and_suit_fp8(tensor):
    check_fp8_shapes(BACKBONE, tensor)
    for name, parameter in PARAMETERS.items():
        shards = [
            shard_of(tuple(parameter.shape), TRAITS[name].split, rank, tensor) for rank in range(tensor)
        ]
        if name.startswith(("vision.", "adapter")) or "norm" in name:
            assert all(shard.shape == parameter.shape for shard in shards)
            continue
        covered = torch.cat([shard.index for shard in shards]).sort().values
        assert covered.equal(torch.arange(parameter.shape[shards[0].dim]))
        if parameter.ndim == 2:
            assert all(size % 16 == 0 for shard in shards for size in shard.padded_shape)
        if "Wqkv" in name:
            assert {len(shard.index) / 3 / 96 for shard in shards} == {55 // tensor, 55 // tensor + 1}


def test_a_rank_reads_only_about_its_own_piece_when_loading():
    read = []
    for name, parameter in PARAMETERS.items():
        source = LazyTensor(
            tuple(parameter.shape), lambda rows, each=parameter: read.append(each[rows]) or read[-1]
        )
        shard_of(source.shape, TRAITS[name].split, rank=1, ranks=2).read_piece(source, replica=5, replicas=32)
    assert sum(map(torch.numel, read)) < count(lambda *_: True) / 20


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_each_stage_has_bounded_optimizer_groups_that_hold_each_parameter_once(stages):
    placement = planner_for(CONFIG, Layout(1, 1, stages), H100).placement
    homes = {name: placement.stages_of(each.part, each.block) for name, each in TRAITS.items()}
    assert all(homes[name] for name in PARAMETERS)
    for stage in range(stages):
        own = {name: each for name, each in PARAMETERS.items() if stage in homes[name]}
        groups = parameter_groups(own, TRAITS, CONFIG.train, replicas=1)
        assert sorted(name for group in groups for name in group["names"]) == sorted(own)
        sizes = [{name: own[name].numel() for name in group["names"]} for group in groups]
        assert all(sum(list(each.values())[:-1]) < GROUP_ELEMENTS for each in sizes)
        assert all(
            min(each.values()) > 2**19
            for each, group in zip(sizes, groups, strict=True)
            if group["weight_decay"]
        )


def test_a_step_needs_a_few_dozen_collectives_for_hundreds_of_weights():
    groups = parameter_groups(PARAMETERS, TRAITS, CONFIG.train, replicas=64)
    buckets = [
        names
        for group in groups
        for names in share_collectives({name: PARAMETERS[name].numel() for name in group["names"]}, TRAITS)
    ]
    assert sorted(name for names in buckets for name in names) == sorted(PARAMETERS)
    assert len(buckets) < 60 and len(PARAMETERS) > 400
    assert set(GATHER_ORDER) == set(REDUCTION_ORDER) == {"rule", "head", *MODEL.parts()}
