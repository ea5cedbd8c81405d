"""Exact-match accuracy of generated answers."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hive_mega.data.encoding.images import read_image
from hive_mega.data.encoding.prompts import check_sight
from hive_mega.data.encoding.sample import StoredSample, stored_prompt
from hive_mega.errors import UserError
from hive_mega.eval.questions import Question, Skipped, check_skips, shuffle_images
from hive_mega.eval.ranks import gather_all, in_windows, own_share
from hive_mega.eval.results import Result, make_result
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.generator import Answer, Generator

log = logging.getLogger(__name__)

SPARE_TOKENS = 4  # For a right answer that is spelled in other tokens, and the token that ends it.


def is_match(answer: str, expected: str) -> bool:
    """Equal but for case, spacing and a closing full stop."""
    said, meant = (text.casefold().strip().removesuffix(".").split() for text in (answer, expected))
    return said == meant


@dataclass
class ExactMatch:
    name: str
    questions: Sequence[Question]
    unread: Sequence[Skipped] = ()  # The rows of the input that gave no question.
    max_skipped: float | None = None
    blind_seed: int | None = None  # Shuffles the images.
    asked: Sequence[Question] = field(default=(), init=False)  # Those that the last model could take.

    def __post_init__(self) -> None:
        check_skips(self.max_skipped, len(self.questions), self.unread)

    def evaluate(self, generator: Generator, sweep: Sequence[Decoding]) -> Iterator[Result]:
        """Under a launcher every rank calls this, and answers its share."""
        prompts, skipped = self._sift(generator)
        questions = self.asked
        if skipped:
            total = len(skipped) + len(questions)
            log.info("skipped %d of %d, the first at %s: %s", len(skipped), total, *skipped[0])
        shown = questions if self.blind_seed is None else shuffle_images(questions, self.blind_seed)
        # An answer that runs past the longest right one is wrong already.
        encode, preamble = generator.tokenizer.encode, generator.tokenizer.preamble
        longest = SPARE_TOKENS + max(len(encode(preamble + each.expected)) for each in questions)
        share = [(prompt, shown[index]) for index, prompt in prompts.items()]
        rows = gather_all(_answer(generator, share, [each.changed(max_new_tokens=longest) for each in sweep]))
        for decoding, answers in zip(sweep, zip(*rows, strict=True), strict=True):
            pairs = list(zip(questions, answers, strict=True))
            correct = sum(is_match(answer.text, question.expected) for question, answer in pairs)
            depths = [answer.depths for answer in answers]
            yield make_result(self.name, "exact_match", correct / len(pairs), decoding, depths) | {
                "correct": correct,
                "skipped": [row._asdict() for row in skipped],
                "answers": [
                    {"place": question.place, "expected": question.expected, "given": answer.text}
                    for question, answer in pairs
                ],
            }

    def _sift(self, generator: Generator) -> tuple[dict[int, StoredSample], list[Skipped]]:
        """Before any is asked, and by their own images, so that the blind control asks the same ones.

        Returns this rank's prompts, by their place in `asked`.
        """
        own = {index: _encode(generator, each) for index, each in own_share(list(enumerate(self.questions)))}
        faults = dict(gather_all([(index, each) for index, each in own.items() if isinstance(each, Skipped)]))
        usable = [index for index in range(len(self.questions)) if index not in faults]
        self.asked, skipped = [self.questions[index] for index in usable], [*self.unread, *faults.values()]
        check_skips(self.max_skipped, len(usable), skipped)
        prompts = enumerate(map(own.get, usable))
        return {place: each for place, each in prompts if isinstance(each, StoredSample)}, skipped


def _encode(generator: Generator, question: Question) -> StoredSample | Skipped:
    """Without its images, since those of a whole test set would not fit the memory."""
    try:
        check_sight(question.images, generator.encoding)
        prompt = stored_prompt(question.messages, question.images, generator.tokenizer, generator.encoding)
    except UserError as error:
        return Skipped(question.place, str(error))
    return prompt._replace(images=[])


def _answer(
    generator: Generator, share: Sequence[tuple[StoredSample, Question]], sweep: Sequence[Decoding]
) -> list[tuple[Answer, ...]]:
    """For each prompt, an answer for each decoding. It shows its question's images, in its own grids."""
    rows: list[tuple[Answer, ...]] = []
    for window in in_windows(share):
        stored = (each._replace(images=[*map(read_image, shown.images)]) for each, shown in window)
        prompts = [each.with_tiles(generator.encoding) for each in stored]
        rows += zip(*(list(generator.answer_all(prompts, decoding)) for decoding in sweep), strict=True)
    return rows
