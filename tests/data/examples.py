"""Small inputs for the data tests."""

import io
import json

import numpy as np
from PIL import Image

from hive_mega.config import DataConfig
from hive_mega.config.options import ReadingOptions
from hive_mega.data.corpus import Corpus
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.reading.inputs import find_inputs

ENCODING = Encoding(tile_size=16, tokens_per_tile=4, max_tiles=4, max_tokens=256)


def encoded(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def noise(seed, width=24, height=12):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def llava(*texts, **fields):
    turns = [{"from": ("human", "gpt")[n % 2], "value": text} for n, text in enumerate(texts)]
    return {"conversations": turns, **fields}


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))
    return path


def make_scenes(folder, rows, images):
    """Row n is answered with 'n', and shows image n modulo `images`."""
    for number in range(images):
        noise(number).save(folder / f"{number}.png")
    records = [llava("<image>\nWhat is in picture?", str(n), image=f"{n % images}.png") for n in range(rows)]
    (folder / "scenes.json").write_text(json.dumps(records))
    return folder / "scenes.json"


def read_records(inputs, for_testing=False, **options):
    found = find_inputs(ReadingOptions.checked(input=inputs, **options), for_testing)
    return [each for file in found.files for each in file.records()]


def open_corpus(source, **settings):
    return Corpus(str(source), DataConfig(**settings))


def answer(corpus, index):
    sample = corpus[index]
    return corpus.tokenizer.decode(sample.input_ids[sample.supervised])


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.mds")}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def report(folder):
    return json.loads((folder / "report.json").read_bytes())


def notes(folder):
    return [json.loads(line) for line in (folder / "skipped-and-cut.jsonl").read_bytes().splitlines()]


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)
