"""Which class each Auto class gives for an export.

The model's is registered once a config.json is read. A saved tokenizer or processor may have none, so theirs
are registered as their Auto classes are imported, and import the model only when they open a folder.
"""

from functools import cache
from types import ModuleType

from hive_mega.integrations.transformers.config import HiveConfig


def register_tokenizer(tokenization_auto: ModuleType) -> None:
    from hive_mega.integrations.transformers.tokenizer import HiveFastTokenizer, HiveTokenizer

    classes = {"slow_tokenizer_class": HiveTokenizer, "fast_tokenizer_class": HiveFastTokenizer}
    tokenization_auto.AutoTokenizer.register(HiveConfig, **classes, exist_ok=True)


def register_processor(processing_auto: ModuleType) -> None:
    from hive_mega.integrations.transformers.processor import HiveProcessor

    processing_auto.AutoProcessor.register(HiveConfig, HiveProcessor, exist_ok=True)


@cache
def register_model() -> None:
    from transformers.models.auto import modeling_auto as auto

    from hive_mega.integrations.transformers.model import HiveForCausalLM

    for each in (auto.AutoModel, auto.AutoModelForCausalLM, auto.AutoModelForImageTextToText):
        each.register(HiveConfig, HiveForCausalLM)
    # Pipelines and Trainer ask these what kind of model it is, and `register` leaves them as they are.
    for names in (auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES):
        names[HiveConfig.model_type] = HiveForCausalLM.__name__
