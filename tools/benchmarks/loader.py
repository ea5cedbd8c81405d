"""One worker's samples per second at the paper's tiling, and the cost of resuming on a very large index."""

import argparse
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.preprocess import PAPER_ENCODINGS, add_input_arguments, make_input
from hive_mega.config import DataConfig
from hive_mega.data.corpus import Corpus
from hive_mega.data.format import LENGTHS, MANIFEST, FileEntry, Manifest, digest
from hive_mega.data.preprocess.passes import preprocess

GLOBAL_BATCH = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser, records=600)
    parser.add_argument("--index-samples", type=int, default=6_500_000)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as name:
        file, images = make_input(Path(name), arguments)
        data = Path(name, "data")
        preprocess(
            [file], data, PAPER_ENCODINGS[arguments.stage], images=images, tokenizer=arguments.tokenizer
        )
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh:
            figures = fresh.submit(_read_all, data).result()
            _enlarge(data, arguments.index_samples)
            return figures | fresh.submit(_resume, data).result()


def _read_all(data: Path) -> dict[str, Any]:
    import torch

    torch.set_num_threads(1)  # as in a DataLoader's worker
    corpus = Corpus(str(data), DataConfig())
    ids = corpus.order(0).ids(0, len(corpus))
    corpus[ids[0]]
    start = time.perf_counter()
    tiles = sum(len(corpus[index].tiles) for index in ids)
    return {"samples_per_s": len(ids) / (time.perf_counter() - start), "tiles_per_sample": tiles / len(ids)}


def _enlarge(data: Path, samples: int) -> None:
    """Make it a valid data set of at least that many samples, by linking to its shards over and over."""
    manifest = Manifest.model_validate_json((data / MANIFEST).read_bytes())
    lengths = np.load(data / LENGTHS)
    copies = -(-samples // len(lengths))
    np.save(data / LENGTHS, np.tile(lengths, copies))
    content = (data / LENGTHS).read_bytes()
    manifest.lengths = FileEntry(name=LENGTHS, size=len(content), digest=digest(content))
    originals, manifest.shards = manifest.shards, []
    for number, shard in enumerate(originals * copies):
        (data / f"link.{number}.mds").symlink_to(shard.name)
        manifest.shards.append(shard.model_copy(update={"name": f"link.{number}.mds"}))
    (data / MANIFEST).write_text(manifest.model_dump_json())


def _resume(data: Path) -> dict[str, Any]:
    """From nothing to a sample of a step in the third epoch, in a process that has torch, as a rank does."""
    import torch  # noqa: F401

    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    corpus = Corpus(str(data), DataConfig())
    corpus.check_fits(corpus.tokenizer, corpus.encoding)
    order, position = corpus.order(0), len(corpus) * 5 // 2
    ids = order.ids(position, GLOBAL_BATCH)
    corpus.lengths(ids)
    corpus[ids[0]]
    ready = time.perf_counter()
    for step in range(1000):
        order.ids(position + step * GLOBAL_BATCH, GLOBAL_BATCH)
    return {
        "index_samples": len(corpus),
        "resume_seconds": ready - start,
        "resume_added_mb": (_peak_memory() - before) / 1e6,
        "order_ms_per_step": time.perf_counter() - ready,
    }


def _peak_memory() -> int:
    # getrusage would report the parent's peak, which survives exec.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024
