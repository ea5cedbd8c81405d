"""The options that say what to read, shared by preprocessing and evaluation."""

from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError

from hive_mega.config import Settings
from hive_mega.config.loading import describe_fault
from hive_mega.config.reading import as_text, suggestion
from hive_mega.errors import UserError
from hive_mega.paths import local_path

T = TypeVar("T")
Many = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
LocalPath = Annotated[Path, BeforeValidator(lambda name: local_path(name) if isinstance(name, str) else name)]
Text = Annotated[str, Field(min_length=1)]


class ReadingOptions(Settings):
    """Named as on the command line. An input may be a pair, with an image folder of its own."""

    model_config = ConfigDict(allow_inf_nan=True)  # Each number has a range, whose refusal says more.

    input: Annotated[Many[Text | tuple[Text, LocalPath | None]], Field(min_length=1)] | None = None
    images: LocalPath | None = None
    allow_outside_images: bool = False
    columns: Many[Text] | None = None
    exclude: Many[Text] | None = None
    max_skipped: float | None = None

    @classmethod
    def checked(cls, **options: Any) -> Self:
        for name in options.keys() - cls.model_fields.keys():
            raise UserError(f"unknown option '{name}'{suggestion(name, cls.model_fields)}")
        try:
            return cls(**{name: as_text(value) for name, value in options.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            raise UserError(describe_fault({**fault, "loc": fault["loc"][:1]})) from None

    @property
    def sources(self) -> list[tuple[str, Path | None]]:
        return [(each, self.images) if isinstance(each, str) else each for each in self.input or ()]
