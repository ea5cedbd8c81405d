"""Samples of any lengths as one batch."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np

from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError


@dataclass(frozen=True)
class Padding:
    """Each has the name and the meaning that transformers' tokenizers give it."""

    padding: bool | str = False
    padding_side: str | None = None
    pad_to_multiple_of: int | None = None
    truncation: bool | str = False
    max_length: int | None = None

    @classmethod
    def taken_from(cls, options: dict[str, Any], padding: bool) -> Self:
        given = {
            each.name: value for each in fields(cls) if (value := options.pop(each.name, None)) is not None
        }
        return replace(cls(padding), **given)

    def batch(self, samples: Sequence[Sample], tokenizer: Any, masks: bool) -> dict[str, list[list[int]]]:
        kept = [self._kept(sample, tokenizer) for sample in samples]
        rows = {
            "input_ids": [
                sample.input_ids[part].tolist() for sample, part in zip(samples, kept, strict=True)
            ],
            # `pad` knows no assistant_masks, and pads these with zeros.
            "token_type_ids": [
                sample.supervised[part].astype(int).tolist()
                for sample, part in zip(samples, kept, strict=True)
            ],
        }
        width = self.max_length if self.padding == "max_length" else None
        batch = dict(tokenizer.pad(rows, self.padding, width, self.pad_to_multiple_of, self.padding_side))
        supervised = batch.pop("token_type_ids")
        return batch | {"assistant_masks": supervised} if masks else batch

    def _kept(self, sample: Sample, tokenizer: Any) -> slice:
        limit, ids = self.max_length or tokenizer.model_max_length, sample.input_ids
        if not self.truncation or self.truncation == "do_not_truncate":
            if len(ids) > limit:
                raise UserError(f"a row has {len(ids)} tokens; without truncation=True, the limit is {limit}")
            return slice(None)
        part = slice(-limit, None) if tokenizer.truncation_side == "left" else slice(limit)
        is_image = ids == tokenizer.own.special.image
        if np.count_nonzero(is_image[part]) < np.count_nonzero(is_image):
            raise UserError(f"truncation to max_length={limit} would cut an image off")
        return part
