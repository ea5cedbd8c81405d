"""From a user's conversation and images to the model's input."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from hive_mega.config import ModelConfig
from hive_mega.data.encoding.faults import MAX_RECORD_BYTES
from hive_mega.data.encoding.images import as_seen
from hive_mega.data.encoding.records import USER
from hive_mega.data.encoding.sample import Encoding, Sample, stored_prompt
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError

Conversation = str | Sequence[tuple[str, str]]  # A question, or each turn's role and text.
Images = Sequence[str | Path | bytes | Image.Image]


def prompt_encoding(config: ModelConfig, max_tiles: int) -> Encoding:
    tile_size, tokens = (config.vision.tile_size, config.vision.tokens_per_tile) if config.vision else (1, 0)
    return Encoding(tile_size, tokens, max_tiles, config.backbone.context)


def check_sight(images: Images, encoding: Encoding) -> None:
    if images and not encoding.tokens_per_tile:
        raise UserError("this model has no vision encoder, so it takes no images")


def encode_conversation(
    conversation: Conversation, images: Images, tokenizer: Tokenizer, encoding: Encoding
) -> Sample:
    check_sight(images, encoding)
    turns = [(USER, conversation)] if isinstance(conversation, str) else conversation
    files = [_as_file(image) if isinstance(image, Image.Image) else image for image in images]
    return stored_prompt(turns, files, tokenizer, encoding).with_tiles(encoding.tile_size)


def _as_file(image: Image.Image) -> bytes:
    """Without loss, so that it takes the same way as training's images. Uncompressed is far quicker."""
    image, file = Image.fromarray(np.asarray(as_seen(image))), io.BytesIO()  # Without its metadata.
    if 4 * image.width * image.height < MAX_RECORD_BYTES:
        image.save(file, "TIFF", compression="raw")
    else:
        image.save(file, "PNG", compress_level=1)
    return file.getvalue()
