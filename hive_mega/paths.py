"""Paths as users type them, where no shell has expanded them."""

import os
import re
from pathlib import Path

from hive_mega.errors import UserError

# In a run's folder.
METRICS = "metrics.jsonl"
PROGRESS = "progress.json"
FINISHED = "finished"  # It holds the last step, and job scripts look for it.
DIVERGED = "diverged"  # The same, holding the reason.


def expanded(name: str | Path) -> str:
    """A path, hub name or URL with its `~` expanded. Anything else that a shell left undone is refused."""
    text = str(name)
    if not text.strip():
        raise UserError("a path is empty; is a variable unset?")
    meant = os.path.expanduser(text)  # noqa: PTH111 (Path would turn s3://a into s3:/a)
    if os.path.lexists(text):
        if meant != text:
            raise UserError(f"{text} is ambiguous, as a folder here is named so; write {meant} or ./{text}")
    elif meant.startswith("~"):
        raise UserError(f"{text} is in no user's home; write ~/{text[1:]} or ./{text}")
    elif variable := re.search(r"\$\{\w+\}|(?<![^/])\$[A-Za-z_]\w*", text):
        raise UserError(f"{text} holds {variable[0]}, which only a shell expands; write the path out")
    # A Path would drop the dot, and the name would be ambiguous again.
    return str(Path(text).absolute()) if text.startswith("./~") else meant


def refuse_url(name: str | Path) -> None:
    if "://" in str(name):
        raise UserError(f"{name} is a URL; a path on this machine is needed here")


def local_path(name: str | Path) -> Path:
    refuse_url(name)
    return Path(expanded(name))
