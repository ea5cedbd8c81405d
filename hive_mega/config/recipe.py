"""A recipe, shipped or the user's own: settings for all stages, and under `stages:` those for one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

from hive_mega.config.reading import read_settings_file, suggestion
from hive_mega.errors import UserError
from hive_mega.paths import local_path

RECIPES = ("tiny", "small", "paper")
STAGES = (1, 2, 3)
SHIPPED = Path(__file__).parents[1] / "recipes"


class Recipe(NamedTuple):
    name: str  # A shipped one's, or the file's absolute path.
    stages: Mapping[int, dict[str, Any]]  # All settings of each stage that it has, as they are written.

    @classmethod
    def read(cls, source: str | Path) -> Self:
        file = SHIPPED / f"{source}.yaml" if source in RECIPES else local_path(str(source))
        if not file.exists() or file.is_dir():
            raise UserError(
                f"the recipe {source} is not a file, nor one of {', '.join(RECIPES)}"
                + suggestion(str(source), [*RECIPES, *map(str, file.parent.glob("*.y*ml"))])
            )
        if not (settings := read_settings_file(file)):
            raise UserError(f"the recipe {source} is empty")
        stages: dict[int, dict[str, Any]] = {}
        for key in [key for key in settings if key.split(".")[0] == "stages"]:
            value, (number, _, inner) = settings.pop(key), key.removeprefix("stages.").partition(".")
            if number not in map(str, STAGES) or (value and not inner):
                raise UserError(f"{source}: 'stages:' takes 1, 2 and 3, as in '3: {{train: {{lr: 1e-4}}}}'")
            stages.setdefault(int(number), {}).update({inner: value} if inner else {})
        whole = {stage: settings | stages.get(stage, {}) for stage in stages or STAGES}
        return cls(str(source if source in RECIPES else file.absolute()), whole)

    @property
    def is_own(self) -> bool:
        return self.name not in RECIPES
