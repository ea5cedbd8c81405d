"""The checkpoint format: a zarr group with one array per parameter and Adam moment, whatever the layout.

Each array is one file of checksummed chunks, and the root holds all arrays' metadata, which keeps the
file count low on shared file systems. manifest.json vouches for what the chunks' checksums do not cover.
"""

import hashlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
import torch
import zarr
from torch import Tensor
from zarr.codecs import Crc32cCodec
from zarr.storage import LocalStore, StorePath

from hive_mega.config import ModelConfig, Settings
from hive_mega.errors import UserError, file_errors_explained
from hive_mega.files import sync
from hive_mega.model.lora import merged
from hive_mega.model.weights import KINDS, WHOLE, LazyTensor, Weights
from hive_mega.paths import FINISHED

FORMAT_VERSION = 3  # Version 1 has no depth in its record, and 2 no family and no LoRA.
CHUNK_ELEMENTS = 2**20
MANIFEST = "manifest.json"


class DamagedCheckpoint(UserError):
    """Raised with the checkpoint's folder and the reason."""

    def __str__(self) -> str:
        return "the checkpoint {} is damaged: {}".format(*self.args)


class CheckpointRecord(Settings):
    """What a checkpoint holds besides its arrays and its tokenizer."""

    step: int
    updates: int  # Adam's count, which leaves out skipped steps.
    model: ModelConfig
    max_tiles: int
    max_tokens: int
    lora_scale: float | None = None  # If the weights include LoRA's factors.


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def list_checkpoints(run: Path) -> list[Path]:
    """A run's finished checkpoints, oldest first. A folder that cannot be read is never taken for empty."""
    folder = run / "checkpoints"
    if not (folder.exists() or folder.is_symlink()):
        return []
    with file_errors_explained():
        saved = [path for path in folder.iterdir() if re.fullmatch(r"step-\d+", path.name)]
    return sorted(saved, key=step_of)


def finished_steps(run: Path) -> int:
    """0 if the run has not finished."""
    if not (mark := run / FINISHED).exists():
        return 0
    if not (steps := mark.read_bytes().strip()).isdigit():
        raise UserError(f"{mark} should hold the run's last step; remove it, and run the training again")
    return int(steps)


def find_checkpoint(folder: Path) -> Path | None:
    """The folder itself if it is a checkpoint, or the newest in it if it is a run."""
    if (folder / "zarr.json").exists():
        return folder
    return max(list_checkpoints(folder), default=None)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._verify_files()
        root = json.loads((folder / "zarr.json").read_bytes())
        if root["attributes"]["format_version"] > FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer hive-mega; upgrade to open it")
        self.record = CheckpointRecord.model_validate(root["attributes"]["record"])
        # Only the shapes: a checkpoint does not get to choose the codecs that run.
        nodes = root["consolidated_metadata"]["metadata"]
        self._shapes = {path: tuple(node["shape"]) for path, node in nodes.items() if "shape" in node}

    def arrays(self, kind: str) -> Weights:
        return {
            path.removeprefix(f"{kind}/"): LazyTensor(shape, partial(self._read, path))
            for path, shape in self._shapes.items()
            if path.startswith(f"{kind}/")
        }

    def model_weights(self) -> Weights:
        """The plain model's, with any LoRA factors merged."""
        stored, scale = self.arrays("weights"), self.record.lora_scale
        return stored if scale is None else merged(stored, scale)

    def verify(self, part: int = 0, parts: int = 1) -> None:
        """Read a share of the arrays, which checks their chunks."""
        for path in list(self._shapes)[part::parts]:
            self._read(path, WHOLE)

    def _read(self, path: str, rows: slice) -> Tensor:
        location = StorePath(LocalStore(self.folder, read_only=True), path)
        array = zarr.Array.from_dict(location, _array_metadata(self._shapes[path]))
        with self._reading(path):
            _chunk_file(self.folder, path, array.ndim).stat()  # zarr would read a missing file as zeros.
            return torch.from_numpy(np.asarray(array[rows]))

    def _verify_files(self) -> None:
        with self._reading("a file"):
            manifest = json.loads((self.folder / MANIFEST).read_bytes())
            changed = [name for name, seal in manifest.items() if _seal(self.folder, name) != seal]
        if changed:
            raise DamagedCheckpoint(self.folder, f"{changed[0]} is not as it was written")

    @contextmanager
    def _reading(self, what: str) -> Iterator[None]:
        try:
            yield
        except PermissionError as error:  # That is no reason to go back to an earlier one.
            raise UserError(f"cannot read {error.filename}: {error.strerror}") from None
        except (OSError, ValueError) as error:
            raise DamagedCheckpoint(self.folder, f"{what} cannot be read: {error}") from None


def write_array(folder: Path, path: str, values: np.ndarray) -> None:
    """Write one array, durably. Any process may write any array.

    The file is a zarr shard, streamed from `values`; zarr's own writer would copy them several times.
    """
    file, rows = _chunk_file(folder, path, values.ndim), _chunk_rows(values.shape)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.unlink(missing_ok=True)  # It may be a link, whose other checkpoints must not change.
    with file.open("wb") as shard:
        places = []
        for first in range(0, len(values), rows):
            chunk = np.ascontiguousarray(values[first : first + rows], dtype="<f4")
            if len(chunk) < rows:
                chunk = np.concatenate([chunk, np.zeros((rows - len(chunk), *chunk.shape[1:]), "<f4")])
            places.append((shard.tell(), _write_with_checksum(shard, chunk)))
        _write_with_checksum(shard, np.array(places, dtype="<u8"))
        shard.flush()
        os.fsync(shard.fileno())
        _uncache(shard)
    sync(file.parent)


def link_array(earlier: Path, folder: Path, path: str, shape: tuple[int, ...]) -> None:
    """Share an earlier checkpoint's array by a hard link, so that either folder is whole without the other.

    Raises OSError if that is impossible, or if the file has been damaged, which must not be handed on.
    """
    file, rows = _chunk_file(folder, path, len(shape)), _chunk_rows(shape)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.hardlink_to(_chunk_file(earlier, path, len(shape)))
    chunks = math.ceil(shape[0] / rows)
    sizes = [*[4 * rows * math.prod(shape[1:])] * chunks, 16 * chunks]  # The last is the chunks' index.
    with file.open("rb") as shard:
        is_sound = all(_checksum(shard.read(size)) == shard.read(4) for size in sizes) and not shard.read(1)
        _uncache(shard)
    if not is_sound:
        raise OSError(f"{path} is damaged")
    sync(file.parent)


def write_index(folder: Path, record: CheckpointRecord, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Complete a folder that already holds the tokenizer and every array of `shapes`."""
    group = {"zarr_format": 3, "node_type": "group"}
    # Sorted: zarr loses the members of a group that do not stand together.
    nodes = dict.fromkeys(KINDS, group) | {path: _array_metadata(shapes[path]) for path in sorted(shapes)}
    root = group | {
        "attributes": {"format_version": FORMAT_VERSION, "record": record.model_dump(mode="json")},
        "consolidated_metadata": {"kind": "inline", "must_understand": False, "metadata": nodes},
    }
    (folder / "zarr.json").write_text(json.dumps(root))
    names = [file.relative_to(folder).as_posix() for file in sorted(folder.rglob("*")) if file.is_file()]
    (folder / MANIFEST).write_text(json.dumps({name: _seal(folder, name) for name in names}, indent=0))
    for path in (*folder.iterdir(), folder):
        sync(path)


def _seal(folder: Path, name: str) -> int | str:
    """An array's size, since its chunks check themselves when read; any other file's digest."""
    file = folder / name
    return file.stat().st_size if "/" in name else hashlib.sha256(file.read_bytes()).hexdigest()


def _write_with_checksum(file: BinaryIO, values: np.ndarray) -> int:
    content = values.reshape(-1).view(np.uint8)
    return file.write(content.data) + file.write(_checksum(content))


def _checksum(content: bytes | np.ndarray) -> bytes:
    return google_crc32c.value(content).to_bytes(4, "little")


def _uncache(file: BinaryIO) -> None:
    """Nothing reads it soon, and its pages would push the data's shards out of the cache."""
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _chunk_file(folder: Path, path: str, dimensions: int) -> Path:
    return folder / path / ("c" + ".0" * dimensions)


def _chunk_rows(shape: tuple[int, ...]) -> int:
    return math.ceil(shape[0] / math.ceil(math.prod(shape) / CHUNK_ELEMENTS))


@cache
def _array_metadata(shape: tuple[int, ...]) -> dict[str, Any]:
    rows = _chunk_rows(shape)
    return zarr.create_array(
        {},
        shape=shape,
        dtype="float32",
        chunks=(rows, *shape[1:]),
        shards=(math.ceil(shape[0] / rows) * rows, *shape[1:]),
        compressors=[Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
    ).metadata.to_dict()
