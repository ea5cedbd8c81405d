"""Conversations in Huginn's chat template, for any tokenizer that brings none of its own."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.markup import Escaper
from hive_mega.data.encoding.records import (
    ASSISTANT,
    PLACEHOLDER,
    SYSTEM,
    USER,
    Message,
    Tokens,
    Turn,
    count_placeholders,
    make_message,
    place_images,
)
from hive_mega.data.encoding.tiling import Grid
from hive_mega.data.encoding.tokenizer import SpecialIds, Tokenizer

HEADER_NAMES = {SYSTEM: "system", USER: "user", ASSISTANT: "Huginn"}


class HuginnChat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        assert isinstance(tokenizer.special, SpecialIds)
        self._tokenizer = tokenizer
        self._special = special = tokenizer.special
        self._special_set = frozenset(special)
        self._headers = {
            role: [special.begin_header, *self.plain(name), special.end_header, *self.plain("\n\n")]
            for role, name in HEADER_NAMES.items()
        }

    def encode(
        self,
        messages: Sequence[Message],
        grids: Sequence[Grid],
        tokens_per_tile: int,
        prompt: bool,
        muted: Collection[int],
    ) -> Tokens:
        special, images = self._special, (self._image(grid, tokens_per_tile) for grid in grids)
        ids, answers = [special.begin_text], []
        for turn, (role, text) in enumerate(messages):
            ids += self._headers[role]
            start = len(ids)
            first, *rest = [text] if role == ASSISTANT else text.split(PLACEHOLDER)
            ids += self.plain(first)
            for words in rest:
                ids += next(images) + self.plain(words)
            ids.append(special.end_turn)
            if role == ASSISTANT and turn not in muted:
                answers.append(slice(start, len(ids)))
        ids += self._headers[ASSISTANT] if prompt else [special.end_text]
        supervised = np.zeros(len(ids), bool)
        for answer in answers:
            supervised[answer] = True
        return Tokens(np.array(ids, np.int32), supervised)

    def render(self, turns: Sequence[Turn], prompt: bool, variables: Mapping[str, Any]) -> str:
        if variables:
            raise BadRecord(Reason.TEMPLATE, f"Huginn's has no use for {', '.join(variables)}")
        escape, messages = Escaper([*self._tokenizer.spellings.values(), PLACEHOLDER]).escape, []
        for turn in turns:
            content = turn["content"]
            parts = [{"text": content}] if isinstance(content, str) else content
            texts = [escape(part["text"]) if "text" in part else PLACEHOLDER for part in parts]
            messages.append(make_message(turn["role"], "\n".join(texts)))
        headers = {role: f"<|begin_header|>{name}<|end_header|>\n\n" for role, name in HEADER_NAMES.items()}
        placed = place_images(messages, count_placeholders(messages))
        body = "".join(f"{headers[role]}{text}<|end_turn|>" for role, text in placed)
        ending = headers[ASSISTANT] if prompt else "<|end_text|>"
        return "<|begin_text|>" + body.replace(PLACEHOLDER, "<|image|>") + ending

    def encode_rendered(self, rendered: str, grids: Sequence[Grid], tokens_per_tile: int) -> Tokens:
        if (places := rendered.count("<|image|>")) != len(grids):
            raise BadRecord(Reason.PLACEHOLDERS, f"{places} in the text, {len(grids)} images")
        special = {text: token for token, text in self._tokenizer.spellings.items()}
        ids, images = [], (self._image(grid, tokens_per_tile) for grid in grids)
        # As in `encode`, the line breaks after a header are not merged with the words.
        for piece in re.split(rf"({'|'.join(map(re.escape, special))}|(?<=<\|end_header\|>)\n\n)", rendered):
            if piece in special:
                ids += next(images) if piece == "<|image|>" else [special[piece]]
            else:
                ids += self.plain(Escaper.unescape(piece))
        return Tokens(np.array(ids, np.int32), np.zeros(len(ids), bool))

    def plain(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text) if text else []
        if not self._special_set.isdisjoint(ids):
            raise BadRecord(Reason.MALFORMED, "this tokenizer cannot spell a special token as text")
        return ids

    def _image(self, grid: Grid, tokens_per_tile: int) -> list[int]:
        special = self._special
        return [special.image_start, *[special.image] * (grid.tiles * tokens_per_tile), special.image_end]
