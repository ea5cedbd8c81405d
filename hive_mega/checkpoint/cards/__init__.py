"""An export's model card."""

import math
from importlib import resources

from hive_mega.checkpoint.pretrained import Pretrained
from hive_mega.config import VisionConfig
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.model.weights import Weights

FAMILIES = {
    "huginn": "Its language model has Huginn's architecture (arXiv 2502.05171).",
    "llama": "Its language model is a Llama or a Qwen, with a loop added around some of its layers. If it "
    "started from a pretrained model, that model's licence holds too.",
}
ENCODERS = {"smolvlm": "SmolVLM's", "internvl": "InternVL's"}


def model_card(pretrained: Pretrained, weights: Weights, as_huginn: bool) -> str:
    config, checkpoint = pretrained.config, pretrained.checkpoint
    vision, task = config.vision, "image-text-to-text" if config.vision else "text-generation"
    step = "none: it equals its parent at every depth" if pretrained.is_parent else "not recorded"
    return _filled(
        "huginn" if as_huginn else "hive",
        task=task,
        family=FAMILIES[config.backbone.family],
        backbone=config.backbone,
        depth=config.depth,
        rule=f"\n| Rule for the state | `{config.rule}`; register it first |" if config.rule else "",
        parameters=sum(math.prod(each.shape) for each in weights.values()),
        step=checkpoint.record.step if checkpoint else step,
        encoder=_encoder(vision) if vision else "none",
        images=f"up to {pretrained.max_tiles} tiles of {vision.tile_size} px and a thumbnail"
        if vision
        else "none",
        use=_filled(
            task if Tokenizer.is_in(pretrained.folder) else "no-tokenizer", depth=config.depth
        ).strip(),
    )


def _encoder(vision: VisionConfig) -> str:
    cues = f"cues from blocks {list(vision.taps)} for the first iterations" if vision.taps else "no cues"
    return f"{ENCODERS.get(vision.family, f'`{vision.encoder}`')}, with {cues}"


def _filled(name: str, **fields: object) -> str:
    return (resources.files(__package__) / f"{name}.md").read_text(encoding="utf-8").format(**fields)
