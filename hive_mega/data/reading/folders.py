"""Which of a folder's files hold its rows. Each of the others is passed over for a reason."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hive_mega.data.layout import MANIFEST, UNFINISHED_SUFFIX
from hive_mega.data.reading.bundles import bundled_names
from hive_mega.data.reading.containers import Kind, kind_of, read_rows
from hive_mega.data.reading.image_sources import IMAGE_SUFFIXES
from hive_mega.errors import UserError

SPLITS = {
    "train": re.compile(r"(?<![a-z])train(ing|val|set)?(?![a-z])"),
    "test": re.compile(r"(?<![a-z])(test(ing|mini|dev|set)?|eval(uation)?|held.?out|holdout)(?![a-z])"),
    "validation": re.compile(r"(?<![a-z])(val(id(ation)?)?|dev)(?![a-z])"),
}
DESCRIPTIONS = re.compile(
    r"(dataset_(infos?|dict|metadata)|state|\w*config|\w+_stats|tokenizer|special_tokens_map|croissant)\.json"
    r"|(readme|licen[cs]e|copying|notice|citation|changelog|requirements|merges|vocab|\w*sums?)\b.*\.(txt|md|rst)"
)
MOST_NAMED = 20  # Of a folder's files that are passed over for one reason. More are counted.


class Found(NamedTuple):
    path: Path
    kind: Kind


class PassedOver(NamedTuple):
    file: str
    reason: str


def survey(folder: Path, for_testing: bool) -> tuple[list[Found], list[PassedOver]]:
    found: list[Found] = []
    passed: list[PassedOver] = []
    for parent, names in _walk(folder, passed):
        bundled = {*bundled_names(names)}
        found += [Found(parent, "folder")] if bundled else []
        by_reason = defaultdict(list)
        for name in (name for name in names if name not in bundled):
            if reason := _reason_to_pass_over(parent, name):
                by_reason[reason].append(name)
            else:
                found.append(Found(parent / name, kind_of(Path(name)) or "json"))
        for reason, listed in by_reason.items():
            shown = listed if len(listed) <= MOST_NAMED else [f"{listed[0]} and {len(listed) - 1:,} more"]
            passed += (PassedOver(str(parent / name), reason) for name in shown)
    splits = [_split_of(each.path.relative_to(folder)) for each in found]
    preferred = ("test", "validation", "train") if for_testing else ("train", "validation", "test")
    wanted = next((split for split in preferred if split in splits), None)
    if not for_testing and None in splits:
        wanted = "train"
    others = {each: split for each, split in zip(found, splits, strict=True) if split not in (wanted, None)}
    passed += (
        PassedOver(str(each.path), f"the {split} split; name it to read it") for each, split in others.items()
    )
    return [each for each in found if each not in others], passed


def _walk(folder: Path, passed: list[PassedOver]) -> Iterator[tuple[Path, list[str]]]:
    """Each folder once, with its visible files. Links come last, so that a folder keeps its own name."""

    def refuse(error: OSError) -> None:
        raise UserError(f"cannot read {error.filename}: {error.strerror}")

    roots, seen = [folder], set()
    for root in roots:
        for parent, folders, files in os.walk(root, onerror=refuse):
            here = Path(parent)
            is_ours = MANIFEST in files or parent.endswith(UNFINISHED_SUFFIX)
            if is_ours or here.resolve() in seen:
                passed.append(
                    PassedOver(
                        parent, "preprocessed already" if is_ours else "a link to a folder that is read"
                    )
                )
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
    if (
        kind == "arrow"
        and (state := parent / "state.json").exists()
        and json.dumps(name) not in state.read_text()
    ):
        return "a cache that state.json does not list"
    return None


def _is_download_log(path: Path) -> bool:
    if not (path.with_suffix(".tar").exists() or path.with_suffix("").is_dir()):
        return False
    _, row = next(read_rows(path, "parquet"), (0, {}))
    return {"key", "url"} <= row.keys() or {"key", "status"} <= row.keys()


def _split_of(path: Path) -> str | None:
    """The innermost name that tells."""
    for part in reversed(path.parts):
        for split, pattern in SPLITS.items():
            if pattern.search(part.lower()):
                return split
    return None
