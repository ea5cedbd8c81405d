"""What a run is, and each change that its settings went through. It is stored as run.json."""

from collections.abc import Collection
from typing import Any, Self

from hive_mega.config import Settings


class Change(Settings):
    step: int  # The first that is taken with the new value.
    setting: str
    old: Any
    new: Any


class RunRecord(Settings):
    """Versions before 0.3.0 stored only the first two fields."""

    id: str
    data: str  # The training set's fingerprint.
    recipe: str | None = None  # A name, or the path at which a file was last read.
    own_recipe: dict[str, Any] = {}  # noqa: RUF012 (what that file set then, to tell its edits by)
    stage: int | None = None
    start: str | None = None  # The fingerprint of model.init's weights.
    has_stepped: bool = False  # Even if its metrics are empty, as when it starts over without a checkpoint.
    changes: tuple[Change, ...] = ()
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)

    def changes_to(self, settings: dict[str, Any], step: int) -> list[Change]:
        return [
            Change(step=step, setting=key, old=old, new=settings[key])
            for key, old in self.settings.items()
            if settings[key] != old
        ]

    def continued(self, settings: dict[str, Any], done: int) -> Self:
        """Steps past `done` are about to be taken again, so a later change holds from there."""
        earlier = (each.model_copy(update={"step": min(each.step, done + 1)}) for each in self.changes)
        changes = (*earlier, *self.changes_to(settings, done + 1))
        return self.model_copy(update={"settings": settings, "changes": changes, "has_stepped": True})

    def after(self, step: int, keys: Collection[str]) -> Self:
        """With these settings as they were when that step had been taken."""
        later = [each for each in self.changes if each.step > step and each.setting in keys]
        undone = {each.setting: each.old for each in reversed(later)}
        changes = tuple(each for each in self.changes if each not in later)
        return self.model_copy(update={"settings": self.settings | undone, "changes": changes})
