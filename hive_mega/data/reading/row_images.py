"""Which images a row has, and in which order."""

import re
from pathlib import PurePosixPath
from typing import Any

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.records import ASSISTANT, PLACEHOLDER, Message, count_placeholders
from hive_mega.data.reading.fields import Fields
from hive_mega.data.reading.image_sources import is_embedded_image, names_image
from hive_mega.data.reading.turns import XTUNER_PLACEHOLDER, Conversation, as_images

IMAGES = (
    *("images", "image", "imgs", "img", "jpg", "jpeg", "png", "webp", "decoded_image"),
    *(f"{kind}_{way}{s}" for kind in ("image", "img") for way in ("path", "file", "url") for s in ("", "s")),
)
FILES = ("file_name", "file_names", "filename", "image_name")  # An image's only if it is named like one.
PREFERENCE = {name: place for place, name in enumerate((*IMAGES, *FILES))}
NUMBERED_IMAGE = re.compile(r"(?:image|img)_?(\d{1,3})")
NUMBERED_PLACEHOLDER = re.compile(r"<\|?image[ _-]?(\d{1,3})\|?>")
IMAGE_TAG = re.compile(r"<img>([^<>]+)</img>")
LOST_MEDIA = re.compile(rf"{XTUNER_PLACEHOLDER}|^<(video|audio)>(?! )|\n<(video|audio)>$")


def listed_images(fields: Fields) -> list[Any]:
    """The first field's that has any, or rather one that holds their bytes; then the numbered fields'."""
    names = [*fields]
    present = sorted(filter(PREFERENCE.__contains__, names), key=PREFERENCE.__getitem__)
    present = [
        name for name in present if name not in FILES or any(map(names_image, as_images(fields.peek(name))))
    ]
    if len(present) > 1:
        present.sort(key=lambda name: not _is_embedded(as_images(fields.peek(name))))
    numbered = {name: int(match[1]) for name in names if (match := NUMBERED_IMAGE.fullmatch(name))}
    return fields.take_all([*present[:1], *sorted(numbered, key=numbered.__getitem__)])


def in_order(talk: Conversation, listed: list[Any], fields: Fields) -> tuple[list[Message], list[Any]]:
    """The turns with our spelling of a placeholder, and the images in the order of the text."""
    messages, images = talk.messages, _one_list(talk.images, listed)
    if talk.indices and not talk.images and sorted({*talk.indices}) == [*range(len(listed))]:
        images = [listed[index] for index in talk.indices]
    if count_placeholders(messages) or not any("<" in text for _, text in messages):
        return messages, images
    asked = [text for role, text in messages if role != ASSISTANT]
    numbers = [int(number) for text in asked for number in NUMBERED_PLACEHOLDER.findall(text)]
    tags = [tag for text in asked for tag in IMAGE_TAG.findall(text)]
    if numbers and (images or any(map(NUMBERED_IMAGE.fullmatch, fields.names))):
        first = min(1, *numbers)
        if {*numbers} != {*range(first, first + len(images))}:
            raise BadRecord(Reason.PLACEHOLDERS, f"it numbers {sorted({*numbers})}, of {len(images)} images")
        pattern, images = NUMBERED_PLACEHOLDER, [images[number - first] for number in numbers]
    elif any(map(names_image, tags)):
        pattern, images = IMAGE_TAG, _one_list(tags, images)
    elif images:
        pattern = re.compile(XTUNER_PLACEHOLDER)
    elif lost := next(filter(None, map(LOST_MEDIA.search, asked)), None):
        raise BadRecord(f"unsupported placeholder {lost[0].strip()}", "the row has no image for it")
    else:
        return messages, images
    return [
        Message(role, text if role == ASSISTANT else pattern.sub(PLACEHOLDER, text))
        for role, text in messages
    ], images


def _is_embedded(images: list[Any]) -> bool:
    return all(is_embedded_image(each.get("bytes") if isinstance(each, dict) else each) for each in images)


def _one_list(inline: list[Any], listed: list[Any]) -> list[Any]:
    """The turns may name the images that the row also lists, or holds."""
    if not inline or not listed:
        return inline or listed
    if _is_embedded(listed):
        held = {PurePosixPath(_name_of(each)).name: each for each in listed if isinstance(each, dict)}
        names = [PurePosixPath(_name_of(each)).name for each in inline]
        if len(held) == len(listed) and {*names} == held.keys():
            return [held[name] for name in names]
        if len(inline) == len(listed):
            return listed
    if {*map(_name_of, listed)} <= {*map(_name_of, inline)}:
        return inline
    raise BadRecord(Reason.PLACEHOLDERS, "the turns name other images than the row's 'images'")


def _name_of(image: Any) -> str:
    return str(image.get("path") or image.get("url") if isinstance(image, dict) else image)
