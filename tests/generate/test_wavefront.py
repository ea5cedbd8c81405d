"""Drafting changes how long an answer takes, and nothing else."""

from contextlib import contextmanager
from random import Random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.drafts import forced_drafts
from hive_mega import Decoding, Generator, HiveModel
from hive_mega.generate.engine import Engine
from hive_mega.generate.pacing import Pacing
from hive_mega.generate.passes import Passes
from hive_mega.generate.sampling import pick_tokens
from hive_mega.model.settling import norm_diff
from tests.generate.test_engine import continued, needs_gpu, plain_logits, text_prompt
from tests.model.test_huginn_parity import FOLDER

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def engines(generator, llama):
    return {"huginn": generator.engine, "llama": Generator.from_pretrained(llama.init, device="cpu").engine}


@contextmanager
def any_pacing(seed):
    random = Random(seed)
    with mock.patch.object(Pacing, "choose", lambda *_: (random.choice([1, 3, 8, 8]), random.randint(1, 3))):
        yield


def with_logits(engine, prompts, decoding, stop_ids=()):
    logits = [[] for _ in prompts]
    adjust = lambda place, _, row: logits[place].append(row) or row  # noqa: E731
    grown = dict(engine.continue_all(prompts, decoding, stop_ids, adjust=adjust))
    return [grown[place] for place in range(len(prompts))], [torch.stack(rows) for rows in logits]


@pytest.mark.parametrize("family", ["huginn", "llama"])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_p": 0.9, "seed": 3}])
def test_the_tokens_are_those_that_the_plain_model_picks(engines, prompts, family, sampling):
    engine, decoding = engines[family], Decoding(depth=7, max_new_tokens=10, **sampling)
    states = engine.initial_states(decoding.seed)
    plain = HiveModel.on_meta(engine.model.config)
    plain.load_state_dict(engine.model.state_dict(), assign=True)
    undrafted = continued(engine, prompts[:4], decoding.changed(wavefront=1))
    with any_pacing(0), forced_drafts(0.7, [each.tokens for each in undrafted], prompts):
        answers, logits = with_logits(engine, prompts[:4], decoding)
    assert 0 < sum(each.accepted for each in answers) < sum(each.drafts for each in answers)
    assert answers == undrafted == continued(engine, prompts[:4], decoding)
    for index, (prompt, answer) in enumerate(zip(prompts, answers, strict=False)):
        start = len(prompt.input_ids)
        with torch.no_grad():
            expected = plain_logits(plain, prompt, answer.tokens[:-1], 7, states)[start - 1 :]
        torch.testing.assert_close(logits[index], expected, rtol=0, atol=1e-4)
        places = [(index, start + offset) for offset in range(10)]
        assert pick_tokens(expected, places, decoding).tolist() == answer.tokens


@settings(deadline=None, derandomize=True, max_examples=12)
@given(st.integers(0, 999), st.integers(2, 9), st.integers(2, 9), st.sampled_from([0, 0.6, 1]), st.booleans())
def test_any_drafts_and_pacing_give_plain_decodings_logits(
    generator, prompts, seed, depth, length, acceptance, exits_early
):
    """With answers that stop, and tokens that leave the loop before those ahead of them."""
    engine, some = generator.engine, Random(seed).sample(prompts, 2)
    decoding = Decoding(depth=depth, max_new_tokens=length, temperature=1, seed=seed)
    if exits_early:
        before, after = engine.trajectory(some[0], Decoding(depth=max(2, depth - 3)), last=2)
        decoding = decoding.changed(exit_threshold=norm_diff(after, before).mean().item())
    stop_ids = continued(engine, some, decoding)[0].tokens[-2:-1]
    expected = with_logits(engine, some, decoding.changed(wavefront=1), stop_ids)
    with any_pacing(seed), forced_drafts(acceptance, [each.tokens for each in expected[0]], some):
        actual = with_logits(engine, some, decoding, stop_ids)
    assert actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-4)


@pytest.mark.parametrize(("acceptance", "most"), [(1, 0.3), (0.9, 0.45), (0, 1.05)])
def test_it_widens_while_drafts_hold_and_steps_back_when_they_fail(acceptance, most):
    engine, prompts = Engine(HiveModel.from_pretrained(FOLDER).requires_grad_(False)), [text_prompt([1, 2])]
    decoding = Decoding(depth=16, max_new_tokens=50)

    def blocks_passed(decoding):
        model, calls = engine.model, []
        hooks = [
            block.register_forward_pre_hook(lambda *_: calls.append(1))
            for block in (*model.prelude, *model.core, *model.coda)
        ]
        [answer] = continued(engine, prompts, decoding)
        for hook in hooks:
            hook.remove()
        return len(calls), answer.tokens

    plain, tokens = blocks_passed(decoding.changed(wavefront=1))
    with forced_drafts(acceptance, [tokens], prompts):
        assert blocks_passed(decoding)[0] < most * plain


def test_a_shallow_loop_tries_drafts_too(generator, prompts):
    decoding = Decoding(depth=2, max_new_tokens=12)
    [plain] = continued(generator.engine, prompts[:1], decoding.changed(wavefront=1))
    with forced_drafts(1, [plain.tokens], prompts):
        assert continued(generator.engine, prompts[:1], decoding)[0].accepted == 10


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("family", ["huginn", "llama"])
@pytest.mark.parametrize("exit_threshold", [None, 0.2])
def test_replayed_graphs_give_the_tokens_and_logits_of_ordinary_calls(
    world, llama, prompts, family, exit_threshold
):
    """The answers cross a length at which the history is padded anew."""
    engine = Generator.from_pretrained((world if family == "huginn" else llama).init, precision="fp32").engine
    decoding = Decoding(depth=6, max_new_tokens=130, temperature=1, exit_threshold=exit_threshold)
    with engine.model.core.register_forward_pre_hook(lambda *_: None):
        expected = with_logits(engine, prompts[:3], decoding.changed(wavefront=1))
    spy = mock.patch.object(Passes, "_graph", autospec=True, side_effect=Passes._graph)
    with spy as graph, any_pacing(0), forced_drafts(0.8, [each.tokens for each in expected[0]], prompts):
        actual = with_logits(engine, prompts[:3], decoding)
    assert graph.called and actual[0] == expected[0]
    torch.testing.assert_close(actual[1], expected[1], rtol=0, atol=1e-4)
