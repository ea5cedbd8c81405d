"""The rates that examples/smoke_test.py has measured, in place of the estimated ones."""

import json
import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from hive_mega.errors import UserError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SmokeReport:
    device: str
    shares: dict[tuple[int, str], float]  # By stage and precision: the measured rate over the estimated one.

    @classmethod
    def read(cls, path: Path) -> Self:
        device, shares = "", {}
        try:
            report = json.loads(path.read_bytes())
            if report["rehearsal"]:
                raise UserError(f"{path} is of a rehearsal on a CPU, which says nothing about a GPU")
            for check in report["checks"]:
                if (stage := re.match(r"stage (\d)", check["name"])) and (figures := check["figures"]):
                    ours, device = figures["hive_mega"], str(figures["device"])
                    share = ours["compute_tflops"] / ours["estimated_compute_tflops"]
                    if faults := check.get("faults"):
                        log.warning("in %s, %s had a fault: %s", path, check["name"], faults[0])
                    if 0 < share < math.inf:
                        shares[int(stage[1]), figures["precision"]] = share
        except (ValueError, KeyError, TypeError, ZeroDivisionError):
            raise UserError(f"{path} is not a report of examples/smoke_test.py") from None
        if not shares:
            raise UserError(f"in {path} no stage has run, so it has no rate")
        return cls(device, shares)
