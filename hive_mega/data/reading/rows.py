"""The many layouts of a row, brought to a conversation with its images, or to a plain document."""

from pathlib import Path
from string import ascii_uppercase
from typing import Any

from hive_mega.data.faults import MAX_TEXT_CHARACTERS, BadRecord, Reason
from hive_mega.data.reading.fields import COLUMNS_HINT, Columns, Fields, unsupported
from hive_mega.data.reading.image_sources import ImageFolder
from hive_mega.data.reading.leftovers import check_verdicts, unused_fields
from hive_mega.data.reading.row_images import in_order, listed_images
from hive_mega.data.reading.turns import ANSWERS, QUESTIONS, SYSTEMS, Conversation, as_images, take_questions
from hive_mega.data.records import ASSISTANT, SYSTEM, USER, Document, Message, Record, as_text, place_images

CAPTION_REQUEST = "Describe the image."
CONVERSATIONS = ("conversations", "messages", "conversation", "texts", "dialog", "dialogue", "turns")
CAPTIONS = ("caption", "txt", "text")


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
        _add_dialogue(talk, fields, named, bool(listed), folder)
    elif texts := named.get("text") or fields.take_first(CAPTIONS if listed else ["text"]):
        talk.add_text(
            "\n".join(as_text(each, keep_spaces=True) for each in texts), CAPTION_REQUEST * bool(listed)
        )
    elif fields.has((*CONVERSATIONS, *ANSWERS, "text", *columns.of("text"), *(CAPTIONS if listed else ()))):
        raise BadRecord(Reason.NO_ANSWER, "the field is empty")
    else:
        raise BadRecord(Reason.NO_CONVERSATION, _layout_advice(list(map(str, row))))

    messages, sources = in_order(talk, listed, fields)
    images = [folder.locate(source) for source in sources]
    unused = [name for each in (fields, *talk.parts) for name in unused_fields(each, images, folder)]
    if (
        [role for role, _ in messages] == [ASSISTANT]
        and messages[0].text.strip()
        and not (images or prompt or talk.muted)
    ):
        return Document(messages[0].text, unused=tuple(unused))  # Also as ms-swift and XTuner write one.
    return _checked(messages, images, talk.muted, prompt, unused)


def _add_dialogue(
    talk: Conversation, fields: Fields, named: dict[str, list[Any]], has_images: bool, folder: ImageFolder
) -> None:
    def take_answers() -> list[Any]:
        return named["answer"] if "answer" in named else fields.take_first(ANSWERS)

    if history := fields.take("history"):
        talk.add_turns(history)
    if "question" not in named and (turns := named.get("conversation") or fields.take_first(CONVERSATIONS)):
        for each in turns:
            talk.add_turns(each)
        is_answered = bool(talk.messages) and talk.messages[-1].role == ASSISTANT
        if is_answered and "answer" in named:
            raise BadRecord(
                Reason.MALFORMED, "the conversation ends with an answer, and --columns adds another"
            )
        answers = [] if is_answered else take_answers()
        if answers:
            talk.add_answer(answers)
        if any(role == ASSISTANT for role, _ in talk.messages):
            return None
    elif "question" in named or fields.has(QUESTIONS):
        questions, answers = (
            named["question"] if "question" in named else take_questions(fields),
            take_answers(),
        )
        if questions and "question" not in named:
            questions += [*fields.take_all(["context"]), *_choices(fields, answers)]
        if answers or not questions:
            return talk.add_exchange(questions, answers)
    elif has_images and named.get("answer"):
        return talk.add_exchange([CAPTION_REQUEST], named["answer"])
    else:
        raise BadRecord(Reason.NO_QUESTION, _layout_advice(fields.names))
    list(unused_fields(fields, [b""] * has_images, folder))  # Its refusal says more.
    raise BadRecord(Reason.NO_ANSWER, _layout_advice(fields.names))


def _choices(fields: Fields, answers: list[Any]) -> list[str]:
    """One a line, with letters if the answer is one."""
    if (
        not (names := [name for name in ("choices", "options") if fields.peek(name) is not None])
        or not answers
    ):
        return []
    choices, answer = fields.take(names[0]), str(answers[0]).strip()
    if isinstance(choices, dict):
        pairs = (
            zip(choices["label"], choices["text"], strict=False)
            if {*choices} == {"label", "text"}
            else choices.items()
        )
        return [f"{label}. {as_text(text)}" for label, text in pairs if text is not None]
    texts = [as_text(each) for each in (choices if isinstance(choices, list) else [choices])]
    if isinstance(choices, list) and answer not in texts:
        if answer.isdigit():
            raise unsupported(names[0], "the answer is a number among them, which may count from 0 or from 1")
        if (
            len(answer) == 1
            and answer in ascii_uppercase[: len(texts)]
            and not texts[0].lstrip("(").startswith(("A.", "A)", "A:"))
        ):
            return [f"{label}. {text}" for label, text in zip(ascii_uppercase, texts, strict=False)]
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
        raise BadRecord(
            Reason.NO_ANSWER, "its loss flags or weights leave none" if answers.keys() & muted else ""
        )
    placed = place_images(messages, len(images))
    if any(role == USER and not text for role, text in placed):
        raise BadRecord(Reason.NO_QUESTION)
    return Record(placed, images, frozenset(muted & answers.keys()), tuple(dict.fromkeys(unused)))


def _layout_advice(names: list[str]) -> str:
    return f"its fields are {', '.join(names)[:400]}; say which is what with {COLUMNS_HINT}"
