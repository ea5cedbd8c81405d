"""Small tokenizers and processors in the style of each family of parents, saved by transformers."""

import json
from functools import cache

import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

TEXTS = [
    "What is in the picture? It is a red square, and 12 blue circles.\n\nUser: why? Assistant: because",
    "system user assistant\n\n\n think  thinking... <b> [INST] Is it red?! It is.\n",
]
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
ROWS = [f"<row_{row}_col_{column}>" for row in range(1, 4) for column in range(1, 4)]  # A fourth is text.
PARTS = "{% for part in turn.content %}{{ part.text if part.type == 'text' else IMAGE }}{% endfor %}"
TEMPLATES = {
    "llama": (
        "{{ bos_token }}<|head|>system<|/head|>\n\nToday is {{ strftime_now('%Y') | length }}.<|eot|>"
        "{% for turn in messages %}<|head|>{{ turn.role }}<|/head|>{{ '\\n\\n' }}"
        "{% generation %}{{ turn.content | trim }}<|eot|>{% endgeneration %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|/head|>{{ '\\n\\n' }}{% endif %}"
    ),
    "metaspace": (
        "{% for turn in messages %}"
        "{% if turn.role == 'system' %}{{ raise_exception('No system prompt, please') }}"
        "{% elif turn.role == 'user' %}{{ bos_token + '[INST] ' + turn.content.strip() + ' [/INST]' }}"
        "{% else %}{{ ' ' + turn.content.strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
    ),
    # Only the last answer keeps its reasoning, and gets an empty one if it has none.
    "qwen": (
        "{% for turn in messages %}{{ '<|im_' + 'start|>' + turn.role + '\\n' }}"
        "{% if turn.role == 'assistant' %}{% set thought, _, said = turn.content.rpartition('</think>') %}"
        "{% if loop.last %}"
        "{{ '<think>\\n' + thought.replace('<think>', '').strip() + '\\n</think>\\n\\n' }}{% endif %}"
        "{{ said.lstrip() }}{% else %}{{ turn.content }}{% endif %}{{ '<|im_end|>\\n' }}{% endfor %}"
        "{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    ),
    "base": None,
    "smolvlm": (
        "{% for turn in messages %}{{ turn.role.title() }}:{{ ' ' if turn.content[0].type == 'text' }}"
        + PARTS.replace("IMAGE", "'<image>'")
        + "{{ '<end_of_utterance>\\n' }}{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    ),
    "internvl": (
        "{% for turn in messages %}<|im_start|>{{ turn.role + '\\n' }}"
        + PARTS.replace("IMAGE", "'<IMG_CONTEXT>\\n'")
        + "{{ '<|im_end|>\\n' }}{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
    ),
}
CHAT_ML = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
INTERN_NAMES = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
# The first token, the last token, and the other special ones.
SPECIALS = {
    "llama": ("<|begin|>", "<|end|>", ["<|head|>", "<|/head|>", "<|eot|>"]),
    "metaspace": ("<s>", "</s>", []),
    "qwen": (None, "<|im_end|>", CHAT_ML),
    "base": (None, "<|endoftext|>", []),
    "smolvlm": ("<s>", "<end_of_utterance>", ["<image>", "<fake_token_around_image>", "<global-img>", *ROWS]),
    "internvl": (None, "<|im_end|>", [*CHAT_ML, *INTERN_NAMES.values()]),
}
MODEL_TYPES = {"qwen": "qwen3", "smolvlm": "idefics3", "internvl": "internvl"}
# Those of `vlm_parent`.
SHAPES = {
    "smolvlm": {"vision_config": {"image_size": 32, "patch_size": 4}, "scale_factor": 4},
    "internvl": {"vision_config": {"image_size": 24, "patch_size": 4}},
}


@cache
def _trained(metaspace):
    model = Tokenizer(models.BPE(byte_fallback=metaspace))
    if metaspace:
        model.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        spaces, first_space = decoders.Replace("▁", " "), decoders.Strip(" ", left=1)
        model.decoder = decoders.Sequence([spaces, decoders.ByteFallback(), decoders.Fuse(), first_space])
    else:
        model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        model.decoder = decoders.ByteLevel()
    start = (
        {"special_tokens": BYTES} if metaspace else {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    )
    trainer = trainers.BpeTrainer(vocab_size=380, max_token_length=6, show_progress=False, **start)
    model.train_from_iterator(TEXTS, trainer)
    if metaspace:  # As Llama's: no token spans two words, though the text is not split into them.
        model.pre_tokenizer.split = False
    return json.dumps(json.loads(model.to_str()) | {"added_tokens": []})


def save_tokenizer(folder, kind, **image_settings):
    """Returns the tokenizer, or a VLM's processor. A model's config.json there is given its image token."""
    first, last, others = SPECIALS[kind]
    model = Tokenizer.from_str(_trained(kind == "metaspace"))
    model.add_special_tokens([each for each in (first, last, *others) if each])
    if kind == "qwen":
        model.add_tokens([AddedToken(each, normalized=False) for each in ("<think>", "</think>")])
    model.post_processor = processors.ByteLevel(trim_offsets=True)
    if first:
        opening = [(first, model.token_to_id(first))]
        model.post_processor = processors.TemplateProcessing(f"{first} $A", special_tokens=opening)
    names = {"extra_special_tokens": INTERN_NAMES} if kind == "internvl" else {}
    saved = tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token=first, eos_token=last, **names
    )
    if kind == "smolvlm":
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
        with_pillow = getattr(transformers, "Idefics3ImageProcessorPil", transformers.Idefics3ImageProcessor)
        images = with_pillow(**sizes | image_settings)  # transformers 4 has only the second.
        saved = transformers.Idefics3Processor(images, tokenizer, 4)
    if kind == "internvl":
        sizes = {"size": {"height": 24, "width": 24}, "max_patches": 6}
        images = transformers.GotOcr2ImageProcessor(**sizes | image_settings)
        saved = transformers.InternVLProcessor(images, tokenizer, transformers.InternVLVideoProcessor(), 9)
    saved.chat_template = TEMPLATES[kind]
    saved.save_pretrained(folder)
    file = folder / "config.json"
    usual = {"model_type": MODEL_TYPES.get(kind, "llama"), **SHAPES.get(kind, {})}
    image = {"image_token_id": saved.image_token_id} if kind in SHAPES else {}
    file.write_text(json.dumps((json.loads(file.read_bytes()) if file.exists() else usual) | image))
    return saved
