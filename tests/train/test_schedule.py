"""How long a run is, and its learning rates, against transformers' schedules."""

import pytest
import torch
import transformers

from hive_mega.config import Request, load_config
from hive_mega.errors import UserError
from hive_mega.train.schedule import learning_rate

STEPS, WARMUP = 40, 4
REFERENCES = {
    "cosine": ("cosine_with_min_lr", {"min_lr_rate": 0.1}),
    "linear": ("polynomial", {"lr_end": 0.1}),
    "constant": ("constant_with_warmup", {}),
    "wsd": ("warmup_stable_decay", {"num_decay_steps": 10, "decay_type": "linear", "min_lr_ratio": 0.1}),
}


@pytest.mark.parametrize("schedule", REFERENCES)
def test_after_the_warm_up_a_schedule_is_transformers(schedule):
    settings = [f"train.schedule={schedule}", "train.lr=1", "train.warmup=0.1", "train.decay=0.25"]
    train = load_config("tiny", 3, None, [*settings, "train.lr_floor=0.1"]).train
    name, options = REFERENCES[schedule]
    reference = transformers.get_scheduler(name, torch.optim.SGD([torch.zeros(1)], 1), WARMUP, STEPS, options)
    expected = [0.25, 0.5, 0.75, 1, *map(reference.lr_lambdas[0], range(WARMUP, STEPS))]
    assert [learning_rate(train, step, STEPS) for step in range(1, STEPS + 1)] == pytest.approx(expected)


def test_epochs_and_steps_replace_each_other():
    def steps(*overrides, standing=None):
        return Request.parse("tiny", 3, overrides=overrides).config(standing).train.steps_on(160)

    assert [steps(), steps("train.epochs=2.5"), steps("train.epochs=0.3"), steps("train.epochs=1e-9")] == [
        4000,
        25,
        3,
        1,
    ]
    assert steps("train.steps=7", standing={"train.steps": None, "train.epochs": 2}) == 7
    with pytest.raises(UserError, match="steps and epochs are both set"):
        steps("train.steps=7", "train.epochs=2")
