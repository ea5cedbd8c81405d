"""The model's steps for a batch of prompts, which fill a cache. Each leaves the loop when it settles."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from more_itertools import take
from torch import Tensor

from hive_mega.config import cue_taps
from hive_mega.data.encoding.sample import Sample
from hive_mega.generate.kv_cache import KVCache
from hive_mega.generate.spans import Run, Span, count_up
from hive_mega.model.hive import HiveModel
from hive_mega.model.settling import LEAST_FELT_SHARE, felt_share, norm_diff


class Passed(NamedTuple):
    hidden: Tensor  # What the vocabulary scores, for all prompts end to end.
    depths: list[int]  # The iterations that each sequence took.


class _Sight(NamedTuple):
    """One row for each image token."""

    rows: np.ndarray
    tokens: Tensor
    cues: list[Tensor]  # Already driven, for each iteration that takes one.


def image_digest(prompt: Sample) -> int:
    return xxhash.xxh3_128_intdigest(prompt.tiles.tobytes())


class Batch:
    """`initial_states` is s_0 by position. `room` is how many tokens each prompt may grow by."""

    def __init__(
        self,
        model: HiveModel,
        prompts: Sequence[Sample],
        initial_states: Tensor,
        most_depth: int,
        room: Sequence[int] = (),
    ) -> None:
        self.model, self.prompts, self.initial_states = model, prompts, initial_states
        backbone, vision = model.config.backbone, model.config.vision
        self.lengths = [len(prompt.input_ids) for prompt in prompts]
        self.first_slots = [0, *accumulate(np.add(self.lengths, room or 0).tolist())]
        self.cache = (
            KVCache(backbone, self.first_slots[-1], most_depth, initial_states) if any(room) else None
        )
        self.images = [image_digest(prompt) for prompt in prompts]
        self.taps = len(vision.taps) if vision else 0

    @torch.no_grad()
    def prefill(
        self, depth: int, threshold: float | None = None, watch: Callable[[Tensor], None] | None = None
    ) -> Passed:
        """Pass the prompts. `watch` gets s_0 and each later state, in the tensor that the loop works on."""
        model, cache, device = self.model, self.cache, self.initial_states.device
        prelude, core, coda = (cache.prelude, cache.core, cache.coda) if cache else ((), (), ())
        rows, span_of = [0, *accumulate(self.lengths)], partial(Span, model.backbone, cache, device)
        looping = runs = [
            Run(index, prompt.input_ids, rows[index], self.first_slots[index])
            for index, prompt in enumerate(self.prompts)
        ]
        ids = torch.as_tensor(np.concatenate([run.ids for run in runs]), device=device)
        sight, depths = self._look(depth), dict.fromkeys(range(len(runs)), depth)
        span = whole = span_of(runs, self.images)
        visual_tokens = span.place(sight.rows, sight.tokens) if sight else None
        embedded = model.embed(ids[span.computed], visual_tokens, span.contexts(prelude))
        drive = model.drive(embedded)[span.spread]
        states = self.initial_states[span.positions]

        for iteration in range(depth):
            if watch:
                watch(states)
            cues = [span.place(sight.rows, cue) for cue in sight.cues[iteration:][:1]] if sight else []
            previous = states[span.computed]
            state = model.iterate(previous, drive[span.computed], cues, span.contexts(core, iteration))
            states[span.rows] = state[span.spread]
            leaving = looping if iteration == depth - 1 else []
            if threshold and not leaving:
                signs = self.signs_of_settling(state, previous)[span.spread]
                leaving = self._settled(looping, signs, threshold, iteration + 1)
            if not leaving:
                continue
            if cache:
                cache.note_exits(torch.as_tensor(count_up(leaving, "slot"), device=device), iteration + 1)
            left = dict.fromkeys((run.sequence for run in leaving), iteration + 1)
            depths |= left
            if not (looping := [run for run in looping if run.sequence not in left]):
                break
            span = span_of(looping, [self.images[run.sequence] for run in looping])
        if watch:
            watch(states)

        # A shared beginning has one last state for each depth at which it was left.
        kin = [(self.images[index], taken) for index, taken in depths.items()]
        span = span_of(runs, kin) if threshold else whole
        hidden = model.read_out(states[span.computed], span.contexts(coda))
        return Passed(hidden[span.spread], list(depths.values()))

    def signs_of_settling(self, state: Tensor, previous: Tensor) -> Tensor:
        """For each token, the last two arguments of `has_settled`."""
        felt = self.model.felt(state)
        return torch.stack([norm_diff(felt, self.model.felt(previous)), felt_share(felt, state)], dim=1)

    def has_settled(self, sequence: int, done: int, threshold: float, change: float, share: float) -> bool:
        """Its state is felt and moves less than the threshold, and its last cue is in."""
        has_its_cues = done >= self.taps or not len(self.prompts[sequence].tiles)
        return change < threshold and share >= LEAST_FELT_SHARE and has_its_cues

    def _settled(self, runs: list[Run], signs: Tensor, threshold: float, done: int) -> list[Run]:
        sizes = np.array([len(run.ids) for run in runs])
        means = np.add.reduceat(signs.cpu().numpy(), sizes.cumsum() - sizes) / sizes[:, None]
        pairs = zip(runs, means, strict=True)
        return [run for run, mean in pairs if self.has_settled(run.sequence, done, threshold, *mean)]

    def _look(self, depth: int) -> _Sight | None:
        """Encode the images, those of several prompts only once."""
        model, device = self.model, self.initial_states.device
        distinct = {image: prompt.tiles for image, prompt in zip(self.images, self.prompts, strict=True)}
        tiles = np.concatenate(list(distinct.values()))
        if not len(tiles):
            return None
        assert model.vision is not None, "this model has no vision encoder"
        tokens, patches = model.vision(torch.as_tensor(tiles, device=device))
        cues = [model.drive(model.vision.mergers[tap](patches[tap])) for tap in cue_taps(depth, self.taps)]

        sizes = [len(each) * model.vision.config.tokens_per_tile for each in distinct.values()]
        places = dict(zip(distinct, torch.arange(len(tokens)).split(sizes), strict=True))
        order = torch.cat([places[image] for image in self.images]).to(device)
        is_image = np.concatenate([prompt.input_ids for prompt in self.prompts]) == model.config.image_token
        return _Sight(
            np.flatnonzero(is_image),
            tokens[order],
            take(depth, model.cues_by_iteration(cue[order] for cue in cues)),
        )
