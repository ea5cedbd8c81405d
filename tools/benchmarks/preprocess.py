"""Preprocessing against a plain loop that checks images, tokenizes and writes with MDSWriter.

With --scaling, its time and memory on growing inputs of each --layouts instead.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.layouts import LAYOUTS
from hive_mega.config import STAGES, load_config
from hive_mega.data.encoding.chat import ChatTemplate
from hive_mega.data.encoding.images import checked_size
from hive_mega.data.encoding.records import Record
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tiling import choose_grid
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.format import REPORT
from hive_mega.data.preprocess.passes import preprocess
from hive_mega.data.reading.fields import Columns
from hive_mega.data.reading.image_sources import ImageFolder
from hive_mega.data.reading.rows import parse_row
from hive_mega.errors import UserError

PAPER_ENCODINGS = {stage: Encoding.of(load_config("paper", stage)) for stage in STAGES}
PHOTO_SIZES = ((640, 480), (640, 427), (480, 640), (500, 375), (1024, 768), (640, 360))
SCALING_IMAGES = 300  # Small, to spare the disk, and more than the rows among which one is checked once.
WORDS = "a the red small dog table person stands beside holds two green street window under bright".split()  # noqa: SIM905


def add_input_arguments(parser: argparse.ArgumentParser, records: int) -> None:
    parser.add_argument("--input", type=Path, help="a LLaVA JSON array, repeated as needed (default: drawn)")
    parser.add_argument("--tokenizer", help="default: one trained on the input")
    parser.add_argument("--records", type=int, default=records)
    parser.add_argument("--stage", type=int, choices=PAPER_ENCODINGS, default=1, help="whose tiling to use")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser, records=2000)
    parser.add_argument("--scaling", type=int, nargs="+", metavar="RECORDS", help="for example 50000 500000")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=["llava"], help="with --scaling")
    parser.add_argument("--padding", type=int, default=0, help="with --scaling: unused bytes in each record")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.scaling:
        return {
            layout: {str(size): _measure_scale(layout, size, arguments) for size in arguments.scaling}
            for layout in arguments.layouts
        }
    with tempfile.TemporaryDirectory() as name:
        return _compare(Path(name), arguments)


def make_input(folder: Path, arguments: argparse.Namespace) -> tuple[Path, Path]:
    """A LLaVA JSON array of --records rows, and the folder of its images. No two rows share an image file."""
    if arguments.input and not arguments.input.is_file():
        raise UserError(f"the input {arguments.input} does not exist")
    if arguments.input:
        rows, images = cycle(json.loads(arguments.input.read_bytes())), arguments.input.parent
    else:
        rows, images = cycle(islice(_rows(_draw_photos(folder, PHOTO_SIZES * 8)), arguments.records)), folder
    own = []
    for number, row in enumerate(islice(rows, arguments.records)):
        # Decoders pass over what follows an image's end.
        (folder / f"own-{number}").write_bytes((images / row["image"]).read_bytes() + str(number).encode())
        own.append(row | {"image": f"own-{number}"})
    (folder / "rows.json").write_text(json.dumps(own))
    return folder / "rows.json", folder


def _compare(folder: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    import streaming  # noqa: F401  Both sides need it, so neither is timed importing it.

    file, images = make_input(folder, arguments)
    encoding = PAPER_ENCODINGS[arguments.stage]
    start = time.perf_counter()
    report = preprocess([file], folder / "ours", encoding, images=images, tokenizer=arguments.tokenizer)
    middle = time.perf_counter()
    _plain_loop(file, images, folder / "plain", Tokenizer.load(folder / "ours"), encoding)
    ours, plain = middle - start, time.perf_counter() - middle
    return {
        "records": report["written"],
        "cores": len(os.sched_getaffinity(0)),
        "records_per_s": report["written"] / ours,
        "plain_records_per_s": report["written"] / plain,
        "speedup": plain / ours,
    }


def _plain_loop(file: Path, images: Path, output: Path, tokenizer: Tokenizer, encoding: Encoding) -> None:
    """Our job in one process: it checks each image as cheaply as we do, and cuts no tiles either."""
    from streaming import MDSWriter

    template, folder = ChatTemplate(tokenizer), ImageFolder.at(images)
    with MDSWriter(out=str(output), columns=dict.fromkeys(("ids", "mask", "images"), "bytes")) as writer:
        for row in json.loads(file.read_bytes()):
            record = parse_row(row, folder, Columns())
            assert isinstance(record, Record), "--input must hold conversations"
            messages, sources = record.messages, record.images
            paths, grids = [source for source in sources if isinstance(source, Path)], []
            contents = [path.read_bytes() for path in paths]
            for size in map(checked_size, contents):
                grid = choose_grid(*size, max(1, encoding.max_tiles // len(paths)), encoding.tile_size)
                grids.append(grid)
            ids, mask = template.encode(messages, grids, encoding.tokens_per_tile, prompt=False)
            writer.write({"ids": ids.tobytes(), "mask": mask.tobytes(), "images": b"".join(contents)})


def _measure_scale(layout: str, records: int, arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name, "input")).mkdir()
        (images := Path(name, "images")).mkdir()
        padding = {"source": "x" * arguments.padding} if arguments.padding else {}
        rows = (row | padding for row in _rows(_draw_photos(images, ((64, 48),) * SCALING_IMAGES)))
        return _time_command(
            LAYOUTS[layout](folder, images, islice(rows, records)), Path(name, "data"), arguments
        )


def _time_command(words: list[object], output: Path, arguments: argparse.Namespace) -> dict[str, Any]:
    """The whole command, start-up included."""
    command = [sys.executable, "-m", "hive_mega", "preprocess", "--recipe", "tiny", "--stage", "3"]
    command += ["--output", str(output), "--input", *map(str, words)]
    command += ["--tokenizer", arguments.tokenizer] if arguments.tokenizer else []
    start, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_full_info().pss for member in family))
            time.sleep(0.25)
    if process.returncode:
        raise UserError(f"preprocessing {words[0]} failed")
    seconds, written = time.perf_counter() - start, json.loads((output / REPORT).read_bytes())["written"]
    return {"written": written, "seconds": seconds, "peak_mb_all_processes": peak / 1e6}


def _draw_photos(folder: Path, sizes: tuple[tuple[int, int], ...]) -> list[str]:
    """Smooth shapes under grain, which compress about as photographs do."""
    random = np.random.default_rng(0)
    for number, (width, height) in enumerate(sizes):
        shapes = Image.fromarray(random.integers(0, 256, (12, 16, 3), np.uint8)).resize((width, height))
        pixels = np.asarray(shapes) + random.normal(0, 10, (height, width, 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=90)
    return [f"{number}.jpg" for number in range(len(sizes))]


def _rows(images: list[str]) -> Iterator[dict[str, Any]]:
    random = np.random.default_rng(0)
    answers = [" ".join(random.choice(WORDS, 40)) for _ in range(997)]
    for image, answer in zip(cycle(images), cycle(answers)):
        turns = [{"from": "human", "value": "<image>\nDescribe the image."}, {"from": "gpt", "value": answer}]
        yield {"image": image, "conversations": turns}
