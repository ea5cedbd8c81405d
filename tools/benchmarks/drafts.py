"""Wavefront decoding beside plain decoding: with forced drafts, or a trained model's own."""

import argparse
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from random import Random
from typing import Any
from unittest import mock

from more_itertools import consume, take
from torch import Tensor

from benchmarks.decode import add_model_arguments, device_name, random_model, random_prompt
from benchmarks.train import with_spread
from hive_mega import Decoding, Generator
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.eval.questions import read_questions
from hive_mega.generate.batch import Batch
from hive_mega.generate.engine import Engine
from hive_mega.generate.passes import Token
from hive_mega.generate.wavefront import Pick, Wavefront
from hive_mega.paths import local_path

WARM_UP_TOKENS = 24
TURN_TOKENS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add = parser.add_argument
    parser.set_defaults(depth=None)
    add("--tokens", type=int, default=100, help="of an answer, after its first")
    add("--rounds", type=int, default=3)
    add = parser.add_argument_group("random weights").add_argument
    add("--acceptances", type=float, nargs="+", default=[0.9, 0.0], help="these are forced")
    add("--prompt-tokens", type=int, default=400)
    add("--sequences", type=int, default=1, help="how many are decoded at once")
    add = parser.add_argument_group("a trained model").add_argument
    add("--model")
    add("--input", nargs="+", type=local_path, help="held-out questions, which it answers one at a time")
    add("--limit", type=int, default=20)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if bool(arguments.model) != bool(arguments.input):
        raise UserError("--model and --input go together")
    if min(arguments.tokens, arguments.rounds, arguments.sequences, arguments.prompt_tokens) < 1:
        raise UserError("--tokens, --rounds, --sequences and --prompt-tokens must be at least 1")
    decoding = Decoding.checked(depth=arguments.depth, max_new_tokens=arguments.tokens + 1)
    return {"device": device_name(), **(_trained if arguments.model else _forced)(arguments, decoding)}


def _forced(arguments: argparse.Namespace, decoding: Decoding) -> dict[str, Any]:
    engine = Engine(random_model(arguments.size, arguments.precision, arguments.compile))
    prompts = [random_prompt(engine, arguments.prompt_tokens, seed) for seed in range(arguments.sequences)]
    answers = [random_prompt(engine, decoding.max_new_tokens).input_ids.tolist()] * len(prompts)

    def started(acceptance: float | None, decoding: Decoding, seed: int = 0) -> Iterator[object]:
        with forced_drafts(acceptance or 0, answers, prompts, force_all=True, seed=seed):
            tokens = engine.continue_all(
                prompts, decoding.changed(wavefront=1 if acceptance is None else None)
            )
            if len(dict(take(len(prompts), tokens))) < len(prompts):
                raise UserError("so many --sequences do not fit in one batch")
        return tokens

    consume(started(1, decoding.changed(max_new_tokens=WARM_UP_TOKENS)))
    rounds = []
    for seed in range(arguments.rounds):
        sides = [started(acceptance, decoding, seed) for acceptance in (None, *arguments.acceptances)]
        # In turns, since a shared machine's speed changes from one second to the next.
        turns = [
            [_seconds(side, TURN_TOKENS * len(prompts)) for side in sides]
            for _ in range(0, arguments.tokens + 1, TURN_TOKENS)
        ]
        rounds.append([*map(sum, zip(*turns, strict=True))])
    by_side = [*zip(*rounds, strict=True)]
    figures = {"plain": _figures(by_side[0], arguments.tokens)}
    for acceptance, seconds in zip(arguments.acceptances, by_side[1:], strict=True):
        figures[f"forced_to_{acceptance:.0%}"] = _figures(seconds, arguments.tokens, by_side[0])
    return {"width": engine.backbone.width, **figures}


def _trained(arguments: argparse.Namespace, decoding: Decoding) -> dict[str, Any]:
    """The prompts' own passes are not timed."""
    generator = Generator.from_pretrained(
        arguments.model, precision=arguments.precision, compiled=arguments.compile
    )
    questions = read_questions(arguments.input)[0][: arguments.limit]
    prompts = [generator.encode(each.messages, each.images) for each in questions]

    def timed(prompt: Sample, wavefront: int | None) -> tuple[float, Any]:
        stop_ids = generator.tokenizer.stop_ids
        tokens = generator.engine.continue_all([prompt], decoding.changed(wavefront=wavefront), stop_ids)
        _, answer = next(tokens)
        return _seconds(tokens, None), answer

    timed(prompts[0], None)
    rounds = [
        [[timed(each, width) for width in (1, None)] for each in prompts] for _ in range(arguments.rounds)
    ]
    plain, drafted = ([sum(pair[side][0] for pair in round) for round in rounds] for side in (0, 1))
    answers = [answer for _, (_, answer) in rounds[0]]
    tokens, drafts = sum(len(each.tokens) - 1 for each in answers), sum(each.drafts for each in answers)
    if not tokens:
        raise UserError("each answer has only one token, so there is nothing to draft")
    return {
        "tokens": tokens,
        "equal_answers": sum(first == second for (_, first), (_, second) in rounds[0]) / len(answers),
        "drafted_share": drafts / tokens,
        "acceptance": sum(each.accepted for each in answers) / max(drafts, 1),
        "plain": _figures(plain, tokens),
        "wavefront": _figures(drafted, tokens, plain),
    }


def _seconds(tokens: Iterator[object], count: int | None) -> float:
    start = time.perf_counter()
    consume(tokens, count)
    return time.perf_counter() - start


def _figures(seconds: Sequence[float], tokens: int, plain: Sequence[float] = ()) -> dict[str, float]:
    figures = with_spread("ms_per_token", [1e3 * each / tokens for each in seconds])
    ratios = [theirs / ours for theirs, ours in zip(plain, seconds, strict=False)]
    return figures | (with_spread("speedup", ratios) if ratios else {})


@contextmanager
def forced_drafts(
    acceptance: float,
    answers: Sequence[list[int]],
    prompts: Sequence[Sample],
    force_all: bool = False,
    seed: int = 0,
) -> Iterator[None]:
    """Each draft is computed and then replaced: by the answer's token at this share of its places, at random.

    With `force_all` the final tokens are the answers' too.
    """
    random, scripts = Random(seed), {}
    for prompt, answer in zip(prompts, answers, strict=False):
        right = random.sample(range(1, len(answer)), round(acceptance * (len(answer) - 1)))
        scripts[id(prompt)] = answer, set(right)

    def wavefront(batch: Batch, decoding: Decoding, pick: Pick, *others: Any) -> Wavefront:
        def successor(token: Token, is_final: bool) -> int:
            answer, right = scripts[id(batch.prompts[token.sequence])]
            place = min(token.position + 1 - batch.lengths[token.sequence], len(answer) - 1)
            return answer[place] if is_final or place in right else abs(answer[place] - 1)

        def forced(tokens: Sequence[Token], hidden: Tensor, final: int) -> list[int]:
            picked = pick(tokens, hidden, final)[:final]
            finals = [successor(token, True) for token in tokens[:final]] if force_all else picked
            return finals + [successor(token, False) for token in tokens[final:]]

        return Wavefront(batch, decoding, forced, *others)

    with mock.patch("hive_mega.generate.engine.Wavefront", wavefront):
        yield
