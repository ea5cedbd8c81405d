"""How right an answer is, from 0 to 1."""

import math
import re
from collections.abc import Callable, Mapping

from rapidfuzz.distance import Levenshtein

RELAXED_SHARE = 0.05  # ChartQA's.
LEAST_SIMILARITY = 0.5  # DocVQA's.
USUAL_LETTERS = "ABCDEFGH"  # Where the question lists no options.
OPTION = re.compile(r"(?:^|\s)\(?([A-Z])[.):][ \t]+(.*?)(?=\s\(?[A-Z][.):][ \t]|$)", re.MULTILINE)
# From the plainest way to name an option to the vaguest. Of several matches, the last counts.
WAYS_TO_CHOOSE = (
    re.compile(r"^\W*([A-Za-z])(?:\W*$|[.):\]*]+\s)"),
    re.compile(r"(?i:answer|option|choice)(?: is|:)\W*([A-Z])\b"),
    re.compile(r"\b([A-Z])\W*$"),
    re.compile(r"\(([A-Z])\)"),
    re.compile(r"^([A-Z])\s"),
)


def exact_match(answer: str, expected: str, question: str = "") -> float:
    """Equal but for case, spacing and a closing full stop."""
    return float(_words(answer) == _words(expected))


def choice(answer: str, expected: str, question: str = "") -> float:
    """Both name the same option, by its letter or its text."""
    options = dict(OPTION.findall(question))
    options = options if {"A", "B"} <= options.keys() else dict.fromkeys(USUAL_LETTERS, "")
    if right := _chosen(expected, options):
        return float(_chosen(answer, options) == right)
    return exact_match(answer, expected)


def relaxed(answer: str, expected: str, question: str = "") -> float:
    """A number may be off by a share of the right one. Text must match exactly."""
    said, meant = _number(answer), _number(expected)
    if said is None or meant is None:
        return exact_match(answer, expected)
    return float(abs(said - meant) / abs(meant) <= RELAXED_SHARE if meant else not said)


def anls(answer: str, expected: str, question: str = "") -> float:
    """One less the edit distance over the longer one's length, or nothing if that is low."""
    said, meant = (" ".join(text.lower().split()) for text in (answer, expected))
    similarity = Levenshtein.normalized_similarity(said, meant)
    return similarity if similarity >= LEAST_SIMILARITY else 0.0


METRICS: dict[str, Callable[[str, str, str], float]] = {
    each.__name__: each for each in (exact_match, choice, relaxed, anls)
}


def _words(text: str) -> list[str]:
    return text.casefold().strip().removesuffix(".").split()


def _chosen(text: str, options: Mapping[str, str]) -> str | None:
    """A bare letter is a letter, even where another option's text is that letter."""
    if (bare := text.strip().removesuffix(".")) in options:
        return bare
    for letter, option in options.items():
        if option and exact_match(text, option):
            return letter
    for way in WAYS_TO_CHOOSE:
        if letters := [each.upper() for each in way.findall(text.strip()) if each.upper() in options]:
            return letters[-1]
    return None


def _number(text: str) -> float | None:
    text = text.strip().removesuffix(".")
    digits = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text.removesuffix("%"))
    try:
        number = float(digits) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
