"""Questions and images in, text out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from more_itertools import chunked

from hive_mega.config import Precision
from hive_mega.data.sample import Sample
from hive_mega.data.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.infer.batching import WINDOW
from hive_mega.infer.decoding import Decoding
from hive_mega.infer.engine import Continuation, Engine
from hive_mega.infer.loading import load_model
from hive_mega.infer.prompts import Conversation, Images, encode_conversation, prompt_encoding
from hive_mega.model.pretrained import open_pretrained


@dataclass
class Answer(Continuation):
    text: str = ""


class Generator:
    """Methods that take `**settings` take the fields of `Decoding`."""

    def __init__(self, engine: Engine, tokenizer: Tokenizer, max_tiles: int) -> None:
        self.engine, self.tokenizer = engine, tokenizer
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
        pretrained = open_pretrained(source)
        tokenizer = Tokenizer.load(pretrained.folder)
        if tokenizer.vocab_size > (rows := pretrained.config.backbone.vocab_rows):
            raise UserError(
                f"{source}: its tokenizer has {tokenizer.vocab_size} ids, and its weights only {rows}"
            )
        model = load_model(pretrained.config, pretrained.weights, precision, device, compiled)
        return cls(Engine(model, batch_size), tokenizer, max_tiles or pretrained.max_tiles)

    def encode(self, conversation: Conversation, images: Images = (), reply: str | None = None) -> Sample:
        """The prompt, as preprocessing would encode it. A whole `reply` may follow, as supervised tokens."""
        prompt = encode_conversation(conversation, images, self.tokenizer, self.encoding)
        if reply is None:
            return prompt
        ids = np.append(
            prompt.input_ids, [*self.tokenizer.encode(reply.strip()), self.tokenizer.special.end_turn]
        )
        return Sample(ids, np.arange(len(ids)) >= len(prompt.input_ids), prompt.tiles)

    def ask(self, conversation: Conversation, images: Images = (), **settings: Any) -> Answer:
        [answer] = self.answer_all([self.encode(conversation, images)], Decoding.checked(**settings))
        return answer

    def stream(self, conversation: Conversation, images: Images = (), **settings: Any) -> Iterator[str]:
        """The answer's text, piece by piece."""
        shown = 0
        for answer in self.drafts(self.encode(conversation, images), Decoding.checked(**settings)):
            if piece := answer.text[shown:]:
                shown += len(piece)
                yield piece

    def drafts(self, prompt: Sample, decoding: Decoding) -> Iterator[Answer]:
        """The answer after each token. Its text only ever grows."""
        for _, grown in self._continue([prompt], decoding):
            yield self._as_answer(grown, decoding)

    def answer_all(self, prompts: Iterable[Sample], decoding: Decoding) -> Iterator[Answer]:
        """In batches, yet in order, and each as if it were alone."""
        for window in chunked(prompts, WINDOW):
            grown = dict(self._continue(window, decoding))
            yield from (self._as_answer(grown[index], decoding) for index in range(len(window)))

    def _continue(self, prompts: Sequence[Sample], decoding: Decoding) -> Iterator[tuple[int, Continuation]]:
        def has_stop(tokens: list[int]) -> bool:
            return any(stop in self.tokenizer.decode(tokens) for stop in decoding.stop if stop)

        return self.engine.continue_all(prompts, decoding, self.tokenizer.stop_ids, has_stop)

    def _as_answer(self, grown: Continuation, decoding: Decoding) -> Answer:
        text = self.tokenizer.decode(grown.tokens)
        text = text[: min((text.find(stop) for stop in decoding.stop if stop and stop in text), default=None)]
        if not grown.ended_by:  # The next token may complete a character, or a stop text.
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")
            text = text[: max(0, len(text) - max(map(len, decoding.stop), default=0))]
        return Answer([*grown.tokens], [*grown.depths], grown.ended_by, text)
