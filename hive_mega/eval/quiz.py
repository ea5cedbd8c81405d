"""Scores on the user's own questions: of generated answers, and the loss of those on file."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

from hive_mega.data.encoding.images import read_image
from hive_mega.data.encoding.prompts import check_sight
from hive_mega.data.encoding.sample import StoredSample, check_length, stored_prompt
from hive_mega.errors import UserError
from hive_mega.eval.metrics import METRICS
from hive_mega.eval.questions import Question, Skipped, check_skips, shuffle_images
from hive_mega.eval.ranks import gather_all, in_windows, own_share
from hive_mega.eval.results import LOSS, Result, make_result
from hive_mega.eval.summary import summarised
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.engine import Likelihood
from hive_mega.generate.generator import Answer, Generator

log = logging.getLogger(__name__)

SPARE_TOKENS = 4  # For a right answer that is spelled in other tokens, and the token that ends it.
WORDY_TOKENS = 32  # For one that only a lenient metric accepts.


class _Encoded(NamedTuple):
    """Without its images, since those of a whole test set would not fit the memory."""

    prompt: StoredSample
    answered: StoredSample | None


@dataclass
class Quiz:
    name: str
    questions: Sequence[Question]
    unread: Sequence[Skipped] = ()  # The rows of the input that gave no question.
    max_skipped: float | None = None
    blind_seed: int | None = None  # Shuffles the images.
    metrics: Sequence[str] = ("exact_match",)
    asked: Sequence[Question] = field(default=(), init=False)  # Those that the last model could take,
    shown: Sequence[Question] = field(default=(), init=False)  # and with the images that it saw.

    def __post_init__(self) -> None:
        check_skips(self.max_skipped, len(self.questions), self.unread)

    def evaluate(self, generator: Generator, sweep: Sequence[Decoding]) -> Iterator[Result]:
        """Under a launcher every rank calls this, and answers its share."""
        encoded, skipped = self._sift(generator)
        if skipped:
            total = len(skipped) + len(self.asked)
            log.info("skipped %d of %d, the first at %s: %s", len(skipped), total, *skipped[0])
        self.shown = self.asked if self.blind_seed is None else shuffle_images(self.asked, self.blind_seed)
        limit = self._longest_answer(generator)
        replies = self._replies(generator, encoded, [each.changed(max_new_tokens=limit) for each in sweep])
        by_decoding = [*zip(*gather_all(replies), strict=True)]
        units: dict[Any, int] = {}
        images = {each.place: tuple(each.images) for each in self.asked}  # All of its conversation's.
        entries = [
            {
                "place": each.place,
                "question": each.text,
                "expected": each.expected,
                "unit": units.setdefault(images[each.place] or each.place, len(units)),
                **({"fields": each.fields} if each.fields else {}),
            }
            for each in self.asked
        ]
        for metric in self.metrics:
            for decoding, found in zip(sweep, by_decoding, strict=True):
                marks = [
                    _marked(metric, question, *reply)
                    for question, reply in zip(self.asked, found, strict=True)
                ]
                depths = [[loss.depth] if metric == LOSS else answer.depths for answer, loss in found]
                result = make_result(self.name, metric, None, decoding, depths)
                answers = [entry | mark for entry, mark in zip(entries, marks, strict=True)]
                yield result | summarised(metric, answers) | {"skipped": [row._asdict() for row in skipped]}

    def _longest_answer(self, generator: Generator) -> int:
        """Past this an answer is wrong already."""
        encode, preamble = generator.tokenizer.encode, generator.tokenizer.preamble
        longest = max(len(encode(preamble + text)) for each in self.asked for text in each.accepted)
        is_strict = {*self.metrics} <= {"exact_match", LOSS}
        return longest + (SPARE_TOKENS if is_strict else max(longest, WORDY_TOKENS))

    def _sift(self, generator: Generator) -> tuple[dict[int, _Encoded], list[Skipped]]:
        """Before any is asked, and by their own images, so that the blind control asks the same ones.

        Returns this rank's share, by their place in `asked`.
        """
        share = own_share(list(enumerate(self.questions)))
        own = {index: _encode(generator, each, LOSS in self.metrics) for index, each in share}
        faults = dict(gather_all([(index, each) for index, each in own.items() if isinstance(each, Skipped)]))
        usable = [index for index in range(len(self.questions)) if index not in faults]
        self.asked, skipped = [self.questions[index] for index in usable], [*self.unread, *faults.values()]
        check_skips(self.max_skipped, len(usable), skipped)
        encoded = enumerate(map(own.get, usable))
        return {place: each for place, each in encoded if isinstance(each, _Encoded)}, skipped

    def _replies(
        self, generator: Generator, encoded: dict[int, _Encoded], sweep: Sequence[Decoding]
    ) -> list[Any]:
        """For each question and decoding, an answer and a likelihood, or None if no metric needs one."""
        rows: list[Any] = []
        generates = not METRICS.keys().isdisjoint(self.metrics)
        for window in in_windows([*encoded.items()]):
            prompts, answered = [], []
            for place, each in window:  # It shows these images in the grids of the question's own.
                images = [*map(read_image, self.shown[place].images)]
                if generates:
                    prompts.append(each.prompt._replace(images=images).with_tiles(generator.encoding))
                if each.answered:
                    answered.append(each.answered._replace(images=images).with_tiles(generator.encoding))
            by_decoding = (
                [
                    *zip_longest(
                        generator.answer_all(prompts, each), generator.engine.likelihoods(answered, each)
                    )
                ]
                for each in sweep
            )
            rows += zip(*by_decoding, strict=True)
        return rows


def _encode(generator: Generator, question: Question, with_answer: bool) -> _Encoded | Skipped:
    def encoded(reply: str | None) -> StoredSample:
        stored = stored_prompt(
            question.messages, question.images, generator.tokenizer, generator.encoding, reply
        )
        check_length(stored.tokens, generator.encoding)
        return stored._replace(images=[])

    try:
        check_sight(question.images, generator.encoding)
        return _Encoded(encoded(None), encoded(question.expected) if with_answer else None)
    except UserError as error:
        return Skipped(question.place, str(error))


def _marked(metric: str, question: Question, answer: Answer, loss: Likelihood) -> dict[str, Any]:
    if metric == LOSS:
        return {"score": loss.mean_loss, "tokens": loss.tokens}
    scores = (METRICS[metric](answer.text, each, question.text) for each in question.accepted)
    return {"given": answer.text, "score": max(scores)}
