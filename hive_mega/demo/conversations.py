"""Writes drawn scenes, and what is said about them, in LLaVA's format."""

import json
import random
from collections.abc import Callable
from pathlib import Path

from PIL import Image

Exchange = tuple[str, str]  # A question and its answer.
Draw = Callable[[random.Random], tuple[Image.Image, Exchange]]


def write_scenes(file: Path, count: int, draw: Draw) -> list[Exchange]:
    """The file's name seeds its scenes, so each file has its own. Returns what was asked and answered."""
    chance, rows, exchanges = random.Random(file.stem), [], []
    (file.parent / file.stem).mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, (asked, answer) = draw(chance)
        image.save(file.parent / (name := f"{file.stem}/{index}.png"))
        exchanges.append((asked, answer))
        turns = [{"from": "human", "value": f"<image>\n{asked}"}, {"from": "gpt", "value": answer}]
        rows.append({"id": index, "image": name, "conversations": turns})
    file.write_text(json.dumps(rows, indent=1), encoding="utf-8")
    return exchanges
