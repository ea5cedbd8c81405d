"""Which split a name stands for."""

import re
from pathlib import PurePath

HELD_OUT = ("test", "validation")
SPLITS = {
    "train": re.compile(r"\btrain(ing|val|set)?\b"),
    "test": re.compile(r"\b(test(s|ing|mini|dev|set|[ab])?|held ?out|holdout)\b|^eval(uation)?\b"),
    "validation": re.compile(r"\b((mini)?val(id|idate|idation)?|dev)(set)?\b"),
}


def split_of(name: str | PurePath) -> str | None:
    """By the outermost part of a path that tells."""
    for part in PurePath(name).parts:
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z]+", " ", part).lower().strip()
        for split, pattern in SPLITS.items():
            if pattern.search(words):
                return split
    return None
