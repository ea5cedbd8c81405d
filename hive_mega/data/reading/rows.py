"""The many layouts of a row, brought to a conversation with its images, or to a plain document."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hive_mega.data.faults import MAX_TEXT_CHARACTERS, BadRecord, Reason
from hive_mega.data.reading.fields import COLUMNS_HINT, Columns, Fields, as_switch, unsupported
from hive_mega.data.reading.image_sources import ImageFolder, is_embedded_image, names_image
from hive_mega.data.reading.turns import (
    ANSWERS,
    QUESTIONS,
    SYSTEMS,
    XTUNER_PLACEHOLDER,
    Conversation,
    as_images,
)
from hive_mega.data.records import (
    ASSISTANT,
    PLACEHOLDER,
    SYSTEM,
    USER,
    Document,
    Message,
    Record,
    as_text,
    count_placeholders,
    place_images,
)

CAPTION_REQUEST = "Describe the image."
CONVERSATIONS = ("conversations", "messages", "conversation", "texts", "dialog", "dialogue", "turns")
CAPTIONS = ("caption", "txt", "text")
IMAGES = (
    *("images", "image", "imgs", "img", "jpg", "jpeg", "png", "webp"),
    *(f"{kind}_{way}{s}" for kind in ("image", "img") for way in ("path", "file", "url") for s in ("", "s")),
)
FILES = ("file_name", "file_names", "filename", "image_name")  # An image's only if it is named like one.
NUMBERED_IMAGE = re.compile(r"(?:image|img)_?(\d{1,3})")
NUMBERED_PLACEHOLDER = re.compile(r"<\|?image[ _-]?(\d{1,3})\|?>")
IMAGE_TAG = re.compile(r"<img>([^<>]+)</img>")


def parse_row(row: Any, folder: ImageFolder, columns: Columns) -> Record | Document:
    if isinstance(row, list):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        raise BadRecord(Reason.NO_CONVERSATION, "the row is not an object")
    fields, talk = Fields(row, columns.of("ignore")), Conversation(columns.of("ignore"))
    named = {role: fields.take_all(columns.of(role)) for role, _ in dict(columns.pairs).items()}
    listed = [image for each in named.get("image") or _listed_images(fields) for image in as_images(each)]
    prompt = "\n".join(map(as_text, named.get("system") or [fields.take(*SYSTEMS)]))
    is_mapped = any(name in fields.names for name in (*columns.of("question"), *columns.of("answer")))

    if not is_mapped and (named.get("text") or not _is_dialogue(fields)):
        text = named.get("text") or [fields.take(*CAPTIONS) if listed else fields.take("text")]
        if text[0] is None:
            raise _fits_nothing(row, fields, listed)
        if not listed and not prompt:
            whole = "\n".join(as_text(each, keep_spaces=True) for each in text)
            if not whole.strip():
                raise BadRecord(Reason.NO_ANSWER, "the text is empty")
            return Document(whole, unused=tuple(fields.unused([])))
        talk.add(USER, CAPTION_REQUEST if listed else None)
        talk.add(ASSISTANT, "\n".join(map(as_text, text)))
    else:
        _add_dialogue(talk, fields, named, columns, has_images=bool(listed))

    messages, sources = _with_tagged_images(talk.messages, _one_list(talk.images, listed))
    images = [folder.locate(source) for source in sources]
    unused = [*fields.unused(images), *(name for part in talk.parts for name in part.unused(images))]
    return _checked(messages, images, talk.muted, prompt, unused)


def _is_dialogue(fields: Fields) -> bool:
    has_turns = isinstance(fields.peek(*CONVERSATIONS), list | dict | str)
    return has_turns or fields.peek(*QUESTIONS, *ANSWERS) is not None


def _add_dialogue(
    talk: Conversation, fields: Fields, named: dict[str, list[Any]], columns: Columns, has_images: bool
) -> None:
    if history := fields.take("history"):
        talk.add_turns(history)
    if any(name in fields.names for name in columns.of("question")):
        talk.add_question(named["question"])
    elif turns := fields.take(*CONVERSATIONS):
        talk.add_turns(turns)
    elif not {*fields.names}.isdisjoint(QUESTIONS):
        questions = fields.take_all(QUESTIONS)
        talk.add_question(questions and [*questions, *fields.take_all(("context", "choices", "options"))])
    elif has_images and named.get("answer"):
        talk.add(USER, CAPTION_REQUEST)
    else:
        raise BadRecord(Reason.NO_QUESTION, _layout_advice(fields.names))

    if named.get("answer"):
        pieces = named["answer"]
        talk.add(ASSISTANT, pieces[0] if len(pieces) == 1 else "\n".join(map(as_text, pieces)))
    elif talk.messages and talk.messages[-1].role != ASSISTANT:
        is_mapped = any(name in fields.names for name in columns.of("answer"))
        if not is_mapped and (answer := fields.take(*ANSWERS)) is not None:
            talk.add(ASSISTANT, answer)
        elif not any(role == ASSISTANT for role, _ in talk.messages):
            fields.unused([b""] * has_images)  # Its refusal says more.
            raise BadRecord(Reason.NO_ANSWER, _layout_advice(fields.names))
    _take_verdicts(fields)


def _take_verdicts(fields: Fields) -> None:
    """On the whole row. A label that is no switch is a class's name or number."""
    for name in ("label", "kto_tag", "weight", "sample_weight", "loss", "loss_scale", "train"):
        if (switch := as_switch(fields.peek(name))) is False:
            raise unsupported(name, "it marks the answer as one not to learn")
        if switch:
            fields.take(name)


def _listed_images(fields: Fields) -> list[Any]:
    numbered = {name: int(match[1]) for name in fields if (match := NUMBERED_IMAGE.fullmatch(name))}
    present = [name for name in IMAGES if fields.peek(name) is not None]
    present += [name for name in FILES if any(map(names_image, as_images(fields.peek(name))))]
    embedded = [name for name in present[1:] if _is_embedded(as_images(fields.peek(name)))]
    first = present[:1] if not embedded or _is_embedded(as_images(fields.peek(present[0]))) else embedded[:1]
    return fields.take_all([*first, *sorted(numbered, key=numbered.__getitem__)])


def _is_embedded(images: list[Any]) -> bool:
    return all(is_embedded_image(each.get("bytes") if isinstance(each, Mapping) else each) for each in images)


def _one_list(inline: list[Any], listed: list[Any]) -> list[Any]:
    """The turns may name the images that the row also lists, or holds."""
    if not inline or not listed:
        return inline or listed
    if len(inline) == len(listed) and _is_embedded(listed):
        return listed
    if {*map(_name_of, listed)} <= {*map(_name_of, inline)}:
        return inline
    raise BadRecord(Reason.PLACEHOLDERS, "the turns name other images than the row's 'images'")


def _name_of(image: Any) -> str:
    return str(image.get("path") or image.get("url") if isinstance(image, Mapping) else image)


def _with_tagged_images(messages: list[Message], images: list[Any]) -> tuple[list[Message], list[Any]]:
    """Turns other spellings of a placeholder into ours, with the images in the order of the text."""
    if count_placeholders(messages) or not any("<" in text for _, text in messages):
        return messages, images
    asked = "".join(text for role, text in messages if role != ASSISTANT)
    pattern = re.compile(XTUNER_PLACEHOLDER) if images else None
    if images and (numbers := [int(number) for number in NUMBERED_PLACEHOLDER.findall(asked)]):
        first = min(1, *numbers)
        if {*numbers} != {*range(first, first + len(images))}:
            raise BadRecord(
                Reason.PLACEHOLDERS, f"the text numbers {sorted({*numbers})}, of {len(images)} images"
            )
        pattern, images = NUMBERED_PLACEHOLDER, [images[number - first] for number in numbers]
    elif (tags := IMAGE_TAG.findall(asked)) and any(map(names_image, tags)):
        pattern, images = IMAGE_TAG, _one_list(tags, images)
    if not pattern:
        return messages, images
    return [
        Message(role, text if role == ASSISTANT else pattern.sub(PLACEHOLDER, text))
        for role, text in messages
    ], images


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


def _fits_nothing(row: Mapping[Any, Any], fields: Fields, listed: list[Any]) -> BadRecord:
    if not {*fields.names}.isdisjoint((*CONVERSATIONS, *ANSWERS, "text", *(CAPTIONS if listed else ()))):
        return BadRecord(Reason.NO_ANSWER, "the field is empty")
    return BadRecord(Reason.NO_CONVERSATION, _layout_advice(list(map(str, row))))


def _layout_advice(names: list[str]) -> str:
    return f"its fields are {', '.join(names)[:400]}; say which is what with {COLUMNS_HINT}"
