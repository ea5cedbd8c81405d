"""A sample as the model takes it, and the one way there for training data and prompts alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from hive_mega.config import Config
from hive_mega.data.encoding.chat import ChatTemplate, cut
from hive_mega.data.encoding.faults import BadRecord, Reason, as_user_error
from hive_mega.data.encoding.images import checked_size, decode_image, read_image
from hive_mega.data.encoding.records import (
    ASSISTANT,
    Record,
    Tokens,
    count_placeholders,
    make_message,
    place_images,
    put_placeholders_first,
)
from hive_mega.data.encoding.tiling import (
    Family,
    Grid,
    choose_grid,
    choose_smolvlm_grid,
    cut_smolvlm_tiles,
    cut_tiles,
)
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
    family: Family = "hive"

    @classmethod
    def of(cls, config: Config) -> Self:
        vision, data = config.model.vision, config.data
        return cls(vision.tile_size, vision.tokens_per_tile, data.max_tiles, data.max_tokens, vision.family)

    def grid(self, size: tuple[int, int], images: int, tokenizer: Tokenizer) -> Grid:
        """For one of a sample's images. They share `max_tiles`, but not in a parent's tiling."""
        if self.family == "smolvlm":
            return choose_smolvlm_grid(*size, self.max_tiles, self.tile_size)
        if self.family == "internvl":
            fewest = tokenizer.style.images.min_tiles if tokenizer.style else 1
            return choose_grid(*size, self.max_tiles, self.tile_size, fewest)
        return choose_grid(*size, max(1, self.max_tiles // images), self.tile_size)


class StoredSample(NamedTuple):
    """A sample before its tiles are cut: each image is still its file's bytes."""

    tokens: Tokens
    images: list[bytes]
    grids: list[Grid]

    def shortened(self, encoding: Encoding, image_token: int) -> Self:
        tokens = cut(self.tokens, encoding.max_tokens)
        tiles = int(np.count_nonzero(tokens.ids == image_token)) // encoding.tokens_per_tile
        kept = sum(total <= tiles for total in accumulate(grid.tiles for grid in self.grids))
        return self._replace(tokens=tokens, images=self.images[:kept], grids=self.grids[:kept])

    def with_tiles(self, encoding: Encoding) -> Sample:
        cut_image = cut_smolvlm_tiles if encoding.family == "smolvlm" else cut_tiles
        tile_size = encoding.tile_size
        tiles = [
            tile
            for image, grid in zip(self.images, self.grids, strict=True)
            for tile in cut_image(decode_image(image), grid, tile_size)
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
    images, grids = read_images(record.images, template.tokenizer, encoding, measure)
    tokens = template.encode(
        record.messages, grids, encoding.tokens_per_tile, prompt=prompt, muted=record.muted
    )
    return StoredSample(tokens, images, grids)


def read_images(
    sources: Sequence[Path | bytes],
    tokenizer: Tokenizer,
    encoding: Encoding,
    measure: Callable[[bytes], tuple[int, int]] = checked_size,
) -> tuple[list[bytes], list[Grid]]:
    images, grids = [], []
    for source in sources:
        images.append(read_image(source))
        try:
            grids.append(encoding.grid(measure(images[-1]), len(sources), tokenizer))
        except BadRecord as fault:
            name = source if isinstance(source, Path) else f"image {len(images)}"
            raise BadRecord(fault.reason, f"{name}: {fault.detail}") from None
    return images, grids


def stored_prompt(
    messages: Sequence[tuple[str, str]],
    images: Sequence[str | Path | bytes],
    tokenizer: Tokenizer,
    encoding: Encoding,
    reply: str | None = None,
) -> StoredSample:
    """For answering `messages`, checked but not yet tiled. Images without a placeholder are put first.

    A `reply` follows as in training, up to the token that ends it, and is all that is supervised.
    """
    with as_user_error():
        turns = [make_message(role, text) for role, text in messages]
        if not turns:
            raise BadRecord(Reason.NO_CONVERSATION)
        turns = put_placeholders_first(turns, len(images) - count_placeholders(turns))
        turns, template = place_images(turns, len(images)), ChatTemplate(tokenizer)
        stored = encode_record(Record(turns, as_sources(images)), template, encoding, prompt=True)
        check_length(stored.tokens, encoding)
        if reply is None:
            return stored
        whole = [*turns, make_message(ASSISTANT, reply)]
        ids, supervised = template.encode(
            whole, stored.grids, encoding.tokens_per_tile, prompt=False, muted=range(len(turns))
        )
    end = len(ids) - supervised[::-1].argmax()
    return stored._replace(
        tokens=Tokens(ids[:end].astype(np.int64), supervised[:end])
    )  # As losses take them.


def as_sources(images: Sequence[str | Path | bytes]) -> list[Path | bytes]:
    return [image if isinstance(image, bytes) else Path(expanded(image)) for image in images]


def check_length(prompt: Tokens, encoding: Encoding) -> None:
    if len(prompt.ids) > encoding.max_tokens:
        raise UserError(f"the prompt has {len(prompt.ids)} tokens; the limit is {encoding.max_tokens}")
