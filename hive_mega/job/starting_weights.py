"""What a new run starts from: `model.init`, `model.vision_init`, and fresh weights for the rest."""

from pathlib import Path
from typing import Any

import torch

from hive_mega.checkpoint.format import list_checkpoints
from hive_mega.checkpoint.pretrained import Pretrained, open_pretrained
from hive_mega.checkpoint.pretrained_encoder import encoder_settings, encoder_weights, suiting_settings
from hive_mega.config import (
    REQUIRED,
    Config,
    ModelConfig,
    Request,
    describe_differences,
    flatten,
    settings_of,
)
from hive_mega.errors import UserError
from hive_mega.model.backbones import backbone_of
from hive_mega.model.fresh import fresh_weights
from hive_mega.model.hive import HiveModel
from hive_mega.model.retrofit import STACKS, is_added
from hive_mega.model.vision import with_taps
from hive_mega.model.weights import Weights

TAPS, CUES = "model.vision.taps", "model.vision.cues"


def open_init(source: str | None) -> Pretrained | None:
    if source == REQUIRED:
        raise UserError("this stage continues the one before: add model.init=ITS_RUN")
    init = open_pretrained(source) if source else None
    if init and init.caveat:
        raise UserError(f"{init.caveat}; to start from it anyway, use model.init={init.folder}")
    return init


def shape_settings(request: Request, init: Pretrained) -> dict[str, Any]:
    """What its weights dictate. A parent leaves the user to choose the layers that loop, and the taps."""
    chosen, config = {*request.given, *request.own_recipe}, request.outline()
    if init.is_parent:
        keys = [key for key in STACKS if f"model.backbone.{key}" in chosen]
        try:
            init = init.looped(config.model.backbone.model_dump(include={*keys}))
        except UserError as error:
            raise UserError(f"{config.model.init}: {error}") from None
    shape = init.config.model_dump(mode="json", include={"backbone", "vision", "rule"})
    dictated = flatten({name: each for name, each in shape.items() if each}, "model.")
    if init.is_parent and TAPS in chosen:
        dictated.pop(TAPS, None)
    if init.is_parent or CUES in chosen:  # The same mergers serve either way.
        dictated.pop(CUES, None)
    return dictated


def refuse_second_encoder(request: Request, init: Pretrained) -> None:
    if init.config.vision and (encoder := request.given.get("model.vision_init")):
        raise UserError(
            f"model.vision_init={encoder} would go unused, since model.init has an encoder. Leave it "
            "out, or start from the language model alone, which `hive-mega export --backbone` writes"
        )


def fitted_config(request: Request, init: Pretrained | None, defaults: dict[str, Any]) -> Config:
    """With the shape that the weights dictate. Of their cue mergers, the user may keep only some."""
    dictated = shape_settings(request, init) if init else {}
    if init and init.config.vision:
        refuse_second_encoder(request, init)
        dictated["model.vision_init"] = None
    elif encoder := request.setting("model.vision_init"):
        dictated |= encoder_settings(encoder)
        defaults = defaults | suiting_settings(request, dictated)
    config = request.config(defaults | dictated)
    if {*config.model.vision.taps} <= {*dictated.get(TAPS, ())}:
        dictated.pop(TAPS, None)
    if differences := describe_differences(dictated, settings_of(config)):
        raise UserError(f"the weights to start from are of another model: their {differences}")
    return config


def initial_weights(
    config: Config, model: ModelConfig, init: Pretrained | None, device: torch.device
) -> Weights:
    weights = dict(fresh_weights(model, config.depth.fixed or config.depth.mean, config.run.seed, device))
    if config.model.fresh_adapter == "identity":
        weights |= backbone_of(model.backbone).identity_adapter()
    if config.model.vision_init and not (init and init.config.vision):
        weights |= encoder_weights(config.model.vision_init, config.model.vision)
    if init:
        HiveModel.fitting(init.config, init.weights)
    if init and init.is_parent:
        own = init.looped(model.backbone.model_dump(include={*STACKS})).weights
        weights |= {name: each for name, each in own.items() if not is_added(name)}
    elif init:
        old, new = init.config.vision and init.config.vision.taps, config.model.vision.taps
        weights |= with_taps(init.weights, old, new) if old and old != new else init.weights
    return weights


def fingerprints(source: str) -> list[str]:
    """Of a local model, or of each checkpoint of a run, oldest first. Empty if it is gone."""
    try:
        folders = (list_checkpoints(Path(source)) or [Path(source)]) if Path(source).is_dir() else []
        return [open_pretrained(folder).fingerprint for folder in folders]
    except (UserError, OSError):
        return []
