"""What a validation reports: the loss by depth, what the loop adds to it, and a few answers."""

from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from more_itertools import padded, take

from hive_mega.config import cue_taps
from hive_mega.data.encoding.sample import Sample
from hive_mega.train.feed import Feed
from hive_mega.train.probes import Choices, Probe, Settling, WithoutCue, WithoutState
from hive_mega.train.step import Trainer

ANSWER_TOKENS = 32


@dataclass(frozen=True)
class Validation:
    trainer: Trainer
    feed: Feed
    begin: Callable[[str], None]  # Is told of each part, which the watchdog times.

    def metrics(self) -> dict[str, Any]:
        valid, losses, accuracies = self.feed.config.valid, {}, {}
        for depth in valid.depths:
            self.begin(f"validation at depth {depth}")
            losses[depth], accuracies[depth] = self.trainer.validate(
                self.feed.validation_work(depth, valid.samples)
            )
        parts = {"loop": self._loop(), "valid_answers": self._answers()}
        return {"valid_loss": losses, "valid_accuracy": accuracies} | {
            key: each for key, each in parts.items() if each
        }

    def _loop(self) -> dict[str, Any]:
        config = self.feed.config
        depth, samples = config.usual_depth, min(config.valid.probes, config.valid.samples)
        taps = cue_taps(depth, len(config.model.vision.taps)) if self.feed.corpus.has_images else ()
        probes: dict[str, Probe] = {"state": WithoutState()} if depth > 1 else {}
        probes |= {f"cue_{tap + 1}": WithoutCue(tap) for tap in taps}
        if not (samples and probes):
            return {}

        def loss(probe: Probe) -> float:
            self.begin("the validation's probes")
            return self.trainer.validate(self.feed.validation_work(depth, samples), probe)[0]

        whole = loss(settling := Settling(self.trainer.sharded.model))
        sums = torch.zeros(depth, 3, device=self.trainer.topology.device)
        for iteration, each in settling.sums.items():
            sums[iteration] = each
        dist.all_reduce(sums)
        changes, sizes = (sums[1:, 1:] / sums[1:, :1]).T.tolist()
        return {
            "depth": depth,
            "loss": whole,
            "loss_without": {name: loss(probe) for name, probe in probes.items()},
            "state_change": dict(enumerate(changes, 1)),
            "state_size": dict(enumerate(sizes, 1)),
        }

    def _answers(self) -> list[dict[str, str]]:
        """Greedy decoding with the trainer's own passes, and so on any layout.

        A pass corrects a draft at all places at once, which makes at least one more token the model's own.
        The first draft is the right answer.
        """
        corpus, config, decode = self.feed.corpus, self.feed.config, self.feed.corpus.tokenizer.decode
        count = min(config.valid.answers, config.valid.samples, len(corpus))
        asked = drafts = [
            self._first_exchange(corpus[index]) for index in self.feed.order.ids(0, count).tolist()
        ]
        for _ in range(ANSWER_TOKENS if count else 0):
            self.begin("the validation's answers")
            choices, before = Choices(self.trainer.sharded.model), [*map(self._answer_in, drafts)]
            self.trainer.validate([self.feed.made_up(drafts, [config.usual_depth] * count, False)], choices)
            chosen = ChainMap(*self.trainer.topology.collect(choices.tokens))
            drafts = [self._answered(draft, chosen[slot]) for slot, draft in enumerate(drafts)]
            if [*map(self._answer_in, drafts)] == before:
                break
        return [
            {
                "prompt": decode(right.input_ids[~right.supervised].tolist()),
                "expected": decode(self._answer_in(right)),
                "given": decode(self._answer_in(draft)),
            }
            for right, draft in zip(asked, drafts, strict=True)
        ]

    def _first_exchange(self, sample: Sample) -> Sample:
        """Up to the first supervised token, and then a fixed number of them, so that s_0 stays the same."""
        corpus, start = self.feed.corpus, 1 + int(sample.supervised[1:].argmax())
        length = min(start + ANSWER_TOKENS, self.feed.config.data.max_tokens)
        image_tokens = np.count_nonzero(sample.input_ids[:start] == corpus.tokenizer.special.image)
        tiles = sample.tiles[: int(image_tokens) // corpus.encoding.tokens_per_tile]
        answer = sample.input_ids[start:][np.logical_and.accumulate(sample.supervised[start:])]
        room = Sample(np.resize(sample.input_ids, length), np.arange(length) >= start, tiles)
        return self._answered(room, answer.tolist())

    def _answered(self, sample: Sample, tokens: list[int]) -> Sample:
        """An image's token would have no image, so like the room that is left it ends the turn."""
        special, ids = self.feed.corpus.tokenizer.special, sample.input_ids.copy()
        spoken = (special.end_turn if token == special.image else token for token in tokens)
        ids[sample.supervised] = take(
            sample.supervised.sum(), padded(spoken, special.end_turn, ANSWER_TOKENS)
        )
        return replace(sample, input_ids=ids)

    def _answer_in(self, sample: Sample) -> list[int]:
        stops = self.feed.corpus.tokenizer.stop_ids
        return [*takewhile(lambda token: token not in stops, sample.input_ids[sample.supervised].tolist())]
