"""transformers' many options for generation: each takes effect in our engine, or is refused by name."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
import transformers
from more_itertools import always_iterable
from transformers import GenerationConfig

from hive_mega.errors import UserError
from hive_mega.generate.decoding import Decoding

log = logging.getLogger(__name__)

# The values that ask for nothing. transformers 5 keeps them apart from the class's own, which are all None.
NEUTRAL = (
    vars(GenerationConfig())
    | getattr(GenerationConfig, "_get_default_generation_params", dict)()
    | {"synced_gpus": False}
)
SAMPLING = ("temperature", "top_k", "top_p")
FOR_ONE_ROW = ("streamer", "logits_processor", "stopping_criteria")  # They would expect rows in lockstep.


@dataclass(frozen=True)
class GenerationOptions:
    """Beside `decoding`, each has transformers' name and meaning."""

    decoding: Decoding
    eos_token_id: Any = None
    pad_token_id: int | None = None
    num_return_sequences: int = 1
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    bad_words_ids: Any = None
    suppress_tokens: Any = None
    stop_strings: Any = None
    tokenizer: Any = None
    streamer: Any = None
    logits_processor: Any = None
    stopping_criteria: Any = None
    return_dict_in_generate: bool = False
    output_logits: bool = False
    output_scores: bool = False

    @classmethod
    def checked(
        cls, stored: GenerationConfig, given: dict[str, Any], depth: int, rows: int, width: int
    ) -> Self:
        """`given` outweigh their `generation_config`, and that the model's `stored` one and `depth`."""
        config = given.pop("generation_config", None)
        settings = _settings_of(stored) | (_settings_of(config) if config else {})
        if "stop" in settings | given:
            raise UserError("stop is hive_mega.Generator's; here, give stop_strings and tokenizer")
        longest = _longest_answer(settings, given, width)
        settings = {name: value for name, value in (settings | given).items() if value is not None}
        for name in ("max_length", "bos_token_id"):  # The second is only for a call without a prompt.
            settings.pop(name, None)
        settings.setdefault("depth", depth)
        decoding = _take_decoding(settings, given, longest)
        own = {each.name: settings.pop(each.name) for each in fields(cls)[1:] if each.name in settings}
        if odd := [name for name, value in settings.items() if not _is_neutral(name, value)]:
            raise UserError(f"generate does not take {', '.join(f'{name}={settings[name]}' for name in odd)}")
        options = cls(decoding, **own)
        options._check(rows * options.num_return_sequences)
        return options

    @property
    def stop_ids(self) -> list[int]:
        return [] if self.eos_token_id is None else torch.as_tensor(self.eos_token_id).flatten().tolist()

    @property
    def stop_texts(self) -> list[str]:
        return [*filter(None, always_iterable(self.stop_strings))]

    def processors(self, prompt_length: int, device: Any) -> list[Any]:
        """For a row without its padding, so that its answer does not depend on the batch."""
        found: list[Any] = []
        if self.repetition_penalty != 1:
            found.append(transformers.RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        if self.no_repeat_ngram_size:
            found.append(transformers.NoRepeatNGramLogitsProcessor(self.no_repeat_ngram_size))
        if self.bad_words_ids:
            found.append(transformers.NoBadWordsLogitsProcessor(self.bad_words_ids, self.stop_ids))
        if self.min_new_tokens and self.stop_ids:
            limits = (prompt_length, self.min_new_tokens, self.stop_ids, device)
            found.append(transformers.MinNewTokensLengthLogitsProcessor(*limits))
        if self.suppress_tokens:
            found.append(transformers.SuppressTokensLogitsProcessor(self.suppress_tokens, device))
        return found

    def _check(self, rows: int) -> None:
        samples = self.decoding.temperature > 0
        if self.num_return_sequences < 1 or (self.num_return_sequences > 1 and not samples):
            raise UserError("num_return_sequences must be 1, or more with do_sample=True")
        if self.stop_strings and self.tokenizer is None:
            raise UserError("stop_strings needs tokenizer=, to read the answer with")
        if (self.output_logits or self.output_scores) and not self.return_dict_in_generate:
            raise UserError("output_logits and output_scores need return_dict_in_generate=True")
        if self.output_scores and samples:
            raise UserError("output_scores is for greedy decoding; with do_sample, use output_logits")
        for name in FOR_ONE_ROW:
            if rows > 1 and getattr(self, name):
                raise UserError(f"{name} takes one sequence at a time, not {rows}")


def _settings_of(config: GenerationConfig) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(config).items()
        if value is not None and not name.startswith("_") and name != "transformers_version"
    }


def _is_neutral(name: str, value: Any) -> bool:
    return name in NEUTRAL and (
        np.array_equal(value, NEUTRAL[name]) or (value is False and not NEUTRAL[name])
    )


def _longest_answer(configured: Mapping[str, Any], given: Mapping[str, Any], width: int) -> int | None:
    """`max_length` counts the padded prompt too. In a configuration, it gives way to `max_new_tokens`."""
    new, whole = given.get("max_new_tokens"), given.get("max_length")
    if new is None and whole is None:
        new, whole = configured.get("max_new_tokens"), configured.get("max_length")
        if new is not None or whole == NEUTRAL["max_length"]:
            return new
    if whole is None:
        return new
    if whole <= width:
        raise UserError(f"max_length={whole} leaves no room after a prompt of {width} tokens")
    return whole - width if new is None else min(new, whole - width)


def _take_decoding(settings: dict[str, Any], given: Mapping[str, Any], longest: int | None) -> Decoding:
    chosen = {name: settings.pop(name) for name in Decoding.model_fields if name in settings}
    chosen["max_new_tokens"] = longest
    if settings.pop("do_sample", False):
        chosen = {"seed": int(torch.randint(2**62, ())), "temperature": 1.0} | chosen
        return Decoding.checked(**chosen | {"top_k": chosen.get("top_k") or None})
    if idle := ", ".join(name for name in SAMPLING if given.get(name) not in (None, 0, 1)):
        if given.get("do_sample") is None:
            raise UserError(f"without do_sample=True, there is no use for {idle}")
        log.warning("with do_sample=False, there is no use for %s", idle)
    return Decoding.checked(**{name: value for name, value in chosen.items() if name not in SAMPLING})
