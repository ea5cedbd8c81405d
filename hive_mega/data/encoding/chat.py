"""Conversations and documents as tokens, with the mask of those that the loss is taken on."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.huginn_chat import HuginnChat
from hive_mega.data.encoding.records import Document, Message, Tokens
from hive_mega.data.encoding.tiling import Grid
from hive_mega.data.encoding.tokenizer import UNFINISHED, Tokenizer

# Tokenizers take much memory for a long text. A block ends before a word, where they would split anyway.
TEXT_BLOCK = re.compile(r".{1,200000}(?:\Z|(?<=\w)(?= \w))|.{1,200000}", re.DOTALL)
CHARACTER_TOKENS = 4  # The most that one is spelled in.


class ChatTemplate:
    """A tokenizer's own, or else Huginn's."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.chat = tokenizer.chat or HuginnChat(tokenizer)

    def encode(
        self,
        messages: Sequence[Message],
        grids: Sequence[Grid],
        tokens_per_tile: int = 0,
        *,
        prompt: bool,
        muted: Collection[int] = (),
    ) -> Tokens:
        """A whole conversation, or a prompt that ends where the assistant starts to speak."""
        return self.chat.encode(messages, grids, tokens_per_tile, prompt, muted)

    def encode_document(self, document: Document, limit: int) -> Iterator[Tokens]:
        """In as many samples as it takes, all supervised but for their first token.

        That is the tokenizer's own first token, or if it has none, the last of the sample before.
        """
        first, end_text = self.tokenizer.first_id, self.tokenizer.special.end_text
        blocks = TEXT_BLOCK.findall(document.text)
        ids = [*chain.from_iterable(map(self.chat.plain, blocks)), *[end_text] * document.ends]
        start = int(first is None)
        if start and len(ids) < 2:
            raise BadRecord(Reason.NO_ANSWER, "a document of one token has none to predict")
        while start < len(ids):
            last = min(start + max(limit - 1, 1), len(ids))
            ends = range(last, max(start, last - CHARACTER_TOKENS), -1)
            end = next((end for end in ends if end == len(ids) or self._ends_a_character(ids, end)), last)
            part = np.array([ids[start - 1] if first is None else first, *ids[start:end]], np.int32)
            yield Tokens(part, np.arange(len(part)) > 0)
            start = end

    def _ends_a_character(self, ids: list[int], end: int) -> bool:
        return not self.tokenizer.decode(ids[max(0, end - CHARACTER_TOKENS) : end]).endswith(UNFINISHED)


def cut(tokens: Tokens, limit: int) -> Tokens:
    """End on the last supervised token within the limit. Answers hold no image, so none is split."""
    if len(tokens.ids) <= limit:
        return tokens
    answer = np.flatnonzero(tokens.supervised[:limit])
    if not answer.size:
        raise BadRecord(Reason.ANSWER_PAST_LIMIT, f"{tokens.supervised.argmax()} tokens precede the answer")
    return Tokens(tokens.ids[: answer[-1] + 1], tokens.supervised[: answer[-1] + 1])
