"""What transformers is told of one of our tokenizers."""

from typing import Any

from hive_mega.data.encoding.huginn_chat import HEADER_NAMES
from hive_mega.data.encoding.tokenizer import Tokenizer

TOKENIZER_SETTINGS = "tokenizer_config.json"
TEXT_SPECIALS = 5  # Huginn's tokenizer has its own names for the ids of the others.
HUGINN_TOKENS = {"bos_token": "<|begin_text|>", "eos_token": "<|end_text|>"}
# For those who read the folder with other classes than ours.
HUGINN_TEMPLATE = (
    "<|begin_text|>{% for message in messages %}<|begin_header|>{{ ROLES[message.role] }}<|end_header|>\n\n"
    "{% if message.content is string %}{{ message.content | trim }}{% else %}"
    "{% for part in message.content %}{{ part.text | trim if part.type == 'text' else '<|image|>' }}"
    "{{ '' if loop.last else '\\n' }}{% endfor %}{% endif %}<|end_turn|>{% endfor %}"
    "{% if add_generation_prompt %}<|begin_header|>{{ ROLES.assistant }}<|end_header|>\n\n"
    "{% else %}<|end_text|>{% endif %}"
).replace("ROLES", repr(HEADER_NAMES))


def tokenizer_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    style = tokenizer.style
    return {
        "pad_token": tokenizer.spellings[tokenizer.special.end_text],
        **(style.named_tokens if style else HUGINN_TOKENS),
        "chat_template": style.template if style else HUGINN_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }


def tokenizer_file_settings(tokenizer: Tokenizer, context: int, as_huginn: bool) -> dict[str, Any]:
    """Its tokenizer_config.json. In Huginn's format, it opens without hive_mega."""
    settings = tokenizer_settings(tokenizer) | {"model_max_length": context}
    if not (as_huginn and tokenizer.file_name == "tokenizer.json"):
        return settings | {"tokenizer_class": "HiveTokenizer"}
    specials = {
        token: {"content": tokenizer.spellings[token], "special": True, "normalized": False}
        for token in tokenizer.special[:TEXT_SPECIALS]
    }
    return settings | {"tokenizer_class": "PreTrainedTokenizerFast", "added_tokens_decoder": specials}


def generation_settings(tokenizer: Tokenizer) -> dict[str, Any]:
    special = tokenizer.special
    return {
        "bos_token_id": special.begin_text,
        "eos_token_id": [*tokenizer.stop_ids],
        "pad_token_id": special.end_text,
    }
