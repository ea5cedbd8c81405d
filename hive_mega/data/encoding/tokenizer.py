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

from hive_mega.console import BarIfSlow
from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.markup import Markup
from hive_mega.data.encoding.parent_chat import ParentChat
from hive_mega.data.encoding.style import SETTINGS_FILES, STYLE_FILE, ChatStyle, read_style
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


class ParentIds(NamedTuple):
    """Those of `SpecialIds` that a parent has a use for. Several may be one token."""

    begin_text: int
    end_text: int
    end_turn: int
    image: int


SPELLINGS = tuple(f"<|{name}|>" for name in SpecialIds._fields)
# Huginn never trained the three ids that the image tokens take.
HUGINN_IDS = SpecialIds(65504, 65505, 65506, 65507, 65508, 65510, 65511, 65512)
HUGINN_VOCAB_SIZE = 65536

HUB_NAME = r"\w[\w.-]*/[\w.-]+"
TRAINED_VOCAB_SIZE = 512
TRAINED_ALPHABET_SIZE = 96
UNFINISHED = "\N{REPLACEMENT CHARACTER}"  # What a part of a character decodes to.
UNTRAINABLE = "[\n\0\u2581\u2585]"  # SentencePiece has uses of its own for them.
SPACE_MARK = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece would read it as a space.


class Tokenizer(ABC):
    file_name: ClassVar[str]
    special: SpecialIds | ParentIds
    style: ChatStyle | None = None  # None is Huginn's.
    chat: ParentChat | None = None
    preamble = ""  # What its template has the model write before an answer.

    def __init__(self, content: bytes, size: int, own_specials: Mapping[str, int]) -> None:
        self.content = content
        spare = count(size)
        self.special = SpecialIds(*(own_specials[s] if s in own_specials else next(spare) for s in SPELLINGS))
        if size == HUGINN_VOCAB_SIZE and self.special[:5] == HUGINN_IDS[:5]:
            self.special = HUGINN_IDS
        self.vocab_size = max(size, max(self.special) + 1)
        self.stop_ids: Sequence[int] = (self.special.begin_text, self.special.end_text, self.special.end_turn)
        self.spellings = dict(zip(self.special, SPELLINGS, strict=True))
        self.first_id: int | None = self.special.begin_text  # What plain text starts with.
        self._own_size = size
        self._kept, self._lost = set[str](), set[str]()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the library's model would forget to keep special tokens out of plain text."""
        return Tokenizer.parse, (self.content, self.file_name, self.style)

    @staticmethod
    def load(source: str | Path) -> "Tokenizer":
        """Open a tokenizer file, or a folder or hub name, which may bring a chat template too."""
        path = Path(expanded(source))
        if path.is_file():
            return Tokenizer.parse(path.read_bytes(), str(path))
        file = _file_in(path if path.is_dir() else _download(str(source)))
        if file is None:
            raise UserError(f"{path} holds no tokenizer.json or tokenizer.model")
        return Tokenizer.parse(file.read_bytes(), str(file), read_style(file.parent))

    @staticmethod
    def parse(content: bytes, name: str, style: ChatStyle | None = None) -> "Tokenizer":
        if style and not name.endswith(".json"):
            raise UserError(
                f"{name} has a chat template of its own, which needs a tokenizer.json beside it; "
                "AutoTokenizer's save_pretrained writes one"
            )
        try:
            if style:
                return _Parent(content, style)
            return (_HuggingFace if name.endswith(".json") else _SentencePiece)(content)
        except BadRecord as fault:
            raise UserError(f"the chat template of {name} cannot be used: {fault.detail}") from None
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
        if self.style:
            Path(folder, STYLE_FILE).write_text(self.style.model_dump_json(indent=1), encoding="utf-8")

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(
            self._canonical() + (self.style.canonical() if self.style else b"")
        ).hexdigest()[:16]

    @cached_property
    def _keeps_ascii(self) -> bool:
        text = "".join(map(chr, range(128)))
        return _comparable(self.decode(self.encode(text))) == _comparable(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text, without special tokens and without ids past the vocabulary."""
        return self._decode([i for i in map(int, ids) if i < self._own_size and i not in self.spellings])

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


class _Parent(_HuggingFace):
    """With its own special tokens and template. Its vocabulary does not grow."""

    def __init__(self, content: bytes, style: ChatStyle) -> None:
        super().__init__(content)
        self.style, model, named = style, self._model, style.named_tokens
        plain = model.encode("a")
        first_id = plain.ids[0] if plain.special_tokens_mask[:1] == [1] else None
        model.post_processor = None  # It may trim the spans of tokens.
        style.add_tokens_to(model)
        self.vocab_size = self._own_size = max(model.get_vocab().values()) + 1
        added = model.get_added_tokens_decoder()
        self.spellings = {i: token.content for i, token in added.items() if token.special}
        ids = {text: i for i, text in self.spellings.items()}
        if style.images.family != "hive" and style.images.token not in ids:
            raise BadRecord(
                Reason.TEMPLATE, f"its image token, {style.images.token}, is not in the vocabulary"
            )
        image = ids.get(style.images.token, self.vocab_size)
        self.spellings[image] = style.images.token

        begin, end = (ids.get(named.get(name, "")) for name in ("bos_token", "eos_token"))
        self.first_id = first_id if style.adds_bos is None else begin if style.adds_bos else None
        self.chat = ParentChat(style, Markup(model, self.spellings), image, self.first_id)
        self.preamble = self.chat.preamble
        stops = [each for each in (self.chat.end_turn, end, *style.stop_ids) if each is not None]
        if not stops:
            raise BadRecord(
                Reason.TEMPLATE, "it ends a turn with no special token, and there is no eos_token"
            )
        self.stop_ids = tuple(dict.fromkeys(stops))
        end = stops[0] if end is None else end
        self.special = ParentIds(end if begin is None else begin, end, stops[0], image)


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
    if not re.fullmatch(HUB_NAME, name) or name.endswith((".json", ".model")):
        raise UserError(f"the tokenizer {name} does not exist")
    from huggingface_hub import snapshot_download

    try:
        files = [*FILE_NAMES, *SETTINGS_FILES]
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=BarIfSlow))
    except Exception as error:  # The types differ between releases of the hub's client.
        raise UserError(
            f"the tokenizer {name} is no file or folder, and the hub does not give it "
            f"({type(error).__name__}); name a local copy with data.tokenizer=PATH"
        ) from None
