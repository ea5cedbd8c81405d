"""From what the user names (files, folders, globs, hub names, InternVL meta files) to the files to read."""

import glob
import re
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from hive_mega.config.options import ReadingOptions
from hive_mega.console import BarIfSlow
from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.reading.containers import KINDS, check_start, kind_of, kind_of_content
from hive_mega.data.reading.fields import Columns, Fields
from hive_mega.data.reading.folders import Found, sift_matches, survey
from hive_mega.data.reading.image_sources import ImageFolder
from hive_mega.data.reading.input_file import InputFile, Inputs, parsed
from hive_mega.data.reading.meta_files import follow_meta_files
from hive_mega.data.reading.repeats import pass_over_repeats
from hive_mega.data.reading.splits import HELD_OUT, split_of
from hive_mega.errors import UserError, file_errors_explained, first_line
from hive_mega.paths import expanded

HUB_NAME = re.compile(r"(?:hf://datasets/)?(\w[\w.-]*/\w[\w.-]*)(?:/(.+))?")
ANYWHERE = Path("/")


@file_errors_explained()
def find_inputs(options: ReadingOptions, for_testing: bool = False) -> Inputs:
    """Of a folder with several splits, training reads `train`, and testing `test` or `validation`."""
    inputs, mapping, exclude = Inputs(), Columns.parse(options.columns), options.exclude
    for name, own_images in options.sources:
        paths, bound = _expand(expanded(name))
        bound = ANYWHERE if options.allow_outside_images else bound
        given = own_images and ImageFolder.at(own_images, ANYWHERE if options.allow_outside_images else None)
        for path, kind in _files_in(paths, name, for_testing, inputs):
            is_held_out = for_testing or split_of(path.name) in HELD_OUT
            own_columns = mapping.ignoring("split") if is_held_out else mapping
            beside = ImageFolder.at(path if kind == "folder" else path.parent, bound)
            folder = beside if kind == "folder" else given or beside
            inputs.files.append(InputFile(path, kind, folder, own_columns))
    # Before any is opened, since one may be excluded for being broken; and again for those that are listed.
    unmatched = _exclude(inputs, exclude)
    for file in (file for file in inputs.files if file.kind != "folder"):
        check_start(file.path)
    follow_meta_files(inputs)
    for pattern in sorted(unmatched & _exclude(inputs, exclude)):
        raise UserError(f"--exclude {pattern} matches no input; it is matched against the whole path")
    if not inputs.files:
        raise UserError("--exclude leaves no input")
    pass_over_repeats(inputs)
    _check_columns_exist(inputs.files, mapping)
    named = {str(file.path) for file in inputs.files}  # Beside the folder that passed them over.
    inputs.passed_over = [each for each in inputs.passed_over if each.file not in named]
    return inputs


def _expand(name: str) -> tuple[list[Path], Path | None]:
    """The files and folders, and for the hub's cache the folder that its links stay within."""
    # A name that exists is never a pattern: real subsets have brackets in their names.
    matches = [name] if Path(name).exists() else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
    if matches:
        return [*map(Path, matches)], None
    hub = HUB_NAME.fullmatch(name)
    if not hub or kind_of(Path(hub[1])) or Path(hub[1]).parent.exists():
        raise UserError(f"the input {name} does not exist")
    from huggingface_hub import snapshot_download

    repository, part = hub[1], (hub[2] or "").strip("/")
    wanted = [part, f"{part}/*"] if part else None
    try:
        folder = snapshot_download(
            repository, repo_type="dataset", allow_patterns=wanted, tqdm_class=BarIfSlow
        )
    except (OSError, ValueError) as error:
        raise UserError(
            f"the input {name} does not exist here, and the hub did not serve it: {first_line(error)}"
        ) from None
    if not (paths := sorted(Path(folder).glob(part)) if part else [Path(folder)]):
        raise UserError(f"the data set {repository} has no {part}")
    return paths, Path(folder).parents[1]


def _files_in(paths: list[Path], name: str | Path, for_testing: bool, inputs: Inputs) -> list[Found]:
    found: list[Found] = []
    for path in (path for path in paths if path.is_dir()):
        found += survey(path, for_testing, inputs.passed_over)
    files = [path for path in paths if not path.is_dir()]
    if len(paths) > 1 and files:  # A pattern's matches are sifted as a folder's are.
        found += sift_matches(files, for_testing, inputs.passed_over)
    else:
        found += (Found(path, kind_of_content(path)) for path in files)
    if not found:
        for file, reason in (each for each in inputs.passed_over if "name it" in each.reason):
            raise UserError(f"{name} holds nothing to read; {file} is {reason}")
        raise UserError(
            f"{name} holds no rows: no file ending in {', '.join(KINDS)}, and no captioned images"
        )
    return found


def _exclude(inputs: Inputs, patterns: Sequence[str]) -> set[str]:
    """Returns those that match nothing."""
    files = [str(file.path) for file in inputs.files]
    names = [*files, *(each.file for each in inputs.passed_over)]
    matches = ((place, each) for place, file in enumerate(files) for each in patterns if fnmatch(file, each))
    inputs.pass_over({place: f"--exclude {pattern}" for place, pattern in matches})
    return {pattern for pattern in patterns if not any(fnmatch(name, pattern) for name in names)}


def _check_columns_exist(files: Sequence[InputFile], columns: Columns) -> None:
    """Reads on until it has met them all, which is mostly at the first row."""
    wanted, seen = {name for role, name in columns.pairs if role != "ignore"}, dict[str, None]()
    for _, row in (row for file in files if wanted for row in file.rows()):
        if wanted <= seen.keys():
            return
        try:
            seen |= dict.fromkeys(Fields(fields).names if isinstance(fields := parsed(row), dict) else ())
        except BadRecord:
            continue
    if missing := sorted(wanted - seen.keys()):
        raise UserError(
            f"--columns names {missing[0]}, which no row has; the fields are {', '.join(seen)[:400]}"
        )
