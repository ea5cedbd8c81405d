"""The `plan.*` settings: what a stage's data will be like, before it exists."""

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from hive_mega.config.base import Settings


class PlanConfig(Settings):
    samples: PositiveInt | None = Field(
        None, le=10**12, description="For `hive-mega plan` without data: its samples,"
    )
    tokens: PositiveFloat = Field(1000, le=1e7, description="their mean tokens, with those of images,")
    tiles: NonNegativeFloat = Field(2, le=1e4, description="their mean tiles, with thumbnails,")
    image_kib: NonNegativeFloat = Field(200, le=1e7, description="and the mean size of their image files.")
