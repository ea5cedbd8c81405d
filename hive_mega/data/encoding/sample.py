"""A sample as the model takes it, and the one way there for training data and prompts alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from hive_mega.config import Config
from hive_mega.data.encoding.chat import ChatTemplate, Tokens, cut
from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.images import checked_size, decode_image, read_image
from hive_mega.data.encoding.records import (
    Record,
    count_placeholders,
    make_message,
    place_images,
    put_placeholders_first,
)
from hive_mega.data.encoding.tiling import Grid, choose_grid, cut_tiles
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.paths import expanded


@dataclass
class Sample:
    input_ids: np.ndarray  # int32 (n,)
    supervised: np.ndarray  # bool (n,), true at the assistant's tokens, unshifted
    tiles: np.ndarray  # uint8 (tiles, 3, tile_size, tile_size)


@dataclass(frozen=True)
class Encoding:
    tile_size: int
    tokens_per_tile: int
    max_tiles: int
    max_tokens: int

    @classmethod
    def of(cls, config: Config) -> Self:
        vision, data = config.model.vision, config.data
        return cls(vision.tile_size, vision.tokens_per_tile, data.max_tiles, data.max_tokens)


class StoredSample(NamedTuple):
    """A sample before its tiles are cut: each image is still its file's bytes."""

    tokens: Tokens
    images: list[bytes]
    grids: list[Grid]

    def shortened(self, limit: int, image_end: int) -> Self:
        tokens = cut(self.tokens, limit)
        kept = np.count_nonzero(tokens.ids == image_end)
        return self._replace(tokens=tokens, images=self.images[:kept], grids=self.grids[:kept])

    def with_tiles(self, tile_size: int) -> Sample:
        tiles = [
            tile
            for image, grid in zip(self.images, self.grids, strict=True)
            for tile in cut_tiles(decode_image(image), grid, tile_size)
        ]
        return Sample(*self.tokens, np.array(tiles, np.uint8).reshape(-1, 3, tile_size, tile_size))


def encode_record(
    record: Record,
    template: ChatTemplate,
    encoding: Encoding,
    measure: Callable[[bytes], tuple[int, int]] = checked_size,
    *,
    prompt: bool = False,
) -> StoredSample:
    """The whole record, however long."""
    budget = max(1, encoding.max_tiles // max(1, len(record.images)))
    images, grids = [], []
    for source in record.images:
        images.append(read_image(source))
        try:
            grids.append(choose_grid(*measure(images[-1]), budget, encoding.tile_size))
        except BadRecord as fault:
            name = source if isinstance(source, Path) else f"image {len(images)}"
            raise BadRecord(fault.reason, f"{name}: {fault.detail}") from None
    image_tokens = [grid.tiles * encoding.tokens_per_tile for grid in grids]
    tokens = template.encode(record.messages, image_tokens, prompt=prompt, muted=record.muted)
    return StoredSample(tokens, images, grids)


def stored_prompt(
    messages: Sequence[tuple[str, str]],
    images: Sequence[str | Path | bytes],
    tokenizer: Tokenizer,
    encoding: Encoding,
) -> StoredSample:
    """For answering `messages`, checked but not yet tiled. Images without a placeholder are put first."""
    try:
        turns = [make_message(role, text) for role, text in messages]
        if not turns:
            raise BadRecord(Reason.NO_CONVERSATION)
        turns = put_placeholders_first(turns, len(images) - count_placeholders(turns))
        sources = [image if isinstance(image, bytes) else Path(expanded(image)) for image in images]
        record = Record(place_images(turns, len(images)), sources)
        stored = encode_record(record, ChatTemplate(tokenizer), encoding, prompt=True)
    except BadRecord as fault:
        raise UserError(str(fault)) from None
    if len(stored.tokens.ids) > encoding.max_tokens:
        raise UserError(f"the prompt has {len(stored.tokens.ids)} tokens; the limit is {encoding.max_tokens}")
    return stored
