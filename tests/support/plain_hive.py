"""HIVE from its equations, one sample at a time. It shares no layer with the product, only timm's ViT."""

import math

import timm
import torch
import torch.nn.functional as F

TAPS_BY_DEPTH = {1: [0], 2: [0, 2], 3: [0, 1, 2]}


class PlainHive:
    def __init__(self, config, weights):
        self.config = config
        self.weights = {name: tensor.detach().clone().requires_grad_() for name, tensor in weights.items()}
        vision = config.vision
        self.vit = timm.create_model(
            vision.encoder,
            img_size=vision.tile_size,
            patch_size=vision.patch_size,
            embed_dim=vision.width,
            num_heads=vision.heads,
            depth=vision.blocks,
        )

    def summed_loss(self, sample, depth, state, grad_window=8, without=None):
        backbone = self.config.backbone
        ids = torch.from_numpy(sample.input_ids).long()
        is_image = (ids == self.config.image_token)[:, None]
        x = self.embed(ids)
        cues = []
        if len(sample.tiles):
            layers = self.encode(torch.from_numpy(sample.tiles))
            x = x.masked_scatter(is_image, self.merge("vision.projector", layers[-1]))
            taps = self.config.vision.taps
            for tap in TAPS_BY_DEPTH.get(depth, range(4)) if taps else []:
                cue = self.merge(f"vision.mergers.{tap}", layers[taps[tap] - 1])
                cue = cue * (without != f"cue_{tap + 1}")
                cues.append(torch.zeros_like(x).masked_scatter(is_image, cue))

        e = self.blocks("prelude", backbone.prelude_blocks, x)
        self.states = [state]
        for i in range(depth):
            cued = e + sum(cues[0 if self.config.vision.cues == "persistent" else i : i + 1])
            state = self.states[0] if without == "state" and i == depth - 1 else state
            proposal = self.blocks("core", backbone.core_blocks, self.adapt(state, cued))
            state = self.next_state(state, proposal)
            self.states.append(state)
            if i < depth - grad_window:
                state = state.detach()
        labels = ids.where(torch.from_numpy(sample.supervised), -100)
        self.last_logits = self.logits(state)
        return F.cross_entropy(self.last_logits[:-1], labels[1:], reduction="sum")

    def embed(self, ids):
        return self.weights["vocabulary.weight"][ids] * math.sqrt(self.config.backbone.width)

    def adapt(self, state, cued):
        adapter = torch.cat(
            [self.weights["adapter_state.weight"], self.weights["adapter_input.weight"]], dim=1
        )
        return torch.cat([state, cued], dim=1) @ adapter.T

    def logits(self, state):
        hidden = self.blocks("coda", self.config.backbone.coda_blocks, self.norm("final_norm", state))
        return self.norm("final_norm", hidden) @ self.weights["vocabulary.weight"].T

    def next_state(self, state, proposal):
        return proposal

    def norm(self, name, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * self.weights[f"{name}.weight"]

    def blocks(self, part, count, x):
        w = self.weights
        for name in (f"{part}.{index}" for index in range(count)):
            x = self.norm(
                f"{name}.norm_2", x + self.attention(f"{name}.attn", self.norm(f"{name}.norm_1", x))
            )
            gate, up = (self.norm(f"{name}.norm_3", x) @ w[f"{name}.mlp.fc.weight"].T).chunk(2, dim=1)
            x = self.norm(f"{name}.norm_4", x + (gate * gate.sigmoid() * up) @ w[f"{name}.mlp.proj.weight"].T)
        return x

    def attention(self, name, x):
        w, heads, size = self.weights, self.config.backbone.heads, self.config.backbone.head_dim
        q, k, v = (
            third.reshape(-1, heads, size) for third in (x @ w[f"{name}.Wqkv.weight"].T).chunk(3, dim=1)
        )
        angles = torch.arange(len(x))[:, None, None] * 50000 ** -(torch.arange(0, size, 2) / size)
        q, k = (
            torch.view_as_real(
                torch.view_as_complex(each.reshape(-1, heads, size // 2, 2)) * (1j * angles).exp()
            ).flatten(2)
            for each in (q + w[f"{name}.qk_bias"][0], k + w[f"{name}.qk_bias"][1])
        )
        scores = torch.einsum("qhd,khd->hqk", q, k) / math.sqrt(size)
        weights = scores.masked_fill(torch.ones(len(x), len(x)).triu(1).bool(), -math.inf).softmax(-1)
        return torch.einsum("hqk,khd->qhd", weights, v).flatten(1) @ w[f"{name}.proj.weight"].T

    def encode(self, tiles):
        """Every block's patches."""
        mean, std = (
            torch.tensor(each)[:, None, None] for each in (self.config.vision.mean, self.config.vision.std)
        )
        layers = []
        hooks = [
            block.register_forward_hook(lambda *call: layers.append(call[2][:, 1:]))
            for block in self.vit.blocks
        ]
        own = {
            name.removeprefix("vision.encoder."): w for name, w in self.weights.items() if ".encoder." in name
        }
        torch.func.functional_call(self.vit, own, (tiles / 255 - mean) / std)
        for hook in hooks:
            hook.remove()
        return layers

    def merge(self, name, patches):
        w, side = self.weights, math.isqrt(patches.shape[1])
        grid = patches.reshape(len(patches), side, side, -1)
        x = torch.cat(
            [grid[:, 0::2, 0::2], grid[:, 0::2, 1::2], grid[:, 1::2, 0::2], grid[:, 1::2, 1::2]], dim=-1
        )
        x = F.layer_norm(x, x.shape[-1:], w[f"{name}.norm.weight"], w[f"{name}.norm.bias"])
        x = F.gelu(x @ w[f"{name}.fc.weight"].T + w[f"{name}.fc.bias"])
        return x @ w[f"{name}.proj.weight"].T + w[f"{name}.proj.bias"]
