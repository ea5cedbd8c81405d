"""One call of `generate`, run by our engine, whose cache transformers' loop cannot hold."""

from collections.abc import Sequence
from typing import Any

import torch
from more_itertools import repeat_each
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.generation import GenerateDecoderOnlyOutput

from hive_mega.data.encoding.sample import Sample
from hive_mega.generate.engine import Engine
from hive_mega.integrations.transformers.options import GenerationOptions


class Row:
    """A sequence as transformers' processors and criteria want to see it."""

    def __init__(self, padded: Tensor, prompt: Sample, options: GenerationOptions, vocab_rows: int) -> None:
        self._padded, self._options = padded, options
        # A text parent's image token has no score to penalise.
        self._own = padded.new_tensor(prompt.input_ids[prompt.input_ids < vocab_rows])
        self._processors = options.processors(len(self._own), padded.device)
        self._newest_scores: Tensor | None = None
        self.logits: list[Tensor] = []
        self.scores: list[Tensor] = []

    def adjust(self, tokens: list[int], logits: Tensor) -> Tensor:
        scores = logits[None].clone()
        for processor in self._processors:
            scores = processor(_followed(self._own, tokens), scores)
        for processor in self._options.logits_processor or ():
            scores = processor(_followed(self._padded, tokens), scores)
        self.logits += [logits] * self._options.output_logits
        self.scores += [scores[0]] * self._options.output_scores
        self._newest_scores = scores
        return scores[0]

    def is_complete(self, tokens: list[int]) -> bool:
        options = self._options
        # A token is at least a byte. One more precedes them, since a text's first space may be dropped.
        endings = ((stop, tokens[-len(stop.encode()) - 1 :]) for stop in options.stop_texts)
        return any(stop in options.tokenizer.decode(ending) for stop, ending in endings) or any(
            criterion(_followed(self._padded, tokens), self._newest_scores)
            for criterion in options.stopping_criteria or ()
        )


def generate(engine: Engine, input_ids: Tensor, prompts: Sequence[Sample], options: GenerationOptions) -> Any:
    input_ids = input_ids.repeat_interleave(options.num_return_sequences, dim=0)
    prompts = [*repeat_each(prompts, options.num_return_sequences)]
    vocab_rows = engine.model.config.backbone.vocab_rows
    rows = [Row(*each, options, vocab_rows) for each in zip(input_ids, prompts, strict=True)]
    streamer, grown = options.streamer, {}
    if streamer:
        streamer.put(input_ids.cpu())
    for place, continuation in engine.continue_all(
        prompts,
        options.decoding,
        options.stop_ids,
        lambda place, tokens: rows[place].is_complete(tokens),
        adjust=lambda place, tokens, logits: rows[place].adjust(tokens, logits),
    ):
        grown[place] = continuation.tokens
        if streamer:
            streamer.put(torch.tensor(continuation.tokens[-1:]))
    if streamer:
        streamer.end()
    padding = next(each for each in (options.pad_token_id, *options.stop_ids, 0) if each is not None)
    answers = [input_ids.new_tensor(grown[place]) for place in range(len(rows))]
    sequences: Any = torch.cat([input_ids, pad_sequence(answers, True, padding)], dim=1)
    if not options.return_dict_in_generate:
        return sequences
    logits, scores = _by_step([row.logits for row in rows]), _by_step([row.scores for row in rows])
    return GenerateDecoderOnlyOutput(sequences, scores=scores, logits=logits)


def _followed(prompt: Tensor, tokens: list[int]) -> Tensor:
    return torch.cat([prompt, prompt.new_tensor(tokens)])[None]


def _by_step(rows: list[list[Tensor]]) -> Any:
    """Zeros once a row has ended, and None if nothing was kept."""
    return pad_sequence([torch.stack(row) for row in rows]).unbind() if rows[0] else None
