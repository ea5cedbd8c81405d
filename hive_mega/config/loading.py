"""From a recipe and what the user gave to one `Config`."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, Self

from more_itertools import always_iterable
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from hive_mega.config.reading import parse_override, read_mapping, read_settings_file, suggestion
from hive_mega.config.recipe import STAGES, Recipe
from hive_mega.config.training import Config
from hive_mega.errors import UserError
from hive_mega.paths import expanded, local_path, refuse_url

REQUIRED = "???"  # In a recipe: a value that only the user can give.
ORIGINS = ("model.init", "model.vision_init", "run.branch_from")
LENGTHS = ("train.steps", "train.epochs")
LOCAL_PATHS = ("run.dir", "run.branch_from", "data.cache_dir")
SOURCES = ("model.init", "model.vision_init", "data.train", "data.valid", "data.tokenizer")  # Or remote.


@dataclass(frozen=True)
class Request:
    """What the user asked for. `given` holds only their own settings, by dotted key."""

    recipe: Recipe
    stage: int
    given: Mapping[str, Any]

    @classmethod
    def parse(
        cls,
        recipe: str | Path,
        stage: int,
        files: str | Path | Sequence[str | Path] = (),
        overrides: Sequence[str] = (),
        settings: Mapping[str, Any] | None = None,
    ) -> Self:
        if str(stage) not in map(str, STAGES):
            raise UserError(f"there is no stage {stage!r}, only 1, 2 and 3")
        found = Recipe.read(recipe)
        if int(stage) not in found.stages:
            raise UserError(f"{recipe} has no stage {stage}; add '{stage}: {{}}' under 'stages:'")
        for number, written in found.stages.items():
            try:
                config_from(checked_settings(written))
            except UserError as error:
                raise UserError(f"{recipe}, stage {number}: {error}") from None
        layers = [read_settings_file(local_path(str(file))) for file in always_iterable(files)]
        layers += [*map(parse_override, overrides), read_mapping(settings or {})]
        given = {key: value for each in layers for key, value in checked_settings(each).items()}
        if any(map(given.get, LENGTHS)):  # Steps replace the epochs of a recipe or a run, and vice versa.
            given = dict.fromkeys(LENGTHS) | given
        _refuse_impossible(given)
        return cls(found, int(stage), given)

    def changed(self, settings: Mapping[str, Any]) -> Self:
        return replace(self, given={**self.given, **settings})

    def config(self, inherited: Mapping[str, Any] | None = None) -> Config:
        """What weights or a run's past dictate beats the recipe, and the user beats both."""
        is_fixed = self.given.get("depth.fixed") and not self.recipe.is_own  # Then for the whole run.
        recipe = self._from_recipe | ({"depth.ramp": 0} if is_fixed else {})
        return config_from({**recipe, **(inherited or {}), **self.given})

    def outline(self) -> Config:
        """Before pretrained weights are opened: the user's tiles and taps need fit only their encoder."""
        if not (self.setting("model.init") or self.setting("model.vision_init")):
            return self.config()
        others = {key: value for key, value in self.given.items() if not key.startswith("model.vision.")}
        return replace(self, given=others).config()

    def setting(self, key: str) -> Any:
        """A text that the user or the recipe gives, before the others are known."""
        return self.given.get(key, self._from_recipe.get(key))

    def departures(self, config: Config) -> dict[str, Any]:
        """The user's settings that are not the recipe's anyway, with their values in `config`."""
        settings, usual = settings_of(config), settings_of(config_from(self._from_recipe))
        return {key: settings[key] for key in self.given if settings[key] != usual[key]}

    @cached_property
    def own_recipe(self) -> dict[str, Any]:
        """What a recipe file sets, in JSON's types and with its paths as written. Empty for a shipped one."""
        written = flatten(self.recipe.stages[self.stage]) if self.recipe.is_own else {}
        return {key: value for key, value in settings_of(config_from(written)).items() if key in written}

    @cached_property
    def _from_recipe(self) -> dict[str, Any]:
        return checked_settings(self.recipe.stages[self.stage])


def load_config(recipe: str, stage: int, file: Path | None = None, overrides: Sequence[str] = ()) -> Config:
    return Request.parse(recipe, stage, [file] if file else [], overrides).config()


def checked_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """As a user wrote them, with their paths spelled out."""
    return {key: _checked(key, value) for key, value in flatten(settings).items()}


def config_from(settings: Mapping[str, Any]) -> Config:
    for key in settings:
        _refuse_unknown(key)
    try:
        return Config.model_validate(_nest(settings))
    except ValidationError as error:
        raise UserError(describe_fault(error.errors()[0])) from None


def settings_of(config: Config) -> dict[str, Any]:
    """The inverse of `config_from`, in JSON's types."""
    return flatten(config.model_dump(mode="json"))


def fields(section: type[BaseModel] = Config, prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every setting, by its dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from fields(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


KEYS = tuple(key for key, _ in fields())


def flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        flat |= flatten(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    return flat


def describe_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    """Empty if every key of `old` has the same value in `new`."""
    return "; ".join(
        f"{key} is {value}, not {new.get(key)}" for key, value in old.items() if new.get(key) != value
    )


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        reduce(lambda node, part: node.setdefault(part, {}), path, tree)[name] = value
    return tree


def _checked(key: str, value: Any) -> Any:
    if any(isinstance(item, str) and not item.strip() for item in always_iterable(value)):
        raise UserError(f"{key} has an empty value; is a shell variable unset? For none, write null")
    _refuse_unknown(key)
    if not isinstance(value, str):
        return value
    try:
        if key in LOCAL_PATHS:
            refuse_url(value)
        value = expanded(value) if key in LOCAL_PATHS + SOURCES else value
    except UserError as error:
        raise UserError(f"{key}: {error}") from None
    # A run's record must say what it started from, whichever folder it is resumed in.
    return os.path.abspath(value) if key in ORIGINS and Path(value).exists() else value  # noqa: PTH100


def _refuse_unknown(key: str) -> None:
    if key not in KEYS:
        raise UserError(f"unknown setting '{key}'{suggestion(key, KEYS)}")


def _refuse_impossible(given: Mapping[str, Any]) -> None:
    """Each value alone. Whether they fit together depends on what they will be combined with."""
    try:
        Config.model_validate(_nest(given))
    except ValidationError as error:
        for fault in error.errors():
            if fault["type"] != "value_error":
                raise UserError(describe_fault(fault)) from None


def describe_fault(first: Mapping[str, Any]) -> str:
    key = ".".join(part for part in first["loc"] if isinstance(part, str))
    message = first["msg"].removeprefix("Value error, ")
    if isinstance(first["input"], Mapping):
        return f"{key}: {message}" if key else message
    return f"{key}={first['input']}: {message[0].lower()}{message[1:]}"
