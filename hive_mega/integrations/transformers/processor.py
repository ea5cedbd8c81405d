"""Preprocessing's own encoding, as a transformers processor."""

import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from transformers import BatchFeature, ProcessorMixin

from hive_mega.config.options import ModelOptions
from hive_mega.data.encoding.prompts import encode_conversation, encode_rendered, is_rendered
from hive_mega.data.encoding.records import PLACEHOLDER
from hive_mega.data.encoding.sample import Encoding, Sample
from hive_mega.errors import UserError
from hive_mega.integrations.transformers.chats import Rendering, as_chats, check_untokenized, images_in
from hive_mega.integrations.transformers.images import as_source, by_row
from hive_mega.integrations.transformers.padding import Padding
from hive_mega.integrations.transformers.tokenizer import HiveTokenizer


@dataclass
class ImageSettings:
    """Pipelines batch pixels only for a processor that has an `image_processor`, and save that themselves."""

    encoding: Encoding

    def save_pretrained(self, save_directory: str | Path, **_: Any) -> None:
        from hive_mega.checkpoint.export import write_image_settings  # See `classes`.

        write_image_settings(Path(save_directory), self.encoding)


class HiveProcessor(ProcessorMixin):
    attributes = ["tokenizer"]  # noqa: RUF012 (transformers declares it)
    tokenizer_class = "AutoTokenizer"

    def __init__(self, tokenizer: Any, encoding: Encoding) -> None:
        super().__init__(tokenizer, chat_template=tokenizer.chat_template)
        self.encoding, self.image_processor = encoding, ImageSettings(encoding)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Self:  # type: ignore[override]
        """Takes `max_tiles`, and the tokenizer's options."""
        from hive_mega.integrations.transformers.sources import locate, read_encoding  # See `classes`.

        folder = locate(pretrained_model_name_or_path, options)
        encoding = read_encoding(folder)
        if max_tiles := ModelOptions.checked(max_tiles=options.pop("max_tiles", None)).max_tiles:
            encoding = replace(encoding, max_tiles=max_tiles)
        options = {"model_max_length": encoding.max_tokens} | options
        return cls(HiveTokenizer.from_pretrained(folder, **options), encoding)

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **options: Any) -> Any:
        self.tokenizer.check_template(self.chat_template)
        self.image_processor.save_pretrained(save_directory)
        return super().save_pretrained(str(save_directory), *arguments, **options)

    def to_dict(self, **_: Any) -> dict[str, Any]:
        return {"processor_class": type(self).__name__}

    @property
    def model_input_names(self) -> list[str]:
        return ["input_ids", "attention_mask", "pixel_values"]

    @property
    def image_token(self) -> str:
        return self.tokenizer.own.spellings[self.image_token_id]

    @property
    def image_token_id(self) -> int:
        return self.tokenizer.own.special.image

    def __call__(
        self,
        images: Any = None,
        text: Any = None,
        *,
        return_tensors: str | None = "pt",
        add_special_tokens: bool = True,
        **options: Any,
    ) -> BatchFeature:
        """A text and its images, or a list of each.

        A bare question gets the chat template, unless `add_special_tokens` is off. A template's text is kept.
        """
        padding, own = Padding.taken_from(options, padding=True), self.tokenizer.own
        if options:
            raise UserError(f"the processor does not take {', '.join(options)}")
        texts = [text] if isinstance(text, str) else [] if text is None else [*text]
        if not texts or not all(isinstance(each, str) for each in texts):
            raise UserError("text= takes a string or a list of them; give messages to apply_chat_template")
        final = [not add_special_tokens or is_rendered(each, own) for each in texts]
        texts = [
            each if is_final else each.replace(self.image_token, PLACEHOLDER)
            for each, is_final in zip(texts, final, strict=True)
        ]
        marked = [
            each.count(self.image_token if is_final else PLACEHOLDER)
            for each, is_final in zip(texts, final, strict=True)
        ]
        samples, encoding = [], replace(self.encoding, max_tokens=sys.maxsize)  # `padding` has the limit.
        for each, is_final, its_images in zip(texts, final, by_row(images, marked), strict=True):
            encode = encode_rendered if is_final else encode_conversation
            samples.append(encode(each, [*map(as_source, its_images)], own, encoding))
        return self._batch(samples, padding, return_tensors)

    def apply_chat_template(  # type: ignore[override]
        self,
        conversation: Any,
        chat_template: str | None = None,
        *,
        tokenize: bool = False,
        return_dict: bool = False,
        return_tensors: str | None = None,
        processor_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """`images` are those of the parts that only mark a place."""
        self.tokenizer.check_template(chat_template or self.chat_template)
        options |= processor_kwargs or {}
        padding, images = Padding.taken_from(options, padding=tokenize), options.pop("images", None)
        rendering, (chats, is_batch) = Rendering.checked(self.tokenizer.own, options), as_chats(conversation)
        texts = [*map(rendering.text, chats)]
        self.tokenizer.check_images(chats)
        if not tokenize:
            check_untokenized(
                images=images,
                return_dict=return_dict,
                return_tensors=return_tensors,
                return_assistant_tokens_mask=rendering.masks,
                **asdict(padding),
            )
            return texts if is_batch else texts[0]
        found = [*map(images_in if images is None else rendering.places, chats)]
        supplied = by_row(images, [sum(each is None for each in row) for row in found])
        samples = [
            rendering.sample(chat, text, _filled(own, others), self.encoding)
            for chat, text, own, others in zip(chats, texts, found, supplied, strict=True)
        ]
        batch = self._batch(samples, padding, return_tensors, rendering.masks)
        return batch if return_dict or rendering.masks else batch["input_ids"]

    def decode(self, token_ids: Any, skip_special_tokens: bool = True, **options: Any) -> Any:
        return self.tokenizer.decode(token_ids, skip_special_tokens=skip_special_tokens, **options)

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = True, **options: Any) -> list[str]:
        return [self.decode(ids, skip_special_tokens, **options) for ids in sequences]

    def _batch(
        self, samples: Sequence[Sample], padding: Padding, return_tensors: str | None, masks: bool = False
    ) -> BatchFeature:
        """Pipelines join the rows' pixels only under this name, and only if every row has the key."""
        batch: dict[str, Any] = padding.batch(samples, self.tokenizer, masks)
        batch["pixel_values"] = np.concatenate([sample.tiles for sample in samples])
        return BatchFeature(batch, return_tensors)


def _filled(found: Sequence[Any], supplied: Sequence[Any]) -> list[Any]:
    if (bare := sum(each is None for each in found)) != len(supplied):
        raise UserError(
            f"{bare} image parts or placeholders hold no image, and images= has {len(supplied)} for them"
        )
    rest = iter(supplied)
    return [as_source(next(rest) if each is None else each) for each in found]
