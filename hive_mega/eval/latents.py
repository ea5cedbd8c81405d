"""How one prompt's latent states move as the core loops."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hive_mega.data.encoding.sample import Sample
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.eval.questions import Question
from hive_mega.generate.decoding import STEADY_FACTOR, Decoding
from hive_mega.generate.generator import Generator
from hive_mega.model.settling import idle_loop_warning, norm_diff

IMAGE = "<image>"
PROBED_QUESTIONS = 32


def study_latents(generator: Generator, prompt: Sample, decoding: Decoding) -> dict[str, Any]:
    """`distance` and `norm_diff` are by token and iteration, from 1; `paths` start at s_0."""
    states = generator.engine.trajectory(prompt, decoding)
    steady_depth = STEADY_FACTOR * (len(states) - 1)
    steady = generator.engine.trajectory(prompt, decoding.changed(depth=steady_depth), last=1)[0]
    tokens = [_spell(int(token), generator.tokenizer) for token in prompt.input_ids]
    return {
        "tokens": tokens,
        "steady_depth": steady_depth,
        "distance": norm_diff(steady, states[1:]).T.tolist(),
        "norm_diff": norm_diff(states[1:], states[:-1]).T.tolist(),
        "paths": [
            {
                "role": role,
                "position": position,
                "points": _in_own_plane(states[:, position], steady[position]),
            }
            for role, position in _tokens_to_follow(prompt, generator.tokenizer).items()
        ],
    }


def study_state_use(
    generator: Generator, questions: Sequence[Question], decoding: Decoding
) -> dict[str, Any]:
    """The right answers' loss with and without the state, as validation measures it."""
    samples = [
        generator.encode(each.messages, each.images, each.expected) for each in questions[:PROBED_QUESTIONS]
    ]
    tokens, depth = (
        sum(int(each.supervised.sum()) for each in samples),
        decoding.depth_for(generator.engine.model.config),
    )
    loss, without_state = (
        -sum(each.log_probability for each in generator.engine.likelihoods(samples, decoding, without))
        / tokens
        for without in (False, True)
    )
    warning = idle_loop_warning(depth, loss, without_state)
    return {"depth": depth, "loss": loss, "loss_without_state": without_state, "warning": warning}


def _spell(token: int, tokenizer: Tokenizer) -> str:
    if token == tokenizer.special.image:
        return IMAGE
    return tokenizer.spellings.get(token, "").replace("|", "") or tokenizer.decode([token])


def _tokens_to_follow(prompt: Sample, tokenizer: Tokenizer) -> dict[str, int]:
    ids = prompt.input_ids
    image = np.flatnonzero(ids == tokenizer.special.image)
    ends = np.flatnonzero(ids == tokenizer.special.end_turn)  # Some templates end only answers with it.
    asked = len(ends) and not (len(image) and ends[-1] < image[-1])
    return {
        **({"an image token": int(image[len(image) // 2])} if len(image) else {}),
        **({"the question's last token": int(ends[-1]) - 1} if asked else {}),
        "the token that answers": len(ids) - 1,
    }


def _in_own_plane(path: Tensor, steady: Tensor) -> list[list[float]]:
    """On the two main directions of the path after s_0, which is only noise, with the steady state at 0."""
    offsets = path - steady
    directions = torch.linalg.svd(offsets[1:], full_matrices=False).Vh[:2]
    points = offsets @ directions.T
    return (points * points[1].sign()).tolist()  # A direction's sign is arbitrary; this fixes it.
