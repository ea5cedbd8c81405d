"""DeepSpeed ZeRO-3 over one stage's replicas, gathering once and reducing once per step.

DeepSpeed partitions the weights, and holds the partitions, their gradients and the optimizer's state in flat
groups. It is given stand-ins rather than the model, so it hooks nothing. A step works on those groups and on
a few dozen buckets, never on single parameters, and its micro-batches may differ between the ranks.
"""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from hive_mega.config import TrainConfig
from hive_mega.config.anatomy import Part
from hive_mega.errors import UserError
from hive_mega.kernels.main_grad import attach_main_grad
from hive_mega.model.traits import Traits
from hive_mega.parallel.buckets import Bucket, share_collectives
from hive_mega.parallel.topology import Topology

# Of a rank. DeepSpeed copies a group while it starts, so this bounds the memory for it.
GROUP_ELEMENTS = 2**27
ALIGNED_ELEMENTS = 64


class MuonGroup(NamedTuple):
    """A flat group that AdamW leaves alone."""

    weights: Tensor
    gradient: Tensor
    momentum: Tensor
    decay: float  # For each unit of the learning rate.


class Zero3:
    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        traits: Mapping[str, Traits],
        config: TrainConfig,
        topology: Topology,
        dtype: torch.dtype,
        for_muon: Collection[str] = (),
    ) -> None:
        self.parameters, self.updates = dict(parameters), 0
        self._clip, self._replicas = config.clip, topology.replica_group
        # Starting an engine is a collective of all ranks, so a stage with nothing to train has one too.
        held = self.parameters or {"idle": nn.Parameter(torch.zeros(1, device=topology.device, dtype=dtype))}
        groups = parameter_groups(parameters, traits, config, self._replicas.size(), for_muon)
        groups = groups or [{"names": ["idle"], "lr_factor": 1, "for_muon": False}]
        shapes = {name: parameter.shape for name, parameter in held.items()}
        stand_ins = {name: self._stand_in(parameter) for name, parameter in held.items()}
        for group in groups:
            group["params"] = [stand_ins[name] for name in group["names"]]
        engine = start_engine(
            nn.ParameterList(stand_ins.values()),
            create_optimizer(groups, config),
            engine_config(config, dtype),
            _replicas_only(topology),
        )
        self._partitions, self._masters = (
            engine.optimizer.fp16_partitioned_groups_flat,
            engine.optimizer.fp32_partitioned_groups_flat,
        )
        self._engine, self._adam = engine, engine.optimizer.optimizer
        engine.optimizer.parameter_offload.destroy()  # Its hooks never run, but keep it alive for good.
        for hook in engine.optimizer._grad_acc_hooks:
            hook.remove()
        self.muon_groups: list[MuonGroup] = []
        self._moments: list[dict[str, Tensor]] = []
        self._prepare_masters(config.offload)
        self._places: dict[str, tuple[int, slice]] = {}
        for name, stand_in in stand_ins.items():
            index, first, count = engine.optimizer.grad_position[engine.optimizer.get_param_id(stand_in)]
            self._places[name] = index, slice(first, first + count)
        self.buckets: dict[Part, list[Bucket]] = defaultdict(list)
        for group in groups if self.parameters else []:
            for names in share_collectives({name: shapes[name].numel() for name in group["names"]}, traits):
                self.buckets[traits[names[0]].part].append(self._create_bucket(names, shapes))

    def gradient_piece(self, name: str) -> Tensor:
        """A view of this rank's reduced gradient. It is on the host if the optimizer is offloaded."""
        index, span = self._places[name]
        return self._masters[index].grad[span]

    def gradient_runs(self, names: list[str]) -> list[Tensor]:
        """The same for many weights, with neighbours joined into one view."""
        runs: list[tuple[int, slice]] = []
        for index, span in sorted(
            (self._places[name] for name in names), key=lambda at: (at[0], at[1].start)
        ):
            if runs and (runs[-1][0], runs[-1][1].stop) == (index, span.start):
                span = slice(runs.pop()[1].start, span.stop)
            runs.append((index, span))
        return [self._masters[index].grad[span] for index, span in runs]

    def state_piece(self, name: str, kind: str) -> Tensor:
        """A view of this rank's fp32 `weights`, `exp_avg` or `exp_avg_sq`."""
        index, span = self._places[name]
        return (self._masters[index].detach() if kind == "weights" else self._moments[index][kind])[span]

    def restored(self, updates: int) -> None:
        """Call after writing to the state's pieces."""
        self._round_masters()
        self.updates = updates
        for state in self._adam.state.values():
            state["step"].fill_(updates)
        for group in self._adam.param_groups:
            group["step"] = updates  # Where apex counts.

    def clip(self, gradient_norm: float) -> None:
        """By the whole model's norm."""
        if (factor := self._clip / (gradient_norm + 1e-6)) < 1:
            torch._foreach_mul_([master.grad for master in self._masters], factor)

    def update(self, lr: float) -> None:
        """Take an AdamW step, after any of Muon's, and hand all weights on."""
        for group in self._adam.param_groups:
            group["lr"] = lr * group["lr_factor"]
        self._adam.step()
        self._round_masters()
        self.updates += 1

    @torch.no_grad()
    def _round_masters(self) -> None:
        for partition, master in zip(self._partitions, self._masters, strict=True):
            partition.copy_(master)

    def _stand_in(self, parameter: nn.Parameter) -> nn.Parameter:
        """Takes over its memory. A lone replica computes with its partitions, so they must be aligned."""
        multiple = self._replicas.size() if self._replicas.size() > 1 else ALIGNED_ELEMENTS
        elements, parameter.data = parameter.numel(), parameter.new_empty(0)
        return nn.Parameter(parameter.new_zeros(elements + -elements % multiple))

    def _prepare_masters(self, offloaded: bool) -> None:
        """What DeepSpeed would do anew in each step; and the moments, for a checkpoint to load into."""
        sizes = [len(master) for master in self._masters]
        gradients = self._engine.optimizer.grad_partitions_flat_buffer.split(sizes)
        for group, master, gradient in zip(self._adam.param_groups, self._masters, gradients, strict=True):
            group["params"] = [master]
            master.grad = master.grad if offloaded else gradient
            self._moments.append(moments := {"exp_avg": torch.zeros_like(master)})
            if group["for_muon"]:
                decay = group["weight_decay"] * group["lr_factor"]
                self.muon_groups.append(MuonGroup(master.detach(), master.grad, moments["exp_avg"], decay))
            else:
                moments["exp_avg_sq"] = torch.zeros_like(master)
                self._adam.state[master] = moments | {"step": torch.zeros((), device=master.device)}
        self._adam.param_groups = [group for group in self._adam.param_groups if not group["for_muon"]]

    def _create_bucket(self, names: list[str], shapes: Mapping[str, torch.Size]) -> Bucket:
        """Gives these weights their whole values and gradients, which they keep for good."""
        replicas, weights, gradients = self._replicas.size(), [], []
        for name in names:
            (index, span), shape = self._places[name], shapes[name]
            piece = self._partitions[index].detach()[span]
            whole = piece.new_zeros(replicas, len(piece)) if replicas > 1 else piece[None]
            total = torch.zeros_like(whole, dtype=torch.float32)
            self.parameters[name].data, unpadded = (
                each.view(-1)[: shape.numel()].view(shape) for each in (whole, total)
            )
            weights.append(whole)
            gradients.append((attach_main_grad(self.parameters[name], unpadded), total))
        joined = slice(self._places[names[0]][1].start, span.stop)
        partitions = self._partitions[index].detach()[joined], self._masters[index].grad[joined]
        return Bucket(self._replicas, weights, gradients, *partitions)


def parameter_groups(
    parameters: Mapping[str, Tensor],
    traits: Mapping[str, Traits],
    config: TrainConfig,
    replicas: int,
    for_muon: Collection[str] = (),
) -> list[dict[str, Any]]:
    """The `names` of each become one flat group. apex's FusedAdam counts a step whenever it meets one."""
    groups: list[dict[str, Any]] = []
    filling: dict[tuple[float, float, bool], list[str]] = {}
    for name in parameters:
        decay = config.weight_decay * traits[name].decays
        factor = config.lr_factor(traits[name].part)
        members = filling.get(key := (decay, factor, name in for_muon))
        if members is None or sum(parameters[each].numel() for each in members) >= GROUP_ELEMENTS * replicas:
            members = filling[key] = []
            groups.append(
                {"names": members, "weight_decay": decay, "lr_factor": factor, "for_muon": name in for_muon}
            )
        members.append(name)
    return groups


def create_optimizer(groups: list[dict[str, Any]], config: TrainConfig) -> torch.optim.Optimizer:
    if config.optimizer != "apex":
        return torch.optim.AdamW(groups, config.lr, config.betas, fused=True)
    try:
        from apex.optimizers import FusedAdam
    except ImportError:
        raise UserError(
            "train.optimizer=apex needs NVIDIA's apex, built from source; see docs/cluster.md"
        ) from None
    return FusedAdam(groups, lr=config.lr, betas=config.betas, adam_w_mode=True)


def engine_config(config: TrainConfig, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {
            "stage": 3,
            "stage3_param_persistence_threshold": 0,
            "memory_efficient_linear": False,  # It would replace F.linear throughout the process.
            "sub_group_size": 2**62,
            "contiguous_gradients": False,  # Its own bucket would go unused.
            "overlap_comm": False,
            # Pinned blocks are rounded up to powers of two: 15 GiB more at the paper's size.
            "offload_optimizer": {"device": "cpu" if config.offload else "none", "pin_memory": False},
        },
    }


def start_engine(
    module: nn.Module, optimizer: torch.optim.Optimizer, config: dict[str, Any], mpu: object = None
) -> Any:
    # On a CPU DeepSpeed would otherwise spend half a minute compiling a transport that gloo makes needless.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    with warnings.catch_warnings():
        # Its barriers name no GPU. They use the communicator that `connect` has opened on the right one.
        warnings.filterwarnings("ignore", r"barrier\(\): using the device")
        return deepspeed.initialize(model=module, optimizer=optimizer, config=config, mpu=mpu)[0]


def _replicas_only(topology: Topology) -> SimpleNamespace:
    """DeepSpeed's `mpu`. Its engine sees the replicas, and no model parallelism."""
    group = topology.replica_group
    return SimpleNamespace(
        get_data_parallel_group=lambda: group,
        get_data_parallel_group_ranks=lambda: dist.get_process_group_ranks(group),
        get_data_parallel_world_size=group.size,
        get_data_parallel_rank=group.rank,
        get_model_parallel_group=lambda: None,
        get_model_parallel_world_size=lambda: 1,
        get_model_parallel_rank=lambda: 0,
    )
