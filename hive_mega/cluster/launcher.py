"""What the launcher told this process. Needs no torch, so a bad launch is refused before anything loads."""

import os
import subprocess
from dataclasses import dataclass


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1

    @classmethod
    def from_environment(cls) -> "Launch":
        env = os.environ
        if "RANK" in env:  # deepspeed and torchrun
            local_ranks = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or 1
            return cls(
                int(env["RANK"]), int(env["WORLD_SIZE"]), int(env.get("LOCAL_RANK", 0)), int(local_ranks)
            )
        if "SLURM_STEP_NUM_TASKS" in env:  # srun, but not a batch script's own shell
            ranks = int(env["SLURM_STEP_NUM_TASKS"])
            local_ranks = -(-ranks // int(env["SLURM_STEP_NUM_NODES"]))
            return cls(int(env["SLURM_PROCID"]), ranks, int(env["SLURM_LOCALID"]), local_ranks)
        return cls()

    def export(self) -> None:
        """DeepSpeed reads these whatever started the process."""
        os.environ.update(
            RANK=str(self.rank),
            WORLD_SIZE=str(self.ranks),
            LOCAL_RANK=str(self.local_rank),
            LOCAL_SIZE=str(self.local_ranks),
        )
        if self.ranks > 1 and "SLURM_STEP_NODELIST" in os.environ:
            _meet_on_first_slurm_node()


def _meet_on_first_slurm_node() -> None:
    """srun, unlike the launchers, names no place to meet."""
    env = os.environ
    if "MASTER_ADDR" not in env:
        command = ["scontrol", "show", "hostnames", env["SLURM_STEP_NODELIST"]]
        env["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    env.setdefault("MASTER_PORT", str(20000 + int(env["SLURM_JOB_ID"]) % 10000))


def prefer_expandable_segments() -> None:
    """Call before importing torch. No two micro-batches are of one size, which fragments fixed segments."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
