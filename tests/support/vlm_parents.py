"""Random SmolVLM and InternVL models of odd shapes, built by transformers, and their logits."""

import torch
import transformers

from tests.support.parents import SHAPE, scrambled

IMAGE_TOKEN = 90
TEXT = SHAPE | {"pad_token_id": None}
# 49 / 33 * 33 rounds to less than 49.
ENCODER = {"hidden_size": 33, "intermediate_size": 49, "num_hidden_layers": 3, "num_attention_heads": 3}
FAMILIES = {
    "idefics3": ("llama", {"image_size": 32, "patch_size": 4}, {"scale_factor": 4, "pad_token_id": 0}),
    # As in the 2.2B model, the patches do not fill the tile.
    "smolvlm": ("llama", {"image_size": 32, "patch_size": 5}, {"scale_factor": 3, "pad_token_id": 0}),
    "internvl": (
        "qwen2",
        {"image_size": 24, "patch_size": 4, "attention_bias": True},
        {"image_seq_length": 9},
    ),
}


def vlm_parent(folder, kind="idefics3", vision=None, text=None, **settings):
    """Saves it in `folder`, without a tokenizer or a processor, and returns it as transformers opens that."""
    text_kind, own_vision, own = FAMILIES[kind]
    config = transformers.AutoConfig.for_model(
        kind,
        vision_config=ENCODER | own_vision | (vision or {}),
        text_config={"model_type": text_kind} | TEXT | (text or {}),
        **{"image_token_id": IMAGE_TOKEN} | own | settings,
    )
    scrambled(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return open_vlm(folder)


def open_vlm(source):
    """With a SmolVLM tile's rows and columns numbered 0, 1, 2, 3, where transformers 4.57 has 0, 0, 1, 2."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    if encoder := getattr(model.model, "vision_model", None):
        encoder.embeddings.position_embedding.register_forward_pre_hook(
            lambda _, inputs: torch.arange(inputs[0].shape[1], device=inputs[0].device).expand_as(inputs[0])
        )
    return model.requires_grad_(False)


def vlm_logits(model, input_ids, tiles, mean, std):
    """input_ids: (1, tokens). tiles: uint8 (tiles, 3, side, side)."""
    pixels = (tiles / 255 - torch.tensor(mean)[:, None, None]) / torch.tensor(std)[:, None, None]
    by_sample = model.config.model_type != "internvl"
    return model(input_ids=input_ids, pixel_values=pixels[None] if by_sample else pixels).logits
