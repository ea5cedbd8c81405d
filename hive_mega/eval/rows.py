"""What a row that is asked may have beyond one that is learned: several answers, or none."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from typing import Any

from more_itertools import always_iterable

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.records import Document, Record, as_text
from hive_mega.data.reading.fields import Columns, Fields
from hive_mega.data.reading.input_file import InputFile
from hive_mega.data.reading.leftovers import IDENTIFIER, VERDICTS
from hive_mega.data.reading.rows import CAPTION_REQUEST, CONVERSATIONS
from hive_mega.data.reading.turns import ANSWERS, QUESTIONS, is_texts, parsed_cell

SEVERAL = "answers"
NO_VALUE = "(none)"


def with_one_answer(row: Any, columns: Columns) -> tuple[Any, list[str]]:
    """The row with only the first of its accepted answers, and all of them if it lists several."""
    if not isinstance(row, dict):
        return row, []
    fields, named = Fields(row, columns.of("ignore")), columns.of("answer")
    if len(named) > 1 or is_texts(fields.peek(*columns.of("question") or QUESTIONS)):
        return row, []  # Fields that are joined, or so many exchanges side by side.
    single = next((name for name in ANSWERS if fields.peek(name) is not None), "answer")
    names = named or [single, SEVERAL]
    if not (listed := {name: texts for name in names if (texts := _listed(name, fields.peek(name)))}):
        return row, []
    plain = [] if names[0] in listed else [*always_iterable(fields.peek(names[0]))]
    accepted = [*dict.fromkeys(filter(None, map(as_text, chain(plain, *listed.values()))))]
    others = {key: row[key] for key, name in zip(row, fields.names, strict=True) if name not in names}
    return others | {names[0]: next(iter(accepted), None)}, accepted


def _listed(name: str, value: Any) -> list[Any]:
    """As DocVQA, VQA and SQuAD list them. Under any other name, a text in brackets is one answer."""
    if name == SEVERAL:
        value = parsed_cell(value)
        value = value.get("text") if isinstance(value, dict) else value
        value = [each.get("answer") if isinstance(each, dict) else each for each in always_iterable(value)]
    return value if is_texts(value) else []


def refuse_question_as_caption(row: Any, record: Record | Document) -> None:
    """POPE and LLaVA's tests keep the question in `text`, which beside an image is otherwise a caption."""
    if not (isinstance(record, Record) and isinstance(row, dict) and Fields(row).has(["label"])):
        return
    if record.messages[0].text.endswith(CAPTION_REQUEST) and "?" in record.messages[-1].text:
        raise BadRecord(Reason.NO_ANSWER, "its text is a question; add --columns question=text answer=label")


def values_of(row: Any, names: Sequence[str]) -> dict[str, list[str]]:
    """A list's row counts under each of its values."""
    fields = Fields(row if isinstance(row, dict) else {})
    values = {name: fields.peek(name.strip().lower()) for name in names}
    return {
        name: [*dict.fromkeys(str(each).strip() for each in always_iterable(value, (str, bytes, dict)))]
        or [NO_VALUE]
        for name, value in values.items()
    }


def identifiers_of(row: Any) -> dict[str, str | int]:
    pairs = row.items() if isinstance(row, dict) else ()
    return {
        name: each
        for name, each in pairs
        if IDENTIFIER.fullmatch(name.replace("Id", "_id").lower()) and type(each) in (str, int)
    }


def unanswered_record(file: InputFile, row: Any) -> Record | Document:
    """Where the row has no answer, a letter stands in for one, which gives its options theirs."""
    row = {"messages": row} if isinstance(row, list) else row
    if not isinstance(row, dict):
        return file.record(row)
    row = {key: row[key] for key in row if str(key).strip().lower() not in VERDICTS}  # Nothing is learned.
    fields, columns = Fields(row), file.columns
    names = dict(zip(row, fields.names, strict=True))
    if not (
        fields.has((*QUESTIONS, *CONVERSATIONS)) or {"question", "conversation"} & dict(columns.pairs).keys()
    ):
        # Beside an image it would be a caption, but in a file of prompts it is the question.
        texts = columns.of("text") or ["text"]
        row = {"question" if names[key] in texts else key: value for key, value in row.items()}
    with suppress(BadRecord):
        return file.record(with_one_answer(row, columns)[0])
    answer = next(iter(columns.of("answer")), "answer")
    asked = {key: _without_empty_turn(value) for key, value in row.items() if names.get(key) != answer}
    return file.record(asked | {answer: "A"})


def _without_empty_turn(value: Any) -> Any:
    """Test sets often leave the answer's turn in place."""
    last = value[-1] if isinstance(value, list) and value else None
    is_empty = isinstance(last, dict) and any(key in last and not last[key] for key in ("value", "content"))
    return value[:-1] if is_empty else value
