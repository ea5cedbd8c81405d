"""From a user's conversation and images to the model's input."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from hive_mega.config import ModelConfig
from hive_mega.data.encoding.chat import ChatTemplate
from hive_mega.data.encoding.faults import MAX_RECORD_BYTES, BadRecord, Reason, as_user_error
from hive_mega.data.encoding.images import as_seen
from hive_mega.data.encoding.records import USER, Turn, as_text
from hive_mega.data.encoding.sample import (
    Encoding,
    Sample,
    StoredSample,
    as_sources,
    check_length,
    read_images,
    stored_prompt,
)
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError

Conversation = str | Sequence[tuple[str, str]]  # A question, or each turn's role and text.
Images = Sequence[str | Path | bytes | Image.Image]


def prompt_encoding(config: ModelConfig, max_tiles: int) -> Encoding:
    if not (vision := config.vision):
        return Encoding(1, 0, max_tiles, config.backbone.context)
    return Encoding(
        vision.tile_size, vision.tokens_per_tile, max_tiles, config.backbone.context, vision.family
    )


def check_sight(images: Images, encoding: Encoding) -> None:
    if images and not encoding.tokens_per_tile:
        raise UserError("this model has no vision encoder, so it takes no images")


def encode_conversation(
    conversation: Conversation,
    images: Images,
    tokenizer: Tokenizer,
    encoding: Encoding,
    reply: str | None = None,
) -> Sample:
    check_sight(images, encoding)
    turns = [(USER, conversation)] if isinstance(conversation, str) else conversation
    return stored_prompt(turns, as_files(images), tokenizer, encoding, reply).with_tiles(encoding)


def render_conversation(
    messages: Sequence[Turn], tokenizer: Tokenizer, /, prompt: bool = True, **variables: Any
) -> str:
    """The template's text, with a token for each image. A special token in a turn is escaped."""
    with as_user_error():
        if not messages:
            raise BadRecord(Reason.NO_CONVERSATION)
        return ChatTemplate(tokenizer).chat.render([*map(_checked, messages)], prompt, variables)


def is_rendered(text: str, tokenizer: Tokenizer) -> bool:
    """Whether it starts as the template's text does."""
    opening = (
        render_conversation([{"role": USER, "content": "Why?"}], tokenizer).partition("Why?")[0].rstrip()
    )
    special = tuple(each for each in tokenizer.spellings.values() if opening.startswith(each))
    return text.startswith(special or (opening, opening.replace("User", "System")))


def encode_rendered(text: str, images: Images, tokenizer: Tokenizer, encoding: Encoding) -> Sample:
    """What `render_conversation` gave, as training would encode it."""
    check_sight(images, encoding)
    with as_user_error():
        files, grids = read_images(as_sources(as_files(images)), tokenizer, encoding)
        text = as_text(text, keep_spaces=True)
        tokens = ChatTemplate(tokenizer).chat.encode_rendered(text, grids, encoding.tokens_per_tile)
    check_length(tokens, encoding)
    return StoredSample(tokens, files, grids).with_tiles(encoding)


def _checked(turn: Turn) -> Turn:
    match turn:
        case {"role": str(), "content": str()}:
            return turn
        case {"role": str(), "content": [*parts]}:
            return {**turn, "content": [*map(_checked_part, parts)]}
    raise BadRecord(Reason.MALFORMED, "a turn needs a role, and content that is text or a list of parts")


def _checked_part(part: Any) -> dict[str, str]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image" | "image_url"}:
            return {"type": "image"}
    raise BadRecord(Reason.MALFORMED, f"a part of a turn is neither text nor an image: {part!r}")


def as_files(images: Images) -> list[str | Path | bytes]:
    return [_as_file(image) if isinstance(image, Image.Image) else image for image in images]


def _as_file(image: Image.Image) -> bytes:
    """Without loss, so that it takes the same way as training's images. Uncompressed is far quicker."""
    image, file = Image.fromarray(np.asarray(as_seen(image))), io.BytesIO()  # Without its metadata.
    if 4 * image.width * image.height < MAX_RECORD_BYTES:
        image.save(file, "TIFF", compression="raw")
    else:
        image.save(file, "PNG", compress_level=1)
    return file.getvalue()
