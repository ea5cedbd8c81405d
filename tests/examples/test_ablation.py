"""The ablation example: its scenes, its verdicts, and the whole command at its smallest."""

import json
import subprocess
import sys
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from design import SIZES
from forgetting import labelled_scenes
from hive_mega.config import Request
from hive_mega.demo.chains import PALETTE
from outcomes import Outcome, climb
from tests.support.world import read_arrays, read_metrics
from verdicts import cue_claims, recurrence_claims

SCRIPT = Path(__file__).parents[2] / "examples" / "ablation" / "run.py"
SMALLEST = ("--seeds", "1", "--scale", "0.001")


def ablation(*arguments, cwd):
    return subprocess.run([sys.executable, SCRIPT, *arguments], cwd=cwd, capture_output=True, text=True)


def read_dots(image, cell):
    """Each square's dot, from the pixels alone."""
    pixels, names = np.array(image), {rgb: name for name, rgb in PALETTE.items()}
    cells = pixels.reshape(-1, cell, len(pixels) // cell, cell, 3).swapaxes(1, 2).reshape(-1, cell, cell, 3)
    seen = [(tuple(each[cell // 8, cell // 2]), tuple(each[cell // 2, cell // 2])) for each in cells]
    return {names[square]: names[dot] for square, dot in seen if square in names}


def follow(dots, colour):
    """Where it ends, and after how many hops."""
    if dots[colour] == colour:
        return colour, 0
    end, hops = follow(dots, dots[colour])
    return end, hops + 1


def read_scene(chains, draw, chance):
    image, (asked, answer) = draw(chance)
    words = answer.split()[1:]
    said = dict(zip(words[::2], words[1::2], strict=True))
    assert asked == "Describe." or asked.rstrip(".").split()[1:] == list(said)
    return read_dots(image, chains.cell), said


@pytest.mark.parametrize("size", SIZES)
def test_each_answer_is_what_the_pixels_say_and_gives_no_other_away(size):
    chains, chance = SIZES[size].chains, Random(0)
    for _ in range(40):
        dots, said = read_scene(chains, chains.caption, chance)
        assert said == dots
        dots, said = read_scene(chains, chains.detail, chance)
        assert said == {start: dots[start] for start in said}
        dots, said = read_scene(chains, chains.question, chance)
        assert said == {start: follow(dots, start)[0] for start in said}
        assert len(said) == len({*said.values()}) < sum(square == dot for square, dot in dots.items())
    for hops in range(1, max(chains.tested)):
        dots, said = read_scene(chains, partial(chains.exam, hops), chance)
        assert [follow(dots, start) for start in said] == [(*said.values(), hops)]


@pytest.mark.parametrize("size", SIZES)
def test_the_probes_labels_are_the_squares_and_their_dots(size):
    size = SIZES[size]
    chains, vision = (
        size.chains,
        Request.parse(size.recipe, 1, settings=size.scene_settings).config().model.vision,
    )
    _, squares, dots = labelled_scenes(chains, vision, 1, Random(0))
    squares = squares.view(vision.tokens_per_side, vision.merge, -1)[:, 0, :: vision.merge].flatten()
    labels = {chains.colours[a]: chains.colours[b] for a, b in zip(squares, dots, strict=True) if a >= 0}
    assert labels == read_dots(chains.detail(Random(0))[0], chains.cell)


def seeds(*percents, depth=1, shallow=0, climbs=0, exit_depth=5):
    known = {"depth": depth, "climb": climbs, "merger_samples": {3: [1] * 4}}
    known |= {"early_exit": {"mean_exit_depth": exit_depth}}
    blank = Outcome(*[None] * len(Outcome._fields))
    by_depth = ({1: shallow} | {depth: each} for each in percents)
    return [
        blank._replace(**known, decisive=each, accuracy={"all": each}, blind_accuracy=10) for each in by_depth
    ]


@pytest.mark.parametrize(
    ("changed", "verdicts"),
    [
        ({}, ["supported", "supported"]),
        ({"no-cues": seeds(90, 95, 99, depth=4, shallow=92)}, ["supported", "contradicted"]),
        ({"no-cues": seeds(90, 95, 45, depth=4, shallow=40)}, ["undecided", "undecided"]),
        ({"depth-1-longer": seeds(90, 90, 95)}, ["contradicted", "supported"]),
        ({"depth-1-longer": seeds(40, 40, 40, climbs=6)}, ["undecided", "supported"]),
        ({"no-cues": seeds(40, 41, 42, depth=4, shallow=40)}, ["contradicted", "contradicted"]),
        ({"no-cues": seeds(40, 41, 42, depth=4, shallow=40, climbs=6)}, ["undecided", "undecided"]),
        ({"no-cues": seeds(40, 41, 42, depth=4), "unrolled": seeds(99, 99, 45)}, ["undecided", "supported"]),
    ],
)
def test_a_verdict_needs_all_seeds_a_plateau_and_for_a_denial_its_control(changed, verdicts):
    outcomes = {"depth-1": seeds(40, 40, 40), "depth-1-longer": seeds(45, 45, 45)}
    outcomes |= {"unrolled": seeds(99, 99, 99), "no-cues": seeds(90, 95, 99, depth=4)}
    assert [claim.verdict()[0] for claim in recurrence_claims(outcomes | changed)] == verdicts


@pytest.mark.parametrize(
    ("hive", "plain_exit", "probes", "verdicts"),
    [
        (99, 8, None, ["supported", "supported"]),
        (21, 5.5, {"1": 99, "4": 15}, ["contradicted", "undecided"]),
        (12, 5.5, {"1": 99, "4": 15}, ["undecided", "undecided"]),
        (21, 5.5, {"1": 99, "4": 80}, ["undecided", "undecided"]),
    ],
)
def test_the_cues_verdicts(hive, plain_exit, probes, verdicts):
    plain = seeds(20, 20, 20, depth=4, exit_depth=plain_exit)
    outcomes = {"HIVE": seeds(*[hive] * 3, depth=4), "no-cues": plain, "no-cues-longer": plain}
    assert [claim.verdict()[0] for claim in cue_claims(outcomes, probes)] == verdicts


def test_the_climb_leaves_out_what_the_falling_rate_adds():
    assert climb({step: 40 if step <= 80 else 70 for step in range(5, 101, 5)}, 0.8) == 0
    assert climb({step: step / 2 for step in range(5, 101, 5)}, 0.8) == 10


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ablation")
    result = ablation(*SMALLEST, cwd=folder)
    assert (result.returncode, result.stderr) == (0, "")
    return folder / "hive-ablation"


def steps_of(finished, task, arm):
    return [
        step
        for stage in (1, 2, 3)
        for step in read_metrics(finished / f"{task}/runs/{arm}-seed0/stage{stage}")
    ]


@pytest.mark.long
def test_the_models_see_the_same_samples_and_differ_in_depth_and_cues(finished):
    chains = (steps_of(finished, "chains", arm) for arm in ("depth-1", "unrolled", "no-cues"))
    for flat, unrolled, looped in zip(*chains, strict=True):
        assert flat["tokens"] == unrolled["tokens"] == looped["tokens"]
        assert flat["mean_depth"] == unrolled["mean_depth"] == 1 < looped["mean_depth"]
    for plain, cued in zip(*(steps_of(finished, "details", arm) for arm in ("no-cues", "HIVE")), strict=True):
        assert (plain["tokens"], plain["mean_depth"]) == (cued["tokens"], cued["mean_depth"])
        assert plain["merger_samples"] == {} != cued["merger_samples"]


@pytest.mark.long
def test_the_probed_encoder_is_the_one_that_hive_ends_with(finished):
    trained = read_arrays(finished / "details/runs/HIVE-seed0/stage3")
    for name, weight in load_file(finished / "details/encoder/model.safetensors").items():
        torch.testing.assert_close(trained[f"vision.encoder.{name}"], weight)


@pytest.mark.long
def test_it_writes_the_tables_and_the_figures(finished):
    chains = json.loads((finished / "results.json").read_bytes())["chains"]
    assert list(chains["no-cues"][0]["accuracy"]) == ["all", "1-hop.json", "2-hop.json"]
    flat, looped, longer = (chains[arm][0]["teraflop"] for arm in ("depth-1", "no-cues", "depth-1-longer"))
    assert flat < looped and longer > 0.95 * looped
    assert (finished / "results.md").read_text().count("**undecided**: it takes 3 seeds") == 4
    for name in ("accuracy", "learning", "exit_depths", "merger_samples", "convergence"):
        assert len(Image.open(finished / f"{name}.png").getcolors(2**16)) > 20


@pytest.mark.long
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--scale", "0.002"), "was made with other arguments"),
        (("--train", "a.json"), "needs both --train and --test"),
        (
            (
                "--train",
                "hive-ablation/chains/scenes/questions.json",
                "--test",
                "hive-ablation/chains/scenes/captions.json",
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
