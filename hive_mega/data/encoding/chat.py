"""Huginn's chat encoding, with the mask of the tokens that the loss is taken on."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.records import ASSISTANT, PLACEHOLDER, SYSTEM, USER, Document, Message
from hive_mega.data.encoding.tokenizer import UNFINISHED, Tokenizer

HEADER_NAMES = {SYSTEM: "system", USER: "user", ASSISTANT: "Huginn"}
# Tokenizers take much memory for a long text. A block ends before a word, where they would split anyway.
TEXT_BLOCK = re.compile(r".{1,200000}(?:\Z|(?<=\w)(?= \w))|.{1,200000}", re.DOTALL)
CHARACTER_TOKENS = 4  # The most that one is spelled in.


class Tokens(NamedTuple):
    ids: np.ndarray
    supervised: np.ndarray


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._special = special = tokenizer.special
        self._special_set = frozenset(special)
        self._headers = {
            role: [special.begin_header, *self._plain(name), special.end_header, *self._plain("\n\n")]
            for role, name in HEADER_NAMES.items()
        }

    def encode(
        self,
        messages: Sequence[Message],
        image_tokens: Sequence[int],
        *,
        prompt: bool,
        muted: Collection[int] = (),
    ) -> Tokens:
        """A whole conversation, or a prompt that ends where the assistant starts to speak."""
        special, sizes = self._special, iter(image_tokens)
        ids, answers = [special.begin_text], []
        for turn, (role, text) in enumerate(messages):
            ids += self._headers[role]
            start = len(ids)
            first, *rest = [text] if role == ASSISTANT else text.split(PLACEHOLDER)
            ids += self._plain(first)
            for words in rest:
                ids += [special.image_start, *[special.image] * next(sizes), special.image_end]
                ids += self._plain(words)
            ids.append(special.end_turn)
            if role == ASSISTANT and turn not in muted:
                answers.append(slice(start, len(ids)))
        ids += self._headers[ASSISTANT] if prompt else [special.end_text]
        supervised = np.zeros(len(ids), bool)
        for answer in answers:
            supervised[answer] = True
        return Tokens(np.array(ids, np.int32), supervised)

    def encode_document(self, document: Document, limit: int) -> Iterator[Tokens]:
        """In as many samples as it takes. Each starts with begin_text, and all the rest is supervised."""
        blocks = TEXT_BLOCK.findall(document.text)
        ids = [*chain.from_iterable(map(self._plain, blocks)), *[self._special.end_text] * document.ends]
        start = 0
        while start < len(ids):
            last = min(start + max(limit - 1, 1), len(ids))
            ends = range(last, max(start, last - CHARACTER_TOKENS), -1)
            end = next((end for end in ends if end == len(ids) or self._ends_a_character(ids, end)), last)
            part = np.array([self._special.begin_text, *ids[start:end]], np.int32)
            yield Tokens(part, np.arange(len(part)) > 0)
            start = end

    def _ends_a_character(self, ids: list[int], end: int) -> bool:
        return not self._tokenizer.decode(ids[max(0, end - CHARACTER_TOKENS) : end]).endswith(UNFINISHED)

    def _plain(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text) if text else []
        if not self._special_set.isdisjoint(ids):
            raise BadRecord(Reason.MALFORMED, "this tokenizer cannot spell a special token as text")
        return ids


def cut(tokens: Tokens, limit: int) -> Tokens:
    """End on the last supervised token within the limit. Answers hold no image, so none is split."""
    if len(tokens.ids) <= limit:
        return tokens
    answer = np.flatnonzero(tokens.supervised[:limit])
    if not answer.size:
        raise BadRecord(Reason.ANSWER_PAST_LIMIT, f"{tokens.supervised.argmax()} tokens precede the answer")
    return Tokens(tokens.ids[: answer[-1] + 1], tokens.supervised[: answer[-1] + 1])
