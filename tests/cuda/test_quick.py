"""What `make test` runs on the null GPU. test_long.py has the rest."""

import pytest
import torch
from more_itertools import consume

from hive_mega import Decoding, Generator, Rule, register
from hive_mega.config import BackboneConfig, ModelConfig
from hive_mega.errors import UserError
from hive_mega.generate.loading import load_model
from hive_mega.kernels.attention import packed_attention
from hive_mega.kernels.linear import Projection
from hive_mega.kernels.replay import Replayed
from hive_mega.model.fresh import fresh_weights
from null_gpu import journal
from null_gpu.journal import SYNCHRONISATIONS, Call
from tests.cuda.checks import check_at_paper_size, check_layout
from tests.cuda.watching import assert_collectives_match, count


def plant_faults():
    x = torch.empty(37, 3, 96, dtype=torch.bfloat16, device="cuda")
    fp8, one = x.flatten(1).to(torch.float8_e4m3fn), torch.ones((), device="cuda")
    weight = torch.empty(288, 32, dtype=fp8.dtype, device="cuda")
    faults = {
        "row-major operand": lambda: torch._scaled_mm(fp8, weight, one, one, out_dtype=x.dtype),
        "unaligned sum": lambda: torch._scaled_mm(fp8[:, :40], fp8[:32, :40].T, one, one, out_dtype=x.dtype),
        "int64 bounds": lambda: packed_attention(x, x, x, torch.tensor([0, 37], device="cuda"), 64),
        "bounds on the host": lambda: packed_attention(x, x, x, torch.tensor([0, 37], dtype=torch.int32), 64),
        "operand on the host": lambda: x + torch.ones(96),
        "more than the card": lambda: torch.empty(80 * 2**30, dtype=torch.uint8, device="cuda"),
    }
    for fault in faults.values():
        with pytest.raises((RuntimeError, ValueError)):
            fault()
    first = journal.position()
    x.sum().item()
    return count(journal.entries_since(first), SYNCHRONISATIONS)


def test_the_null_gpu_catches_planted_faults_and_sees_a_wait(on_null_gpu):
    assert on_null_gpu(plant_faults) == [1]


def load_unaligned_layers():
    @register
    class Narrow(Rule):
        def __init__(self, width):
            super().__init__()
            self.gate = Projection(width, 1)

        def forward(self, state, proposal):
            return proposal + self.gate(state)

    for mlp_width, rule, layer in ((100, None, "mlp.fc is 200 x 32"), (64, "Narrow", "rule.gate is 1 x 32")):
        backbone = BackboneConfig(width=32, heads=2, mlp_width=mlp_width, vocab_size=64)
        config = ModelConfig(backbone=backbone, vision=None, rule=rule)
        weights = fresh_weights(config, 1, 0, torch.device("cpu"))
        load_model(config, weights, "bf16")
        with pytest.raises(UserError, match=f"FP8 needs multiples of 16, but .*{layer}"):
            load_model(config, weights, "fp8")


def test_widths_that_fp8_cannot_multiply_are_refused_in_generation_and_in_a_rule(on_null_gpu):
    on_null_gpu(load_unaligned_layers)


def decode_with_graphs(folder):
    """What the last token of an answer asks of the GPU. A wait inside a graph is refused."""
    generator = Generator.from_pretrained(folder)
    tokens = generator.engine.continue_all([generator.encode("red")], Decoding(max_new_tokens=5, wavefront=1))
    consume(tokens, 4)
    first = journal.position()
    next(tokens)
    entries = journal.entries_since(first)
    waiting = Replayed(lambda: torch.ones(1, device="cuda").item(), generator.engine.device)
    waiting()
    with pytest.raises(RuntimeError):
        waiting()
    return [count(entries, calls) for calls in ({Call.GRAPH}, {Call.PRODUCT}, SYNCHRONISATIONS)]


def test_a_decoded_token_is_one_graph_an_iteration_and_one_wait(on_null_gpu, world):
    assert on_null_gpu(decode_with_graphs, world.init) == [[1 + 32 + 1, 1, 1]]


@pytest.mark.parametrize(
    "change",
    [{"device": 0}, {"size": 8}, {"call": Call.ALL_GATHER}, {"handle": 2}],
    ids=["wrong GPU", "other size", "other collective", "other communicator"],
)
def test_collectives_that_do_not_match_are_noticed(change):
    first, second = (
        journal.Entry(Call.ALL_REDUCE, device=r, handle=1, size=4, rank=r, ranks=2) for r in (0, 1)
    )
    assert_collectives_match([[first], [second]])
    with pytest.raises(AssertionError):
        assert_collectives_match([[first], [second._replace(**change)]])


def test_one_of_64_ranks_trains_the_papers_model_in_compiled_fp8(on_null_gpu, paper):
    check_at_paper_size(on_null_gpu, paper[3].changed("precision=fp8"), gpus=64)


def test_replicas_of_a_ring_agree_on_their_collectives(on_null_gpu, world, tmp_path):
    check_layout(on_null_gpu, world, tmp_path, 4, {"parallel.pipeline": 2, "precision": "bf16"})
