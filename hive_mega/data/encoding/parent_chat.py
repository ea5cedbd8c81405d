"""Conversations in a parent's own chat template, token for token as transformers encodes them."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import accumulate
from operator import itemgetter
from os.path import commonprefix
from typing import Any

import numpy as np
from more_itertools import interleave_longest

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.markup import MARK, Markup
from hive_mega.data.encoding.records import ASSISTANT, PLACEHOLDER, USER, Message, Tokens, Turn
from hive_mega.data.encoding.sandbox import Template
from hive_mega.data.encoding.style import ChatStyle
from hive_mega.data.encoding.tiling import Grid

# Data parts an image from its words by a line break. A processor's template has its own way.
IMAGE_PART = re.compile(f"\n?{PLACEHOLDER}\n?")


class ParentChat:
    def __init__(self, style: ChatStyle, markup: Markup, image_id: int, first_id: int | None) -> None:
        """`first_id` is what the tokenizer puts before plain text."""
        self._style, self._markup, self._image_id, self._first_id = style, markup, image_id, first_id
        self._template = Template(style.template)
        self._variables: dict[str, Any] = {
            "tools": None,
            "documents": None,
            "starts_with_bos": first_id is not None,
        }
        self._variables |= style.named_tokens
        self._image_alias = markup.resolve(style.images.token)

        question, answer = Message(USER, "Why?"), Message(ASSISTANT, "Because.")
        asked = self._render([self._turn(question)], True)
        self._lead = markup.resolve(asked.rpartition(question.text)[2])  # From a question to its answer.
        answered = self._render([self._turn(question), self._turn(answer)], False)
        if question.text not in asked or answer.text not in answered:
            raise BadRecord(Reason.TEMPLATE, "it leaves out the words of a turn")
        before = markup.resolve(answered.rpartition(answer.text)[0])
        # What the model writes before its words, such as a space, or Qwen3's empty reasoning.
        self.preamble = markup.alias.sub("", before[self._answer_start(before, "", is_asked=True) :])
        self._closing = re.compile(rf"\s*{markup.alias.pattern}")
        closing = self._closing.match(markup.resolve(answered.rpartition(answer.text)[2]))
        self.end_turn = int(closing[1]) if closing else None

    def encode(
        self,
        messages: Sequence[Message],
        grids: Sequence[Grid],
        tokens_per_tile: int,
        prompt: bool,
        muted: Collection[int],
    ) -> Tokens:
        turns = [*map(self._turn, messages)]
        rendered = self._render(turns, prompt)
        answers = [place for place, (role, _) in enumerate(messages) if role == ASSISTANT]
        # A second rendering, with a mark after each answer, shows where they end.
        for place in answers:
            turns[place] = self._turn(messages[place], MARK)
        pieces = self._render(turns, prompt).split(MARK) if answers else [rendered]
        if len(pieces) != len(answers) + 1 or "".join(pieces) != rendered:
            raise BadRecord(Reason.TEMPLATE, "it drops, repeats or rewrites the end of an answer")
        pieces = self._with_images(pieces, grids)
        text, spans = "".join(pieces), []
        for place, piece, end in zip(answers, pieces, accumulate(map(len, pieces)), strict=False):
            if place not in muted:
                is_asked = place > 0 and messages[place - 1].role == USER
                start = end - len(piece) + self._answer_start(piece, messages[place].text, is_asked)
                closing = self._closing.match(text, end)
                spans.append((start, closing.end() if closing else end))
        return self._tokenize(text, spans, tokens_per_tile)

    def render(self, turns: Sequence[Turn], prompt: bool, variables: Mapping[str, Any]) -> str:
        return self._render([self._escaped(turn) for turn in turns], prompt, **self._escape_all(variables))

    def encode_rendered(self, rendered: str, grids: Sequence[Grid], tokens_per_tile: int) -> Tokens:
        return self._tokenize(self._with_images([rendered], grids)[0], [], tokens_per_tile)

    def plain(self, text: str) -> list[int]:
        return self._markup.tokenize(text)[0].tolist()

    def _render(self, turns: Sequence[Turn], prompt: bool, /, **variables: Any) -> str:
        given = {"messages": turns, "add_generation_prompt": prompt}
        return self._template.render(**self._variables | variables | given)

    def _turn(self, message: Message, mark: str = "") -> Turn:
        role, text = message
        escape, token = self._markup.escape, self._style.images.token
        if role == ASSISTANT:
            words = text.rstrip()
            texts = [escape(words) + mark + text[len(words) :]]
        else:
            texts = [
                *map(escape, IMAGE_PART.split(text) if self._style.takes_parts else text.split(PLACEHOLDER))
            ]
        return {"role": role, "content": [*_parts(texts)] if self._style.takes_parts else token.join(texts)}

    def _escaped(self, turn: Turn) -> Turn:
        turn = self._escape_all(turn)
        content = turn["content"]
        if self._style.takes_parts:
            return turn | {"content": [*_parts([content])] if isinstance(content, str) else content}
        if isinstance(content, str):
            return turn
        return turn | {"content": "\n".join(part.get("text", self._style.images.token) for part in content)}

    def _escape_all(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escape_all(key): self._escape_all(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [*map(self._escape_all, value)]
        return self._markup.escape(value) if isinstance(value, str) else value

    def _with_images(self, pieces: Sequence[str], grids: Sequence[Grid]) -> list[str]:
        """Resolved, with each image spelled out."""
        resolve = self._markup.resolve
        split = [resolve(piece).split(self._image_alias) for piece in pieces]
        if (places := sum(len(texts) - 1 for texts in split)) != len(grids):
            raise BadRecord(Reason.PLACEHOLDERS, f"{places} in the template's text, {len(grids)} images")
        images = (resolve(self._style.images.spell(grid)) for grid in grids)
        return ["".join(interleave_longest(texts, [next(images) for _ in texts[1:]])) for texts in split]

    def _answer_start(self, piece: str, words: str, is_asked: bool) -> int:
        """Where the model starts to write, in text that ends with its words or what the template kept."""
        kept = commonprefix([piece[::-1], words.rstrip()[::-1]]).rstrip()  # noqa: RUF071 (they are no paths)
        start = len(piece) - len(kept)
        lead = piece.rfind(self._lead, 0, start) if is_asked else -1
        return start if lead < 0 else lead + len(self._lead)

    def _tokenize(self, text: str, spans: Sequence[tuple[int, int]], tokens_per_tile: int) -> Tokens:
        ids, offsets = self._markup.tokenize(text)
        supervised = np.zeros(len(ids), bool)
        for start, end in spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            if first < len(ids) and offsets[first][0] < start and text[start : offsets[first][1]].isspace():
                first += 1  # The prompt's last token has swallowed a space.
            supervised[first : bisect_left(offsets, end, key=itemgetter(0))] = True
        # A processor lets its tokenizer add the first token, unless the template has.
        if self._style.takes_parts and self._first_id is not None and self._first_id not in ids[:1]:
            ids, supervised = np.insert(ids, 0, self._first_id), np.insert(supervised, 0, False)
        supervised[:1] = False  # Nothing predicts it.
        repeats = np.where(ids == self._image_id, tokens_per_tile, 1)
        return Tokens(ids.repeat(repeats), supervised.repeat(repeats))


def _parts(texts: Sequence[str]) -> Iterator[dict[str, str]]:
    """With an image between each two texts."""
    for place, text in enumerate(texts):
        if place:
            yield {"type": "image"}
        if text or len(texts) == 1:
            yield {"type": "text", "text": text}
