"""Runs the `hive-mega` command as a user would, showing each call."""

import os
import shlex
import subprocess
import sys
from typing import TextIO

from hive_mega.errors import UserError


def hive_mega(*arguments: object, log: TextIO | None = None, threads: int | None = None) -> None:
    """The call and its output go to `log`, or else to the terminal."""
    words = [str(argument) for argument in arguments]
    print(f"\n$ hive-mega {shlex.join(words)}", file=log, flush=True)
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [sys.executable, "-m", "hive_mega", *words]
    if subprocess.run(command, stdout=log, stderr=log, env=environment).returncode:
        raise UserError(f"hive-mega {words[0]} failed" + (f"; see {log.name}" if log else ""))
