"""Tokenizes a rendered conversation whole, while keeping users' text apart from special tokens.

A user's text is escaped before the template sees it. What then spells a special token is the template's, and
is replaced by an alias that no text can hold. Only the aliases are matched, so the escapes can be undone.
"""

import re
import secrets
import sys
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import tokenizers

from hive_mega.data.encoding.faults import BadRecord, Reason

ESCAPE, ALIAS, MARK = "\ufdd0", "\ufdd1", "\ufdd2"  # Unicode keeps these for a program's own use.
ESCAPED = re.compile(f"{ESCAPE}([0-9]{{1,7}}){ESCAPE}")


class Escaper:
    def __init__(self, spellings: Collection[str]) -> None:
        # The start of one at a text's end could be completed by what follows.
        starts = {text[:end] for text in spellings for end in range(1, len(text))}
        self._starts, self._longest = tuple(starts), max(map(len, starts), default=0)
        self._escapable = re.compile(_any_of([*spellings, ESCAPE, MARK]))

    def escape(self, text: str) -> str:
        pieces, done = [], 0
        while found := self._escapable.search(text, done):
            pieces += [text[done : found.start()], _escaped(found[0][0])]
            done = found.start() + 1
        rest = text[done:]
        if (words := rest.rstrip())[-self._longest :].endswith(self._starts):
            rest = words[:-1] + _escaped(words[-1]) + rest[len(words) :]
        return "".join(pieces) + rest

    @staticmethod
    def unescape(text: str) -> str:
        return ESCAPED.sub(lambda found: chr(min(int(found[1]), sys.maxunicode)), text)


class Markup(Escaper):
    def __init__(self, model: tokenizers.Tokenizer, spellings: Mapping[int, str]) -> None:
        """Adds the aliases to `model`, which must not match special tokens itself."""
        super().__init__(spellings.values())
        self._model = model
        own, secret = model.get_added_tokens_decoder(), secrets.token_hex(8)
        self._aliases = {text: f"{ALIAS}{secret}{token}{ALIAS}" for token, text in spellings.items()}
        model.add_tokens([_like(own.get(token), self._aliases[text]) for token, text in spellings.items()])
        self._real_ids = np.arange(max(model.get_vocab().values()) + 1, dtype=np.int32)
        unknown = getattr(model.model, "unk_token", None)
        self._real_ids[[i for i, text in spellings.items() if i in own and text != unknown]] = -1
        for token, text in spellings.items():
            self._real_ids[model.token_to_id(self._aliases[text])] = token
        self._special = re.compile(_any_of(spellings.values()))
        self.alias = re.compile(f"{ALIAS}{secret}([0-9]+){ALIAS}")

    def resolve(self, rendered: str) -> str:
        """With aliases for the special tokens, and users' text as they wrote it."""
        return self.unescape(self._special.sub(lambda found: self._aliases[found[0]], rendered))

    def tokenize(self, resolved: str) -> tuple[np.ndarray, list[tuple[int, int]]]:
        """The ids, and each one's span of characters."""
        encoded = self._model.encode(resolved, add_special_tokens=False)
        ids = self._real_ids[encoded.ids]
        if (ids < 0).any():
            raise BadRecord(Reason.MALFORMED, "this tokenizer cannot spell a special token as text")
        return ids, encoded.offsets


def _like(token: tokenizers.AddedToken | None, alias: str) -> tokenizers.AddedToken:
    flags = ("lstrip", "rstrip", "single_word", "normalized")
    return tokenizers.AddedToken(alias, **{name: getattr(token, name, False) for name in flags})


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))


def _escaped(character: str) -> str:
    return f"{ESCAPE}{ord(character)}{ESCAPE}"
