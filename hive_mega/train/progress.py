"""How far a job has come, and whether it goes on."""

from dataclasses import dataclass


@dataclass
class Progress:
    step: int  # The last one taken.
    steps: int
    max_skips: int
    skips: int = 0  # The last steps in a row that were not finite.
    asked_to_stop: bool = False

    def advance(self, skipped: bool) -> None:
        self.step += 1
        self.skips = self.skips + 1 if skipped else 0

    @property
    def gave_up(self) -> bool:
        return self.skips == self.max_skips

    @property
    def finished(self) -> bool:
        return self.step == self.steps and not self.gave_up

    @property
    def is_over(self) -> bool:
        return self.finished or self.gave_up or self.asked_to_stop

    @property
    def last_finite(self) -> int:
        return self.step - self.skips

    @property
    def step_to_save(self) -> int:
        """Skipped steps changed nothing, so a resumed run tries them again, and counts them again."""
        return self.step if self.finished else self.last_finite
