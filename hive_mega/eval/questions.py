"""The questions and the plain texts in any file that preprocessing reads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hive_mega.config.options import ReadingOptions
from hive_mega.data.encoding.faults import BadRecord, SkipLimit
from hive_mega.data.encoding.records import ASSISTANT, Document, Message, Record, count_placeholders
from hive_mega.data.reading.input_file import InputFile
from hive_mega.data.reading.inputs import find_inputs
from hive_mega.errors import UserError

FEWEST_SKIPS_TO_STOP = 5


class Question(NamedTuple):
    place: str  # File and row.
    messages: list[Message]
    images: list[Path | bytes]
    expected: str


class Skipped(NamedTuple):
    place: str
    reason: str


@dataclass
class TestSet:
    """All that the inputs give to test on."""

    questions: list[Question] = field(default_factory=list)
    passages: list[tuple[str, Document]] = field(default_factory=list)  # Each with its place.
    unread: list[Skipped] = field(default_factory=list)
    unused_fields: Counter[str] = field(default_factory=Counter)


def read_test_set(files: Sequence[InputFile], limit: int | None = None) -> TestSet:
    tests = TestSet()
    for place, record in (each for file in files for each in file.records()):
        if isinstance(record, BadRecord):
            tests.unread.append(Skipped(place, str(record)))
            continue
        tests.unused_fields.update(record.unused)
        if isinstance(record, Document):
            tests.passages.append((place, record))
        else:
            tests.questions += _questions_in(place, record)
        if limit and len(tests.questions) + len(tests.passages) >= limit:
            del tests.questions[limit - len(tests.passages) :]
            break
    return tests


def read_questions(
    names: Sequence[str | Path], images: Path | None = None
) -> tuple[list[Question], list[Skipped]]:
    options = ReadingOptions.checked(input=names, images=images)
    tests = read_test_set(find_inputs(options, for_testing=True).files)
    return tests.questions, tests.unread


def check_skips(max_skipped: float | None, usable: int, skipped: Sequence[Skipped]) -> None:
    limit = SkipLimit(max_skipped, FEWEST_SKIPS_TO_STOP)
    example = " ({}: {})".format(*skipped[0]) if skipped else ""
    if not usable:
        raise UserError(f"no question can be asked{example}")
    if limit.is_exceeded(len(skipped), total := usable + len(skipped), all_read=True):
        raise limit.refusal(f"{len(skipped)} of {total} questions cannot be asked{example}")


def _questions_in(place: str, record: Record) -> Iterator[Question]:
    """Each reply that would be learned is one, asked after the true replies before it."""
    for turn, (role, text) in enumerate(record.messages):
        if role == ASSISTANT and turn not in record.muted:
            before = record.messages[:turn]
            yield Question(place, before, record.images[: count_placeholders(before)], text)


def shuffle_images(questions: Sequence[Question], seed: int) -> list[Question]:
    """The blind control: every image is replaced by a different one, the same wherever it occurs."""
    images = list(dict.fromkeys(image for question in questions for image in question.images))
    if len(images) < 2:
        raise UserError("shuffling images takes at least two different ones")
    ring = [images[index] for index in np.random.default_rng(seed).permutation(len(images))]
    other = dict(zip(ring, [*ring[1:], ring[0]], strict=True))
    return [question._replace(images=[other[image] for image in question.images]) for question in questions]
