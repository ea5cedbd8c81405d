"""The second pass of preprocessing: samples are copied from their pieces into MDS shards."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from streaming import MDSWriter
from tqdm import tqdm

from hive_mega.data.encoding.sample import Encoding
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.format import COLUMNS, SHARD_HASH, checksum, sharing_images, write_index
from hive_mega.data.preprocess.pieces import read_columns
from hive_mega.data.preprocess.pool import parallel_map
from hive_mega.errors import UserError
from hive_mega.files import write_atomically


@dataclass
class ShardWriter:
    pieces: Path
    piece_names: Sequence[str]
    tokenizer: Tokenizer
    encoding: Encoding
    workers: int

    def write(self, parts: Sequence[np.ndarray], folder: Path, scratch: Path, progress: tqdm) -> np.ndarray:
        """A data set with a shard for each part, and its lengths. Shards that `scratch` lists are kept."""
        folder.mkdir(parents=True, exist_ok=True)
        scratch.mkdir(parents=True, exist_ok=True)
        jobs = ((folder / f"shard.{n:05}.mds", scratch, part) for n, part in enumerate(parts))
        shards = []
        for shard in parallel_map(lambda job: self._write_shard(*job), jobs, self.workers):
            shards.append(shard)
            progress.update(shard["samples"])
        lengths = np.concatenate([part["lengths"] for part in parts])
        write_index(folder, shards, lengths, self.tokenizer, self.encoding)
        return lengths

    def _write_shard(self, path: Path, scratch: Path, places: np.ndarray) -> dict[str, Any]:
        done = scratch / f"{path.stem}.json"
        if done.exists():
            return json.loads(done.read_bytes())
        draft = scratch / path.stem
        shutil.rmtree(draft, ignore_errors=True)
        columns = dict.fromkeys(COLUMNS, "bytes")
        with MDSWriter(
            out=str(draft.resolve()), columns=columns, hashes=[SHARD_HASH], size_limit=None
        ) as writer:
            for sample in sharing_images(self._samples(places)):
                writer.write(sample)
        (shard,) = writer.shards
        (draft / shard["raw_data"]["basename"]).replace(path)
        shard["raw_data"]["basename"] = path.name
        write_atomically(done, json.dumps(shard))
        return shard

    def _samples(self, places: np.ndarray) -> Iterator[dict[str, bytes]]:
        for (*_, expected), piece, offset, sizes in places.tolist():
            columns = read_columns(self.pieces, self.piece_names[piece], offset, sizes)
            if checksum(columns) != expected:
                raise UserError(f"the work in {self.pieces.parent} is damaged; delete it and run again")
            yield columns
