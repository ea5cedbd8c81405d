"""The rows of a CSV or TSV file."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import TextIO

from hive_mega.data.encoding.faults import MAX_RECORD_BYTES, BadRecord, Reason
from hive_mega.data.reading.json_rows import Rows

NO_DELIMITER = "\x1f"  # For a table of one column, whose cells may hold commas.
WHOLLY_QUOTED = re.compile(r'"([^"]|"")*"\n?')


def csv_rows(file: TextIO) -> Rows:
    """Numbered as a spreadsheet shows them. Cells stay text, so that 007 is not 7."""
    csv.field_size_limit(MAX_RECORD_BYTES)
    first = file.readline(MAX_RECORD_BYTES)
    delimiter = max(NO_DELIMITER + ",\t;|", key=first.count)
    lines = chain([first], _quoted(file, first.count("\t")) if delimiter == "\t" else file)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    try:
        header = [name.strip() or f"column {place}" for place, name in enumerate(next(reader), 1)]
        for name in (name for name, times in Counter(header).items() if times > 1):
            raise ValueError(f"the column '{name}' is there twice")
        for number, cells in enumerate(reader, 2):
            if not any(map(str.strip, cells)) or cells == header:
                continue
            if any(cells[len(header) :]):
                fault = f"{len(cells)} cells under the {len(header)} names of line 1, {first.strip()[:100]}"
                yield number, BadRecord(Reason.MALFORMED, fault)
            else:
                yield number, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise ValueError(f"line {reader.line_num} has a stray quote: {error}") from None


def _quoted(lines: Iterator[str], tabs: int) -> Iterator[str]:
    """Most TSV files quote nothing, so a whole row's cell may well start with a quote of its own."""
    is_open = False
    for line in lines:
        cells = line.split("\t")
        goes_on = cells[-1].startswith('"') and cells[-1].count('"') % 2
        if is_open or len(cells) != tabs + 1 or goes_on:
            is_open ^= line.count('"') % 2 == 1
            yield line
        else:
            yield "\t".join(
                '"' + cell.removesuffix("\n").replace('"', '""') + '"'
                if cell.startswith('"') and not WHOLLY_QUOTED.fullmatch(cell)
                else cell
                for cell in cells
            )
