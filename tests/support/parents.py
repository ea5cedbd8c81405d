"""Random transformers models of odd shapes, in which every weight changes the result."""

import torch
import transformers

SHAPE = {
    "vocab_size": 640,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 5,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def scrambled(model, seed=0):
    """Fresh biases are zeros, and fresh norms ones."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.requires_grad_(False).named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        gain = name.endswith("weight")
        weight.copy_(0.3 * noise + gain if weight.ndim == 1 else noise / weight[0].numel() ** 0.5)
    return model.eval()


def text_parent(folder, kind="llama", **settings):
    """Saves it in `folder`, and returns it as transformers opens that."""
    config = transformers.AutoConfig.for_model(kind, **SHAPE | settings)
    scrambled(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
