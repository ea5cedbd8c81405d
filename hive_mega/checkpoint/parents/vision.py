"""A VLM parent's encoder and projector, as our settings and under our names."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, ValidationError

from hive_mega.checkpoint.files import IMAGE_SETTINGS, read_settings
from hive_mega.checkpoint.parents.reading import refuse_unused
from hive_mega.checkpoint.parents.vision_settings import InternVl, Pixels, SmolVlm, Vlm
from hive_mega.config import VisionConfig, spread_taps
from hive_mega.config.loading import describe_fault
from hive_mega.errors import UserError
from hive_mega.model.vision import ENCODER, MERGERS, VisionTower
from hive_mega.model.weights import WHOLE, LazyTensor, Weights, concatenated, renamed

VLMS: dict[str, type[Vlm]] = {"idefics3": SmolVlm, "smolvlm": SmolVlm, "internvl": InternVl}
PROCESSOR_SETTINGS = "processor_config.json"
VISION_SIDE = re.compile(r"(model\.)?(vision_model|connector|vision_tower|multi_modal_projector)\.")

# Applied in order, these turn our name into theirs. A * stands for each of q, k and v.
THEIR_NAMES = {
    "smolvlm": {
        r"^projector": "connector.modality_projection",
        r"^encoder.patch_embed.proj": "vision_model.embeddings.patch_embedding",
        r"^encoder.pos_embed": "vision_model.embeddings.position_embedding.weight",
        r"^encoder.norm": "vision_model.post_layernorm",
        r"^encoder.blocks": "vision_model.encoder.layers",
        r"norm(\d)": r"layer_norm\1",
        r"attn.qkv": "self_attn.*_proj",
        r"attn.proj": "self_attn.out_proj",
    },
    "internvl": {
        r"^projector.norm": "multi_modal_projector.layer_norm",
        r"^projector.fc": "multi_modal_projector.linear_1",
        r"^projector.proj": "multi_modal_projector.linear_2",
        r"^encoder.patch_embed.proj": "vision_tower.embeddings.patch_embeddings.projection",
        r"^encoder.pos_embed": "vision_tower.embeddings.position_embeddings",
        r"^encoder.cls_token": "vision_tower.embeddings.cls_token",
        r"^encoder.norm": "vision_tower.layernorm",
        r"^encoder.blocks": "vision_tower.encoder.layer",
        r"norm1": "layernorm_before",
        r"norm2": "layernorm_after",
        r"ls(\d).gamma": r"lambda_\1",
        r"attn.qkv": "attn.*_proj",
        r"attn.proj": "attn.projection_layer",
        r"attn": "attention",
    },
}


def vision_settings(folder: Path, settings: Mapping[str, Any]) -> tuple[VisionConfig, int]:
    """From the folder's config.json. Also the image token's id."""
    vlm = _checked(VLMS[settings["model_type"]], settings)
    processor = _image_processor(folder)
    pixels = vlm.usual_pixels
    if processor is not None:
        pixels = _checked(Pixels, processor, **vlm.default_pixels.model_dump())
    ours: dict[str, Any] = vlm.ours() | {"mean": pixels.image_mean, "std": pixels.image_std}
    return VisionConfig(**ours, taps=spread_taps(ours["blocks"])), vlm.image_token_id


def vision_weights(config: VisionConfig, stored: Weights) -> Weights:
    """`stored` is all that is not the language model's, and all of it must find a place."""
    unused, weights = {name.removeprefix("model."): each for name, each in stored.items()}, {}
    with torch.device("meta"):
        names = VisionTower(config, width=1).state_dict(prefix="vision.")
    for name in (name for name in names if not name.startswith(MERGERS)):
        sources = _their_names(name, config.family)
        if missing := [each for each in sources if each not in unused]:
            raise UserError(f"its weights lack {missing[0]}; is their download complete?")
        weights[name] = _as_ours(name, [unused.pop(each) for each in sources])
    refuse_unused(unused)
    return weights


def lent_weights(config: VisionConfig, stored: Weights) -> Weights:
    """The encoder's alone, under timm's names. `stored` is the whole VLM."""
    vision = {name: each for name, each in stored.items() if VISION_SIDE.match(name)}
    return renamed(vision_weights(config, vision), {f"{ENCODER}.": ""})


def _image_processor(folder: Path) -> Mapping[str, Any] | None:
    """transformers 5 keeps its settings within the processor's, and prefers those."""
    processor = read_settings(folder, PROCESSOR_SETTINGS) if (folder / PROCESSOR_SETTINGS).exists() else {}
    if "image_processor" in processor:
        return processor["image_processor"]
    return read_settings(folder, IMAGE_SETTINGS) if (folder / IMAGE_SETTINGS).exists() else None


def _checked[Checked: BaseModel](
    kind: type[Checked], settings: Mapping[str, Any], **defaults: Any
) -> Checked:
    stated = {key: value for key, value in settings.items() if value is not None}
    try:
        return kind.model_validate(defaults | stated)
    except ValidationError as error:
        fault = describe_fault(error.errors()[0])
        raise UserError(f"it has a setting that is not implemented: {fault}") from None


def _their_names(ours: str, family: str) -> list[str]:
    name = ours.removeprefix("vision.")
    for pattern, replacement in THEIR_NAMES[family].items():
        name = re.sub(pattern, replacement, name)
    return [name.replace("*", part) for part in "qkv"] if "*" in name else [name]


def _as_ours(name: str, parts: list[LazyTensor]) -> LazyTensor:
    if len(parts) > 1:
        return concatenated(parts)
    [tensor] = parts
    if name.endswith("pos_embed") and len(tensor.shape) == 2:  # SmolVLM's is a plain table.
        return LazyTensor((1, *tensor.shape), lambda rows: tensor.read(WHOLE)[None][rows])
    return tensor
