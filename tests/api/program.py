"""A user's program, with no `__main__` guard. A launcher gives it WORLD and FOLDER."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from hive_mega import run_evaluation, run_preprocessing, run_training

world, folder = map(Path, sys.argv[-2:])
conversations, small = world / "conversations.json", {"model.init": world / "init"}
report = run_preprocessing("tiny", 3, small, input=conversations, output=folder / "data", workers=2)
settings = small | {"data.train": folder / "data", "run.dir": folder / "run", "data.workers": 1}
for steps in (1, 2):
    result = run_training("tiny", 3, settings | {"train": {"steps": steps, "global_batch": 2}})
    [score] = run_evaluation(result.run_dir, input=conversations, depths=1, limit=2)

dist.init_process_group("gloo")
assert run_evaluation(result.run_dir, input=conversations, depths=1, limit=2) == [score]
seen = [report["written"], [each["step"] for each in result.metrics], score["questions"]]
(folder / f"rank{dist.get_rank()}.json").write_text(json.dumps(seen))
dist.destroy_process_group()
