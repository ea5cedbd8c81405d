"""How a parent writes its conversations, gathered from transformers' files into one that travels."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import tokenizers
from more_itertools import always_iterable
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from hive_mega.data.encoding.image_style import ImageStyle, read_image_style, read_json
from hive_mega.errors import UserError

STYLE_FILE = "hive-chat.json"
STYLE_VERSION = 1
TEMPLATE_FILE = "chat_template.jinja"
SETTINGS_FILES = (  # All that is read here.
    *(STYLE_FILE, TEMPLATE_FILE, "chat_template.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("config.json", "generation_config.json", "processor_config.json", "preprocessor_config.json"),
)
PARENT_TYPES = ("llama", "qwen2", "qwen3", "idefics3", "smolvlm", "internvl")
HUGINN_MARK = "<|begin_header|>"
# For a base model. It needs no token that the model has not seen.
DEFAULT_TEMPLATE = (
    "{{ bos_token if starts_with_bos }}{% for message in messages %}"
    "{{ message.role | capitalize }}: {{ message.content | trim }}"
    "{{ eos_token if message.role == 'assistant' }}{{ '\\n' }}"
    "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
)


class AddedToken(BaseModel):
    content: str
    special: bool = True
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False
    normalized: bool = False


class ChatStyle(BaseModel):
    model_config = ConfigDict(frozen=True)

    version: int = STYLE_VERSION
    template: str
    named_tokens: dict[str, str]  # Such as bos_token. The template may use them.
    added_tokens: list[AddedToken]  # As transformers adds them to those of tokenizer.json.
    adds_bos: bool | None  # To plain text. If none, tokenizer.json decides.
    stop_ids: list[NonNegativeInt]
    images: ImageStyle

    @property
    def takes_parts(self) -> bool:
        """A processor's template takes a turn's content as a list of texts and images."""
        return self.images.family != "hive" and self.template != DEFAULT_TEMPLATE

    def add_tokens_to(self, model: tokenizers.Tokenizer) -> None:
        """Those that transformers adds or makes special. The tokens of images are special in any case."""
        own = {token.content: token for token in model.get_added_tokens_decoder().values()}
        new = [token for token in self.added_tokens if token.content not in own]
        model.add_tokens([tokenizers.AddedToken(**token.model_dump()) for token in new])
        special = {token.content for token in self.added_tokens if token.special} | self.images.spellings
        for token in own.values():
            if token.content in special and not token.special:
                token.special = True
                model.add_special_tokens([token])

    def canonical(self) -> bytes:
        """All that decides a sample."""
        deciding = self.model_dump(exclude={"version": True, "stop_ids": True, "images": {"max_tiles"}})
        return json.dumps(deciding, sort_keys=True).encode()

    @classmethod
    def parse(cls, content: bytes, name: str) -> Self:
        try:
            if json.loads(content)["version"] > STYLE_VERSION:
                raise UserError(f"{name} was written by a newer hive-mega; upgrade to open it")
            return cls.model_validate_json(content)
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{name} is damaged") from None


def describe_style_differences(found: ChatStyle | None, wanted: ChatStyle | None) -> list[str]:
    if not (found and wanted):
        return [] if found == wanted else ["a parent's chat template" if found else "Huginn's chat template"]
    first, second = (json.loads(style.canonical()) for style in (found, wanted))
    names = {"template": "another chat template", "images": "other image tokens or tiling"}
    return [*{names.get(key, "other special tokens"): None for key in first if first[key] != second[key]}]


def read_style(folder: Path) -> ChatStyle | None:
    """None stands for Huginn's."""
    if (own := folder / STYLE_FILE).is_file():
        return ChatStyle.parse(own.read_bytes(), str(own))
    try:
        return _from_transformers(folder)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(f"the tokenizer's settings in {folder} have an impossible {key}") from None
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UserError(f"the tokenizer's settings in {folder} are damaged ({error!r})") from None


def _from_transformers(folder: Path) -> ChatStyle | None:
    model, settings = read_json(folder / "config.json"), read_json(folder / "tokenizer_config.json")
    template = _template(folder, settings)
    if HUGINN_MARK in template if template else model.get("model_type") not in PARENT_TYPES:
        return None
    if settings.get("split_special_tokens"):
        raise UserError(f"{folder}/tokenizer_config.json sets split_special_tokens, which is not implemented")
    if "added_tokens_decoder" not in settings:  # Only then does transformers read the older file.
        settings |= read_json(folder / "special_tokens_map.json")
    extra = settings.get("extra_special_tokens")
    named = {
        name: _spelling(token)
        for name, token in (settings | (extra if isinstance(extra, dict) else {})).items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    generation = read_json(folder / "generation_config.json") or model.get("text_config") or model
    return ChatStyle(
        template=template or DEFAULT_TEMPLATE,
        named_tokens=named,
        added_tokens=list(_added_tokens(settings, named)),
        adds_bos=settings.get("add_bos_token"),
        stop_ids=list(always_iterable(generation.get("eos_token_id"))),
        images=read_image_style(folder, named),
    )


def _template(folder: Path, settings: Mapping[str, Any]) -> str | None:
    """A processor's wins over a tokenizer's."""
    found = read_json(folder / "chat_template.json").get("chat_template")
    if not found and (folder / TEMPLATE_FILE).is_file():
        found = (folder / TEMPLATE_FILE).read_text(encoding="utf-8")
    found = found or read_json(folder / "processor_config.json").get("chat_template")
    found = found or settings.get("chat_template")
    if isinstance(found, list):
        found = {each["name"]: each["template"] for each in found}
    return found["default"] if isinstance(found, dict) else found


def _added_tokens(settings: Mapping[str, Any], named: Mapping[str, str]) -> Iterator[AddedToken]:
    by_id = sorted(settings.get("added_tokens_decoder", {}).items(), key=lambda item: int(item[0]))
    listed = {token["content"]: token for _, token in by_id}
    extra = settings.get("extra_special_tokens")
    more = [*(settings.get("additional_special_tokens") or ()), *(extra if isinstance(extra, list) else ())]
    for spelling in (*named.values(), *map(_spelling, more)):
        listed[spelling] = listed.get(spelling, {"content": spelling}) | {"special": True}
    return map(AddedToken.model_validate, listed.values())


def _spelling(token: str | Mapping[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]
