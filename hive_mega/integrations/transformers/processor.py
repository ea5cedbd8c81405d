"""Preprocessing's own encoding, as a transformers processor."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature

from hive_mega.checkpoint.pretrained import IMAGE_SETTINGS, fetch, read_settings
from hive_mega.data.encoding.prompts import Conversation, encode_conversation
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import Tokenizer


class HiveProcessor:
    def __init__(self, tokenizer: Tokenizer, encoding: Encoding) -> None:
        self.tokenizer, self.encoding = tokenizer, encoding

    @classmethod
    def from_pretrained(cls, source: str | Path, **hub_options: Any) -> Self:
        folder = fetch(source)
        return cls(Tokenizer.load(folder), Encoding(**read_settings(folder, IMAGE_SETTINGS)))

    def __call__(
        self, text: str | Sequence[Conversation], images: Any = None, return_tensors: str = "pt"
    ) -> BatchFeature:
        """A question and its images, or a list of each. The chat template is applied; rows end together."""
        texts, images = ([text], [images]) if isinstance(text, str) else (text, images or [None] * len(text))
        prompts = [
            encode_conversation(each, _as_list(own), self.tokenizer, self.encoding)
            for each, own in zip(texts, images, strict=True)
        ]
        rows = [torch.from_numpy(prompt.input_ids).long() for prompt in prompts]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        inputs = {
            "input_ids": ids.where(ids >= 0, self.tokenizer.special.end_text),
            "attention_mask": (ids >= 0).long(),
            "tiles": torch.from_numpy(np.concatenate([prompt.tiles for prompt in prompts])),
        }
        return BatchFeature(inputs, return_tensors)

    def decode(self, ids: Iterable[int], **options: Any) -> str:
        """Always without special tokens."""
        return self.tokenizer.decode(ids)

    def batch_decode(self, rows: Iterable[Iterable[int]], **options: Any) -> list[str]:
        return [self.decode(ids) for ids in rows]


def _as_list(images: Any) -> Sequence[Any]:
    return images if isinstance(images, list | tuple) else [] if images is None else [images]
