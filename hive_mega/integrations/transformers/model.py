"""HiveModel as a transformers model."""

import logging
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput

from hive_mega.checkpoint.export import write_image_settings
from hive_mega.checkpoint.files import IMAGE_SETTINGS
from hive_mega.checkpoint.pretrained import export_config
from hive_mega.config import DepthConfig
from hive_mega.data.encoding.sample import Encoding
from hive_mega.errors import UserError
from hive_mega.generate.engine import Engine
from hive_mega.integrations.transformers.config import HiveConfig
from hive_mega.integrations.transformers.generation import generate
from hive_mega.integrations.transformers.options import GenerationOptions
from hive_mega.integrations.transformers.rows import as_prompts, check_inputs, check_shapes, real_tokens
from hive_mega.integrations.transformers.sources import find_encoding, locate
from hive_mega.model.hive import HiveModel
from hive_mega.model.vocabulary import Vocabulary

log = logging.getLogger(__name__)

UNSUPERVISED = -100
# What trainers and wrappers pass to every model. Each is refused only if it asks for something.
UNSUPPORTED_INPUTS = (
    "cache",
    "inputs_embeds",
    "output_attentions",
    "output_hidden_states",
    "past_key_values",
    "position_ids",
    "use_cache",
)


class InputEmbeddings(Vocabulary):
    """transformers' users call it, and hook those calls."""

    def forward(self, ids: Tensor) -> Tensor:
        return super().embed(ids)

    def embed(self, ids: Tensor) -> Tensor:
        return self(ids)


class HiveForCausalLM(PreTrainedModel, GenerationMixin):
    config_class = HiveConfig
    base_model_prefix = "model"
    _supports_sdpa = True

    def __init__(self, config: HiveConfig) -> None:
        super().__init__(config)
        self.model = HiveModel(export_config(config.to_dict()))
        self.model.vocabulary = InputEmbeddings(*self.model.vocabulary.weight.shape)
        self.encoding: Encoding | None = None
        self._has_warned_of_depth = False
        self.post_init()

    @classmethod
    def from_pretrained(  # type: ignore[override]
        cls, pretrained_model_name_or_path: str | Path, *, output_loading_info: bool = False, **options: Any
    ) -> Any:
        # Beside a `config`, transformers would refuse the depth, and else copy it to generation_config.
        source, depth = pretrained_model_name_or_path, options.pop("depth", None)
        loaded: Any = super().from_pretrained(source, output_loading_info=True, **options)
        model, found = loaded
        # transformers would only warn, and leave a missing weight uninitialised.
        if odd := sorted({*found["missing_keys"], *found["unexpected_keys"]}):
            raise UserError(f"the stored weights are not this model's, or its rule's: {', '.join(odd[:3])}")
        model.config.depth = depth
        # transformers 4 fills in a top_k of its own, which could later not be told from the user's.
        model.generation_config.top_k = model.generation_config.to_diff_dict().get("top_k")
        model.encoding = find_encoding(locate(source, options))
        return (model, found) if output_loading_info else model

    def save_pretrained(  # type: ignore[override]
        self, save_directory: str | Path, is_main_process: bool = True, **options: Any
    ) -> None:
        """With the image settings, unless a processor has saved its own there."""
        if is_main_process and self.encoding and not Path(save_directory, IMAGE_SETTINGS).exists():
            write_image_settings(Path(save_directory), self.encoding)
        super().save_pretrained(save_directory, is_main_process, **options)

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        *,
        depth: int | None = None,
        initial_state: Tensor | None = None,
        labels: Tensor | None = None,
        assistant_masks: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
        grad_window: int = DepthConfig().grad_window,
        return_dict: bool | None = None,
        **others: Any,
    ) -> Any:
        """Rows may be padded on either side. `initial_state` counts a row's positions without its padding.

        `pixel_values` are all rows' tiles. `assistant_masks` limit the loss to their tokens.
        """
        for name, value in others.items():
            if name not in UNSUPPORTED_INPUTS or not (value is None or value is False):
                raise UserError(f"this model does not take {name}")
        check_shapes(input_ids, labels=labels, assistant_masks=assistant_masks)
        is_real = real_tokens(input_ids, attention_mask)
        check_inputs(self.model.config, input_ids[is_real], pixel_values)
        depth = self.config.depth if depth is None else depth
        order = (~is_real).argsort(dim=1, stable=True)  # The padding goes last.
        logits = self.model(
            input_ids.gather(1, order), depth, initial_state, pixel_values, grad_window
        ).logits
        loss: Any = None
        if labels is not None:
            labels = self._scored(labels, is_real, assistant_masks, is_counted=num_items_in_batch is not None)
            loss = _loss(logits, labels.gather(1, order), num_items_in_batch)
            if depth == 1 and loss.requires_grad and not self._has_warned_of_depth:
                self._has_warned_of_depth = True
                log.warning(
                    "at depth 1 the loop is not trained; give from_pretrained a depth, such as depth=4"
                )
        output = CausalLMOutput(loss, logits.take_along_dim(order.argsort(dim=1)[..., None], dim=1))
        return output.to_tuple() if return_dict is False else output

    def generate(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        *,
        inputs: Tensor | None = None,
        **given: Any,
    ) -> Any:
        """`given` are the fields of `GenerationOptions` and of `Decoding`, `do_sample` and `max_length`."""
        if input_ids is None:
            input_ids, inputs = inputs, None
        if input_ids is None or inputs is not None:
            raise UserError("generate needs either input_ids or inputs")
        is_real = real_tokens(input_ids, attention_mask)
        options = GenerationOptions.checked(
            self.generation_config, given, self.config.depth, *input_ids.shape
        )
        prompts = as_prompts(self.model.config, input_ids, is_real, pixel_values)
        return generate(Engine(self.model), input_ids, prompts, options)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.vocabulary

    def _scored(
        self, labels: Tensor, is_real: Tensor, assistant_masks: Tensor | None, is_counted: bool
    ) -> Tensor:
        """A trainer counts its whole step's labels beforehand, so then none may be dropped here."""
        image = self.model.config.image_token
        dropped = {
            "outside assistant_masks": None if assistant_masks is None else assistant_masks == 0,
            "at the padding": ~is_real,
            "at the image tokens": None if image is None else labels == image,
        }
        for place, is_dropped in dropped.items():
            if is_dropped is None:
                continue
            if is_counted and (labels[is_dropped] != UNSUPERVISED).any():
                raise UserError(
                    f"labels {place} are not scored, but Trainer's num_items_in_batch counts them; "
                    f"set them to {UNSUPERVISED} in the collator"
                )
            labels = labels.masked_fill(is_dropped, UNSUPERVISED)
        return labels

    def _init_weights(self, module: nn.Module) -> None:
        """An export holds every weight."""


def _loss(logits: Tensor, labels: Tensor, supervised: Tensor | int | None) -> Tensor:
    """The mean over the supervised tokens: the batch's, or as many as a trainer counts in its whole step."""
    is_scored = labels[:, 1:] != UNSUPERVISED
    total = F.cross_entropy(logits[:, :-1][is_scored], labels[:, 1:][is_scored].long(), reduction="sum")
    return total / (is_scored.sum().clamp(min=1) if supervised is None else supervised)
