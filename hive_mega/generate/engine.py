"""A model made ready for inference, from token ids to token ids."""

import logging
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.generate.batch import Batch
from hive_mega.generate.batching import memory_needed, plan_batches, spare_memory
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.passes import Token
from hive_mega.generate.sampling import pick_tokens
from hive_mega.generate.wavefront import Successor, Wavefront
from hive_mega.kernels.crowding import share_cores
from hive_mega.kernels.resident import resident_layers
from hive_mega.model.hive import HiveModel
from hive_mega.model.vocabulary import score_in_chunks
from hive_mega.seeds import Stream, derive_seed

log = logging.getLogger(__name__)


@dataclass
class Continuation:
    tokens: list[int] = field(default_factory=list)  # With the token that ended it, if one did.
    depths: list[int] = field(default_factory=list)  # The iterations behind each; the first are the prompt's.
    ended_by: Literal["stop", "length"] | None = None
    # Drafts of its tokens that were checked, and that were right. They say how it was made, not what it is.
    drafts: int = field(default=0, compare=False, kw_only=True)
    accepted: int = field(default=0, compare=False, kw_only=True)

    def add(self, successor: Successor) -> None:
        self.tokens.append(successor.id)
        self.depths.append(successor.depth)
        self.drafts += successor.was_drafted is not None
        self.accepted += bool(successor.was_drafted)


class Likelihood(NamedTuple):
    log_probability: float
    is_greedy: bool  # Whether greedy decoding gives exactly these tokens.
    depth: int
    tokens: int

    @property
    def mean_loss(self) -> float:
        return -self.log_probability / max(self.tokens, 1)


class Engine:
    """`batch_size` and `memory` (bytes) cap a batch, which otherwise fills the device's spare memory."""

    def __init__(self, model: HiveModel, batch_size: int | None = None, memory: int | None = None) -> None:
        self.model, self.batch_size, self.memory = model, batch_size, memory
        self.backbone = model.config.backbone
        self._drawn: dict[int, Tensor] = {}
        self._unchecked = True
        if self.device.type == "cpu" and torch.get_num_threads() > 1:
            share_cores()

    @property
    def device(self) -> torch.device:
        return self.model.vocabulary.weight.device

    def initial_states(self, seed: int) -> Tensor:
        """s_0 for each position. All sequences take the same, so none depends on its batch."""
        if seed not in self._drawn:
            generator = torch.Generator(self.device).manual_seed(derive_seed(seed, Stream.STATES))
            distinct = self.backbone.context if self.model.backbone.state_std else 1
            self._drawn = {
                seed: self.model.draw_state((distinct,), generator).expand(self.backbone.context, -1)
            }
        return self._drawn[seed]

    @torch.no_grad()
    def continue_all(
        self,
        prompts: Sequence[Sample],
        decoding: Decoding,
        stop_ids: Collection[int] = (),
        is_complete: Callable[[int, list[int]], bool] | None = None,
        indices: Sequence[int] = (),
        adjust: Callable[[int, list[int], Tensor], Tensor] | None = None,
    ) -> Iterator[tuple[int, Continuation]]:
        """A prompt's place in `prompts` and its continuation, each time that grows by a token.

        `indices` are the prompts' in the user's call, if that is a longer one. They key the sampling.
        `adjust` takes a prompt's place, its tokens so far and the next one's logits, and gives others.
        """
        indices = indices or range(len(prompts))
        room = [min(decoding.max_new_tokens - 1, self.backbone.context - len(p.input_ids)) for p in prompts]
        grown = [Continuation() for _ in prompts]

        def pick(members: list[int], tokens: Sequence[Token], hidden: Tensor, final: int) -> list[int]:
            logits, places = self.model.scorer.logits(hidden), [members[token.sequence] for token in tokens]
            if adjust and final:  # It may keep what it is shown, so it is shown no draft.
                pairs = zip(places[:final], logits, strict=False)
                logits = torch.stack(
                    [*(adjust(i, grown[i].tokens, row) for i, row in pairs), *logits[final:]]
                )
            keys = [(indices[place], token.position + 1) for place, token in zip(places, tokens, strict=True)]
            return pick_tokens(logits, keys, decoding).tolist()

        for members in self._plan(prompts, room, decoding):
            batch = self._batch([prompts[i] for i in members], decoding, [room[i] for i in members])
            wavefront, ended = Wavefront(batch, decoding, partial(pick, members), stop_ids), set()
            found = self._in_own_precision(wavefront.start)()
            while found:
                for successor in found:
                    own = grown[place := members[successor.sequence]]
                    own.add(successor)
                    if successor.id in stop_ids or (is_complete and is_complete(place, own.tokens)):
                        own.ended_by = "stop"
                    elif len(own.tokens) > room[place]:
                        own.ended_by = "length"
                    if own.ended_by:
                        ended.add(successor.sequence)
                    yield place, own
                found = self._in_own_precision(wavefront.advance)(found, ended)
            del batch, wavefront  # Two caches do not fit.

    @torch.no_grad()
    def likelihoods(
        self, samples: Sequence[Sample], decoding: Decoding, without_state: bool = False
    ) -> list[Likelihood]:
        """Of each sample's supervised tokens. `without_state` starts the last iteration from s_0."""
        found, most_depth = {}, decoding.depth_for(self.model.config)
        for members in self._plan(samples, [0] * len(samples), decoding):
            batch = self._batch([samples[i] for i in members], decoding)
            hidden, depths = self._in_own_precision(batch.prefill)(
                most_depth, decoding.exit_threshold, _forgetting(most_depth) if without_state else None
            )
            for index, rows, depth in zip(members, hidden.split(batch.lengths), depths, strict=True):
                places = np.flatnonzero(samples[index].supervised)
                targets = torch.as_tensor(samples[index].input_ids[places], device=self.device).long()
                losses, right = self._in_own_precision(score_in_chunks)(
                    self.model.scorer, rows[places - 1], targets
                )
                found[index] = Likelihood(-losses.sum().item(), bool(right.all()), depth, len(places))
        return [found[index] for index in range(len(samples))]

    def trajectory(self, prompt: Sample, decoding: Decoding, last: int | None = None) -> Tensor:
        """s_0 to s_depth as they are felt, or the `last` few, as (states, tokens, width). With no exit."""
        self._check_settling("convergence")
        self._plan([prompt], [0], decoding)
        states: deque[Tensor] = deque(maxlen=last)
        self._in_own_precision(self._batch([prompt], decoding).prefill)(
            decoding.depth_for(self.model.config),
            watch=lambda state: states.append(self.model.felt(state).to("cpu", torch.float32, copy=True)),
        )
        return torch.stack([*states])

    def _in_own_precision[**P, T](self, work: Callable[P, T]) -> Callable[P, T]:
        """Under a caller's autocast too, since the cache has the weights' type."""
        return torch.autocast(self.device.type, enabled=False)(work)

    def _batch(self, prompts: Sequence[Sample], decoding: Decoding, room: Sequence[int] = ()) -> Batch:
        states, depth = self.initial_states(decoding.seed), decoding.depth_for(self.model.config)
        return Batch(self.model, prompts, states, depth, room)

    def _plan(self, prompts: Sequence[Sample], room: Sequence[int], decoding: Decoding) -> list[list[int]]:
        if decoding.exit_threshold:
            self._check_settling("early exit")
        if not prompts:
            return []
        lengths, dtype = [len(prompt.input_ids) for prompt in prompts], self.model.vocabulary.weight.dtype
        if max(lengths) > self.backbone.context:
            raise UserError(f"the prompt has {max(lengths)} tokens; the limit is {self.backbone.context}")
        # Beside a prompt that grows, one that cannot is cached too.
        depth, any_grows = decoding.depth_for(self.model.config), any(room)
        needs = [
            memory_needed(self.backbone, dtype, depth, length, max(more, any_grows))
            for length, more in zip(lengths, room, strict=True)
        ]
        memory = self.memory or spare_memory(self.device)
        return plan_batches(prompts, needs, memory, self.device.type == "cpu", self.batch_size)

    def _check_settling(self, purpose: str) -> None:
        if any(layer.products.is_fp8 for layer in resident_layers(self.model.core)):
            raise UserError(f"{purpose} cannot be measured in FP8, whose noise is as large; use bf16")
        if self._unchecked and not any(weight.any() for weight in self.model.adapter_state.parameters()):
            log.warning("this model does not use its state yet, so nothing settles, and no token exits early")
        self._unchecked = False


def _forgetting(depth: int) -> Callable[[Tensor], None]:
    iterations, first = count(1), list[Tensor]()

    def watch(states: Tensor) -> None:
        first[:] = first or [states.clone()]
        if next(iterations) == depth:
            states.copy_(first[0])

    return watch
