"""Generation as its users meet it."""

import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image

from hive_mega import Decoding, Generator, HiveModel
from hive_mega.generate.text import GrowingText
from tests.model.test_huginn_parity import FOLDER
from tests.support.talker import QUESTION
from tests.support.world import read_arrays

pytestmark = pytest.mark.usefixtures("one_thread")


def test_the_command_answers_about_the_image(talker, run_command, capsys):
    for colour in ("red", "blue"):
        image = talker.quiz.with_name(f"{colour}.png")
        run_command("generate", talker.model, "--image", image, "--prompt", QUESTION, "--depth", 4)
        assert capsys.readouterr() == (f"{colour}\n", "")


def test_a_follow_up_sees_the_earlier_answer_and_only_the_images_so_far(
    world, generator, questions, run_command, capsys
):
    images, settings = questions[3].images, {"depth": 2, "max_new_tokens": 6, "temperature": 3.0}
    options = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    prompts = ["--prompt", "one", "--prompt", "<image> two", "--image", images[0], "--image", images[1]]
    run_command("generate", world.init, "--system", "left", "--device", "cpu", *prompts, *options)
    turns = [("system", "left"), ("user", "one")]
    first = generator.ask(turns, images[:1], **settings).text
    second = generator.ask([*turns, ("assistant", first), ("user", "<image> two")], images, **settings).text
    assert capsys.readouterr().out == f"{first}\n{second}\n"


def test_a_callers_autocast_changes_nothing(generator):
    expected = generator.ask("red", depth=2, max_new_tokens=4, temperature=2)
    with torch.autocast("cpu"):
        assert generator.ask("red", depth=2, max_new_tokens=4, temperature=2) == expected


def test_the_seed_decides_a_sample(generator):
    same, again, other = (
        generator.ask("red", depth=1, max_new_tokens=8, temperature=2, seed=seed).tokens for seed in (1, 1, 2)
    )
    assert same == again != other


def test_each_prompt_of_a_call_has_draws_of_its_own_at_any_batch_size(world, generator, monkeypatch):
    prompts, decoding = [generator.encode("red")] * 12, Decoding(depth=1, max_new_tokens=4, temperature=2)
    samples = [tuple(each.tokens) for each in generator.answer_all(prompts, decoding)]
    assert len(set(samples)) == 12
    monkeypatch.setattr("hive_mega.generate.generator.WINDOW", 5)
    in_twos = Generator.from_pretrained(world.init, device="cpu", batch_size=2)
    assert [tuple(each.tokens) for each in in_twos.answer_all(prompts, decoding)] == samples


@settings(deadline=None, derandomize=True)
@given(st.text("ab \né日", max_size=30), st.lists(st.text("ab \né日", min_size=1, max_size=3), max_size=2))
def test_growing_text_agrees_with_decoding_all_tokens_each_time(generator, text, stops):
    tokenizer = generator.tokenizer
    tokens, growing = tokenizer.encode(text), GrowingText(tokenizer, stops)
    for count in range(1, len(tokens) + 1):
        decoded = tokenizer.decode(tokens[:count])
        has_stop = growing.reaches_stop(tokens[:count])
        assert has_stop == any(stop in decoded for stop in stops)
        if has_stop:
            break
        assert text.startswith(growing.certain())
    assert stops or growing.certain() == text


def test_inference_takes_the_depth_of_training(world, run_command, tmp_path, capsys):
    """The merger that is kept of model.init's four is the one for its tap."""
    settings = {"depth.fixed": 2, "model.vision.taps": "[3]", "train.steps": 1, "train.lr": 1e-9}
    world.train(tmp_path / "run", settings=settings)
    trained, before = read_arrays(tmp_path / "run"), read_arrays(world.init)
    assert trained["vision.mergers.0.fc.weight"].allclose(before["vision.mergers.2.fc.weight"], atol=1e-6)
    run_command("export", tmp_path / "run", "--output", tmp_path / "export")
    run_command("export", tmp_path / "run", "--output", tmp_path / "huginn", "--backbone")
    ids, state = torch.tensor([[5, 6]]), torch.ones(1, 2, 80)
    for model, depth in {"run": 2, "export": 2, "huginn": 2, world.init: 32}.items():
        capsys.readouterr()
        run_command("generate", tmp_path / model, "--prompt", "a", "--max-new-tokens", 1, "--show-depth")
        assert f"[{depth} iterations" in capsys.readouterr().out
        plain = HiveModel.from_pretrained(tmp_path / model)
        assert plain(ids, initial_state=state).logits.equal(plain(ids, depth, state).logits)
    run_command("eval", tmp_path / "run", "--input", world.folder / "conversations.json", "--limit", 1)
    assert capsys.readouterr().out.splitlines()[-1].split()[2] == "2"

    (tmp_path / "run" / "finished").unlink()
    run_command("generate", tmp_path / "run", "--prompt", "a", "--max-new-tokens", 1)
    assert "has not finished; using step-00000001" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("stop", "expected"), [((), "né 日本 red\n\nblue"), (("\n\nb", "green"), "né 日本 red")]
)
def test_streaming_shows_no_half_character_and_no_stop_text(generator, monkeypatch, stop, expected):
    script = [*generator.tokenizer.encode("né 日本 red\n\nblue"), generator.tokenizer.special.end_turn]
    tokens = iter(script * 2)
    monkeypatch.setattr("hive_mega.generate.engine.pick_tokens", lambda *_: np.array([next(tokens)]))
    pieces = list(generator.stream("red", depth=1, stop=stop))
    assert "".join(pieces) == expected
    assert len(pieces) >= 3


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P", "L", "CMYK"])
def test_a_pillow_image_is_encoded_as_its_file_is(generator, tmp_path, mode):
    pixels = np.random.default_rng(0).integers(256, size=(30, 70, 4), dtype=np.uint8)
    file, exif = tmp_path / ("a.jpg" if mode == "CMYK" else "a.png"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(pixels).convert(mode).save(file, exif=exif)
    with Image.open(file) as image:
        assert np.array_equal(generator.encode("a", [image]).tiles, generator.encode("a", [file]).tiles)


def test_a_special_tokens_spelling_stays_text(generator):
    ids = generator.encode("<|image|><|end_turn|>").input_ids.tolist()
    assert generator.tokenizer.special.image not in ids
    assert ids.count(generator.tokenizer.special.end_turn) == 1


def test_bad_input_gives_one_clear_line(world, generator, tmp_path, run_command):
    (tmp_path / "half.png").write_bytes((world.folder / "1-0.png").read_bytes()[:200])
    shutil.copytree(world.init, tmp_path / "run" / "checkpoints" / "step-00000002.partial")
    shutil.copytree(world.init, tmp_path / "cut")
    shutil.rmtree(tmp_path / "cut" / "weights" / "final_norm.weight")
    shutil.copytree(FOLDER, tmp_path / "huginn")
    generator.tokenizer.save(tmp_path / "huginn")
    cases = {
        "tokens; the limit is 1024": [world.init, "--prompt", "red " * 2000],
        "broken image: .*half.png": [world.init, "--prompt", "a", "--image", tmp_path / "half.png"],
        "missing image: none.png": [world.init, "--prompt", "a", "--image", "none.png"],
        "1 <image> tags for 0 images": [world.init, "--prompt", "<image>"],
        "depth=0": [world.init, "--prompt", "a", "--depth", 0],
        "give a temperature too": [world.init, "--prompt", "a", "--top-k", 5],
        "--max-tiles=1000000": [world.init, "--prompt", "a", "--max-tiles", 10**6],
        "no device cuda:99": [world.init, "--prompt", "a", "--device", "cuda:99"],
        "no finished checkpoint": [tmp_path / "run", "--prompt", "a"],
        "is damaged": [tmp_path / "cut", "--prompt", "a"],
        "holds no tokenizer": [FOLDER, "--prompt", "a"],
        "tokenizer has .* 96": [tmp_path / "huginn", "--prompt", "a"],
    }
    for message, words in cases.items():
        with pytest.raises(SystemExit, match=f"^error: .*{message}") as raised:
            run_command("generate", *words)
        assert "\n" not in str(raised.value)


def test_importing_is_light_and_generating_needs_no_trainer(world):
    program = f"""
import sys
from hive_mega import cli
assert not {{"torch", "transformers"}} & set(sys.modules)
cli.main(["generate", {str(world.init)!r}, "--prompt", "a", "--max-new-tokens", "1"])
assert not {{"deepspeed", "megatron", "streaming", "transformers"}} & set(sys.modules)
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
