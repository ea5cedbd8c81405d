"""The `data.*` settings."""

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from hive_mega.config.base import Settings

MAX_TILES = 1024


class DataConfig(Settings):
    train: str | None = Field(
        None, description="Preprocessed training set: a folder, an s3:// URL, or a mix as A,B or A@3,B@1."
    )
    valid: str | None = Field(None, description="Preprocessed validation set.")
    tokenizer: str | None = Field(
        None, description="Tokenizer that preprocessing uses; none trains a SentencePiece model on the input."
    )
    max_tiles: PositiveInt = Field(
        2,
        le=MAX_TILES,
        description="Most tiles in a sample, or with a VLM parent in an image, not counting thumbnails.",
    )
    max_tokens: PositiveInt = Field(2048, description="Most tokens in a sample; longer ones are cut.")
    shuffle_window: PositiveInt = Field(65536, description="Samples that are shuffled together.")
    workers: NonNegativeInt = Field(
        4, description="Processes per rank that decode ahead; at most one a core."
    )
    cache_dir: str | None = Field(
        None, description="Where a node keeps remote shards; none is a folder in the temporary directory."
    )
    cache_gib: PositiveFloat = Field(100, description="Size of that cache.")
    retry_seconds: NonNegativeFloat = Field(600, description="How long an outage of the store is waited out.")
