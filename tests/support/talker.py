"""A model that has learnt to name a picture's colour, and a quiz whose right score is known."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from hive_mega import Generator, HiveModel
from hive_mega.checkpoint.format import Checkpoint, write_array, write_index

COLOURS = ("red", "green", "blue")
QUESTION = "the square is"
# The picture and the answer on file. The last two answers are wrong, so the model scores 6 of 8.
QUIZ = [
    *zip(COLOURS * 2, [*COLOURS, "Red.", "GREEN", "blue"], strict=True),
    ("red", "blue"),
    ("blue", "green"),
]
SCORE = 6 / 8


@dataclass(frozen=True)
class Talker:
    model: Path
    quiz: Path

    @classmethod
    def create(cls, world, folder):
        for colour in COLOURS:
            Image.new("RGB", (32, 32), colour).save(folder / f"{colour}.png")
        rows = [
            {"image": f"{picture}.png", "instruction": QUESTION, "response": answer}
            for picture, answer in QUIZ
        ]
        (folder / "quiz.json").write_text(json.dumps(rows))
        generator = Generator.from_pretrained(world.init, device="cpu")
        samples = [generator.encode(QUESTION, [folder / f"{colour}.png"], reply=colour) for colour in COLOURS]
        weights = _train(HiveModel.from_pretrained(world.init), samples)
        for name, tensor in weights.items():
            write_array(folder / "model", f"weights/{name}", tensor.numpy())
        generator.tokenizer.save(folder / "model")
        shapes = {f"weights/{name}": tuple(tensor.shape) for name, tensor in weights.items()}
        write_index(folder / "model", Checkpoint(world.init).record, shapes)
        return cls(folder / "model", folder / "quiz.json")


def _train(model, samples):
    ids, supervised = (
        torch.nn.utils.rnn.pad_sequence([torch.from_numpy(getattr(each, field)) for each in samples], True)
        for field in ("input_ids", "supervised")
    )
    tiles = torch.from_numpy(np.concatenate([sample.tiles for sample in samples]))
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    torch.manual_seed(0)
    for step in range(60):
        logits = model(ids, depth=(2, 4)[step % 2], tiles=tiles).logits
        F.cross_entropy(logits[:, :-1][supervised[:, 1:]], ids[:, 1:][supervised[:, 1:]]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()
