"""From a user's request and cluster to each stage's figures."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hive_mega.checkpoint.pretrained import open_shape
from hive_mega.checkpoint.pretrained_encoder import encoder_settings, suiting_settings
from hive_mega.config import REQUIRED, Config, Request
from hive_mega.config.model import HUGINN
from hive_mega.data.corpus import Corpus
from hive_mega.job.preparation import vocabulary_rows
from hive_mega.job.starting_weights import refuse_second_encoder, shape_settings
from hive_mega.planning.hardware import Hardware, typical_hardware
from hive_mega.predict.budget import Choice, best_choice, checkpoint_bytes
from hive_mega.predict.expected import ExpectedCorpus
from hive_mega.predict.ranking import Candidate, Samples, rank_layouts, sensible_layouts
from hive_mega.predict.smoke_report import SmokeReport

UNKNOWN_VOCABULARY = 32768  # Where only the data's tokenizer would tell.
BUSY_ENOUGH = 0.9  # Splitting the model loses about as much as it could then gain.
ADDED_UP = ("samples", "steps", "days", "gpu_hours", "data_gb", "kept_gb")


@dataclass(frozen=True)
class Cluster:
    devices: int
    traits: dict[str, Any]  # Fields of `Hardware` in which it differs from H100s.
    tflops: float | None = None
    report: SmokeReport | None = None

    def rated(self, config: Config, stage: int) -> tuple[Hardware, str]:
        """With where its rate comes from."""
        hardware = replace(typical_hardware("cuda", config), **self.traits)
        if self.tflops:
            return hardware.sustaining(self.tflops * 1e12), "given"
        if self.report and (share := self.report.shares.get((stage, config.precision))):
            return hardware.scaled(share), "measured"
        return hardware, "estimated"


class StagePlan:
    """One stage in one precision. `first` is the request of the stage that the weights come from."""

    def __init__(self, request: Request, cluster: Cluster, first: Request, ranks_all: bool) -> None:
        self.request, self._cluster, self._ranks_all = request, cluster, ranks_all
        outline = request.outline()
        data = Corpus(outline.data.train, outline.data) if outline.data.train else None
        rows = (
            vocabulary_rows(outline, data)
            if data
            else outline.model.backbone.vocab_size or UNKNOWN_VOCABULARY
        )
        origin = first if request.setting("model.init") == REQUIRED else request
        self.config = request.config({"model.backbone.vocab_size": rows} | _shape(origin))
        self._corpus: Samples = data or ExpectedCorpus(self.config)
        self._hardware, self.rate = cluster.rated(self.config, request.stage)

    @cached_property
    def ranked(self) -> list[Candidate]:
        layouts = sensible_layouts(self.config, self._cluster.devices, self._hardware)
        if not self._ranks_all:  # The first has only replicas. The others are slow to simulate.
            [plain] = rank_layouts(self.config, self._corpus, layouts[:1], self._hardware)
            if plain.fits and plain.prediction.busy_share >= BUSY_ENOUGH:
                return [plain]
        return rank_layouts(self.config, self._corpus, layouts, self._hardware)

    @cached_property
    def best(self) -> Choice:
        train, given = self.config.train, {*self.request.given}
        given |= {"train.recompute"} if train.recompute != "none" else set()
        given |= {"train.offload"} if train.offload else set()
        return best_choice(self.config, self.ranked, self._corpus, self._hardware, given)

    def figures(self) -> dict[str, Any]:
        best, (kept, most) = self.best.candidate, checkpoint_bytes(self.config, self._hardware)
        return {
            "stage": self.request.stage,
            "precision": self.config.precision,
            "rate": self.rate,
            "lengths": "data" if self.config.data.train else "stated",
            "samples": len(self._corpus),
            "steps": self.config.train.steps_on(len(self._corpus)),
            "layout": str(best.prediction.layout),
            "settings": self.best.settings,
            "fits": bool(best.fits),
            "tokens_per_s": best.tokens_per_s,
            "days": best.seconds_to_finish / 86400,
            "gpu_hours": best.seconds_to_finish / 3600 * self._cluster.devices,
            "memory_gb": best.prediction.memory_bytes / 1e9,
            "data_gb": self._corpus.stored_bytes / 1e9,
            "kept_gb": kept / 1e9,
            "checkpoints_gb": most / 1e9,
        }


def total_of(stages: list[dict[str, Any]]) -> dict[str, Any]:
    """Of one precision's figures. A stage's checkpoints stay while the later ones run."""
    total = {key: sum(each[key] for each in stages) for key in ADDED_UP}
    return total | {
        "stage": "all",
        "precision": stages[0]["precision"],
        "fits": all(each["fits"] for each in stages),
        "memory_gb": max(each["memory_gb"] for each in stages),
        "checkpoints_gb": total["kept_gb"] + max(each["checkpoints_gb"] - each["kept_gb"] for each in stages),
    }


def _shape(request: Request) -> dict[str, Any]:
    """Of the weights to start from. A plan downloads at most their settings."""
    source = request.setting("model.init")
    shape = {}
    if source not in (None, REQUIRED, HUGINN):
        refuse_second_encoder(request, init := open_shape(source))
        shape = shape_settings(request, init)
    encoder = request.setting("model.vision_init")
    # A shipped recipe fits its own.
    if encoder and "model.vision_init" in {*request.given, *request.own_recipe}:
        lent = encoder_settings(encoder, with_weights=False)
        shape = suiting_settings(request, lent) | lent | shape
    return shape
