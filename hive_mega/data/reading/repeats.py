"""Inputs that would give the same rows twice."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from xxhash import xxh3_64_intdigest, xxh3_128_intdigest

from hive_mega.data.encoding.records import Document, Record
from hive_mega.data.reading.containers import KINDS
from hive_mega.data.reading.input_file import InputFile, Inputs


def pass_over_repeats(inputs: Inputs) -> None:
    """One file under two names, and one file's rows in a second format."""
    firsts: dict[object, InputFile] = {}
    repeats = {}
    for place, file in sorted(enumerate(inputs.files), key=lambda item: item[1].path.is_symlink()):
        status = file.path.stat()
        if (first := firsts.setdefault((status.st_dev, status.st_ino, file.entry), file)) is not file:
            repeats[place] = f"the same file as {first.path}"
    inputs.pass_over(repeats)

    tables = [(place, file) for place, file in enumerate(inputs.files) if file.kind not in ("tar", "folder")]
    if len({_ending(file.path) for _, file in tables}) < 2:
        return
    alike: dict[object, list[tuple[int, InputFile]]] = defaultdict(list)
    firsts, repeats = {}, {}
    for place, file in tables:
        alike[file.path.parent, file.path.name.removesuffix(_ending(file.path))].append((place, file))
        alike[next(_digests(file), None)].append((place, file))
    suspects = {
        place: file
        for group in alike.values()
        if len({_ending(file.path) for _, file in group}) > 1
        for place, file in group
    }
    for place, file in sorted(suspects.items()):
        first = firsts.setdefault((sum(_digests(file)), file.entry), file)
        if _ending(first.path) != _ending(file.path):
            repeats[place] = f"the same rows as {first.path}"
    inputs.pass_over(repeats)


def _ending(path: Path) -> str:
    return path.suffix if path.suffix.lower() in KINDS else "".join(path.suffixes[-2:])


def _digests(file: InputFile) -> Iterator[int]:
    """Of what each row teaches, whatever its spelling."""
    for _, record in file.records():
        if isinstance(record, Record):
            images = [xxh3_64_intdigest(each) if isinstance(each, bytes) else each for each in record.images]
            taught: object = (record.messages, images, record.muted)
        else:
            taught = record.text if isinstance(record, Document) else record.reason
        yield xxh3_128_intdigest(ascii(taught).encode())
