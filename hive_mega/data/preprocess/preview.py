"""A picture of a few samples as the model sees them."""

import re
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from hive_mega.data.corpus import Corpus
from hive_mega.data.encoding.sample import Sample
from hive_mega.data.encoding.tokenizer import Tokenizer

SAMPLES = 6
WIDTH, MARGIN, TILE, GAP, LINE = 1100, 16, 168, 6, 24
SUPERVISED_COLOUR, SPECIAL_COLOUR, FRAME_COLOUR = "#b8f0c2", "#5560a8", "#999999"
FONT = ImageFont.load_default(16)


def draw_preview(corpus: Corpus, path: Path) -> None:
    panels = [_panel(index, corpus[index], corpus.tokenizer) for index in range(min(SAMPLES, len(corpus)))]
    Image.fromarray(np.vstack([*map(np.asarray, panels)])).save(path)


def _panel(index: int, sample: Sample, tokenizer: Tokenizer) -> Image.Image:
    per_row = (WIDTH - 2 * MARGIN) // (TILE + GAP)
    tiles_top = MARGIN + LINE
    text_top = tiles_top + -(-len(sample.tiles) // per_row) * (TILE + GAP)
    words = list(_typeset(sample, tokenizer, text_top))
    panel = Image.new("RGB", (WIDTH, words[-1][1] + LINE + MARGIN), "white")
    draw = ImageDraw.Draw(panel)
    title = f"sample {index}: {len(sample.input_ids)} tokens, {sample.supervised.sum()} supervised (green)"
    draw.text((MARGIN, MARGIN - GAP), title, FRAME_COLOUR, FONT)
    for number, tile in enumerate(sample.tiles):
        x, y = MARGIN + number % per_row * (TILE + GAP), tiles_top + number // per_row * (TILE + GAP)
        panel.paste(Image.fromarray(tile.transpose(1, 2, 0)).resize((TILE, TILE)), (x, y))
        draw.rectangle((x, y, x + TILE, y + TILE), outline=FRAME_COLOUR)
    for x, y, word, colour, supervised in words:
        if supervised:
            draw.rectangle((x, y, x + FONT.getlength(word), y + LINE - 3), SUPERVISED_COLOUR)
        draw.text((x, y), word, colour, FONT)
    draw.line((0, panel.height - 1, WIDTH, panel.height - 1), FRAME_COLOUR)
    return panel


def _typeset(sample: Sample, tokenizer: Tokenizer, y: int) -> Iterator[tuple[int, int, str, str, bool]]:
    x = MARGIN
    for text, colour, supervised in _runs(sample, tokenizer):
        for word in re.findall(r"\S{1,40} ?|\s", text):
            shown = word.replace("\n", "\\n")
            width = round(FONT.getlength(shown))
            if x + width > WIDTH - MARGIN:
                x, y = MARGIN, y + LINE
            yield x, y, shown, colour, supervised
            x += width


def _runs(sample: Sample, tokenizer: Tokenizer) -> Iterator[tuple[str, str, bool]]:
    spellings = tokenizer.spellings
    tokens = zip(sample.input_ids.tolist(), sample.supervised.tolist(), strict=True)
    for (spelling, supervised), run in groupby(tokens, lambda token: (spellings.get(token[0]), token[1])):
        ids = [token for token, _ in run]
        if spelling:
            yield spelling + (f" x {len(ids)} " if len(ids) > 1 else ""), SPECIAL_COLOUR, supervised
        else:
            yield tokenizer.decode(ids), "black", supervised
