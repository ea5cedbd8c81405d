"""The account of a preprocessing run: what became of every file, row and field."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from more_itertools import map_reduce
from tabulate import tabulate

from hive_mega.data.encoding.faults import LIKELY_CAUSES
from hive_mega.data.preprocess.pieces import CUT, LOSSY, Note, Piece
from hive_mega.data.reading.folders import PassedOver
from hive_mega.data.reading.input_file import Inputs

MOST_SHOWN = 8  # Of the reasons and fields in a summary; the report has all.


@dataclass
class Tally:
    counts: Counter[str] = field(default_factory=Counter)
    read_by_file: Counter[int] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    unused_fields: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Note] = field(default_factory=dict)

    @property
    def read(self) -> int:
        return self.counts["read"]

    def add(self, piece: Piece) -> None:
        self.counts.update(
            read=piece.read, left_out=piece.left_out, repeated=piece.repeated, split=piece.split
        )
        self.read_by_file[piece.file_number] += piece.read
        self.unused_fields.update(piece.unused_fields)
        for note in piece.notes:
            (self.skipped if note.skipped else self.counts)[note.reason] += 1
            self.examples.setdefault(note.reason, note)

    def example(self, reason: str) -> str:
        note, cause = self.examples[reason], LIKELY_CAUSES.get(reason)
        place = f"({note.file}, row {note.row}{f': {note.detail}' if note.detail else ''})"
        return f"{place}; {cause}" if cause else place

    def diagnosis(self) -> str:
        if not self.skipped:
            return "the input has no rows to use"
        reason, *others = (reason for reason, _ in self.skipped.most_common(MOST_SHOWN))
        most = f"{self.skipped.total()} of {self.read} rows were skipped, most for {reason}"
        return f"{most} {self.example(reason)}" + (f"; others for {', '.join(others)}" if others else "")

    def report(self, lengths: np.ndarray, held_out: int = 0, inputs: Inputs | None = None) -> dict[str, Any]:
        """read + split + repeated = written + held_out + left_out + all skipped."""
        tiles, counts = np.unique(lengths["tiles"], return_counts=True)
        files, passed_over = (inputs.files, inputs.passed_over) if inputs else ([], [])
        return {
            "read": self.read,
            "written": len(lengths),
            "skipped": dict(self.skipped.most_common()),
            "cut": self.counts[CUT],
            "held_out": held_out,
            **{name: self.counts[name] for name in ("split", "repeated", "left_out")},
            "characters_lost": self.counts[LOSSY],
            "unused_fields": dict(self.unused_fields.most_common()),
            "examples": {reason: self.example(reason) for reason in self.examples if reason != CUT},
            "tokens": _spread(lengths["tokens"]),
            "supervised": _spread(lengths["supervised"]),
            "tiles": dict(zip(map(str, tiles), counts.tolist(), strict=True)),
            "files": [
                *({"file": str(file.path), "read": self.read_by_file[n]} for n, file in enumerate(files)),
                *({"file": file, "passed_over": reason} for file, reason in passed_over),
            ],
        }


def summarize(report: dict[str, Any]) -> str:
    counts = ("read", "written", "cut", "held_out", "split", "repeated", "left_out")
    amounts = report["skipped"] | {LOSSY: report["characters_lost"]}
    examples = [f"{reason} {amounts[reason]:,} {where}" for reason, where in report["examples"].items()]
    passed = [PassedOver(row["file"], row["passed_over"]) for row in report["files"] if "passed_over" in row]
    unused = list_counts(report["unused_fields"], 4 * MOST_SHOWN)
    lines = [
        ("files", f"read {len(report['files']) - len(passed):,}"),
        *(("passed over", line) for line in describe_passed_over(passed)),
        ("rows", list_counts({name.replace("_", " "): report[name] for name in counts if report[name]})),
        *(("changed" if line.startswith(LOSSY) else "skipped", line) for line in examples[:MOST_SHOWN]),
        *([] if report["skipped"] else [("skipped", "none")]),
        *([("unused", f"fields {unused}")] if unused else []),
        ("tokens", list_counts(report["tokens"])),
        ("supervised", list_counts(report["supervised"])),
        ("tiles", ", ".join(f"{count:,} samples with {tiles}" for tiles, count in report["tiles"].items())),
    ]
    return tabulate(lines, tablefmt="plain", disable_numparse=True)


def describe_passed_over(files: Sequence[PassedOver]) -> list[str]:
    by_reason = map_reduce(files, lambda each: each.reason, lambda each: each.file)
    return [
        f"{', '.join(names[:3])}{f' and {len(names) - 3:,} more' * (len(names) > 3)}: {reason}"
        for reason, names in list(by_reason.items())[: 2 * MOST_SHOWN]
    ]


def list_counts(counts: dict[str, int], most: int | None = None) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in list(counts.items())[:most])


def _spread(values: np.ndarray) -> dict[str, int]:
    low, median, high, most = np.percentile(values, [0, 50, 99, 100], method="nearest").tolist()
    return {"total": int(values.sum()), "min": low, "median": median, "p99": high, "max": most}
