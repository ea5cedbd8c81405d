"""The many layouts of a row, brought to a conversation with its images, or to a plain document."""

import re
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from hive_mega.data.encoding.faults import MAX_TEXT_CHARACTERS, BadRecord, Reason
from hive_mega.data.encoding.records import (
    ASSISTANT,
    SYSTEM,
    USER,
    Document,
    Message,
    Record,
    as_text,
    place_images,
)
from hive_mega.data.reading.fields import COLUMNS_HINT, Columns, Fields, unsupported
from hive_mega.data.reading.image_sources import ImageFolder
from hive_mega.data.reading.leftovers import check_verdicts, unused_fields
from hive_mega.data.reading.row_images import in_order, listed_images
from hive_mega.data.reading.turns import ANSWERS, QUESTIONS, SYSTEMS, Conversation, as_images, take_questions

CAPTION_REQUEST = "Describe the image."
CONVERSATIONS = ("conversations", "messages", "conversation", "texts", "dialog", "dialogue", "turns")
CAPTIONS = ("caption", "txt", "text")

Named = dict[str, list[Any]]  # The values of the fields that --columns gives each role.


def parse_row(row: Any, folder: ImageFolder, columns: Columns) -> Record | Document:
    if isinstance(row, list | str):
        row = {"messages" if isinstance(row, list) else "text": row}
    if not isinstance(row, dict):
        raise BadRecord(Reason.NO_CONVERSATION, "the row is not an object")
    fields, talk = Fields(row, columns.of("ignore")), Conversation(columns.of("ignore"))
    # A role that the user has mapped, and whose field this row has, is not looked for under its usual names.
    named = {
        role: fields.take_all(columns.of(role))
        for role in dict(columns.pairs)
        if fields.has(columns.of(role))
    }
    listed = [image for each in named.get("image") or listed_images(fields) for image in as_images(each)]
    prompt = "\n".join(map(as_text, named.get("system") or [fields.take(*SYSTEMS)]))

    is_dialogue = bool(named.keys() & {"question", "answer", "conversation"}) or (
        "text" not in named and fields.peek(*CONVERSATIONS, *QUESTIONS, *ANSWERS) is not None
    )
    check_verdicts(fields, is_dialogue)
    if is_dialogue:
        if not _add_dialogue(talk, fields, named, bool(listed)):
            list(unused_fields(fields, [b""] * len(listed), folder))  # A field's refusal says more.
            raise BadRecord(Reason.NO_ANSWER, _layout_advice(fields.names))
    elif texts := named.get("text") or fields.take_first(CAPTIONS if listed else ["text"]):
        text = "\n".join(as_text(each, keep_spaces=True) for each in texts)
        if listed:
            talk.messages += [Message(USER, CAPTION_REQUEST), Message(ASSISTANT, text.strip())]
        else:
            talk.messages.append(Message(ASSISTANT, text))
    elif fields.has((*CONVERSATIONS, *ANSWERS, "text", *columns.of("text"), *(CAPTIONS if listed else ()))):
        raise BadRecord(Reason.NO_ANSWER, "the field is empty")
    else:
        raise BadRecord(Reason.NO_CONVERSATION, _layout_advice(list(map(str, row))))

    messages, sources = in_order(talk, listed, fields)
    images = [folder.locate(source) for source in sources]
    unused = [name for each in (fields, *talk.parts) for name in unused_fields(each, images, folder)]
    is_monologue = [role for role, _ in messages] == [ASSISTANT] and messages[0].text.strip()
    if is_monologue and not (images or prompt or talk.muted):
        return Document(messages[0].text, unused=tuple(unused))  # Also as ms-swift and XTuner write one.
    return _checked(messages, images, talk.muted, prompt, unused)


def _add_dialogue(talk: Conversation, fields: Fields, named: Named, has_images: bool) -> bool:
    """Returns whether it found an answer."""
    if history := fields.take("history"):
        talk.add_turns(history)
    if "question" not in named and (lists := named.get("conversation") or fields.take_first(CONVERSATIONS)):
        for turns in lists:
            talk.add_turns(turns)
        if not talk.messages or talk.messages[-1].role != ASSISTANT:
            if answers := _take_answers(fields, named):
                talk.add_answer(answers)
        elif "answer" in named:
            raise BadRecord(Reason.MALFORMED, "it ends with an answer, and --columns adds another")
        return any(role == ASSISTANT for role, _ in talk.messages)

    answers = _take_answers(fields, named)
    if "question" in named:
        questions = named["question"]
    elif questions := take_questions(fields):
        questions += [*fields.take_all(["context"]), *_choices(fields, answers)]
    elif has_images and "answer" in named and not fields.has(QUESTIONS):
        questions = [CAPTION_REQUEST]
    if not questions:
        raise BadRecord(Reason.NO_QUESTION, "" if fields.has(QUESTIONS) else _layout_advice(fields.names))
    if answers:
        talk.add_exchange(questions, answers)
    return bool(answers)


def _take_answers(fields: Fields, named: Named) -> list[Any]:
    return named["answer"] if "answer" in named else fields.take_first(ANSWERS)


def _choices(fields: Fields, answers: list[Any]) -> list[str]:
    """One a line, with letters if the answer is one."""
    name = "choices" if fields.peek("choices") else "options"
    choices, answer = fields.take(name), str(answers[0]).strip() if answers else ""
    if isinstance(choices, dict):
        if choices.keys() == {"label", "text"}:
            choices = dict(zip(choices["label"], choices["text"], strict=False))
        return [f"{label}. {as_text(text)}" for label, text in choices.items() if text is not None]
    if not isinstance(choices, list):
        return [] if choices is None else [as_text(choices)]
    texts, letters = [*map(as_text, choices)], [*ascii_uppercase[: len(choices)]]
    if answer in texts or re.match(r"\(?A[.):]", texts[0]):
        return texts
    if answer.isdigit():
        raise unsupported(name, "the answer is a number among them, which may count from 0 or from 1")
    if answer.strip("().").upper() in letters:
        return [f"{letter}. {text}" for letter, text in zip(letters, texts, strict=False)]
    return texts


def _checked(
    messages: list[Message], images: list[Path | bytes], muted: set[int], prompt: str, unused: list[str]
) -> Record:
    if prompt and messages and messages[0].role != SYSTEM:
        messages, muted = [Message(SYSTEM, prompt), *messages], {turn + 1 for turn in muted}
    elif prompt and messages and messages[0].text != prompt:
        unused.append("system")
    if sum(len(text) for _, text in messages) > MAX_TEXT_CHARACTERS:
        raise BadRecord(Reason.TOO_LARGE, f"the limit is {MAX_TEXT_CHARACTERS:,} characters")
    answers = {turn: text for turn, (role, text) in enumerate(messages) if role == ASSISTANT}
    if not all(answers.values()) or not answers.keys() - muted:
        cause = "its loss flags or weights leave none" if answers.keys() & muted else ""
        raise BadRecord(Reason.NO_ANSWER, cause)
    placed = place_images(messages, len(images))
    if any(role == USER and not text for role, text in placed):
        raise BadRecord(Reason.NO_QUESTION)
    return Record(placed, images, frozenset(muted & answers.keys()), tuple(dict.fromkeys(unused)))


def _layout_advice(names: list[str]) -> str:
    return f"its fields are {', '.join(names)[:400]}; say which is what with {COLUMNS_HINT}"
