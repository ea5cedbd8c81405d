"""The account of a preprocessing run: what became of every row."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hive_mega.data.faults import LIKELY_CAUSES, Reason
from hive_mega.data.pieces import Note, Piece


@dataclass
class Tally:
    read: int = 0
    cut: int = 0
    left_out: int = 0
    repeated: int = 0
    skipped: Counter[str] = field(default_factory=Counter)
    examples: dict[str, Note] = field(default_factory=dict)

    def add(self, piece: Piece) -> None:
        self.read += piece.read
        self.left_out += piece.left_out
        self.repeated += piece.repeated
        for note in piece.notes:
            if note.skipped:
                self.skipped[note.reason] += 1
                self.examples.setdefault(note.reason, note)
            else:
                self.cut += 1

    def diagnosis(self) -> str:
        if not self.skipped:
            return "the input has no rows to use"
        reason = self.skipped.most_common(1)[0][0]
        example, cause = self.examples[reason], LIKELY_CAUSES.get(Reason(reason))
        detail = f": {example.detail}" if example.detail else ""
        return (
            f"{self.skipped.total()} of {self.read} rows were skipped, most for '{reason}' "
            f"({example.file}, row {example.row}{detail})" + (f"; {cause}" if cause else "")
        )

    def report(self, lengths: np.ndarray, held_out: int = 0) -> dict[str, Any]:
        """read + repeated = written + held_out + left_out + all skipped."""
        tiles, counts = np.unique(lengths["tiles"], return_counts=True)
        return {
            "read": self.read,
            "written": len(lengths),
            "skipped": dict(self.skipped.most_common()),
            "cut": self.cut,
            "held_out": held_out,
            "repeated": self.repeated,
            "left_out": self.left_out,
            "tokens": _spread(lengths["tokens"]),
            "supervised": _spread(lengths["supervised"]),
            "tiles": dict(zip(map(str, tiles), counts.tolist(), strict=True)),
        }


def summarize(report: dict[str, Any]) -> str:
    counts = ("read", "written", "cut", "held_out", "repeated", "left_out")
    lines = {
        "rows": _listed({name.replace("_", " "): report[name] for name in counts if report[name]}),
        "skipped": _listed(report["skipped"]) or "none",
        "tokens": _listed(report["tokens"]),
        "supervised": _listed(report["supervised"]),
        "tiles": ", ".join(f"{count:,} samples with {tiles}" for tiles, count in report["tiles"].items()),
    }
    return "\n".join(f"{name:<11} {line}" for name, line in lines.items())


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in counts.items())


def _spread(values: np.ndarray) -> dict[str, int]:
    low, median, high, most = np.percentile(values, [0, 50, 99, 100], method="nearest").tolist()
    return {"total": int(values.sum()), "min": low, "median": median, "p99": high, "max": most}
