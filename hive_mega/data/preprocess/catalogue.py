"""Every sample of every piece in one table, from which the splits and their shards are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TextIO

import numpy as np

from hive_mega.data.format import COLUMNS, LENGTH_ENTRY, SHARED_BYTES
from hive_mega.data.preprocess.holding_out import choose_held_out
from hive_mega.data.preprocess.pieces import Piece
from hive_mega.data.preprocess.report import Tally

PLACE = np.dtype(
    [("lengths", LENGTH_ENTRY), ("piece", "<u4"), ("offset", "<u8"), ("column_sizes", "<u4", len(COLUMNS))]
)
LINK = np.dtype([("sample", "<u4"), ("hash", "<u8"), ("size", "<u4")])
MOST_TOGETHER = 1024  # Samples that lie together for their images' sake. More would crowd out the others.


@dataclass
class Catalogue:
    tally: Tally
    places: np.ndarray
    images: np.ndarray
    identities: np.ndarray

    @classmethod
    def gather(cls, folder: Path, names: Sequence[str], notes: TextIO) -> Self:
        tally, samples = Tally(), 0
        places, images, identities = [np.empty(0, PLACE)], [np.empty(0, LINK)], [np.empty(0, LINK)]
        for number, name in enumerate(names):
            piece = Piece.load(folder, name)
            tally.add(piece)
            notes.writelines(f"{note.model_dump_json()}\n" for note in piece.notes)
            entries = list(enumerate(piece.entries, samples))
            rows = [
                ((e.tokens, e.supervised, e.tiles, e.checksum), number, e.offset, e.column_sizes)
                for e in piece.entries
            ]
            places.append(np.array(rows, PLACE))
            images.append(np.array([(i, *image) for i, e in entries for image in e.images], LINK))
            identities.append(np.array([(i, each, 0) for i, e in entries for each in e.identities], LINK))
            samples += len(rows)
        return cls(tally, *map(np.concatenate, (places, images, identities)))

    def split(self, valid_share: float, seed: int, shard_bytes: int) -> list[list[np.ndarray]]:
        """The training and the validation samples, by shard, each shuffled across all sources."""
        random = np.random.default_rng(seed)
        runs = self._runs()
        order = np.argsort(random.permutation(runs.max() + 1).argsort()[runs], kind="stable")
        held = np.zeros(len(order), bool)
        if valid_share:
            held = choose_held_out(_groups(len(order), self.identities), valid_share, seed)
        sizes, splits = self._stored_bytes(runs), []
        for samples in (order[~held[order]], order[held[order]]):
            ends = np.flatnonzero(np.diff(np.cumsum(sizes[samples]) // shard_bytes)) + 1
            shards = np.split(samples, ends) if len(samples) else []
            if runs.max() + 1 < len(runs):  # The rows about one picture must not be neighbours.
                shards = [random.permutation(shard) for shard in shards]
            splits.append([self.places[shard] for shard in shards])
        return splits

    def _runs(self) -> np.ndarray:
        """A number for each sample. Those that share images mostly have the same, and so share a shard."""
        groups = _groups(len(self.places), self.images[self.images["size"] > SHARED_BYTES])
        order = np.argsort(groups, kind="stable")
        within = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        runs = np.empty_like(order)
        runs[order] = np.cumsum(within % MOST_TOGETHER == 0) - 1
        return runs

    def _stored_bytes(self, runs: np.ndarray) -> np.ndarray:
        """A run's images count towards the first sample that has them."""
        images = self.images
        counted = images["size"] <= SHARED_BYTES
        _, firsts = np.unique(images["hash"] + runs[images["sample"]].astype(np.uint64), return_index=True)
        counted[firsts] = True
        of_images = np.bincount(images["sample"], images["size"] * counted, len(runs)).astype(np.int64)
        others = np.delete(self.places["column_sizes"], COLUMNS.index("images"), axis=1)
        return others.sum(axis=1, dtype=np.int64) + of_images


def _groups(samples: int, links: np.ndarray) -> np.ndarray:
    """A number for each sample, the same for those that their hashes join, however indirectly."""
    _, firsts, kinds = np.unique(links["hash"], return_index=True, return_inverse=True)
    eldest = links["sample"][firsts][kinds]
    joins = eldest != links["sample"]
    if not joins.any():
        return np.arange(samples)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = (links["sample"][joins], eldest[joins])
    graph = coo_array((np.ones(joins.sum(), bool), edges), (samples, samples))
    return connected_components(graph, directed=False)[1]
