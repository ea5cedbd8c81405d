"""Writes docs/settings.md from the configuration's types."""

import json
from pathlib import Path

from tabulate import tabulate

from hive_mega.config import fields

INTRODUCTION = """\
# Settings

A value comes from the default below, then the recipe (`hive_mega/recipes/`), then the shape of any
pretrained weights or [the run that is resumed](cluster.md#resuming), then each `--config FILE.yaml`, then
`KEY=VALUE` on the command line. Lists are written `[1,2]` and none is `null`. `--dry-run` prints the result.
`python tools/settings_page.py` writes this page.

| Slip | What happens |
| --- | --- |
| An empty value of any key or option, or a key twice in one file | Refused |
| A key or option twice on the command line | The last counts, and a line says so |
| A path that starts with `~` | It is the home folder. A `$VARIABLE` that no shell expanded is refused |
| A setting that the others leave without effect | Named at the start, and by `--dry-run` |
| Past a depth of 4,096, 1,024 tiles, 256 blocks in a part or a batch of 262,144 | Refused |

"""


def render() -> str:
    rows = [(f"`{key}`", f"`{json.dumps(field.default)}`", field.description) for key, field in fields()]
    # Unpadded, so that a change to one setting changes no other's line.
    table = tabulate(rows, ["Key", "Default", "Meaning"], "github", disable_numparse=True, stralign=None)
    return f"{INTRODUCTION}{table}\n"


if __name__ == "__main__":
    (Path(__file__).parents[1] / "docs" / "settings.md").write_text(render(), encoding="utf-8")
