"""From the files that a user downloaded to a data set that training reads.

The first pass encodes the rows into pieces, in one task or many. The second shuffles all of them into
shards. Both work beside the output, which appears by one rename once it is whole.
"""

import json
import os
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import filelock
from more_itertools import partition
from tqdm import tqdm

from hive_mega.config.options import PreprocessingOptions
from hive_mega.data.encoding.faults import SkipLimit
from hive_mega.data.encoding.huginn_chat import HEADER_NAMES
from hive_mega.data.encoding.records import PLACEHOLDER, Document, Record
from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.format import (
    FORMAT_VERSION,
    NOTES,
    REPORT,
    UNFINISHED_SUFFIX,
    VALID_FOLDER,
    digest,
    require_streaming,
)
from hive_mega.data.preprocess.catalogue import Catalogue
from hive_mega.data.preprocess.pieces import Piece, PieceMaker, Task, chunks_of
from hive_mega.data.preprocess.pool import parallel_map
from hive_mega.data.preprocess.report import Tally
from hive_mega.data.reading.input_file import InputFile
from hive_mega.data.reading.inputs import find_inputs
from hive_mega.errors import UserError
from hive_mega.files import locked, write_atomically

TOKENIZER_TRAINING_ROWS = 10_000
TOKENIZER_TRAINING_BLOCKS = 40  # Of text files.
FEWEST_SKIPS_TO_STOP = 50
SECONDS_BETWEEN_LOG_LINES = 30


def preprocess(
    inputs: Sequence[str | Path], output: Path, encoding: Encoding, **options: Any
) -> dict[str, Any]:
    """Make the data set `output` in one task, with no recipe, and return its report."""
    job = Preprocessing(encoding, PreprocessingOptions.checked(input=inputs, output=output, **options))
    job.encode(Task())
    return job.merge(tasks=1)


class Preprocessing:
    """Everything is checked here, before any work."""

    def __init__(self, encoding: Encoding, options: PreprocessingOptions) -> None:
        require_streaming()
        self.output, self.encoding, self.options = options.output.resolve(), encoding, options
        self.workers = options.workers or len(os.sched_getaffinity(0))
        self._limit = SkipLimit(options.max_skipped, FEWEST_SKIPS_TO_STOP)
        if self.output.exists() and (not self.output.is_dir() or any(self.output.iterdir())):
            raise UserError(
                f"{options.output} already exists and is never overwritten; choose another --output"
            )
        self.inputs = find_inputs(options)
        self.files = self.inputs.files
        self.tokenizer = Tokenizer.load(options.tokenizer) if options.tokenizer else _train_on(self.files)
        self.unfinished = self.output.with_name(self.output.name + UNFINISHED_SUFFIX)
        # Work done for other inputs or settings lies under another name, so it is never mixed in.
        self.work = self.unfinished / f"job-{self._identity()}"
        self.pieces = self.work / "pieces"

    def encode(self, task: Task) -> Tally:
        tally, names = Tally(), []
        maker = PieceMaker(self.pieces, self.tokenizer, self.encoding, self.options.valid_share > 0)
        pieces = parallel_map(maker, chunks_of(self.files, task), self.workers)
        with self._exclusively(task.name), closing(pieces), _progress("encoding", "rows") as progress:
            for piece in pieces:
                tally.add(piece)
                names.append(piece.name)
                progress.update(piece.read)
                if self._limit.is_exceeded(tally.skipped.total(), tally.read, all_read=False):
                    break
            pieces.close()
            if self._limit.is_exceeded(tally.skipped.total(), tally.read, all_read=True):
                self._forget_skips(task)
                raise self._limit.refusal(tally.diagnosis())
            write_atomically(self.work / task.name, json.dumps(names))
        return tally

    def merge(self, tasks: int) -> dict[str, Any]:
        names = self._piece_names(tasks)
        options = self.options
        staging = self.work / f"merge-{tasks}-{options.seed}-{options.valid_share}-{options.shard_mib}"
        result = staging / "data"
        with self._exclusively("merge"):
            result.mkdir(parents=True, exist_ok=True)
            with (result / NOTES).open("w", encoding="utf-8") as notes:
                catalogue = Catalogue.gather(self.pieces, names, notes)
            if not len(catalogue.places):
                self._remove_work([self.work])
                raise UserError(catalogue.tally.diagnosis())
            report = self._write_splits(catalogue, names, result, staging)
            result.rename(self.output)
        self._remove_work(list(self.unfinished.glob("job-*")))
        return report

    def _write_splits(
        self, catalogue: Catalogue, names: list[str], result: Path, scratch: Path
    ) -> dict[str, Any]:
        # mosaicml-streaming takes seconds to import, which no error message should wait for.
        from hive_mega.data.preprocess.shards import ShardWriter

        options = self.options
        writer = ShardWriter(self.pieces, names, self.tokenizer, self.encoding, self.workers)
        train, valid = catalogue.split(options.valid_share, options.seed, int(options.shard_mib * 2**20))
        held_out = sum(map(len, valid))
        with _progress("sharding", "samples", len(catalogue.places)) as progress:
            lengths = writer.write(train, result, scratch / "train", progress)
            if valid:
                valid_lengths = writer.write(valid, result / VALID_FOLDER, scratch / "valid", progress)
                valid_report = Tally(Counter(read=held_out)).report(valid_lengths)
                (result / VALID_FOLDER / REPORT).write_text(json.dumps(valid_report, indent=2))
        report = catalogue.tally.report(lengths, held_out, self.inputs)
        (result / REPORT).write_text(json.dumps(report, indent=2))
        return report

    def _piece_names(self, tasks: int) -> list[str]:
        markers = [self.work / Task(number, tasks).name for number in range(tasks)]
        if missing := [number for number, marker in enumerate(markers) if not marker.exists()]:
            raise UserError(f"tasks {missing} of {tasks} have not finished, or ran with other arguments")
        return sorted(name for marker in markers for name in json.loads(marker.read_bytes()))

    def _forget_skips(self, task: Task) -> None:
        """So that the next run sees the images that the user has supplied by then."""
        (self.work / task.name).unlink(missing_ok=True)
        for merge in self.work.glob("merge-*"):
            shutil.rmtree(merge)
        for description in self.pieces.glob(f"*-{task.name}.json"):
            if any(note.skipped for note in Piece.load(self.pieces, description.stem).notes):
                description.unlink()

    def _remove_work(self, jobs: Sequence[Path]) -> None:
        for job in jobs:
            shutil.rmtree(job, ignore_errors=True)
        with suppress(OSError):
            self.unfinished.rmdir()

    @contextmanager
    def _exclusively(self, name: str) -> Iterator[None]:
        try:
            self.pieces.mkdir(parents=True, exist_ok=True)
            with locked(self.work / f"{name}.lock", wait=False):
                yield
        except filelock.Timeout:
            raise UserError(f"another process is already making {self.output}") from None
        except OSError as error:
            raise UserError(f"cannot write {self.output}: {error}") from None

    def _identity(self) -> str:
        files = []
        for file in self.files:
            path, status = file.path.resolve(), file.path.stat()
            files.append((path, status.st_size, status.st_mtime_ns, replace(file, path=path)))
        holds_out = self.options.valid_share > 0
        deciding = (
            FORMAT_VERSION,
            files,
            holds_out,
            self.encoding,
            self.tokenizer.content,
            self.tokenizer.style,
        )
        return digest(ascii(deciding).encode())[:16]


def _train_on(files: Sequence[InputFile]) -> Tokenizer:
    texts = list(HEADER_NAMES.values())
    # A tar or a folder is listed whole before its first row, so a few of them stand for the others.
    streamed, listed = map(list, partition(lambda file: file.kind in ("tar", "folder"), files))
    files = [*streamed, *listed[:: len(listed) // 4 + 1]]
    for file in files:
        rows = (TOKENIZER_TRAINING_BLOCKS if file.kind == "text" else TOKENIZER_TRAINING_ROWS) // len(files)
        for _, record in islice(file.records(), max(1, rows)):
            if isinstance(record, Document):
                texts.append(record.text[: 100_000 if record.is_file else 2000])
            for role, text in record.messages if isinstance(record, Record) else ():
                texts += [HEADER_NAMES[role], *text[:2000].split(PLACEHOLDER)]
    return Tokenizer.train(texts)


def _progress(title: str, unit: str, total: int | None = None) -> tqdm:
    """A bar on a terminal; in a log, a line now and then."""
    if sys.stderr.isatty():
        return tqdm(desc=title, unit=f" {unit}", total=total, leave=False)
    pause = SECONDS_BETWEEN_LOG_LINES
    line = "{desc}: {n:,}{unit} in {elapsed}\n"
    return tqdm(
        desc=title, unit=f" {unit}", mininterval=pause, maxinterval=2 * pause, delay=pause, bar_format=line
    )
