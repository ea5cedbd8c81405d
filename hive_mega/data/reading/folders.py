"""Which of a folder's files hold its rows. Each of the others is passed over for a reason."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from more_itertools import map_reduce

from hive_mega.data.format import MANIFEST, UNFINISHED_SUFFIX
from hive_mega.data.reading.bundles import bundled_names, stem_of
from hive_mega.data.reading.containers import Kind, kind_of, kind_of_content, read_rows
from hive_mega.data.reading.image_sources import IMAGE_SUFFIXES
from hive_mega.data.reading.leftovers import MEDIA_SUFFIXES
from hive_mega.data.reading.splits import HELD_OUT, split_of

DESCRIPTIONS = re.compile(
    r"(dataset_(infos?|dict|metadata)|state|\w*config|\w+_stats|tokenizer|special_tokens_map|croissant)\.json"
    r"|((readme|licen[cs]e)([._-]\w+)?|copying|notice|citation|changelog|requirements|merges|vocab"
    r"|(md5|sha\d+|check)sums?)\.(txt|md|rst)"
)
MOST_NAMED = 20  # Of a folder's files that are passed over for one reason. More are counted.


class Found(NamedTuple):
    path: Path
    kind: Kind


class PassedOver(NamedTuple):
    file: str
    reason: str


def survey(folder: Path, for_testing: bool, passed: list[PassedOver]) -> list[Found]:
    found: list[Found] = []
    pictured: set[int] = set()  # Hashes, since there may be millions.
    for parent, names in _walk(folder, passed):
        bundled = {name for members in bundled_names(parent, names) for name in members}
        found += [Found(parent, "folder")] if bundled else []
        loose = [name for name in names if name not in bundled]
        pictured |= {
            hash(stem_of(name)) for name in loose if name.lower().endswith(IMAGE_SUFFIXES + MEDIA_SUFFIXES)
        }
        found += _sift(parent, loose, passed)
    found = _of_one_split(found, folder, for_testing, passed)
    return _without_strays(found, pictured, passed)


def sift_matches(paths: list[Path], for_testing: bool, passed: list[PassedOver]) -> list[Found]:
    by_parent = map_reduce(paths, lambda path: path.parent, lambda path: path.name)
    found = [each for parent, names in by_parent.items() for each in _sift(parent, names, passed)]
    return _of_one_split(found, Path(os.path.commonpath(by_parent)), for_testing, passed)


def _sift(parent: Path, names: list[str], passed: list[PassedOver]) -> list[Found]:
    by_reason = map_reduce(names, lambda name: _reason_to_pass_over(parent, name))
    for reason, listed in by_reason.items():
        shown = listed if len(listed) <= MOST_NAMED else [f"{listed[0]} and {len(listed) - 1:,} more"]
        passed += (PassedOver(str(parent / name), reason) for name in shown) if reason else ()
    return [Found(parent / name, kind_of_content(parent / name)) for name in by_reason.get(None, ())]


def _of_one_split(found: list[Found], root: Path, for_testing: bool, passed: list[PassedOver]) -> list[Found]:
    splits = {each: split_of(each.path.relative_to(root)) for each in found}
    present = {*splits.values()}
    if for_testing:
        wanted = next((split for split in HELD_OUT if split in present), "train")
    else:
        wanted = (present.pop() if len(present) == 1 else None) or "train"
    reasons = {each: f"the {split} split" for each, split in splits.items() if split not in (wanted, None)}
    return _without(found, reasons, passed)


def _without_strays(found: list[Found], pictured: set[int], passed: list[PassedOver]) -> list[Found]:
    """Beside tables, text files are mostly notes, and an image's sidecar is mostly its annotation."""
    texts = [each for each in found if each.kind == "text"]
    tables = [each for each in found if each.kind not in ("text", "folder")]
    reasons = {
        each: "the caption of a picture that is not beside it"
        for each in texts
        if hash(stem_of(each.path.name)) in pictured
    }
    if texts and _size(texts) < _size(tables):
        reasons |= dict.fromkeys(texts, "text beside larger tables")
    homes = {each.path.parent for each in tables}
    for each in (each for each in found if each.kind == "folder" and homes & {each.path, *each.path.parents}):
        reasons[each] = "images with sidecars, which a table beside or above them may name"
    return _without(found, reasons, passed)


def _size(found: list[Found]) -> int:
    return sum(each.path.stat().st_size for each in found)


def _without(found: list[Found], reasons: dict[Found, str], passed: list[PassedOver]) -> list[Found]:
    passed += (PassedOver(str(each.path), f"{why}; name it to read it") for each, why in reasons.items())
    return [each for each in found if each not in reasons]


def _walk(folder: Path, passed: list[PassedOver]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with its visible files. Links come last, so that a folder keeps its own name."""
    roots, seen = [folder], set()
    for root in roots:
        for parent, folders, files in os.walk(root, onerror=_raise):
            here = Path(parent)
            is_ours = MANIFEST in files or parent.endswith(UNFINISHED_SUFFIX)
            if is_ours or here.resolve() in seen:
                reason = "preprocessed already" if is_ours else "a link to a folder that is read"
                passed.append(PassedOver(parent, reason))
                folders.clear()
                continue
            seen.add(here.resolve())
            hidden = sorted(name for name in (*folders, *files) if name.startswith(".") or name == "__MACOSX")
            passed += (PassedOver(str(here / name), "hidden") for name in hidden[:MOST_NAMED])
            folders[:] = sorted({*folders} - {*hidden})
            for link in (here / name for name in folders if (here / name).is_symlink()):
                if folder.resolve().is_relative_to(link.resolve()):
                    passed.append(PassedOver(str(link), "a link back to this folder, or to one above it"))
                else:
                    roots.append(link)
            yield here, sorted({*files} - {*hidden})


def _raise(error: OSError) -> None:
    raise error


def _reason_to_pass_over(parent: Path, name: str) -> str | None:
    if name.lower().endswith(IMAGE_SUFFIXES):
        return "an image, read if a row names it"
    path = parent / name
    if path.suffix.lower() == ".zip":
        return "a zip file; give it as --images, or unpack it"
    if not (kind := kind_of(path)):
        return "not a kind of file that is read"
    if DESCRIPTIONS.fullmatch(name.lower()):
        return "it describes the data"
    if path.exists() and not (path.is_file() and path.stat().st_size):
        return "empty"
    if kind == "parquet" and _is_download_log(path):
        return "img2dataset's list of the samples beside it"
    state = parent / "state.json"
    if kind == "arrow" and state.exists() and json.dumps(name) not in state.read_text():
        return "a cache that state.json does not list"
    return None


def _is_download_log(path: Path) -> bool:
    if not (path.with_suffix(".tar").exists() or path.with_suffix("").is_dir()):
        return False
    _, row = next(read_rows(path, "parquet"), (0, {}))
    return {"key", "url"} <= row.keys() or {"key", "status"} <= row.keys()
