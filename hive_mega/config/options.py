"""The options of preprocessing and inference. Each field is a keyword in Python and a flag of a command."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, ValidationError

from hive_mega.config import MAX_TILES, Precision, Settings
from hive_mega.config.loading import describe_fault
from hive_mega.config.reading import as_text, suggestion
from hive_mega.errors import UserError
from hive_mega.paths import local_path

MAX_TASKS = 100_000
LOG_DIR = Path("hive-eval")

T = TypeVar("T")
Many = Annotated[list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value])]
LocalPath = Annotated[Path, BeforeValidator(lambda name: local_path(name) if isinstance(name, str) else name)]
Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Metric = Literal["exact_match", "choice", "relaxed", "anls", "loss"]
Tiles = Annotated[PositiveInt, Field(le=MAX_TILES)]


def option(default: Any, help: str, metavar: str | None = None, **limits: Any) -> Any:
    return Field(default, description=help.format(default=default), title=metavar, **limits)


class Options(Settings):
    @classmethod
    def checked(cls, **options: Any) -> Self:
        """None stands for the default."""
        for name in options.keys() - cls.model_fields.keys():
            raise UserError(f"unknown option '{name}'{suggestion(name, cls.model_fields)}")
        try:
            return cls(**{name: as_text(value) for name, value in options.items() if value is not None})
        except ValidationError as error:
            fault = error.errors()[0]
            raise UserError(describe_fault({**fault, "loc": fault["loc"][:1]})) from None


class ReadingOptions(Options):
    """An input may be a pair, with an image folder of its own."""

    input: Annotated[Many[Text | tuple[Text, LocalPath | None]], Field(min_length=1)] | None = None
    images: LocalPath | None = None
    allow_outside_images: bool = option(False, "follow paths and links out of that folder")
    columns: Many[Text] = Field([])
    exclude: Many[Text] = option([], "leave out input files, as in '*speech*'", "PATTERN")
    max_skipped: Share | None = option(None, "stop past this share of bad rows (default: 0.2)", "SHARE")

    @property
    def sources(self) -> list[tuple[str, Path | None]]:
        pairs = [(each, None) if isinstance(each, str) else each for each in self.input or ()]
        if self.images and pairs and all(folder for _, folder in pairs):
            raise UserError(f"images={self.images} would go unused, since each input has a folder of its own")
        return [(name, folder or self.images) for name, folder in pairs]


class PreprocessingOptions(ReadingOptions):
    output: LocalPath = option(..., "the folder to make", "DATA")
    tokenizer: Text | None = option(None, "a file, a folder, a hub name, a model or a data set", "PATH")
    valid_share: float = option(0.0, "hold this share out as DATA/valid", "SHARE", ge=0, lt=1)
    shard_mib: float = option(64, "size of a shard (default: {default})", "MIB", ge=0.001, le=1024)
    seed: NonNegativeInt = option(0, "seed of the shuffle and the split (default: {default})")
    workers: PositiveInt | None = option(None, "processes (default: one per core)", le=1024)
    preview: LocalPath | None = option(None, "draw a few samples as the model sees them", "FILE.png")
    task: Text | None = option(None, "encode only part K of N, counted from 0", "K/N")
    merge: PositiveInt | None = option(None, "make the data set once all N parts are done", "N", le=MAX_TASKS)


class ModelOptions(Options):
    precision: Precision | None = None
    device: Any = option(None, "cpu, cuda or cuda:N (default: the GPU if there is one)")
    compile: bool = option(False, "compile the blocks: a slower start, then faster")
    max_tiles: Tiles | None = option(None, "tiles for a prompt's images (default: as trained)", "N")
    batch_size: PositiveInt | None = option(None, "most questions at once (default: fit to memory)", "N")


class ExamOptions(ReadingOptions, ModelOptions):
    tasks: Many[Text] | None = None
    limit: PositiveInt | None = option(None, "only the first N questions of each", "N")
    metrics: Many[Metric] = option([], "exact_match (the default), choice, relaxed, anls, loss", "NAME")
    by: Many[Text] = option([], "score each value of these fields apart too", "FIELD")
    shuffle_images: bool = option(False, "the blind control: give each question another image")
    judge: bool = option(False, "add MathVista to the suite; it sends answers to OpenAI's API")
    include_path: LocalPath | None = option(None, "a folder of your own tasks", "DIR")
    log_dir: LocalPath | None = option(None, f"for lmms-eval's files (default: {LOG_DIR})", "DIR")
    seed: int = 0
