"""Hugging Face and SentencePiece tokenizers behind one interface, with the special ids that HIVE needs."""

import hashlib
import io
import json
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import sentencepiece
import tokenizers
from more_itertools import flatten, intersperse

from hive_mega.errors import UserError
from hive_mega.paths import expanded


class SpecialIds(NamedTuple):
    begin_text: int
    end_text: int
    begin_header: int
    end_header: int
    end_turn: int
    image_start: int
    image: int
    image_end: int


SPELLINGS = tuple(f"<|{name}|>" for name in SpecialIds._fields)
# Huginn never trained the three ids that the image tokens take.
HUGINN_IDS = SpecialIds(65504, 65505, 65506, 65507, 65508, 65510, 65511, 65512)
HUGINN_VOCAB_SIZE = 65536

TRAINED_VOCAB_SIZE = 512
TRAINED_ALPHABET_SIZE = 96
UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What a part of a character decodes to.
UNTRAINABLE = "[\n\0\u2581\u2585]"  # SentencePiece has uses of its own for them.
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece would read it as a space.


class Tokenizer(ABC):
    file_name: ClassVar[str]

    def __init__(self, content: bytes, size: int, own_specials: Mapping[str, int]) -> None:
        self.content = content
        spare = count(size)
        self.special = SpecialIds(*(own_specials[s] if s in own_specials else next(spare) for s in SPELLINGS))
        if size == HUGINN_VOCAB_SIZE and self.special[:5] == HUGINN_IDS[:5]:
            self.special = HUGINN_IDS
        self.vocab_size = max(size, max(self.special) + 1)
        self.stop_ids: Sequence[int] = (self.special.begin_text, self.special.end_text, self.special.end_turn)
        self._own_size = size
        self._kept, self._lost = set[str](), set[str]()

    @staticmethod
    def load(source: str | Path) -> "Tokenizer":
        """Open a tokenizer file, a folder that holds one, or a hub name."""
        path = Path(expanded(source))
        if path.is_dir():
            file = _file_in(path)
            if file is None:
                raise UserError(f"{path} holds no tokenizer.json or tokenizer.model")
        else:
            file = path if path.is_file() else _download(str(source))
        return Tokenizer.parse(file.read_bytes(), str(file))

    @staticmethod
    def parse(content: bytes, name: str) -> "Tokenizer":
        try:
            return (_HuggingFace if name.endswith(".json") else _SentencePiece)(content)
        except Exception:  # `tokenizers` raises nothing more specific.
            raise UserError(f"{name} is neither a tokenizer.json nor a SentencePiece model") from None

    @staticmethod
    def train(texts: Sequence[str]) -> "Tokenizer":
        """A small SentencePiece model, the same for the same texts; what they lack is spelled in bytes."""
        if not any(" " in text for text in texts):  # Without a token, a space would come back as its mark.
            texts = [*texts, " "]
        alphabet = Counter(re.sub(UNTRAINABLE, "", "".join(texts)) + " ").most_common(TRAINED_ALPHABET_SIZE)
        spellable = re.compile(f"[{re.escape(''.join(letter for letter, _ in alphabet))} ]{{1,500}}")
        model = io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(run for text in texts for run in spellable.findall(text)),
            model_writer=model,
            model_type="bpe",
            vocab_size=TRAINED_VOCAB_SIZE - len(SPELLINGS),
            hard_vocab_limit=False,
            byte_fallback=True,
            character_coverage=1.0,
            user_defined_symbols=["\n\n"],
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            split_digits=True,
            bos_id=-1,
            eos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
        return _SentencePiece(model.getvalue())

    @staticmethod
    def is_in(folder: str | Path) -> bool:
        return _file_in(Path(folder)) is not None

    def save(self, folder: str | Path) -> None:
        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, self.file_name).write_bytes(self.content)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(self._canonical()).hexdigest()[:16]

    @cached_property
    def _keeps_ascii(self) -> bool:
        text = "".join(map(chr, range(128)))
        return _comparable(self.decode(self.encode(text))) == _comparable(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens and without ids past the vocabulary."""
        return self._decode([i for i in map(int, ids) if i < self._own_size and i not in self.special])

    def lost_characters(self, text: str) -> set[str]:
        """Those that it drops, or has no token for."""
        if text.isascii() and self._keeps_ascii:
            return set()
        characters = set(text)
        for character in characters - self._kept - self._lost:
            spelled = _comparable(self.decode(self.encode(f"a{character}")))
            (self._kept if spelled == _comparable(f"a{character}") else self._lost).add(character)
        return characters & self._lost

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Plain text: nothing is added, and the spelling of a special token stays text."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _canonical(self) -> bytes:
        """All that decides the ids, in one spelling."""


class _HuggingFace(Tokenizer):
    file_name = "tokenizer.json"

    def __init__(self, content: bytes) -> None:
        self._model = tokenizers.Tokenizer.from_str(content.decode("utf-8-sig"))
        if splitter := self._model.pre_tokenizer:  # Its state is its part of the JSON.
            _keep_unmatched_text(steps := json.loads(splitter.__getstate__()))
            splitter.__setstate__(json.dumps(steps).encode())
            self._model.pre_tokenizer = splitter
        self._model.no_padding()
        self._model.no_truncation()
        self._model.encode_special_tokens = True
        added = self._model.get_added_tokens_decoder()
        size = max(self._model.get_vocab().values()) + 1
        super().__init__(content, size, {token.content: i for i, token in added.items() if token.special})

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text, add_special_tokens=False).ids

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)

    def _canonical(self) -> bytes:
        parts = json.loads(tokenizers.Tokenizer.from_str(self.content.decode("utf-8-sig")).to_str())
        deciding = [parts[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
        return json.dumps(deciding, sort_keys=True).encode()


class _SentencePiece(Tokenizer):
    file_name = "tokenizer.model"

    def __init__(self, content: bytes) -> None:
        self._model = sentencepiece.SentencePieceProcessor()
        self._model.LoadFromSerializedProto(content)
        super().__init__(content, self._model.get_piece_size(), {})

    def encode(self, text: str) -> list[int]:
        if SPACE_MARK not in text or not self._model.is_byte(self._model.piece_to_id("<0xE2>")):
            return self._model.encode(text)
        mark = [self._model.piece_to_id(f"<0x{byte:02X}>") for byte in SPACE_MARK.encode()]
        return list(flatten(intersperse(mark, map(self._model.encode, text.split(SPACE_MARK)))))

    def _decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)

    def _canonical(self) -> bytes:
        return self._model.serialized_model_proto()


FILE_NAMES = (_HuggingFace.file_name, _SentencePiece.file_name)


def _keep_unmatched_text(step: dict[str, Any]) -> None:
    """Huginn's drops what its pattern does not match, such as combining marks. Other text keeps its ids."""
    if (step.get("type"), step.get("behavior"), step.get("invert")) == ("Split", "Removed", True):
        step["behavior"] = "Isolated"
    for inner in step.get("pretokenizers", ()):
        _keep_unmatched_text(inner)


def _comparable(text: str) -> str:
    return "".join(unicodedata.normalize("NFKC", text).casefold().split())


def _file_in(folder: Path) -> Path | None:
    """A run's is in its checkpoints."""
    places = (folder, *sorted(folder.glob("checkpoints/step-????????"), reverse=True))
    return next((place / name for place in places for name in FILE_NAMES if (place / name).is_file()), None)


def _download(name: str) -> Path:
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or name.endswith((".json", ".model")):
        raise UserError(f"the tokenizer {name} does not exist")
    from huggingface_hub import hf_hub_download

    for file_name in FILE_NAMES:
        try:
            return Path(hf_hub_download(name, file_name))
        except Exception as error:  # The types differ between releases of the hub's client.
            failure = type(error).__name__
    raise UserError(
        f"the tokenizer {name} is no file or folder, and the hub does not give it ({failure}); "
        "name a local copy with data.tokenizer=PATH"
    )
