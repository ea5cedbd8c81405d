"""The settings of a training job, all together in `Config`."""

import math
from typing import Literal, NamedTuple, Self

import yaml
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from hive_mega.config.anatomy import Part, Role
from hive_mega.config.base import Settings
from hive_mega.config.data import DataConfig
from hive_mega.config.depth import Depth, DepthConfig
from hive_mega.config.model import BackboneConfig, VisionConfig
from hive_mega.config.plan import PlanConfig

Precision = Literal["fp32", "bf16", "fp8", "fp8_te"]
FP8_ALIGNMENT = 16  # The summed dimension of an FP8 product must be a multiple of this.
Recompute = Literal["none", "selective", "full"]


class Lora(NamedTuple):
    rank: int
    scale: float


class ModelSection(Settings):
    init: str | None = Field(
        None,
        description="A run, a checkpoint, or a pretrained model's folder or hub name; none starts fresh.",
    )
    vision_init: str | None = Field(
        None, description="A timm ViT or a VLM, whose encoder serves a model.init that has none."
    )
    rule: str | None = Field(
        None, description="A registered class that makes the next state; none is HIVE's."
    )
    fresh_adapter: Literal["random", "identity"] = Field(
        "random", description="How a fresh Huginn's adapter starts; identity is 0.7 I in both halves."
    )
    backbone: BackboneConfig = BackboneConfig()
    vision: VisionConfig = VisionConfig()


class TrainConfig(Settings):
    steps: PositiveInt | None = Field(None, description="Optimizer steps; none leaves them to train.epochs.")
    epochs: PositiveFloat | None = Field(
        None, le=1e6, description="Passes over the data, in place of train.steps; none is one."
    )
    global_batch: PositiveInt = Field(256, le=2**18, description="Samples in a step.")
    micro_batch_tokens: PositiveInt | None = Field(
        None, description="Most tokens packed into a micro-batch; none is as many as the GPU's memory holds."
    )
    parts: Literal["connectors", "all_but_encoder", "all"] = Field(
        "all", description="What trains; the connectors are the projector and the cue mergers."
    )
    lora_rank: PositiveInt | None = Field(
        None, le=4096, description="Train the backbone's blocks by LoRA of this rank; none is in full."
    )
    lora_alpha: PositiveFloat | None = Field(
        None, description="LoRA's update is scaled by alpha / rank; none is the rank."
    )
    lr: PositiveFloat = Field(1e-5, description="Peak learning rate.")
    vision_lr_factor: PositiveFloat = Field(1.0, description="Scales it for encoder, projector and mergers.")
    adapter_lr_factor: PositiveFloat = Field(1.0, description="Scales it for the adapter.")
    warmup: float = Field(0.03, ge=0, lt=1, description="Share of the steps that warm up.")
    schedule: Literal["cosine", "linear", "constant", "wsd"] = Field(
        "cosine", description="The learning rate after warm-up; wsd holds it, then lowers it linearly."
    )
    decay: float = Field(0.2, gt=0, le=1, description="Share of the steps in which wsd lowers it.")
    lr_floor: float = Field(0, ge=0, le=1, description="Share of the peak that the schedule ends at.")
    betas: tuple[NonNegativeFloat, NonNegativeFloat] = Field((0.9, 0.95), description="AdamW's betas.")
    weight_decay: NonNegativeFloat = Field(1e-3, description="Decay of matrices; norms and biases have none.")
    clip: PositiveFloat = Field(1.0, description="Largest gradient norm.")
    optimizer: Literal["torch", "apex", "muon"] = Field(
        "torch", description="torch's fused AdamW, apex's FusedAdam, or Muon with AdamW for non-matrices."
    )
    offload: bool = Field(False, description="Keep master weights and moments in host memory.")
    recompute: Recompute = Field("none", description="Recompute nothing, the MLPs, or whole blocks.")
    max_skips: PositiveInt = Field(5, description="Non-finite steps in a row that stop the run.")
    profile: PositiveInt | None = Field(None, description="A step to write a profiler trace of.")

    @property
    def trains_backbone(self) -> bool:
        return self.parts != "connectors"

    @property
    def trains_encoder(self) -> bool:
        return self.parts == "all"

    @property
    def lora(self) -> Lora | None:
        """None too if the backbone is frozen."""
        if not (self.lora_rank and self.trains_backbone):
            return None
        return Lora(self.lora_rank, (self.lora_alpha or self.lora_rank) / self.lora_rank)

    @property
    def trains_backbone_in_full(self) -> bool:
        return self.trains_backbone and not self.lora_rank

    @property
    def uses_muon(self) -> bool:
        return self.optimizer == "muon"

    def steps_on(self, samples: int) -> int:
        return self.steps or max(1, math.ceil(round((self.epochs or 1) * samples / self.global_batch, 6)))

    def lr_factor(self, part: Part) -> float:
        factors = {"vision": self.vision_lr_factor} | dict.fromkeys(
            ("entry", "drive"), self.adapter_lr_factor
        )
        return factors.get(part, 1.0)

    def trains(self, role: Role) -> bool:
        return {"encoder": self.trains_encoder, "connector": True, "backbone": self.trains_backbone}[role]

    @model_validator(mode="after")
    def _optimizer_fits(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("steps and epochs are both set; write null for one")
        if self.schedule == "wsd" and self.warmup + self.decay > 1:
            raise ValueError("warmup and decay add up to more than all the steps")
        if max(self.betas) >= 1:
            raise ValueError("betas must be below 1")
        if self.offload and self.optimizer == "apex":
            raise ValueError("optimizer=apex runs on the GPU, so it cannot be used with offload=true")
        return self


class ValidConfig(Settings):
    every: PositiveInt = Field(500, description="Steps between validations; the last step has one too.")
    depths: tuple[Depth, ...] = Field((1, 8, 32), min_length=1, description="Depths to validate at.")
    samples: PositiveInt = Field(512, description="Most samples of data.valid to use.")
    probes: NonNegativeInt = Field(32, description="How many of them show what the state and the cues add.")
    answers: NonNegativeInt = Field(4, le=64, description="How many of them are answered, for TensorBoard.")


class ParallelConfig(Settings):
    tensor: PositiveInt = Field(1, description="Ranks that split each block by heads.")
    pipeline: PositiveInt = Field(1, description="Pipeline stages; at most the core's blocks.")
    placement: Literal["ring", "literal"] = Field(
        "ring", description="Spread the core over all stages, or use three: prelude, core, coda."
    )


class CheckpointConfig(Settings):
    every: NonNegativeInt = Field(
        500, description="Steps between saves, besides the last; 0 never saves, unless minutes are given."
    )
    minutes: PositiveFloat | None = Field(None, description="Most minutes between saves; none is 30.")
    keep: PositiveInt = Field(2, description="How many of the newest checkpoints are kept.")
    keep_best: bool = Field(
        False, description="Also keep the one with the least validation loss, as RUN/best."
    )

    @property
    def saves(self) -> bool:
        return bool(self.every or self.minutes)

    @property
    def seconds(self) -> float:
        return 60 * (self.minutes or 30)

    @model_validator(mode="after")
    def _best_is_saved(self) -> Self:
        if self.keep_best and not self.saves:
            raise ValueError("keep_best=true cannot be used with every=0, which never saves")
        return self


class RunConfig(Settings):
    dir: str | None = Field(None, min_length=1, description="Folder for checkpoints, metrics and settings.")
    branch_from: str | None = Field(
        None,
        description="Another run's checkpoint to go on from, with its optimizer state and data position.",
    )
    seed: NonNegativeInt = Field(0, lt=2**32, description="Seed of fresh weights, order, depths and states.")
    log_every: PositiveInt = Field(10, description="Steps between log lines.")
    hang_minutes: PositiveFloat = Field(
        20, le=10_000, description="Longest that loading, a step or a save may take before the job is ended."
    )
    wandb: str | None = Field(None, min_length=1, description="A Weights & Biases project to log to.")

    @model_validator(mode="after")
    def _wandb_is_no_switch(self) -> Self:
        if self.wandb and self.wandb.lower() in ("0", "false", "no", "none", "off"):
            raise ValueError(f"wandb={self.wandb} would log to a project of that name; for none, write null")
        return self


class Config(Settings):
    model: ModelSection = ModelSection()
    depth: DepthConfig = DepthConfig()
    data: DataConfig = DataConfig()
    train: TrainConfig = TrainConfig()
    valid: ValidConfig = ValidConfig()
    precision: Precision = Field("bf16", description="Arithmetic of the matrix products.")
    compile: bool = Field(True, description="Compile the blocks with torch.compile.")
    parallel: ParallelConfig = ParallelConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    run: RunConfig = RunConfig()
    plan: PlanConfig = PlanConfig()

    @property
    def uses_fp8(self) -> bool:
        return self.precision.startswith("fp8")

    @property
    def element_bytes(self) -> int:
        """Of a weight or an activation outside the FP8 products."""
        return 4 if self.precision == "fp32" else 2

    @property
    def usual_depth(self) -> int:
        """For inference: the mean rate, as in the paper, but deep enough for every cue."""
        return self.depth.fixed or max(round(self.depth.mean), len(self.model.vision.taps), self.depth.least)

    def defers_fp8_gradients(self, on_gpu: bool) -> bool:
        """They keep what recomputation is to spare; uncompiled, they take fp32 copies that no GPU holds."""
        return self.precision == "fp8" and self.train.recompute == "none" and (self.compile or not on_gpu)

    def as_yaml(self) -> str:
        return yaml.safe_dump(self.model_dump(mode="json"), sort_keys=False)

    @property
    def context_fault(self) -> str | None:
        tokens, context = self.data.max_tokens, self.model.backbone.context
        return (
            f"data.max_tokens={tokens} is past model.backbone.context={context}" if tokens > context else None
        )

    @model_validator(mode="after")
    def _samples_fit(self) -> Self:
        if self.context_fault and not self.model.init:  # That brings a context of its own.
            raise ValueError(self.context_fault)
        return self
