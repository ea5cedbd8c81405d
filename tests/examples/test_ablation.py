"""The ablation example: its scenes, and the whole command at a size that only proves that it runs."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from chains import PALETTE
from sizes import SIZES
from tests.support.world import read_metrics

SCRIPT = Path(__file__).parents[2] / "examples" / "ablation" / "run.py"
SMALLEST = ("--seeds", "1", "--scale", "0.001", "--jobs", "3")


def ablation(*arguments, cwd):
    return subprocess.run([sys.executable, SCRIPT, *arguments], cwd=cwd, capture_output=True, text=True)


def read_dots(file, cell):
    """Each square's dot, from the pixels alone."""
    pixels, names = np.array(Image.open(file)), {rgb: name for name, rgb in PALETTE.items()}
    cells = pixels.reshape(-1, cell, len(pixels) // cell, cell, 3).swapaxes(1, 2).reshape(-1, cell, cell, 3)
    seen = [(tuple(each[cell // 8, cell // 2]), tuple(each[cell // 2, cell // 2])) for each in cells]
    return {names[square]: names[dot] for square, dot in seen if square in names}


def follow(dots, colour):
    """Where it ends, and after how many hops."""
    if dots[colour] == colour:
        return colour, 0
    end, hops = follow(dots, dots[colour])
    return end, hops + 1


@pytest.mark.parametrize("size", SIZES)
def test_each_answer_is_what_the_pixels_say(tmp_path, size):
    chains = SIZES[size].chains
    chains.write(tmp_path, captions=20, questions=40, held_out=10)
    pictures = {"trained": set(), "held-out": set()}
    for file in tmp_path.rglob("*.json"):
        for row in json.loads(file.read_bytes()):
            image, (asked, answer) = file.parent / row["image"], (t["value"] for t in row["conversations"])
            dots, words = read_dots(image, chains.cell), answer.split()[1:]
            said = dict(zip(words[::2], words[1::2], strict=True))
            if file.stem == "captions":
                assert said == dots
            else:
                assert said == {start: follow(dots, start)[0] for start in asked.rstrip(".").split()[2:]}
            if file.parent.name == "held-out":
                assert [f"{follow(dots, start)[1]}-hop" for start in said] == [file.stem]
            pictures["held-out" if file.parent.name == "held-out" else "trained"].add(image.read_bytes())
    assert len(pictures["held-out"] - pictures["trained"]) == 10 * (max(chains.tested) - 1)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablation")
    result = ablation(*SMALLEST, cwd=folder)
    assert (result.returncode, result.stderr) == (0, "")
    return folder / "hive-ablation"


def test_the_variants_see_the_same_samples_and_differ_in_depth_and_cues(finished):
    baseline, no_cues, hive = (
        [step for stage in (1, 2, 3) for step in read_metrics(finished / f"runs/{name}-seed0/stage{stage}")]
        for name in ("depth-1", "no-cues", "HIVE")
    )
    for flat, plain, cued in zip(baseline, no_cues, hive, strict=True):
        assert flat["tokens"] == plain["tokens"] == cued["tokens"]
        assert flat["mean_depth"] == 1 < plain["mean_depth"] == cued["mean_depth"]
        assert flat["merger_samples"] == plain["merger_samples"] == {} != cued["merger_samples"]


def test_it_writes_the_tables_and_the_figures(finished):
    [hive] = json.loads((finished / "results.json").read_bytes())["HIVE"]
    assert list(hive["accuracy"]) == ["all", "1-hop.json", "2-hop.json", "3-hop.json"]
    first = sum(stage[0] for stage in hive["merger_samples"].values())
    assert (
        f"Of 64 samples, so many trained each cue merger: {first}, " in (finished / "results.md").read_text()
    )
    for name in ("accuracy", "exit_depths", "merger_samples", "convergence"):
        assert len(Image.open(finished / f"{name}.png").getcolors(2**16)) > 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--scale", "0.002"), "was made with other arguments"),
        (("--train", "a.json"), "needs both --train and --test"),
        (
            (
                "--train",
                "hive-ablation/scenes/questions.json",
                "--test",
                "hive-ablation/scenes/captions.json",
                "--images",
                ".",
            ),
            "check --images",
        ),
        (("run.seed=4",), "sets run.seed itself"),
    ],
)
def test_a_mistake_is_refused_in_one_line(finished, arguments, message):
    result = ablation(*arguments, cwd=finished.parent)
    assert result.returncode == 1 and message in result.stderr and result.stderr.count("\n") == 1
