"""Our tokenizers as transformers', with chats encoded as training encodes them."""

import inspect
from collections.abc import Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from more_itertools import flatten
from tokenizers.processors import TemplateProcessing
from transformers import AddedToken, BatchEncoding, PreTrainedTokenizer, PreTrainedTokenizerFast

from hive_mega.checkpoint.tokenizer_settings import TOKENIZER_SETTINGS, tokenizer_settings
from hive_mega.data.encoding.markup import ESCAPED
from hive_mega.data.encoding.prompts import check_sight
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.integrations.transformers.chats import (
    Chat,
    Rendering,
    as_chats,
    check_untokenized,
    images_in,
    without_tiles,
)
from hive_mega.integrations.transformers.padding import Padding

# What a user may change and save. All that decides the ids is the model's.
CHOICES = ("model_max_length", "padding_side", "truncation_side", "pad_token", "clean_up_tokenization_spaces")
# What the Auto classes hand to everything that they open.
PASSED_ALONG = ("trust_remote_code", "code_revision", "use_fast", "config", "_from_auto", "_commit_hash")


class _Ours:
    """What the two classes share. Either opens the one that suits a folder."""

    own: Tokenizer
    chat_template: Any
    image_settings: Encoding | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | Path, **options: Any) -> Any:
        from hive_mega.checkpoint.files import read_settings  # See `classes`.
        from hive_mega.integrations.transformers.sources import find_encoding, locate

        folder = locate(pretrained_model_name_or_path, options)
        given = {name: options.pop(name) for name in CHOICES if name in options}
        # A pipeline hands the model's options on too, and the model has checked those.
        if (odd := options.keys() - {*PASSED_ALONG}) and "_from_pipeline" not in options:
            raise UserError(f"an export's tokenizer and processor do not take {', '.join(sorted(odd))}")
        own = Tokenizer.load(folder)
        stored = read_settings(folder, TOKENIZER_SETTINGS) if (folder / TOKENIZER_SETTINGS).exists() else {}
        chosen = {name: stored[name] for name in CHOICES if isinstance(stored.get(name), str | int)}
        kind = HiveFastTokenizer if own.file_name == "tokenizer.json" else HiveTokenizer
        settings = tokenizer_settings(own) | {"padding_side": "left"} | chosen | given
        tokenizer = kind(own, name_or_path=str(pretrained_model_name_or_path), **settings)
        tokenizer.image_settings = find_encoding(folder)
        return tokenizer

    def apply_chat_template(
        self,
        conversation: Any,
        *,
        chat_template: str | None = None,
        tokenize: bool = True,
        return_dict: bool | None = None,
        return_tensors: str | None = None,
        tokenizer_kwargs: dict[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """An image is one token here. The processor, which sees it, makes that as many as it needs."""
        self.check_template(chat_template)
        options |= tokenizer_kwargs or {}
        padding = Padding.taken_from(options, padding=False)
        rendering, (chats, is_batch) = Rendering.checked(self.own, options), as_chats(conversation)
        texts = [*map(rendering.text, chats)]
        self.check_images(chats)
        if not tokenize:
            check_untokenized(
                return_tensors=return_tensors, return_assistant_tokens_mask=rendering.masks, **asdict(padding)
            )
            return texts if is_batch else texts[0]
        samples = [*map(rendering.sample_without_tiles, chats, texts)]
        batch = _encoding(padding.batch(samples, self, rendering.masks), is_batch, return_tensors)
        if return_dict is None:  # transformers 5 has changed the default.
            parameters = inspect.signature(PreTrainedTokenizer.apply_chat_template).parameters
            return_dict = parameters["return_dict"].default
        return batch if return_dict or rendering.masks else batch["input_ids"]

    def __call__(self, text: Any = None, *arguments: Any, **options: Any) -> Any:
        """transformers' own, unless a template has escaped a user's text in it."""
        texts = text if isinstance(text, list | tuple) else [text]
        if not any(map(_is_escaped, texts)):
            return super().__call__(text, *arguments, **options)  # type: ignore[misc]
        padding, return_tensors = Padding.taken_from(options, False), options.pop("return_tensors", None)
        first = self.own.first_id if options.pop("add_special_tokens", True) else None
        if odd := [*map(repr, arguments), *options]:
            raise UserError(f"a template's text that spells a special token cannot be encoded with {odd[0]}")
        rows = padding.batch([without_tiles(each, self.own, first) for each in texts], self, masks=False)
        return _encoding(rows, texts is text, return_tensors)

    def encode(self, text: Any, *arguments: Any, **options: Any) -> Any:
        if _is_escaped(text):
            return self(text, *arguments, **options)["input_ids"]
        return super().encode(text, *arguments, **options)  # type: ignore[misc]

    def check_template(self, template: str | None = None) -> None:
        trained = tokenizer_settings(self.own)["chat_template"]
        if self.chat_template != trained or template not in (None, trained):
            raise UserError("chat_template cannot be changed: it is the one that the model was trained with")

    def check_images(self, chats: Sequence[Chat]) -> None:
        """A text model does not know the image token, and would take it for a word."""
        if self.image_settings:
            check_sight([*flatten(map(images_in, chats))], self.image_settings)

    def add_tokens(self, new_tokens: Any, special_tokens: bool = False) -> int:
        tokens = new_tokens if isinstance(new_tokens, list | tuple) else [new_tokens]
        known = {*self.get_vocab(), *self.own.spellings.values()}  # type: ignore[attr-defined]
        if new := [str(token) for token in tokens if str(token) not in known]:
            raise UserError(f"the model's vocabulary cannot grow, so {new[0]} cannot be added")
        return super().add_tokens(new_tokens, special_tokens)  # type: ignore[misc]

    def save_pretrained(self, save_directory: str | Path, *arguments: Any, **options: Any) -> Any:
        self.check_template()
        self.init_kwargs |= {name: getattr(self, name) for name in CHOICES}  # type: ignore[attr-defined]
        return super().save_pretrained(str(save_directory), *arguments, **options)  # type: ignore[misc]

    def _save_pretrained(self, save_directory: str, file_names: tuple[str, ...], **_: Any) -> tuple[str, ...]:
        """Byte for byte, since data sets and runs know a tokenizer by its fingerprint."""
        self.own.save(save_directory)
        return (*file_names, str(Path(save_directory, self.own.file_name)))


class HiveTokenizer(_Ours, PreTrainedTokenizer):  # type: ignore[misc]
    """For a SentencePiece model."""

    def __init__(self, own: Tokenizer, **settings: Any) -> None:
        self.own, self.pieces = own, sentencepiece.SentencePieceProcessor(model_proto=own.content)
        super().__init__(added_tokens_decoder=_special_tokens(own), **settings)

    @property
    def vocab_size(self) -> int:
        return self.pieces.get_piece_size()

    def get_vocab(self) -> dict[str, int]:
        return {self.pieces.id_to_piece(i): i for i in range(self.vocab_size)} | self.added_tokens_encoder

    def build_inputs_with_special_tokens(
        self, token_ids_0: list[int], token_ids_1: list[int] | None = None
    ) -> list[int]:
        """As a document starts in training, and as a template's output does already."""
        start = [self.own.special.begin_text]
        return start * (token_ids_0[:1] != start) + token_ids_0 + (token_ids_1 or [])

    def _tokenize(self, text: str, **kwargs: Any) -> list[str]:
        return self.pieces.id_to_piece(self.own.encode(text))

    def _decode(self, token_ids: Any, skip_special_tokens: bool = False, *_: Any, **__: Any) -> str:
        ids, spellings = [token_ids] if isinstance(token_ids, int) else token_ids, self.own.spellings
        if skip_special_tokens:
            return self.own.decode(ids)
        runs = groupby(ids, spellings.__contains__)
        return "".join(
            "".join(map(spellings.__getitem__, run)) if special else self.own.decode(run)
            for special, run in runs
        )

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def _convert_token_to_id(self, token: str) -> int:
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index: int) -> str:
        return self.pieces.id_to_piece(index) if index < self.vocab_size else ""


class HiveFastTokenizer(_Ours, PreTrainedTokenizerFast):  # type: ignore[misc]
    """For a tokenizer.json."""

    slow_tokenizer_class = HiveTokenizer  # type: ignore[assignment]

    def __init__(self, own: Tokenizer, **settings: Any) -> None:
        self.own, backend = own, tokenizers.Tokenizer.from_str(own.content.decode("utf-8-sig"))
        if own.style:
            own.style.add_tokens_to(backend)
        else:
            backend.add_special_tokens(
                [token for i, token in _special_tokens(own).items() if backend.id_to_token(i) is None]
            )
        start = [] if own.first_id is None else [(backend.id_to_token(own.first_id), own.first_id)]
        # Plain text starts as it does in training.
        if backend.encode("").ids != [token for _, token in start]:
            backend.post_processor = TemplateProcessing([*dict(start), "$A"], special_tokens=start)
        # transformers 4 would overwrite the file's own.
        settings["add_prefix_space"] = getattr(backend.pre_tokenizer, "add_prefix_space", False)
        super().__init__(tokenizer_object=backend, **settings)
        self.deprecation_warnings["Asking-to-pad-a-fast-tokenizer"] = True  # Our ids come without its call.


def _is_escaped(text: Any) -> bool:
    return isinstance(text, str) and bool(ESCAPED.search(text))


def _special_tokens(own: Tokenizer) -> dict[int, AddedToken]:
    return {i: AddedToken(text, special=True, normalized=False) for i, text in sorted(own.spellings.items())}


def _encoding(rows: dict[str, list[list[int]]], is_batch: bool, return_tensors: str | None) -> BatchEncoding:
    is_flat = not (is_batch or return_tensors)
    return BatchEncoding(
        {name: each[0] if is_flat else each for name, each in rows.items()}, None, return_tensors
    )
