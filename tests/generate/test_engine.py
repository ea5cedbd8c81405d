"""The cached, batched and adaptive paths against Huginn's own numbers and the plain model."""

import itertools

import numpy as np
import pytest
import torch

from hive_mega import Decoding, Generator, HiveModel
from hive_mega.config import BackboneConfig
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.generate.batch import Batch
from hive_mega.generate.engine import Engine
from hive_mega.generate.kv_cache import bytes_per_token
from hive_mega.generate.sampling import pick_tokens
from hive_mega.model.settling import norm_diff
from tests.model.test_huginn_parity import EXPECTED, FOLDER
from tests.support.decoding import passed_singly
from tests.support.plain_hive import PlainHive
from tests.support.world import read_arrays

pytestmark = pytest.mark.usefixtures("one_thread")

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def text_prompt(ids):
    return Sample(np.asarray(ids), np.zeros(len(ids), bool), np.empty(0, np.uint8))


def plain_logits(model, prompt, more, depth, states):
    ids = torch.tensor([[*prompt.input_ids, *more]])
    return model(ids, depth, states[None, : ids.shape[1]], torch.from_numpy(prompt.tiles)).logits[0]


def cached_logits(engine, prompts, more, depth, threshold=None, states=None):
    """Of every token of each prompt, and of `more` after it."""
    states = engine.initial_states(0) if states is None else states
    batch = Batch(engine.model, prompts, states, depth, [len(more)] * len(prompts))
    rows = batch.prefill(depth, threshold).hidden.split(batch.lengths)
    for hidden in passed_singly(batch, more, [depth] * len(more), threshold):
        rows = [torch.cat([row, new[None]]) for row, new in zip(rows, hidden, strict=True)]
    return [engine.model.scorer.logits(row).cpu() for row in rows]


def continued(engine, prompts, decoding):
    return [grown for _, grown in sorted(dict(engine.continue_all(prompts, decoding)).items())]


@pytest.fixture(scope="module")
def huginn():
    return HiveModel.from_pretrained(FOLDER).requires_grad_(False)


@pytest.fixture(scope="module")
def uneven_threshold(generator, prompts):
    """One that the prompts cross at different depths."""
    states = [generator.engine.trajectory(prompt, Decoding(depth=6)) for prompt in prompts]
    return float(np.mean([norm_diff(each[-1], each[-2]).mean() for each in states]))


@pytest.mark.parametrize("prompt_tokens", [1, 8])
def test_latest_m4_cache_gives_huginns_logits(huginn, prompt_tokens):
    ids, depths = EXPECTED["input_ids"][0].tolist(), EXPECTED["cached.exit_depths"].tolist()
    prompt = text_prompt(ids[:prompt_tokens])
    batch = Batch(huginn, [prompt], EXPECTED["initial_state"][0], max(depths), [len(ids) - prompt_tokens])
    hidden = [batch.prefill(depths[0]).hidden]
    hidden += passed_singly(batch, ids[prompt_tokens:], depths[prompt_tokens:])
    logits = huginn.vocabulary.logits(torch.cat(hidden))
    torch.testing.assert_close(logits, EXPECTED["cached.logits"], rtol=0, atol=1e-4)


@pytest.mark.parametrize("row", [0, 1])
def test_norm_diff_and_the_exit_it_gives_are_huginns(huginn, row):
    batch = Batch(huginn, [text_prompt(EXPECTED["input_ids"][row])], EXPECTED["initial_state"][row], 32)
    states = []
    batch.prefill(32, watch=lambda state: states.append(state.clone()))
    expected = EXPECTED["norm_diff"][:, row]
    actual = norm_diff(torch.stack(states[1:]), torch.stack(states[:-1]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)
    for threshold in (0.03, 0.2):
        first_below = next(i for i, change in enumerate(expected.mean(-1), 1) if change < threshold)
        assert batch.prefill(32, threshold).depths == [first_below]


@pytest.mark.parametrize("depth", [1, 2, 3, 4, 9])
def test_cached_and_batched_equals_uncached_and_alone(generator, plain, prompts, depth):
    more, states = [17, 300, 41], generator.engine.initial_states(0)
    for prompt, logits in zip(prompts, cached_logits(generator.engine, prompts, more, depth), strict=True):
        torch.testing.assert_close(
            logits, plain_logits(plain, prompt, more, depth, states), rtol=0, atol=1e-4
        )


@pytest.fixture(scope="module")
def grouped(llama):
    return Generator.from_pretrained(llama.init, device="cpu")


def test_the_cache_of_grouped_heads_gives_the_plain_models_logits(llama, grouped, prompts):
    more, states, plain = [17, 300], grouped.engine.initial_states(0), HiveModel.from_pretrained(llama.init)
    for prompt, logits in zip(prompts, cached_logits(grouped.engine, prompts, more, 5), strict=True):
        torch.testing.assert_close(logits, plain_logits(plain, prompt, more, 5, states), rtol=0, atol=1e-4)


def test_each_prompt_leaves_at_its_own_depth_with_the_plain_models_logits(
    generator, plain, prompts, uneven_threshold
):
    states = generator.engine.initial_states(0)
    batch = Batch(generator.engine.model, prompts, states, 12)
    hidden, depths = batch.prefill(12, uneven_threshold)
    assert len(set(depths)) > 1
    for prompt, rows, depth in zip(prompts, hidden.split(batch.lengths), depths, strict=True):
        expected = plain_logits(plain, prompt, [], depth, states)
        torch.testing.assert_close(plain.vocabulary.logits(rows), expected, rtol=0, atol=1e-4)


def test_prompts_that_share_an_image_may_leave_at_different_depths(generator, plain, prompts):
    pair, states = prompts[-2:], generator.engine.initial_states(0)
    changes = [
        norm_diff(*generator.engine.trajectory(p, Decoding(depth=6), last=2).flip(0)).mean() for p in pair
    ]
    threshold = float(np.mean(changes))
    assert sorted(Batch(plain, pair, states, 12).prefill(12, threshold).depths) == [6, 7]
    for prompt, logits in zip(
        pair, cached_logits(generator.engine, pair, [5, 6], 12, threshold), strict=True
    ):
        [alone] = cached_logits(generator.engine, [prompt], [5, 6], 12, threshold)
        torch.testing.assert_close(logits, alone, rtol=0, atol=1e-4)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 2.0, "top_p": 0.9, "seed": 3}])
def test_a_sequence_gets_in_a_batch_what_it_gets_alone(generator, prompts, uneven_threshold, sampling):
    decoding = Decoding(depth=12, exit_threshold=uneven_threshold, max_new_tokens=5, **sampling)
    together = continued(generator.engine, prompts, decoding)
    assert together == [
        dict(generator.engine.continue_all([prompt], decoding, indices=[index]))[0]
        for index, prompt in enumerate(prompts)
    ]
    assert len({depth for each in together for depth in each.depths}) > 1


def test_no_sequence_with_an_image_leaves_before_its_last_cue(generator, prompts):
    decoding = Decoding(depth=12, exit_threshold=100, max_new_tokens=2)
    text_only, with_image = continued(generator.engine, prompts[:2], decoding)
    assert (text_only.depths, with_image.depths) == ([1, 1], [4, 4])


def rows_through_the_core(engine, prompts, decoding, stop_ids=()):
    rows = []
    with engine.model.core[0].register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0]))):
        grown = dict(engine.continue_all(prompts, decoding, stop_ids))
    return sum(rows), [grown[index] for index in range(len(prompts))]


def test_a_sequence_that_has_left_or_ended_costs_nothing(generator, prompts, uneven_threshold):
    unlike, decoding = (
        [prompts[i] for i in (0, 1, 3)],
        Decoding(depth=12, exit_threshold=uneven_threshold, max_new_tokens=4, wavefront=1),
    )
    stop = continued(generator.engine, unlike, decoding)[0].tokens[:1]
    rows, grown = rows_through_the_core(generator.engine, unlike, decoding, stop)
    assert len({len(each.tokens) for each in grown}) > 1
    pairs = zip(unlike, grown, strict=True)
    assert rows == sum(
        len(prompt.input_ids) * each.depths[0] + sum(each.depths[1:]) for prompt, each in pairs
    )


def test_a_shared_image_is_computed_once(generator, prompts):
    first, second = (prompt.input_ids for prompt in prompts[-2:])
    shared = np.flatnonzero(first != second[: len(first)])[0]
    assert generator.tokenizer.special.image_end in first[:shared]
    rows, _ = rows_through_the_core(generator.engine, prompts[-2:], Decoding(depth=1, max_new_tokens=1))
    assert rows == len(first) + len(second) - shared


def test_likelihood_is_the_independent_models(world, generator, questions):
    samples = [generator.encode(each.messages, each.images, reply=each.expected) for each in questions[:4]]
    reference, states = PlainHive(world.model, read_arrays(world.init)), generator.engine.initial_states(0)
    for sample, found in zip(samples, generator.engine.likelihoods(samples, Decoding(depth=5)), strict=True):
        loss = reference.summed_loss(sample, 5, states[: len(sample.input_ids)])
        assert found.log_probability == pytest.approx(-loss.item(), rel=1e-5)


def test_batches_fit_the_memory_given(generator, prompts, monkeypatch):
    assert bytes_per_token(BackboneConfig(), 32, torch.bfloat16) == 2_787_840
    decoding, caches = Decoding(depth=4, max_new_tokens=3), []
    expected, prefill = continued(generator.engine, prompts, decoding), Batch.prefill

    def measured_prefill(batch, *arguments):
        caches.append(sum(each.nbytes for each in batch.cache.prelude + batch.cache.core + batch.cache.coda))
        return prefill(batch, *arguments)

    monkeypatch.setattr(Batch, "prefill", measured_prefill)
    assert continued(Engine(generator.engine.model, memory=1_600_000), prompts, decoding) == expected
    assert max(caches) <= 1_600_000 < sum(caches)
    with pytest.raises(UserError, match="lower the depth"):
        continued(Engine(generator.engine.model, memory=1000), prompts, decoding)


def test_an_answer_ends_at_the_context(huginn):
    engine, decoding = Engine(huginn), Decoding(depth=1)
    full, nearly = continued(engine, [text_prompt([1] * 64), text_prompt([2] * 62)], decoding)
    assert (len(full.tokens), len(nearly.tokens), nearly.ended_by) == (1, 3, "length")
    with pytest.raises(UserError, match="65 tokens; the limit is 64"):
        continued(engine, [text_prompt([1] * 65)], decoding)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1e-30}, [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(settings, shares):
    logits, decoding = torch.tensor([[0.1, 0.4, 0.2, 0.3]]).log(), Decoding(**settings)
    places = list(itertools.product(range(200), range(100)))
    tokens = pick_tokens(logits.expand(len(places), -1), places, decoding)
    assert (tokens.bincount(minlength=4) / len(places)).tolist() == pytest.approx(shares, abs=0.011)


def test_fp8_runs_at_a_fixed_depth_only(world, generator, prompts):
    fp8 = Generator.from_pretrained(world.init, precision="fp8", device="cpu").engine
    [actual], [exact] = (cached_logits(each, prompts[1:2], [7], 2) for each in (fp8, generator.engine))
    assert torch.cosine_similarity(actual, exact).min() > 0.98
    with pytest.raises(UserError, match="FP8"):
        continued(fp8, prompts, Decoding(exit_threshold=0.03))
    with pytest.raises(UserError, match="FP8"):
        fp8.trajectory(prompts[0], Decoding())


def assert_close_to_fp32(engine, generator, prompts, more):
    states = generator.engine.initial_states(0)
    actual = cached_logits(engine, prompts, more, 3, states=states.to(engine.model.vocabulary.weight))
    for logits, exact in zip(actual, cached_logits(generator.engine, prompts, more, 3), strict=True):
        assert torch.cosine_similarity(logits, exact).min() > 0.998


def test_bf16_is_close_to_fp32(world, generator, prompts):
    engine = Generator.from_pretrained(world.init, precision="bf16", device="cpu").engine
    assert_close_to_fp32(engine, generator, prompts, [7, 8])


def test_compiled_decoding_computes_the_same_and_compiles_once(world, generator, prompts):
    engine = Generator.from_pretrained(world.init, device="cpu", compiled=True).engine
    [expected] = cached_logits(generator.engine, prompts[1:2], [7, 8, 9], 3)
    batch = Batch(engine.model, prompts[1:2], engine.initial_states(0), 3, [3])
    with torch.compiler.set_stance("force_eager"):
        batch.prefill(3)
    passed = passed_singly(batch, [7, 8, 9], [3] * 3)
    hidden = [next(passed)]
    with torch.compiler.set_stance("fail_on_recompile"):
        hidden += passed
    torch.testing.assert_close(
        torch.cat([*map(engine.model.scorer.logits, hidden)]), expected[-3:], rtol=0, atol=1e-4
    )


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_computes_the_same(world, generator, prompts, compiled):
    engine = Generator.from_pretrained(world.init, compiled=compiled).engine
    assert engine.device.type == "cuda"
    for some in (prompts, prompts[1:2]):
        assert_close_to_fp32(engine, generator, some, [7, 8])
    [with_image] = continued(engine, prompts[1:2], Decoding(exit_threshold=100, max_new_tokens=2))
    assert with_image.depths == [4, 4]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_gpu_computes_the_same_with_grouped_heads(llama, grouped, prompts, compiled):
    engine = Generator.from_pretrained(llama.init, compiled=compiled).engine
    for some in (prompts, prompts[1:2]):
        assert_close_to_fp32(engine, grouped, some, [7, 8])
