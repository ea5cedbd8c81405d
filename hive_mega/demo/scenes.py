"""Draws small scenes of coloured shapes, each with a caption or a question."""

import random
from collections import Counter, defaultdict
from typing import NamedTuple

from PIL import Image, ImageDraw

from hive_mega.demo.conversations import Exchange

SIZE = 64
CELL = SIZE // 2
COLOURS = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (50, 80, 230), "yellow": (240, 200, 30)}
PLACES = ("top left", "top right", "bottom left", "bottom right")


class Shape(NamedTuple):
    place: str
    colour: str
    form: str


def draw_scene(chance: random.Random) -> tuple[Image.Image, list[Shape]]:
    image, shapes = Image.new("RGB", (SIZE, SIZE), "white"), []
    canvas = ImageDraw.Draw(image)
    for cell in sorted(chance.sample(range(len(PLACES)), chance.randint(1, len(PLACES)))):
        shape = Shape(PLACES[cell], chance.choice(list(COLOURS)), chance.choice(["circle", "square"]))
        side = chance.randint(CELL * 5 // 8, CELL * 7 // 8)
        left, top = (CELL * corner + chance.randrange(CELL - side) for corner in (cell % 2, cell // 2))
        paint = canvas.ellipse if shape.form == "circle" else canvas.rectangle
        paint((left, top, left + side, top + side), fill=COLOURS[shape.colour])
        shapes.append(shape)
    return image, shapes


def caption(chance: random.Random) -> tuple[Image.Image, Exchange]:
    image, shapes = draw_scene(chance)
    return image, ("Describe the image.", ", ".join(" ".join(shape) for shape in shapes))


def question(chance: random.Random) -> tuple[Image.Image, Exchange]:
    image, shapes = draw_scene(chance)
    shape, colour = chance.choice(shapes), chance.choice(list(COLOURS))
    return image, chance.choice(
        [
            ("How many shapes are there?", str(len(shapes))),
            (f"What colour is the {shape.place} shape?", shape.colour),
            (f"Is anything {colour}?", "yes" if any(each.colour == colour for each in shapes) else "no"),
        ]
    )


def best_blind_accuracy(exchanges: list[Exchange]) -> float:
    """Of always giving each question its commonest answer, known in hindsight."""
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for asked, answer in exchanges:
        answers[asked][answer] += 1
    return sum(max(counts.values()) for counts in answers.values()) / len(exchanges)
