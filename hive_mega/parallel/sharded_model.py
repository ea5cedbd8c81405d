"""One rank's part of the model: its stage's parameters, cut by tensor parallelism, trained under ZeRO-3."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hive_mega.config import ModelConfig, TrainConfig
from hive_mega.model.hive import HiveModel
from hive_mega.model.lora import add_factors, matrix_of
from hive_mega.model.matrices import is_matrix
from hive_mega.model.rules import check_rule_weights
from hive_mega.model.traits import use_split_order
from hive_mega.model.weights import KINDS, Weights, shapes_of
from hive_mega.parallel.muon import Muon
from hive_mega.parallel.shards import Shard, shard_of
from hive_mega.parallel.step_weights import StepWeights
from hive_mega.parallel.topology import Topology
from hive_mega.parallel.zero import Zero3
from hive_mega.planning.placement import Placement

NORM_CHUNK = 2**22  # A longer fp32 sum loses digits.


class ShardedModel:
    def __init__(
        self,
        config: ModelConfig,
        train: TrainConfig,
        placement: Placement,
        topology: Topology,
        dtype: torch.dtype,
    ) -> None:
        self.topology = topology
        self.model = HiveModel.on_meta(config)  # What other stages run stays on the meta device.
        self.traits = add_factors(self.model, *train.lora) if train.lora else self.model.traits()
        self.shapes = shapes_of(self.model.state_dict())
        self.trained = {name for name, traits in self.traits.items() if traits.trains(train)}
        candidates = self.trained if train.uses_muon else ()
        self._for_muon = {
            name for name in candidates if is_matrix(name, self.shapes[name], self.traits[name])
        }
        self.stages = {name: placement.stages_of(each.part, each.block) for name, each in self.traits.items()}
        own = [name for name in self.shapes if topology.place.stage in self.stages[name]]
        self.shards = {name: self.shard(name, topology.place.tensor_rank) for name in own}
        self.parameters = {name: self._allocate(name, dtype) for name in own}
        use_split_order(self.model)
        if topology.tensor_group:
            from hive_mega.parallel.tensor import split_model  # Megatron takes seconds to import.

            splits = {name: each.split for name, each in self.traits.items() if each.split}
            split_model(self.model, splits, topology.tensor_group)
        trained = {name: parameter for name, parameter in self.parameters.items() if name in self.trained}
        self.zero = Zero3(trained, self.traits, train, topology, dtype, self._for_muon)
        matrices = {name: self.shapes[name] for name in trained if name in self._for_muon}
        self._muon = (
            Muon(matrices, self.traits, train, self.zero, topology, dtype) if train.uses_muon else None
        )
        self.weights = StepWeights(self.model, self.zero)
        copies = [name for name in trained if self.shards[name].index is None]
        partial = list(filter(self._has_partial_gradient, copies))
        self._partial_gradients = self.zero.gradient_runs(partial)
        self._copied_gradients = self.zero.gradient_runs([name for name in copies if name not in partial])
        self._counted_gradients = self.zero.gradient_runs(list(filter(self._holds_first_copy, trained)))
        # Frozen weights keep their fp32 values on the host, so that a stage hands them on unrounded.
        self._frozen_pieces: dict[str, Tensor] = {}
        # For each weight that a second stage holds too, that stage.
        self._tied = {name: stage for name in trained for stage in self.stages[name] - {topology.place.stage}}

    def shard(self, name: str, tensor_rank: int) -> Shard:
        return shard_of(self.shapes[name], self.traits[name].split, tensor_rank, self.topology.layout.tensor)

    def kinds(self, name: str) -> tuple[str, ...]:
        if name in self._for_muon:  # Its momentum is stored as a first moment.
            return KINDS[:2]
        return KINDS if name in self.trained else KINDS[:1]

    def piece(self, name: str, kind: str) -> Tensor:
        """This rank's fp32 elements of a weight or a moment, as a view without padding."""
        if name not in self.trained:
            return self._frozen_pieces[name]
        own = self.shards[name].piece(self.topology.place.replica, self.topology.layout.replicas)
        return self.zero.state_piece(name, kind)[: own.stop - own.start]

    def load(self, arrays: Mapping[str, Weights], updates: int = 0) -> None:
        """`arrays` has `weights`, and the moments when resuming. Each rank reads only its pieces."""
        replica, replicas = self.topology.place.replica, self.topology.layout.replicas
        for kind, stored in arrays.items():
            kept = {name: shape for name, shape in self.shapes.items() if kind in self.kinds(name)}
            check_rule_weights(kept, shapes_of(stored))
        with self.topology.together():
            for name, shard in self.shards.items():
                for kind in arrays.keys() & self.kinds(name):
                    values = shard.read_piece(arrays[kind][name], replica, replicas)
                    if name in self.trained:
                        self.piece(name, kind).copy_(values)
                    else:
                        self._frozen_pieces[name] = values.to("cpu", torch.float32, copy=True)
        self.zero.restored(updates)
        for name in self._frozen_pieces:
            self._gather_frozen(name)
        self.weights.changed(frozen_too=True)

    def update(self, lr: float, loss: Tensor) -> tuple[float, float]:
        """Finish the reduced gradients across shards and stages, and step. Returns `loss` and their norm.

        The step is skipped, and the norm is not finite, if the loss or any gradient is not.
        """
        topology = self.topology
        if topology.tensor_group:
            # Copies get equal gradients in theory; kernels that are not deterministic would part them.
            _add_up(self._copied_gradients, topology.tensor_group, topology, scale=1 / topology.layout.tensor)
            _add_up(self._partial_gradients, topology.tensor_group, topology, scale=1)
        for name, stage in self._tied.items():
            _add_up([self.zero.gradient_piece(name)], topology.links[stage].group, topology, scale=1)

        squares = torch.zeros((), dtype=torch.float64, device=topology.device)
        if chunks := [chunk for run in self._counted_gradients for chunk in run.split(NORM_CHUNK)]:
            squares += torch.stack([chunk.dot(chunk) for chunk in chunks]).double().sum()
        dist.all_reduce(squares)
        loss_value, norm = torch.stack([loss, squares.sqrt()]).tolist()  # The step's one wait for the device.
        if not math.isfinite(loss_value):
            return loss_value, math.nan
        if math.isfinite(norm):
            self.zero.clip(norm)
            if self._muon:
                self._muon.step(lr)
            self.zero.update(lr)
            self.weights.changed()
        return loss_value, norm

    def _has_partial_gradient(self, copy: str) -> bool:
        """One LoRA factor of a split matrix is whole, and each shard gives it a part of its gradient."""
        matrix = matrix_of(copy)
        return matrix is not None and self.shards[matrix].index is not None

    def _holds_first_copy(self, name: str) -> bool:
        place = self.topology.place
        first_stage = place.stage == min(self.stages[name])
        return first_stage and (self.shards[name].index is not None or place.tensor_rank == 0)

    def _allocate(self, name: str, dtype: torch.dtype) -> nn.Parameter:
        values = torch.zeros(self.shards[name].padded_shape, dtype=dtype, device=self.topology.device)
        parameter = nn.Parameter(values, requires_grad=name in self.trained)
        module, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(module), attribute, parameter)
        return parameter

    def _gather_frozen(self, name: str) -> None:
        """Once and for all: a step would hold the whole shard anyway."""
        flat, piece = self.parameters[name].detach().view(-1), self._frozen_pieces[name]
        replicas = self.topology.layout.replicas
        padded = flat.new_zeros(-(-len(flat) // replicas))
        padded[: len(piece)] = piece
        gathered = flat.new_empty(replicas, len(padded))
        dist.all_gather(list(gathered), padded, self.topology.replica_group)
        flat.copy_(gathered.flatten()[: len(flat)])


def _add_up(pieces: list[Tensor], group: dist.ProcessGroup, topology: Topology, scale: float) -> None:
    if pieces:
        flat = torch.cat(pieces).to(topology.device).mul_(scale)
        dist.all_reduce(flat, group=group)
        for piece, total in zip(pieces, flat.split([len(piece) for piece in pieces]), strict=True):
            piece.copy_(total)
