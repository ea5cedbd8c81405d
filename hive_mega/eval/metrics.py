"""How right an answer is, from 0 to 1."""

import math
import re
from collections.abc import Callable, Mapping
from string import ascii_uppercase

from more_itertools import last
from rapidfuzz.distance import Levenshtein

RELAXED_SHARE = 0.05  # ChartQA's.
LEAST_SIMILARITY = 0.5  # DocVQA's.
USUAL_LETTERS = "ABCDEFGH"  # Where the question lists no options.
LEADING_LETTER = re.compile(r"^\W*([A-Z](?=[.,):\]*])|[A-Za-z](?=\W*$|[.):]\s))")
NAMED_LETTER = re.compile(r"(?i:answer|option|choice|\bis)\W+([A-Z]\b(?! [a-z]+\W*$)|[a-z](?=\W*$))")
VAGUE_LETTERS = [*map(re.compile, (r"\b([A-Z])\W*$", r"\(([A-Z])\)", r"^([A-Z])\s", r"(?i:is|:) ([A-Z])\b"))]


def exact_match(answer: str, expected: str, question: str = "") -> float:
    """Equal but for case, spacing and a closing full stop."""
    return float(_words(answer) == _words(expected))


def choice(answer: str, expected: str, question: str = "") -> float:
    """Both name the same option, by its letter or its text."""
    options = _options_in(question) or dict.fromkeys(USUAL_LETTERS, "")
    if right := _plainly_chosen(expected, options):
        return float((_plainly_chosen(answer, options) or _chosen_in_words(answer, options)) == right)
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


def _options_in(question: str) -> dict[str, str]:
    """Lettered in order from A, one a line or all in one."""
    marks = list[re.Match[str]]()
    for letter in ascii_uppercase:
        pattern = re.compile(rf"(?<!\S)\(?{letter}[.):][ \t]+")
        if not (mark := pattern.search(question, marks[-1].end() if marks else 0)):
            break
        marks.append(mark)
    ends = [*(mark.start() for mark in marks[1:]), len(question)]
    texts = [question[mark.end() : end].partition("\n")[0] for mark, end in zip(marks, ends, strict=False)]
    return (
        dict(zip(ascii_uppercase, (text.strip(" \t,;") for text in texts), strict=False)) if marks[1:] else {}
    )


def _plainly_chosen(text: str, options: Mapping[str, str]) -> str | None:
    """A bare letter is a letter, even where another option's text is that letter."""
    if (bare := text.strip().removesuffix(".")) in options:
        return bare
    by_text = (letter for letter, option in options.items() if option and exact_match(text, option))
    return next(by_text, None) or _last_letter(LEADING_LETTER, text, options)


def _chosen_in_words(text: str, options: Mapping[str, str]) -> str | None:
    if letter := _last_letter(NAMED_LETTER, text, options):
        return letter
    said = " ".join(["", *re.findall(r"\w+", text.casefold()), ""])
    words = {letter: re.findall(r"\w+", option.casefold()) for letter, option in options.items()}
    if len(quoted := [letter for letter, own in words.items() if own and f" {' '.join(own)} " in said]) == 1:
        return quoted[0]
    return next(filter(None, (_last_letter(way, text, options) for way in VAGUE_LETTERS)), None)


def _last_letter(way: re.Pattern[str], text: str, options: Mapping[str, str]) -> str | None:
    return last((each.upper() for each in way.findall(text.strip()) if each.upper() in options), None)


def _number(text: str) -> float | None:
    text = text.strip().removesuffix(".")
    digits = re.sub(r"(?<=\d),(?=\d{3}(?!\d))", "", text.removesuffix("%"))
    try:
        number = float(digits) / (100 if text.endswith("%") else 1)
    except ValueError:
        return None
    return number if math.isfinite(number) else None
