"""Which class each Auto class gives for an export."""

from functools import cache

from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
)

from hive_mega.integrations.transformers.config import HiveConfig
from hive_mega.integrations.transformers.model import HiveForCausalLM
from hive_mega.integrations.transformers.processor import HiveProcessor
from hive_mega.integrations.transformers.tokenizer import HiveTokenizer


@cache
def register_classes() -> None:
    for auto in (AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText):
        auto.register(HiveConfig, HiveForCausalLM)
    AutoProcessor.register(HiveConfig, HiveProcessor)
    AutoTokenizer.register(HiveConfig, HiveTokenizer)
