"""A parent as transformers runs it, compiled, with no trainer or `generate` around it to slow it down."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from benchmarks.baseline import BaselineTrainer, PaddedBatch
from hive_mega.job.preparation import Job
from hive_mega.parallel.topology import Topology

IGNORED = -100


def open_parent(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
    return model.to(device)


class TransformersTrainer(BaselineTrainer):
    """On one rank, in a plain loop. In bf16 it keeps fp32 weights under autocast, as their Trainer does."""

    def __init__(self, job: Job, topology: Topology) -> None:
        self.job, self.topology, self.row_multiple = job, topology, 1
        config, train = job.config, job.config.train
        self.model = open_parent(str(config.model.init), torch.float32, topology.device).train()
        self.model.model.vision_model.requires_grad_(train.trains_encoder)
        for layer in (*self.model.model.vision_model.encoder.layers, *self.model.model.text_model.layers):
            if config.compile:
                layer.compile(dynamic=True, fullgraph=True)
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(
            self.trained, train.lr, train.betas, weight_decay=train.weight_decay, fused=True
        )

    def use_rows(self, rows: int) -> None:
        self.samples = 0
        self.optimizer.zero_grad()

    def warm_up(self, batches: list[PaddedBatch]) -> None:
        """Its graphs take any length, and a whole pass costs as much as the timed one."""
        self.samples = self.job.config.train.global_batch - len(batches[-1].input_ids)
        self.micro_step(batches[-1], 1)

    def micro_step(self, batch: PaddedBatch, depth: int) -> Tensor:
        config, device = self.job.config, self.topology.device
        ids, tiles, _, scored_rows, targets = (each.to(device, non_blocking=True) for each in batch)
        labels = torch.full_like(ids, IGNORED).flatten().index_copy_(0, scored_rows + 1, targets)
        mean, std = (torch.tensor(each, device=device)[:, None, None] for each in self._colours)
        # Padding is on the right, so it needs no mask. All tiles go as one row's, with none to fill up.
        with torch.autocast(device.type, torch.bfloat16, enabled=config.precision != "fp32"):
            pixels = ((tiles / 255 - mean) / std)[None]
            loss = self.model(ids, pixel_values=pixels, labels=labels.view_as(ids), use_cache=False).loss
        loss.backward()
        self.samples += len(ids)
        if self.samples % config.train.global_batch == 0:
            torch.nn.utils.clip_grad_norm_(self.trained, config.train.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return loss.detach()

    @property
    def _colours(self) -> tuple[tuple[float, ...], ...]:
        return self.job.config.model.vision.mean, self.job.config.model.vision.std


@torch.no_grad()
def greedy_tokens(model: Any, prompts: Tensor, count: int, compiled: bool) -> Iterator[list[int]]:
    """Each step is one graph, on a static cache that is just long enough."""
    length, device = prompts.shape[1], model.device
    cache = transformers.StaticCache(model.config.get_text_config(), max_cache_len=length + count)

    def advance(ids: Tensor, positions: Tensor) -> Tensor:
        output = model(ids, cache=cache, cache_position=positions, logits_to_keep=1)
        return output.logits.argmax(-1)

    mode = "reduce-overhead" if device.type == "cuda" else None  # CUDA graphs.
    step = torch.compile(advance, dynamic=False, mode=mode, disable=not compiled)
    newest = advance(prompts.to(device), torch.arange(length, device=device))
    for position in range(length, length + count):
        yield newest[:, 0].tolist()
        newest = step(newest, torch.tensor([position], device=device)).clone()
