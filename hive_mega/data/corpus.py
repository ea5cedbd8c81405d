"""What training reads: one data set, or several mixed by weight, under one range of sample ids."""

import math
import re
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from hive_mega.config import DataConfig
from hive_mega.data.dataset import Dataset
from hive_mega.data.encoding.sample import Encoding, Sample
from hive_mega.data.encoding.style import describe_style_differences
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.format import digest
from hive_mega.errors import UserError
from hive_mega.planning.order import Lengths, SampleOrder


class Corpus:
    """`source` is a folder or URL, `A,B` for all samples of both, or `A@3,B@1` for three of A to one of B."""

    def __init__(self, source: str, config: DataConfig) -> None:
        locations, self._weights = _parse_mix(source)
        self._config = config
        self._sets = [Dataset(location, config) for location in locations]
        self._first_ids = np.cumsum([0, *map(len, self._sets)])
        self.tokenizer = self._sets[0].tokenizer
        encodings = [dataset.manifest.encoding for dataset in self._sets]
        self.encoding = replace(
            encodings[0],
            max_tiles=max(encoding.max_tiles for encoding in encodings),
            max_tokens=max(encoding.max_tokens for encoding in encodings),
        )
        for dataset in self._sets[1:]:
            _check_fits(dataset, self.tokenizer, self.encoding, locations[0])
        self._check_cache_holds_windows()
        # The length index has every sample's checksum, so it stands for the content.
        contents = [(dataset.manifest.lengths.digest, dataset.shard_sizes) for dataset in self._sets]
        self.fingerprint = digest(repr((contents, self._weights)).encode())

    def __len__(self) -> int:
        return int(self._first_ids[-1])

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number = int(np.searchsorted(self._first_ids, index, side="right")) - 1
        return self._sets[number][int(index - self._first_ids[number])]

    @cached_property
    def has_images(self) -> bool:
        return any(dataset.lengths["tiles"].any() for dataset in self._sets)

    @property
    def stored_bytes(self) -> int:
        return sum(shard.size for dataset in self._sets for shard in dataset.manifest.shards)

    @property
    def is_remote(self) -> bool:
        return any(dataset.is_remote for dataset in self._sets)

    def lengths(self, ids: np.ndarray) -> Lengths:
        ids = np.asarray(ids, np.int64)
        numbers = np.searchsorted(self._first_ids, ids, side="right") - 1
        entries = np.empty(len(ids), self._sets[0].lengths.dtype)
        for number in np.unique(numbers):
            chosen = numbers == number
            entries[chosen] = self._sets[number].lengths[ids[chosen] - self._first_ids[number]]
        return Lengths(*(entries[name].astype(np.int64) for name in Lengths._fields))

    def order(self, seed: int) -> SampleOrder:
        shard_sizes = [dataset.shard_sizes for dataset in self._sets]
        return SampleOrder(shard_sizes, seed, self._config.shuffle_window, self._weights)

    def check_fits(self, tokenizer: Tokenizer | None, encoding: Encoding) -> None:
        for dataset in self._sets:
            _check_fits(dataset, tokenizer, encoding, "this run")

    def _check_cache_holds_windows(self) -> None:
        """Ranks cross into the next window at different times; with room for less than both, they thrash."""
        needed = sum(
            min(2 * dataset.bytes_in_window(window), sum(shard.size for shard in dataset.manifest.shards))
            for dataset, window in zip(self._sets, self.order(0).windows, strict=True)
            if dataset.is_remote
        )
        if needed > self._config.cache_gib * 2**30:
            raise UserError(
                f"data.cache_gib={self._config.cache_gib:g} is too small for data.shuffle_window="
                f"{self._config.shuffle_window}, which needs {needed / 2**30:.3g} GiB; change one of them"
            )


def _parse_mix(source: str) -> tuple[list[str], list[float] | None]:
    if Path(source).is_dir():
        return [source], None
    parts = [part.strip() for part in source.split(",")]
    if not all(parts):
        raise UserError(f"'{source}' has an empty name in its list of data sets")
    matches = [re.fullmatch(r"(.+)@([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", part) for part in parts]
    weighted = [(match[1], float(match[2])) for match in matches if match]
    if not weighted:
        return parts, None
    if len(weighted) < len(parts) or not all(0 < weight < math.inf for _, weight in weighted):
        raise UserError(f"in '{source}', give every data set a positive weight, as in A@3,B@1, or none")
    total = sum(weight for _, weight in weighted)
    return [location for location, _ in weighted], [weight / total for _, weight in weighted]


def _check_fits(dataset: Dataset, tokenizer: Tokenizer | None, encoding: Encoding, user: str) -> None:
    made, longest = dataset.manifest.encoding, int(dataset.lengths["tokens"].max())
    differences = []
    if tokenizer and not _same(tokenizer, own := dataset.tokenizer):
        differences.append(f"the tokenizer {_describe(own)}, not {_describe(tokenizer)}")
        differences += describe_style_differences(own.style, tokenizer.style)
    if made.family != encoding.family:
        differences.append(f"the tiling of {made.family}, not of {encoding.family}")
    if made.tile_size != encoding.tile_size:
        differences.append(f"a tile size of {made.tile_size}, not {encoding.tile_size}")
    if made.tokens_per_tile != encoding.tokens_per_tile:
        differences.append(f"{made.tokens_per_tile} tokens per tile, not {encoding.tokens_per_tile}")
    if longest > encoding.max_tokens:
        differences.append(f"samples of up to {longest} tokens, past data.max_tokens={encoding.max_tokens}")
    if differences:
        raise UserError(
            f"{dataset.location} does not fit {user}: it has {'; '.join(differences)}. "
            "Preprocess it again with the same settings and --tokenizer"
        )


def _same(first: Tokenizer, second: Tokenizer) -> bool:
    is_copy = (first.content, first.style) == (second.content, second.style)
    return is_copy or first.fingerprint == second.fingerprint


def _describe(tokenizer: Tokenizer) -> str:
    return f"{tokenizer.fingerprint} ({tokenizer.vocab_size} tokens)"
