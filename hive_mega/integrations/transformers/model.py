"""HiveModel as a transformers model."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from hive_mega.checkpoint.pretrained import export_config
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.engine import Engine
from hive_mega.integrations.transformers.config import HiveConfig
from hive_mega.model.hive import HiveModel


class HiveForCausalLM(PreTrainedModel, GenerationMixin):  # type: ignore[misc]
    config_class = HiveConfig  # type: ignore[assignment]
    base_model_prefix = "model"

    def __init__(self, config: HiveConfig) -> None:
        super().__init__(config)
        self.model = HiveModel(export_config(config.to_dict()))
        self.post_init()

    @classmethod
    def from_pretrained(cls, *arguments: Any, output_loading_info: bool = False, **options: Any) -> Any:
        """transformers would only warn, and leave a missing weight uninitialised."""
        model, found = super().from_pretrained(*arguments, output_loading_info=True, **options)
        if odd := sorted({*found["missing_keys"], *found["unexpected_keys"]}):
            raise UserError(f"the stored weights are not this model's, or its rule's: {', '.join(odd[:3])}")
        return (model, found) if output_loading_info else model

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        tiles: Tensor | None = None,
        depth: int | None = None,
        initial_state: Tensor | None = None,
    ) -> CausalLMOutput:
        """Rows may be padded on either side. `initial_state` counts a row's positions without its padding."""
        is_padding = torch.zeros_like(input_ids) if attention_mask is None else 1 - attention_mask.long()
        order = is_padding.argsort(dim=1, stable=True)
        logits = self.model(input_ids.gather(1, order), depth, initial_state, tiles).logits
        return CausalLMOutput(logits=logits.take_along_dim(order.argsort(dim=1)[..., None], dim=1))

    def generate(  # type: ignore[override]
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        tiles: Tensor | None = None,
        *,
        do_sample: bool | None = None,
        temperature: float = 1.0,
        eos_token_id: int | list[int] | None = None,
        pad_token_id: int | None = None,
        streamer: Any = None,
        **settings: Any,
    ) -> Tensor:
        """By our engine, whose cache transformers' loop cannot hold. `settings` are `Decoding`'s."""
        if "stop" in settings:
            raise UserError("stop needs a tokenizer; use eos_token_id, or hive_mega.Generator")
        if do_sample is None and (temperature not in (0, 1) or settings.keys() & {"top_k", "top_p"}):
            raise UserError("temperature, top_k and top_p have no effect without do_sample=True")
        defaults: Any = self.generation_config
        seed = int(torch.randint(2**62, ())) if do_sample else 0
        decoding = Decoding.checked(
            **{"seed": seed, "temperature": temperature if do_sample else 0} | settings
        )
        stop_ids = np.ravel(defaults.eos_token_id if eos_token_id is None else eos_token_id).tolist()
        prompts, grown = self._prompts(input_ids, attention_mask, tiles), {}
        if streamer:
            streamer.put(input_ids.cpu())
        for row, continuation in Engine(self.model).continue_all(prompts, decoding, stop_ids):
            grown[row] = continuation.tokens
            if streamer:
                streamer.put(torch.tensor(continuation.tokens[-1:]))
        if streamer:
            streamer.end()
        padding = defaults.pad_token_id if pad_token_id is None else pad_token_id
        rows = [input_ids.new_tensor(grown[row]) for row in range(len(prompts))]
        return torch.cat([input_ids, pad_sequence(rows, batch_first=True, padding_value=padding or 0)], dim=1)

    def _prompts(
        self, input_ids: Tensor, attention_mask: Tensor | None, tiles: Tensor | None
    ) -> list[Sample]:
        config = self.model.config
        kept = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        rows = [ids[mask.bool()].cpu().numpy() for ids, mask in zip(input_ids, kept, strict=True)]
        if tiles is None or config.vision is None:
            own_tiles = [np.empty(0, np.uint8)] * len(rows)
        else:
            counts = [(ids == config.image_token).sum() // config.vision.tokens_per_tile for ids in rows]
            own_tiles = np.split(tiles.cpu().numpy(), np.cumsum(counts)[:-1])
        return [Sample(ids, np.zeros(len(ids), bool), own) for ids, own in zip(rows, own_tiles, strict=True)]

    def _init_weights(self, module: nn.Module) -> None:
        """An export holds every weight."""
