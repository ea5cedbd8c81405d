"""Exports, opened by us and by transformers."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoProcessor, AutoTokenizer

from hive_mega import Generator, HiveModel
from hive_mega.checkpoint.export import export_model
from hive_mega.checkpoint.pretrained import EXPORT_VERSION
from hive_mega.data.encoding.prompts import encode_conversation
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from tests.model.test_huginn_parity import EXPECTED, FOLDER
from tests.support.talker import QUESTION

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.fixture(scope="module")
def export(world, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "model"
    export_model(world.init, folder, shard_bytes=400_000)
    return folder


def test_an_export_gives_its_checkpoints_logits(export, generator, plain, prompts):
    assert len(list(export.glob("*.safetensors"))) > 1
    ids, tiles = torch.tensor(prompts[3].input_ids[None]).long(), torch.from_numpy(prompts[3].tiles)
    state = plain.draw_state(ids.shape)
    expected = plain(ids, 5, state, tiles).logits
    assert HiveModel.from_pretrained(export)(ids, 5, state, tiles).logits.equal(expected)
    opened = AutoModelForCausalLM.from_pretrained(export)
    torch.testing.assert_close(opened(ids, pixel_values=tiles, depth=5, initial_state=state).logits, expected)
    again = Generator.from_pretrained(export)
    assert (again.encoding, again.tokenizer.fingerprint) == (
        generator.encoding,
        generator.tokenizer.fingerprint,
    )


def test_padded_rows_score_and_generate_as_they_do_alone(export, generator, plain, questions, prompts):
    model, processor = AutoModelForCausalLM.from_pretrained(export), AutoProcessor.from_pretrained(export)
    texts = [words for each in questions[:4] for _, words in each.messages]
    inputs = processor([each.images for each in questions[:4]], texts)
    width, states = inputs["input_ids"].shape[1], generator.engine.initial_states(0)
    assert not inputs["attention_mask"].all()
    logits = model(**inputs, depth=3, initial_state=states[:width].expand(4, -1, -1)).logits
    output = model.generate(**inputs, depth=3, max_new_tokens=4)
    for row, prompt in enumerate(prompts[:4]):
        ids = torch.tensor(prompt.input_ids[None])
        alone = plain(ids, 3, states[None, : ids.shape[1]], torch.from_numpy(prompt.tiles)).logits[0]
        torch.testing.assert_close(logits[row, -len(alone) :], alone, rtol=0, atol=1e-4)
        answer = generator.ask(questions[row].messages, questions[row].images, depth=3, max_new_tokens=4)
        assert output[row, width:].tolist() == answer.tokens


def assert_tokenizer_agrees(export):
    turns = [
        ("system", "Be brief."),
        ("user", "né 日本 red"),
        ("assistant", "two"),
        ("user", "the circle is ?"),
    ]
    tokenizer = AutoTokenizer.from_pretrained(export)
    messages = [{"role": role, "content": text} for role, text in turns]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    encoding = AutoProcessor.from_pretrained(export).encoding
    assert ids == encode_conversation(turns, [], Tokenizer.load(export), encoding).input_ids.tolist()
    assert "né 日本 red" in tokenizer.decode(ids, skip_special_tokens=True)


def test_the_sentencepiece_chat_template_is_preprocessings(export):
    assert_tokenizer_agrees(export)


def test_huginns_tokenizer_exports_with_the_same_ids(real_data, tmp_path):
    shutil.copytree(FOLDER, tmp_path / "huginn")
    shutil.copy(real_data / "huginn-0125" / "tokenizer.json", tmp_path / "huginn")
    settings = json.loads((FOLDER / "config.json").read_text()) | {"block_size": 256}
    (tmp_path / "huginn" / "config.json").write_text(json.dumps(settings))
    export_model(tmp_path / "huginn", tmp_path / "export")
    assert_tokenizer_agrees(tmp_path / "export")
    AutoProcessor.from_pretrained(tmp_path / "export").save_pretrained(tmp_path / "again")
    assert_tokenizer_agrees(tmp_path / "again")

    export_model(tmp_path / "huginn", tmp_path / "backbone", backbone_only=True)
    ours, theirs = (AutoTokenizer.from_pretrained(tmp_path / name) for name in ("export", "backbone"))
    assert not type(theirs).__module__.startswith("hive_mega")
    assert ours("né red")["input_ids"] == theirs("né red")["input_ids"]
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "red"}]}]
    with pytest.raises(UserError, match="no vision encoder"):
        ours.apply_chat_template(chat, tokenize=False)
    del chat[0]["content"][0]
    assert ours.apply_chat_template(chat, tokenize=False) == theirs.apply_chat_template(chat, tokenize=False)


def test_the_model_cards_example_runs_in_a_new_process(talker, run_command, tmp_path):
    run_command("export", talker.model, "--output", tmp_path / "model", "--precision", "bf16")
    assert {each.dtype for each in load_file(tmp_path / "model" / "model.safetensors").values()} == {
        torch.bfloat16
    }
    example = (tmp_path / "model" / "README.md").read_text().split("```")[1].removeprefix("python")
    changes = {
        "FOLDER": "'model'",
        "photo.jpg": talker.quiz.with_name("green.png"),
        "What is this?": QUESTION,
        "=32": "=4",
    }
    for old, new in changes.items():
        example = example.replace(old, str(new))
    finished = subprocess.run([sys.executable, "-c", example], cwd=tmp_path, capture_output=True, text=True)
    assert finished.stdout == "green\n", finished.stderr


def test_the_backbone_exports_as_huginns_own_files(run_command, tmp_path):
    run_command("export", FOLDER, "--output", tmp_path / "whole")
    run_command("export", tmp_path / "whole", "--output", tmp_path / "backbone", "--backbone")
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "backbone", FOLDER))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    ours, theirs = (
        json.loads((folder / "config.json").read_text()) for folder in (tmp_path / "backbone", FOLDER)
    )
    assert ours.pop("format_version") == EXPORT_VERSION
    assert ours.items() <= theirs.items()
    logits = HiveModel.from_pretrained(tmp_path / "backbone")(
        EXPECTED["input_ids"], 4, EXPECTED["initial_state"]
    ).logits
    torch.testing.assert_close(logits, EXPECTED["logits.depth_4"], rtol=0, atol=1e-4)


def test_a_backbone_takes_text_but_no_images(world, generator, tmp_path):
    export_model(world.init, tmp_path / "backbone", backbone_only=True)
    backbone, settings = (
        Generator.from_pretrained(tmp_path / "backbone", device="cpu"),
        {"depth": 2, "max_new_tokens": 3},
    )
    assert backbone.ask("red", **settings) == generator.ask("red", **settings)
    with pytest.raises(UserError, match="no vision encoder"):
        backbone.ask("red", [world.folder / "1-0.png"])


def test_an_export_replaces_nothing_and_a_failed_one_leaves_nothing(world, export, tmp_path):
    with pytest.raises(UserError, match="exists already"):
        export_model(world.init, export)
    shutil.copytree(world.init, tmp_path / "damaged")
    [chunk] = (tmp_path / "damaged" / "weights" / "final_norm.weight").iterdir()
    chunk.write_bytes(bytes(chunk.stat().st_size - 1) + b"x")
    with pytest.raises(UserError, match="damaged"):
        export_model(tmp_path / "damaged", tmp_path / "exports" / "new")
    assert not list((tmp_path / "exports").iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": EXPORT_VERSION + 1}, "newer hive-mega"), ({"hive": {"loops": 1}}, "setting: loops")],
)
def test_an_export_that_is_not_understood_is_refused(export, tmp_path, change, message):
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((export / "config.json").read_text()) | change)
    )
    with pytest.raises(UserError, match=message):
        HiveModel.from_pretrained(tmp_path)
