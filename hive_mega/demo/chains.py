"""Scenes that take several steps to read. Each square has a small dot in the colour of the next square.

A chain ends at a square without a dot. Asked where a colour leads, the model must name that end at once.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from random import Random

from PIL import Image, ImageDraw

from hive_mega.demo.conversations import Exchange

BACKGROUND = (128, 128, 128)
PALETTE = {
    "red": (230, 30, 30),
    "green": (30, 190, 50),
    "blue": (40, 60, 240),
    "yellow": (245, 230, 30),
    "black": (10, 10, 10),
    "cyan": (30, 225, 230),
    "pink": (245, 70, 230),
    "white": (250, 250, 250),
    "orange": (250, 140, 20),
    "purple": (110, 20, 150),
    "brown": (110, 60, 10),
    "teal": (0, 110, 110),
}

Scene = tuple[Image.Image, Exchange]


@dataclass(frozen=True)
class Chains:
    cell: int  # These two are sides in pixels.
    dot: int
    tested: tuple[int, ...]  # The chains' lengths in a held-out scene, which uses every colour.
    trained: tuple[tuple[int, ...], ...]  # Short chains teach the long ones.

    @property
    def colours(self) -> list[str]:
        return list(PALETTE)[: sum(self.tested)]

    @property
    def palette(self) -> list[tuple[int, int, int]]:
        return [PALETTE[colour] for colour in self.colours]

    @property
    def columns(self) -> int:
        return math.ceil(math.sqrt(len(self.colours)))

    def caption(self, chance: Random) -> Scene:
        """Each square and its dot, with no chain to follow."""
        shown = chance.sample(self.colours, chance.randint(1, len(self.colours)))
        dots = {colour: chance.choice(self.colours) for colour in shown}
        return self._draw(dots, chance), ("Describe.", f"Dots: {self._pairs(dots)}")

    def detail(self, chance: Random, most: int = len(PALETTE)) -> Scene:
        """The dots of some squares. Each is drawn alone, so none tells of another."""
        dots = {colour: chance.choice(self.colours) for colour in self.colours}
        starts = self._in_order(chance.sample(self.colours, chance.randint(1, min(most, len(dots)))))
        answer = self._pairs({start: dots[start] for start in starts})
        return self._draw(dots, chance), (f"Read {' '.join(starts)}.", f"Dots: {answer}")

    def question(self, chance: Random) -> Scene:
        """No chain is asked twice, and one is not asked, so no part of the answer gives another away."""
        chains = self._chains(chance.choice(self.trained), chance)
        asked = chance.sample(chains, len(chains) - 1)
        return self._ask(chains, [chance.choice([chain[0], *chain[:-1]]) for chain in asked], chance)

    def exam(self, hops: int, chance: Random) -> Scene:
        chains = self._chains(self.tested, chance)
        start = chance.choice([chain[-1 - hops] for chain in chains if len(chain) > hops])
        return self._ask(chains, [start], chance)

    def _chains(self, lengths: tuple[int, ...], chance: Random) -> list[list[str]]:
        colours = chance.sample(self.colours, sum(lengths))
        return [[colours.pop() for _ in range(length)] for length in lengths]

    def _ask(self, chains: list[list[str]], starts: list[str], chance: Random) -> Scene:
        dots = {a: b for chain in chains for a, b in zip(chain, [*chain[1:], chain[-1]], strict=True)}
        ends = {colour: chain[-1] for chain in chains for colour in chain if colour in starts}
        asked = f"Follow {' '.join(self._in_order(starts))}."
        return self._draw(dots, chance), (asked, f"Ends: {self._pairs(ends)}")

    def _in_order(self, colours: Iterable[str]) -> list[str]:
        """The palette's order, which tells nothing about the chains."""
        return sorted(colours, key=self.colours.index)

    def _pairs(self, pairs: Mapping[str, str]) -> str:
        return " ".join(f"{colour} {pairs[colour]}" for colour in self._in_order(pairs))

    def _draw(self, dots: Mapping[str, str], chance: Random) -> Image.Image:
        columns = self.columns
        image = Image.new("RGB", (columns * self.cell,) * 2, BACKGROUND)
        canvas = ImageDraw.Draw(image)
        for (square, dot), place in zip(
            dots.items(), chance.sample(range(columns**2), len(dots)), strict=True
        ):
            for colour, side in ((square, self.cell * 7 // 8), (dot, self.dot)):
                top, left = (self.cell * index + (self.cell - side) // 2 for index in divmod(place, columns))
                canvas.rectangle((left, top, left + side - 1, top + side - 1), fill=PALETTE[colour])
        return image


SMALL_CHAINS = Chains(
    cell=16,
    dot=6,
    tested=(4, 3, 2),
    trained=((2, 2, 2), (2, 2, 2, 2), (3, 2, 2), (3, 2, 2, 2), (3, 3, 3), (4, 4), *3 * [(4, 3, 2)]),
)
SMALL_TILES = {"model.vision.tile_size": 48, "model.vision.mean": [0.5, 0.5, 0.5]}  # One token a square.
