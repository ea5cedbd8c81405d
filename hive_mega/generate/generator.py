"""Questions and images in, text out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

import torch
from more_itertools import chunked

from hive_mega.checkpoint.pretrained import open_for_inference
from hive_mega.config import Precision
from hive_mega.config.options import ModelOptions
from hive_mega.data.encoding.prompts import Conversation, Images, encode_conversation, prompt_encoding
from hive_mega.data.encoding.sample import Sample
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.generate.batching import WINDOW
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.engine import Continuation, Engine
from hive_mega.generate.loading import load_model, usual_precision
from hive_mega.generate.text import GrowingText


@dataclass
class Answer(Continuation):
    text: str = ""


class Generator:
    """Methods that take `**settings` take the fields of `Decoding`. `identity` tells models apart."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, max_tiles: int, identity: str = "") -> None:
        self.engine, self.tokenizer, self.identity = engine, tokenizer, identity
        self.encoding = prompt_encoding(engine.model.config, max_tiles)

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        *,
        precision: Precision | None = None,
        device: torch.device | str | None = None,
        compiled: bool = False,
        max_tiles: int | None = None,
        batch_size: int | None = None,
    ) -> Self:
        """Open a run, a checkpoint, an export or a Huginn model: in bf16 on a GPU if there is one."""
        given = {"precision": precision, "max_tiles": max_tiles, "batch_size": batch_size}
        return cls.with_options(source, ModelOptions.checked(device=device, compile=compiled, **given))

    @classmethod
    def with_options(cls, source: str | Path, options: ModelOptions) -> Self:
        pretrained = open_for_inference(source)
        if options.max_tiles and not pretrained.config.vision:
            raise UserError(f"{source} has no vision encoder, so max_tiles would have no effect")
        tokenizer = Tokenizer.load(pretrained.folder)
        if tokenizer.vocab_size > (rows := pretrained.config.backbone.vocab_rows):
            raise UserError(
                f"{source}: its tokenizer has {tokenizer.vocab_size} ids, and its weights only {rows}"
            )
        if pretrained.config.vision and (own := pretrained.config.image_token) != tokenizer.special.image:
            raise UserError(
                f"{source}: its image token is {own}, and its tokenizer's {tokenizer.special.image}"
            )
        config, max_tiles = pretrained.config, options.max_tiles or pretrained.max_tiles
        model = load_model(config, pretrained.weights, options.precision, options.device, options.compile)
        precision = options.precision or usual_precision(model.scorer.weight.device)
        identity = f"{pretrained.fingerprint} {precision} {max_tiles}"
        return cls(Engine(model, options.batch_size), tokenizer, max_tiles, identity)

    def encode(self, conversation: Conversation, images: Images = (), reply: str | None = None) -> Sample:
        """The prompt, as preprocessing would encode it. A whole `reply` may follow, as supervised tokens."""
        return encode_conversation(conversation, images, self.tokenizer, self.encoding, reply)

    def ask(self, conversation: Conversation, images: Images = (), **settings: Any) -> Answer:
        [answer] = self.answer_all([self.encode(conversation, images)], Decoding.checked(**settings))
        return answer

    def stream(self, conversation: Conversation, images: Images = (), **settings: Any) -> Iterator[str]:
        """The answer's text, piece by piece."""
        shown = 0
        for answer in self.growing(self.encode(conversation, images), Decoding.checked(**settings)):
            if piece := answer.text[shown:]:
                shown += len(piece)
                yield piece

    def growing(self, prompt: Sample, decoding: Decoding) -> Iterator[Answer]:
        """The answer after each token. Its text only ever grows."""
        text = GrowingText(self.tokenizer, decoding.stop)
        for _, grown in self.engine.continue_all(
            [prompt], decoding, self.tokenizer.stop_ids, lambda _, tokens: text.reaches_stop(tokens)
        ):
            yield _as_answer(grown, text)

    def answer_all(
        self, prompts: Iterable[Sample], decoding: Decoding, indices: Iterable[int] | None = None
    ) -> Iterator[Answer]:
        """In batches, yet in order. Each prompt samples by its index, which counts from 0 unless given."""
        for window in chunked(zip(prompts, count() if indices is None else indices, strict=False), WINDOW):
            yield from self._answer_window([prompt for prompt, _ in window], [i for _, i in window], decoding)

    def _answer_window(self, prompts: list[Sample], indices: list[int], decoding: Decoding) -> list[Answer]:
        texts = [GrowingText(self.tokenizer, decoding.stop) for _ in prompts]

        def reaches_stop(place: int, tokens: list[int]) -> bool:
            return bool(decoding.stop) and texts[place].reaches_stop(tokens)

        grown = dict(
            self.engine.continue_all(prompts, decoding, self.tokenizer.stop_ids, reaches_stop, indices)
        )
        return [_as_answer(grown[place], text) for place, text in enumerate(texts)]


def _as_answer(grown: Continuation, text: GrowingText) -> Answer:
    shown = text.whole(grown.tokens) if grown.ended_by else text.certain()
    counts = {"drafts": grown.drafts, "accepted": grown.accepted}
    return Answer([*grown.tokens], [*grown.depths], grown.ended_by, shown, **counts)
