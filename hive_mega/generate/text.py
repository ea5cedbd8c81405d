"""An answer's text while it grows, at a cost for each token that does not grow with it."""

from collections.abc import Sequence

from hive_mega.data.encoding.tokenizer import UNFINISHED, Tokenizer

CONTEXT = 4  # Tokens. How one is spelled can depend on those before it.


class GrowingText:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._decode, self._stops = tokenizer.decode, [stop for stop in stops if stop]
        self._longest_stop = max(map(len, self._stops), default=0)
        self._preamble = tokenizer.preamble
        self._text, self._stop_at = "", -1
        self._start = self._read = 0  # The tokens up to `_read` are in the text.

    def reaches_stop(self, tokens: list[int]) -> bool:
        """`tokens` are all so far."""
        known = self._decode(tokens[self._start : self._read])
        new = self._decode(tokens[self._start :])[len(known) :]
        if not self._read and self._preamble.startswith(new):
            return False
        if new and not new.endswith(UNFINISHED):  # Or else the next token may complete a character.
            searched = max(0, len(self._text) - self._longest_stop)
            self._text += new if self._read else new.removeprefix(self._preamble)
            self._start, self._read = max(self._start, min(self._read, len(tokens) - CONTEXT)), len(tokens)
            if self._stop_at < 0:
                self._stop_at = _first_of(self._stops, self._text, searched)
        return self._stop_at >= 0

    def certain(self) -> str:
        """Without an end that may become a stop text."""
        return self._text[: max(0, len(self._text) - self._longest_stop)]

    def whole(self, tokens: list[int]) -> str:
        text = self._decode(tokens).removeprefix(self._preamble)
        return text if (stop_at := _first_of(self._stops, text, 0)) < 0 else text[:stop_at]


def _first_of(stops: Sequence[str], text: str, start: int) -> int:
    return min((found for stop in stops if (found := text.find(stop, start)) >= 0), default=-1)
