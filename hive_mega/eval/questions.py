"""The questions and the plain texts in any file that preprocessing reads."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hive_mega.config.options import ReadingOptions
from hive_mega.data.encoding.faults import BadRecord, SkipLimit
from hive_mega.data.encoding.records import (
    ASSISTANT,
    PLACEHOLDER,
    USER,
    Document,
    Message,
    Record,
    count_placeholders,
)
from hive_mega.data.reading.input_file import InputFile, parsed
from hive_mega.data.reading.inputs import find_inputs
from hive_mega.errors import UserError
from hive_mega.eval.rows import (
    NO_VALUE,
    identifiers_of,
    refuse_question_as_caption,
    unanswered_record,
    values_of,
    with_one_answer,
)

FEWEST_SKIPS_TO_STOP = 5


class Question(NamedTuple):
    place: str  # File and row.
    messages: list[Message]
    images: list[Path | bytes]
    accepted: tuple[str, ...] = ()
    fields: Mapping[str, Any] = {}  # Those of its row that go with its answer.

    @property
    def text(self) -> str:
        return self.messages[-1].text.replace(f"{PLACEHOLDER}\n", "") if self.messages else ""

    @property
    def expected(self) -> str:
        return self.accepted[0]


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


def read_test_set(files: Sequence[InputFile], limit: int | None = None, by: Sequence[str] = ()) -> TestSet:
    """Each question keeps its row's values of the fields `by`."""
    tests, grouping = TestSet(), {name.strip().lower() for name in by}
    for file, place, row in _rows(files):
        try:
            row, accepted = with_one_answer(whole := parsed(row), file.columns)
            record = file.record(row)
            refuse_question_as_caption(row, record)
        except BadRecord as fault:
            tests.unread.append(Skipped(place, str(fault)))
            continue
        tests.unused_fields.update(name for name in record.unused if name not in grouping)
        if isinstance(record, Document):
            tests.passages.append((place, record))
        else:
            tests.questions += _questions_in(place, record, accepted, values_of(whole, by))
        if limit and len(tests.questions) + len(tests.passages) >= limit:
            del tests.questions[limit - len(tests.passages) :]
            break
    if by and not tests.questions and tests.passages:
        raise UserError("--by is for questions, and the input is plain text")
    for name in by:
        if all(question.fields[name] == [NO_VALUE] for question in tests.questions):
            raise UserError(f"--by names {name}, which no question's row has")
    return tests


def read_prompts(files: Sequence[InputFile]) -> tuple[list[Question | Skipped], Counter[str]]:
    """Each row's last question, or each line of a text file; and the fields that went unused."""
    prompts, unused, lines = list[Question | Skipped](), Counter[str](), Counter[Path]()
    for file, place, row in _rows(files):
        try:
            record = unanswered_record(file, row := parsed(row))
        except BadRecord as fault:
            prompts.append(Skipped(place, str(fault)))
            continue
        unused.update(name for name in record.unused if name != "answer")
        if isinstance(record, Record):
            messages = record.messages[: -1 if record.messages[-1].role == ASSISTANT else None]
            prompts.append(Question(place, messages, record.images, fields=identifiers_of(row)))
        elif not record.is_file:
            prompts.append(Question(place, [Message(USER, record.text)], [], fields=identifiers_of(row)))
        else:
            for line in record.text.removesuffix("\n").split("\n"):
                lines[file.path] += 1
                if line.strip():
                    prompts.append(
                        Question(f"{file.path}:{lines[file.path]}", [Message(USER, line.strip())], [])
                    )
    return prompts, unused


def _rows(files: Sequence[InputFile]) -> Iterator[tuple[InputFile, str, Any]]:
    return ((file, f"{file.path}:{number}", row) for file in files for number, row in file.rows())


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


def _questions_in(
    place: str, record: Record, accepted: list[str], fields: dict[str, Any]
) -> Iterator[Question]:
    """Each reply that would be learned is one, asked after the true replies before it."""
    for turn, (role, text) in enumerate(record.messages):
        if role == ASSISTANT and turn not in record.muted:
            before, is_last = record.messages[:turn], turn == len(record.messages) - 1
            answers = accepted if is_last and text in accepted else [text]
            yield Question(place, before, record.images[: count_placeholders(before)], (*answers,), fields)


def shuffle_images(questions: Sequence[Question], seed: int) -> list[Question]:
    """The blind control: every image is replaced by a different one, the same wherever it occurs."""
    images = list(dict.fromkeys(image for question in questions for image in question.images))
    if len(images) < 2:
        raise UserError("shuffling images takes at least two different ones")
    ring = [images[index] for index in np.random.default_rng(seed).permutation(len(images))]
    other = dict(zip(ring, [*ring[1:], ring[0]], strict=True))
    return [question._replace(images=[other[image] for image in question.images]) for question in questions]
