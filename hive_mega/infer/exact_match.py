"""Exact-match accuracy of generated answers."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from more_itertools import chunked
from tqdm import tqdm

from hive_mega.data.sample import Sample
from hive_mega.errors import UserError
from hive_mega.infer.batching import WINDOW
from hive_mega.infer.decoding import Decoding
from hive_mega.infer.generator import Answer, Generator
from hive_mega.infer.questions import Question, Skipped
from hive_mega.infer.ranks import gather_all, join_ranks
from hive_mega.infer.results import Result, make_result

log = logging.getLogger(__name__)

SPARE_TOKENS = 4  # For a right answer that is spelled in other tokens, and the token that ends it.


class _Answered(NamedTuple):
    number: int  # The question's.
    answers: list[Answer]  # One for each decoding of the sweep.


def is_match(answer: str, expected: str) -> bool:
    """Equal but for case, spacing and a closing full stop."""
    said, meant = (text.casefold().strip().removesuffix(".").split() for text in (answer, expected))
    return said == meant


class ExactMatch:
    """`unread` are the rows of the input that gave no question."""

    def __init__(self, name: str, questions: Sequence[Question], unread: Sequence[Skipped] = ()) -> None:
        self.name, self.questions, self.unread = name, questions, unread
        if not questions:
            raise _nothing_to_ask(unread)

    def evaluate(self, generator: Generator, sweep: Sequence[Decoding]) -> Iterator[Result]:
        """Under a launcher every rank calls this, and answers its share."""
        # An answer that runs past the longest right one is wrong already.
        longest = SPARE_TOKENS + max(
            len(generator.tokenizer.encode(each.expected)) for each in self.questions
        )
        answered, unusable = self._answer_share(
            generator, [each.changed(max_new_tokens=longest) for each in sweep]
        )
        answered, skipped = gather_all(answered), [*self.unread, *gather_all(unusable)]
        if not answered:
            raise _nothing_to_ask(skipped)
        if skipped:
            total = len(skipped) + len(answered)
            log.warning("skipped %d of %d, the first at %s: %s", len(skipped), total, *skipped[0])
        for column, decoding in enumerate(sweep):
            pairs = [(self.questions[number], answers[column]) for number, answers in answered]
            correct = sum(is_match(answer.text, question.expected) for question, answer in pairs)
            depths = [answer.depths for _, answer in pairs]
            yield make_result(self.name, "exact_match", correct / len(pairs), decoding, depths) | {
                "correct": correct,
                "questions": len(pairs),
                "skipped": [row._asdict() for row in skipped],
                "answers": [
                    {"place": question.place, "expected": question.expected, "given": answer.text}
                    for question, answer in pairs
                ],
            }

    def first_prompt(self, generator: Generator) -> Sample:
        skipped: list[Skipped] = []
        for _, prompt in self._encode(range(len(self.questions)), generator, skipped):
            return prompt
        raise _nothing_to_ask(skipped)

    def _encode(
        self, numbers: Iterable[int], generator: Generator, skipped: list[Skipped]
    ) -> Iterator[tuple[int, Sample]]:
        """The questions that cannot be asked are added to `skipped`."""
        for number in numbers:
            question = self.questions[number]
            try:
                yield number, generator.encode(question.messages, question.images)
            except UserError as error:
                skipped.append(Skipped(question.place, str(error)))

    def _answer_share(
        self, generator: Generator, sweep: Sequence[Decoding]
    ) -> tuple[list[_Answered], list[Skipped]]:
        (rank, ranks), questions = join_ranks(), self.questions
        # One stretch for each rank keeps the questions about an image together.
        share = range(rank * len(questions) // ranks, (rank + 1) * len(questions) // ranks)
        answered: list[_Answered] = []
        skipped: list[Skipped] = []
        with tqdm(total=len(share), unit="question", leave=False, disable=True if rank else None) as progress:
            for window in chunked(share, WINDOW):
                prompts = dict(self._encode(window, generator, skipped))
                columns = [list(generator.answer_all(prompts.values(), decoding)) for decoding in sweep]
                answered += (_Answered(number, row) for number, *row in zip(prompts, *columns, strict=True))
                progress.update(len(window))
        return answered, skipped


def _nothing_to_ask(skipped: Sequence[Skipped]) -> UserError:
    return UserError("no question can be asked" + (": {}: {}".format(*skipped[0]) if skipped else ""))
