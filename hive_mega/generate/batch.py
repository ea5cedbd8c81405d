"""The model's steps for a batch, with a cache, each sequence leaving the loop when it settles."""

from collections.abc import Callable, Mapping, Sequence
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
from hive_mega.generate.spans import Run, Spans
from hive_mega.model.hive import HiveModel
from hive_mega.model.settling import LEAST_FELT_SHARE, felt_share, norm_diff


class Passed(NamedTuple):
    hidden: Tensor  # What the vocabulary scores, for all new tokens end to end.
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
        self.spans = Spans(model.backbone, self.cache, initial_states.device)
        self.images = [image_digest(prompt) for prompt in prompts]
        self.taps = len(vision.taps) if vision else 0

    @torch.no_grad()
    def prefill(
        self, depth: int, threshold: float | None = None, watch: Callable[[Tensor], None] | None = None
    ) -> Passed:
        """Pass the prompts. `watch` gets s_0 and each later state, in the tensor that the loop works on."""
        rows = [0, *accumulate(self.lengths)]
        runs = [
            Run(index, prompt.input_ids, rows[index], 0, self.first_slots[index])
            for index, prompt in enumerate(self.prompts)
        ]
        return self._pass(runs, self._look(depth), depth, threshold, watch)

    @torch.no_grad()
    def advance(self, tokens: Mapping[int, int], depth: int, threshold: float | None = None) -> Passed:
        """Pass one more token of each sequence named. The others cost nothing."""
        runs = []
        for row, (index, token) in enumerate(tokens.items()):
            position = self.lengths[index]
            runs.append(Run(index, np.array([token]), row, position, self.first_slots[index] + position))
            assert runs[-1].slot < self.first_slots[index + 1], "the sequence has used up its room"
            self.lengths[index] += 1
        return self._pass(runs, None, depth, threshold, None)

    def _pass(
        self,
        runs: list[Run],
        sight: _Sight | None,
        depth: int,
        threshold: float | None,
        watch: Callable[[Tensor], None] | None,
    ) -> Passed:
        model, cache, spans = self.model, self.cache, self.spans
        prelude, core, coda = (cache.prelude, cache.core, cache.coda) if cache else ((), (), ())
        ids = torch.as_tensor(np.concatenate([run.ids for run in runs]), device=spans.device)
        looping, depths = runs, dict.fromkeys((run.sequence for run in runs), depth)
        span = whole = spans.of(runs, [self.images[run.sequence] for run in runs])
        visual_tokens = span.place(sight.rows, sight.tokens) if sight else None
        embedded = model.embed(ids[span.computed], visual_tokens, span.contexts(prelude))
        drive = model.drive(embedded)[span.spread]
        states = self.initial_states[spans.count_up(runs, "position")]

        for iteration in range(depth):
            if watch:
                watch(states)
            cues = [span.place(sight.rows, cue) for cue in sight.cues[iteration:][:1]] if sight else []
            previous = states[span.computed]
            state = model.iterate(previous, drive[span.computed], cues, span.contexts(core, iteration))
            states[span.rows] = state[span.spread]
            leaving = looping if iteration == depth - 1 else []
            if threshold and not leaving:
                felt = model.felt(state)
                signs = torch.stack([norm_diff(felt, model.felt(previous)), felt_share(felt, state)], dim=1)
                leaving = self._settled(looping, signs[span.spread], threshold, iteration)
            if not leaving:
                continue
            if cache:
                cache.last_iteration[spans.count_up(leaving, "slot")] = iteration
            left = dict.fromkeys((run.sequence for run in leaving), iteration + 1)
            depths |= left
            if not (looping := [run for run in looping if run.sequence not in left]):
                break
            span = spans.of(looping, [self.images[run.sequence] for run in looping])
        if watch:
            watch(states)

        # A shared beginning has one last state for each depth at which it was left.
        kin = [(self.images[index], taken) for index, taken in depths.items()]
        span = spans.of(runs, kin) if threshold else whole
        hidden = model.read_out(states[span.computed], span.contexts(coda))
        return Passed(hidden[span.spread], list(depths.values()))

    def _settled(self, runs: list[Run], signs: Tensor, threshold: float, iteration: int) -> list[Run]:
        """The runs whose state is felt and moves less than the threshold, once their last cue is in."""
        sizes = np.array([len(run.ids) for run in runs])
        means = np.add.reduceat(signs.cpu().numpy(), sizes.cumsum() - sizes) / sizes[:, None]
        return [
            run
            for run, (change, share) in zip(runs, means, strict=True)
            if change < threshold
            and share >= LEAST_FELT_SHARE
            and (iteration + 1 >= self.taps or not len(self.prompts[run.sequence].tiles))
        ]

    def _look(self, depth: int) -> _Sight | None:
        """Encode the images, those of several prompts only once."""
        model, device = self.model, self.spans.device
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
