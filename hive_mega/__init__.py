"""Training for HIVE, a multimodal model that reasons by looping one transformer core."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from wrapt import register_post_import_hook

from hive_mega.errors import UserError

if TYPE_CHECKING:
    from hive_mega.api.evaluation import run_evaluation as run_evaluation
    from hive_mega.api.preprocessing import run_preprocessing as run_preprocessing
    from hive_mega.api.training import run_training as run_training
    from hive_mega.generate.decoding import Decoding as Decoding
    from hive_mega.generate.generator import Generator as Generator
    from hive_mega.model.hive import HiveModel as HiveModel
    from hive_mega.model.rules import Rule as Rule
    from hive_mega.model.rules import register as register

_HOMES = {
    "Decoding": "generate.decoding",
    "Generator": "generate.generator",
    "HiveModel": "model.hive",
    "Rule": "model.rules",
    "register": "model.rules",
    "run_evaluation": "api.evaluation",
    "run_preprocessing": "api.preprocessing",
    "run_training": "api.training",
}
__all__ = ["UserError", *_HOMES]

# Exports open with transformers' Auto classes, yet only a program that uses those pays for importing them.
for _hook, _module in {
    "config:register": "configuration_auto",
    "classes:register_tokenizer": "tokenization_auto",
    "classes:register_processor": "processing_auto",
}.items():
    register_post_import_hook(
        f"hive_mega.integrations.transformers.{_hook}", f"transformers.models.auto.{_module}"
    )


def __getattr__(name: str) -> Any:
    # Lazy, so that commands which need no torch do not pay for importing it.
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
