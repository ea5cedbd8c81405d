"""Which prompts go together: those with the same images, and as many as memory holds."""

from collections.abc import Sequence

import psutil
import torch

from hive_mega.config import BackboneConfig
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.generate.batch import image_digest
from hive_mega.generate.kv_cache import bytes_per_token

WINDOW = 256  # Prompts that are held in memory, with their tiles, and sorted into batches.
# The most in a batch: enough to fill a GPU, and few enough to stay near a CPU's caches.
CPU_PROMPT_TOKENS, GPU_PROMPT_TOKENS = 4096, 32768


def spare_memory(device: torch.device) -> int:
    """The bytes that a batch may take."""
    if device.type != "cuda":
        return psutil.virtual_memory().available // 2
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(0.9 * (torch.cuda.mem_get_info(device)[0] + unused))


def memory_needed(config: BackboneConfig, dtype: torch.dtype, depth: int, tokens: int, room: int) -> int:
    """For a prompt of `tokens` that may grow by `room`. One that will not grow needs no cache."""
    activations = (4 * config.mlp_width + 24 * config.width) * dtype.itemsize
    buffers = 3 * config.width * dtype.itemsize  # Those of `Passes`.
    kept = bytes_per_token(config, depth, dtype) + buffers
    return tokens * activations + ((tokens + room) * kept if room else 0)


def plan_batches(
    prompts: Sequence[Sample], needs: Sequence[int], memory: int, on_cpu: bool, most_prompts: int | None
) -> list[list[int]]:
    """Indices of `prompts`. Those with the same images are neighbours, since a batch computes these once."""
    if max(needs) > memory:
        raise UserError(
            f"one prompt and its answer need {max(needs) / 2**30:.1f} GiB, and {memory / 2**30:.1f} GiB are "
            "spare; lower the depth or max_new_tokens"
        )
    batches: list[list[int]] = []
    taken = tokens = 0
    most_tokens = CPU_PROMPT_TOKENS if on_cpu else GPU_PROMPT_TOKENS
    for index in sorted(range(len(prompts)), key=lambda index: image_digest(prompts[index])):
        length = len(prompts[index].input_ids)
        taken, tokens = taken + needs[index], tokens + length
        if not batches or taken > memory or tokens > most_tokens or len(batches[-1]) == most_prompts:
            batches.append([])
            taken, tokens = needs[index], length
        batches[-1].append(index)
    return batches
