"""Ranks a cluster's layouts for a recipe and a data set."""

from dataclasses import dataclass
from statistics import fmean

from hive_mega.config import Config
from hive_mega.data.corpus import Corpus
from hive_mega.errors import UserError
from hive_mega.model.rules import check_rule
from hive_mega.planning.depths import draw_depths
from hive_mega.planning.hardware import Hardware
from hive_mega.planning.layout import Layout, check_fp8_shapes, possible_layouts
from hive_mega.predict.expected import ExpectedCorpus
from hive_mega.predict.predictor import Prediction, Predictor

SIMULATED_STEPS = 4
SIMULATED_REPLICAS = 2
COSTED_STEPS = 256  # Depths vary much between steps, so the run's total comes from many more.

Samples = Corpus | ExpectedCorpus


@dataclass(frozen=True)
class Candidate:
    prediction: Prediction
    fits: bool
    tokens_per_s: float
    seconds_to_finish: float


def sensible_layouts(config: Config, devices: int, hardware: Hardware) -> list[Layout]:
    possible = possible_layouts(devices, config.model.backbone, config.parallel.placement == "literal")
    if not (layouts := [layout for layout in possible if _is_sensible(layout, config, hardware)]):
        raise UserError(f"no layout suits {devices} GPUs with these settings")
    return layouts


def rank_layouts(
    config: Config, corpus: Samples, layouts: list[Layout], hardware: Hardware
) -> list[Candidate]:
    """Best first; those that do not fit come last."""
    check_rule(config.model.rule, config.model.backbone.width)
    order, steps = corpus.order(config.run.seed), config.train.steps_on(len(corpus))
    costed = range(1, min(steps, COSTED_STEPS) + 1)
    batches = [corpus.lengths(order.batch(step, config.train.global_batch)) for step in costed]
    predictors = [Predictor(config, layout, hardware) for layout in layouts]
    cost = predictors[0].planner.cost
    depths = (draw_depths(config, step, (step - 1) / len(costed)) for step in costed)
    step_flop = fmean(cost.training(*each).sum() for each in zip(batches, depths, strict=True))
    simulated = batches[:SIMULATED_STEPS]
    # The last is at the full depth, for its memory.
    progress = [*((place + 0.5) / len(simulated) for place in range(len(simulated) - 1)), 1]
    step_tokens = fmean(each.tokens.sum() for each in batches)
    candidates = []
    for predictor in predictors:
        prediction = predictor.predict(simulated, replicas=SIMULATED_REPLICAS, progress=progress)
        step_seconds = float(step_flop * prediction.seconds / prediction.flop)
        fits = prediction.memory_bytes <= hardware.memory_bytes
        candidates.append(Candidate(prediction, fits, step_tokens / step_seconds, steps * step_seconds))
    return sorted(candidates, key=lambda each: (not each.fits, each.seconds_to_finish))


def _is_sensible(layout: Layout, config: Config, hardware: Hardware) -> bool:
    try:
        if config.uses_fp8:
            check_fp8_shapes(config.model.backbone, layout.tensor)
    except UserError:
        return False
    return hardware.devices_per_node % layout.tensor == 0
