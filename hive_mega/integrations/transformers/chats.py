"""transformers' messages as the template's text, and as training's tokens."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from more_itertools import flatten

from hive_mega.data.encoding.chat import ChatTemplate
from hive_mega.data.encoding.faults import as_user_error
from hive_mega.data.encoding.prompts import as_files, check_sight, render_conversation
from hive_mega.data.encoding.records import (
    PLACEHOLDER,
    Tokens,
    Turn,
    count_placeholders,
    place_images,
)
from hive_mega.data.encoding.sample import Encoding, Sample, StoredSample, as_sources, read_images
from hive_mega.data.encoding.tiling import Grid
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.reading.turns import Conversation
from hive_mega.errors import UserError
from hive_mega.integrations.transformers.images import image_of

Chat = Sequence[Turn]
TURN_FIELDS = ("role", "content")
OPEN_END = "HereTheModelGoesOn"


def as_chats(conversation: Any) -> tuple[list[Chat], bool]:
    """With whether it is a batch."""
    if isinstance(conversation, str | Mapping) or not len(conversation):
        raise UserError("a conversation is a list of messages, each with a role and content")
    is_batch = not isinstance(conversation[0], Mapping)
    return [
        getattr(each, "messages", each) for each in (conversation if is_batch else [conversation])
    ], is_batch


def images_in(chat: Chat) -> list[Any]:
    """None for a part that only marks a place."""
    return [image_of(part) for turn in chat for part in _parts(turn) if part["type"] != "text"]


def check_untokenized(**options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None and value is not False]:
        raise UserError(f"without tokenize=True, there is no use for {', '.join(given)}")


def without_tiles(text: str, tokenizer: Tokenizer, first_id: int | None) -> Sample:
    """A template's text, with one token for each image. It gets `first_id`, unless it starts with that."""
    grids = [Grid(1, 1)] * text.count(tokenizer.spellings[tokenizer.special.image])
    with as_user_error():
        ids = ChatTemplate(tokenizer).chat.encode_rendered(text, grids, 1).ids
    if first_id is not None and first_id not in ids[:1]:
        ids = np.insert(ids, 0, first_id)
    return Sample(ids, np.zeros(len(ids), bool), np.empty(0, np.uint8))


@dataclass(frozen=True)
class Rendering:
    """The options of one `apply_chat_template` call."""

    tokenizer: Tokenizer
    prompts: bool
    continues: bool
    masks: bool
    variables: Mapping[str, Any]

    @classmethod
    def checked(cls, tokenizer: Tokenizer, options: Mapping[str, Any]) -> Self:
        variables = {name: value for name, value in options.items() if value is not None}
        prompts, continues, masks = (
            bool(variables.pop(name, False))
            for name in ("add_generation_prompt", "continue_final_message", "return_assistant_tokens_mask")
        )
        if continues and (prompts or masks):
            raise UserError(
                "continue_final_message excludes add_generation_prompt and return_assistant_tokens_mask"
            )
        known = re.findall(r"\w+", tokenizer.style.template) if tokenizer.style else ()
        if odd := sorted(variables.keys() - {*known}):
            raise UserError(
                f"the chat template has no use for {', '.join(odd)}; an image pipeline takes the options of "
                "generate in generate_kwargs"
            )
        return cls(tokenizer, prompts, continues, masks, variables)

    def text(self, chat: Chat) -> str:
        text = render_conversation(chat, self.tokenizer, self.prompts, **self.variables)
        if not self.continues:
            return text
        *before, last = _parts(chat[-1]) or [{"type": "text", "text": ""}]
        if last["type"] == "text":
            marked = {**chat[-1], "content": [*before, {**last, "text": last["text"] + OPEN_END}]}
            text = render_conversation([*chat[:-1], marked], self.tokenizer, False, **self.variables)
        if OPEN_END not in text:
            raise UserError("continue_final_message needs a last message that ends in text")
        return text.rpartition(OPEN_END)[0]

    def places(self, chat: Chat) -> list[Any]:
        """As `images_in`. In a row for training, placeholders may take the image parts' place."""
        return images_in(chat) or [None] * (count_placeholders(_as_read(chat).messages) if self.masks else 0)

    def sample(self, chat: Chat, text: str, images: Sequence[Any], encoding: Encoding) -> Sample:
        check_sight(images, encoding)
        with as_user_error():
            files, grids = read_images(as_sources(as_files(images)), self.tokenizer, encoding)
            tokens = self._tokens(chat, text, grids, encoding.tokens_per_tile)
        return StoredSample(tokens, files, grids).with_tiles(encoding)

    def sample_without_tiles(self, chat: Chat, text: str) -> Sample:
        with as_user_error():
            return Sample(
                *self._tokens(chat, text, [Grid(1, 1)] * len(images_in(chat)), 1), np.empty(0, np.uint8)
            )

    def _tokens(self, chat: Chat, text: str, grids: Sequence[Grid], tokens_per_tile: int) -> Tokens:
        template = ChatTemplate(self.tokenizer)
        if not self.masks:
            return template.chat.encode_rendered(text, grids, tokens_per_tile)
        plain = [{name: turn[name] for name in TURN_FIELDS} for turn in chat]
        if text != render_conversation(plain, self.tokenizer, self.prompts):
            others = {*self.variables, *flatten(chat)} - {*TURN_FIELDS}
            raise UserError(
                "return_assistant_tokens_mask encodes as preprocessing does, which gives the template no "
                + ", ".join(sorted(others))
            )
        talk = _as_read(chat)
        if (marked := count_placeholders(talk.messages)) != len(grids):
            raise UserError(
                f"with return_assistant_tokens_mask, as in preprocessing, {PLACEHOLDER} in a question stands "
                f"for an image; a chat has {marked} places for {len(grids)} images"
            )
        messages = place_images(talk.messages, len(grids))
        return template.encode(messages, grids, tokens_per_tile, prompt=self.prompts, muted=talk.muted)


def _parts(turn: Turn) -> Sequence[Mapping[str, Any]]:
    content = turn["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_read(chat: Chat) -> Conversation:
    """By preprocessing's reader, which is given only the images' places."""
    talk = Conversation(ignored=[])
    for turn in chat:
        content = turn["content"]
        if not isinstance(content, str):
            content = [dict(part) if part["type"] == "text" else {"type": "image"} for part in content]
        with as_user_error():
            talk.add_turns([{**turn, "content": content}])
    return talk
