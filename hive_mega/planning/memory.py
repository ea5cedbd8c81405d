"""What a rank's device holds: its weights for good, and activations from a forward pass to its backward."""

from dataclasses import dataclass
from functools import cached_property

from hive_mega.config import Config
from hive_mega.config.anatomy import BackboneCost, Role
from hive_mega.planning.cost import matrix_sides
from hive_mega.planning.layout import Layout
from hive_mega.planning.muon import Matrix, expected_matrices, share_matrices
from hive_mega.planning.placement import Placement

LOGIT_BYTES = 2**30  # A chunk of them, with its gradient.
OUTSIDE_BYTES = 3 * 2**30  # What torch does not count: the CUDA context and NCCL's buffers.
OPEN_SENDS = 16  # At most. Each keeps its tensor alive until it is waited for.
RULE_STATES = 6  # What a gate keeps for its backward pass, with some to spare.
USABLE_SHARE = 0.96  # Of a device, for a plan that fills it. The rest is for error and fragments.


@dataclass(frozen=True)
class Activations:
    """In bytes. The widths are those that torch saves, as seen on the null GPU."""

    config: Config
    backbone_cost: BackboneCost
    layout: Layout

    @property
    def state(self) -> int:
        """One token's."""
        return self.config.element_bytes * self.config.model.backbone.width

    @property
    def per_round_token(self) -> float:
        """The state that enters the adapter, in FP8 its cast, and an allowance for a user's rule."""
        rule = RULE_STATES * bool(self.config.model.rule)
        return self.state * (rule + (1.5 if self.config.precision == "fp8" else 1))

    @cached_property
    def per_block_token(self) -> float:
        config, backbone, cost = self.config, self.config.model.backbone, self.backbone_cost
        if config.train.recompute == "full":
            return self.state
        # Of each product's input: none under frozen weights, and half as many bytes for a gradient in FP8.
        is_cast = config.precision == "fp8" and config.train.trains_backbone_in_full
        kept_input = config.train.trains_backbone * (0.5 if is_cast else 1)
        whole = backbone.width * (cost.norms - config.compile + kept_input)
        split = 2 * cost.key_width + cost.query_width * (2 + kept_input * is_cast)
        attention = whole + split / self.layout.tensor
        mlp = (
            backbone.width * kept_input
            + backbone.mlp_width * (2 + kept_input + (not config.compile)) / self.layout.tensor
        )
        return config.element_bytes * (attention + mlp * (config.train.recompute == "none"))

    @cached_property
    def recomputed_share(self) -> float:
        """Of a block's forward pass, what its backward pass repeats to keep less."""
        backbone = self.config.model.backbone
        first_product = 2 * backbone.width * backbone.mlp_width / self.backbone_cost.block_elements
        return {"none": 0, "selective": first_product, "full": 1}[self.config.train.recompute]

    @cached_property
    def deferred_share(self) -> float:
        """Of `per_block_token`, what FP8's weight gradients keep until the last backward pass."""
        config = self.config
        terms = matrix_sides(config.model.backbone, self.backbone_cost, self.layout.tensor)
        defers = config.defers_fp8_gradients(on_gpu=True) and config.train.trains_backbone_in_full
        return defers * terms / self.per_block_token

    @cached_property
    def passing_per_token(self) -> float:
        """Tensors on their way, and one block's temporaries. Uncompiled, FP8's casts make fp32 copies."""
        config, backbone = self.config, self.config.model.backbone
        copies = 8 if config.compile else 18 if config.precision == "fp8" else 12
        block = config.element_bytes * copies * (backbone.width + backbone.mlp_width / self.layout.tensor)
        return block + OPEN_SENDS * self.state * (self.layout.stages > 1)

    @cached_property
    def per_tile(self) -> float:
        config, vision = self.config, self.config.model.vision
        whole_block = (8 if config.compile else 10) + 2 * vision.mlp_ratio
        per_block = {"none": whole_block, "selective": 10, "full": 1}[config.train.recompute]
        widths = vision.blocks * per_block * config.train.trains_encoder + 8
        return config.element_bytes * (vision.tile_size // vision.patch_size) ** 2 * vision.width * widths

    @cached_property
    def per_token(self) -> float:
        """In the whole model."""
        backbone, depth = self.config.model.backbone, self.config.depth
        rounds = min(depth.grad_window, depth.fixed or depth.grad_window)
        blocks = backbone.prelude_blocks + backbone.core_blocks * rounds + backbone.coda_blocks
        return self.per_block_token * blocks + self.per_round_token * rounds


@dataclass(frozen=True)
class StageWeights:
    """Counts of a rank's elements. Norms, biases and position embeddings are too few to matter."""

    config: Config
    backbone_cost: BackboneCost
    layout: Layout
    placement: Placement
    stage: int

    @cached_property
    def matrices(self) -> float:
        """Of the blocks and the adapter, which FP8 keeps two copies of."""
        cost, has_adapter = self.backbone_cost, self.stage in self.placement.stages_of("entry")
        return self._block_matrices + (cost.entry_elements + cost.drive_elements) * has_adapter

    @property
    def merged(self) -> float:
        """Of those, the frozen ones that LoRA's factors are merged with in each step."""
        return self._block_matrices * bool(self.config.train.lora)

    @cached_property
    def elements(self) -> float:
        return sum(self._by_role.values())

    @cached_property
    def trained(self) -> float:
        train = self.config.train
        under_lora = self.merged + self._vocabulary * bool(train.lora)
        return sum(count for role, count in self._by_role.items() if train.trains(role)) - under_lora

    @cached_property
    def muon_rounds(self) -> list[list[list[Matrix]]]:
        """For each round and each rank of the stage, what it orthogonalises."""
        matrices = self._muon_matrices
        rounds = share_matrices(matrices, self.layout.replicas * self.layout.tensor)
        return [[[matrices[index] for index in share] for share in shares] for shares in rounds]

    @cached_property
    def muon_elements(self) -> float:
        """Of those trained, the ones without a second moment."""
        return sum(each.returned for each in self._muon_matrices) / self.layout.tensor

    @cached_property
    def device_bytes(self) -> float:
        config, replicas = self.config, self.layout.replicas
        prepared = 2 * self.matrices if config.uses_fp8 else config.element_bytes * self.merged
        whole = config.element_bytes * self.elements + prepared + 4 * self.trained
        partitions = config.element_bytes * (replicas > 1) + 16 * (not config.train.offload)
        # The embedding's and the head's gradient, before they reach the total.
        passing = 2 * config.element_bytes * self._vocabulary * config.train.trains_backbone_in_full
        spared = 4 * self.muon_elements * (not config.train.offload)
        return whole + (partitions * self.trained - spared) / replicas + passing + LOGIT_BYTES

    def room(self, memory_bytes: float) -> float:
        """For activations."""
        return USABLE_SHARE * memory_bytes - OUTSIDE_BYTES - self.device_bytes

    @cached_property
    def _blocks(self) -> int:
        backbone, placement = self.config.model.backbone, self.placement
        spans = [*placement.core, *placement.coda, (placement.prelude, range(backbone.prelude_blocks))]
        return sum(len(blocks) for stage, blocks in spans if stage == self.stage)

    @cached_property
    def _muon_matrices(self) -> list[Matrix]:
        if not self.config.train.uses_muon:
            return []
        has_adapter, sees = (self.stage in self.placement.stages_of(part) for part in ("entry", "vision"))
        return expected_matrices(
            self.config, self.backbone_cost, self.layout.tensor, self._blocks, has_adapter, sees
        )

    @property
    def _block_matrices(self) -> float:
        return self._blocks * self.backbone_cost.block_elements / self.layout.tensor

    @property
    def _factors(self) -> float:
        sides = matrix_sides(self.config.model.backbone, self.backbone_cost, self.layout.tensor)
        return self._blocks * sides * lora.rank if (lora := self.config.train.lora) else 0

    @property
    def _vocabulary(self) -> float:
        backbone, holders = self.config.model.backbone, self.placement.stages_of
        held = (self.stage in holders("vocabulary")) + (not backbone.tied and self.stage in holders("head"))
        return held * backbone.vocab_rows * backbone.width / self.layout.tensor

    @cached_property
    def _by_role(self) -> dict[Role, float]:
        backbone, vision = self.config.model.backbone, self.config.model.vision
        sees = self.stage == self.placement.vision
        return {
            "encoder": sees * vision.blocks * vision.block_elements,
            "connector": sees * (1 + len(vision.taps)) * vision.merger_elements(backbone.width),
            "backbone": self._vocabulary + self.matrices + self._factors,
        }
