"""From a parent's folder to data, a run and answers."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from hive_mega import Generator, cli
from hive_mega.checkpoint import files
from hive_mega.config import Request
from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.errors import UserError
from hive_mega.job.preparation import prepare_job
from tests.data.examples import llava, noise, open_corpus, write_lines
from tests.support.parents import text_parent
from tests.support.ranks import run_ranks
from tests.support.tokenizers import save_tokenizer
from tests.support.vlm_parents import open_vlm, vlm_parent
from tests.support.world import read_arrays

ROWS = [
    llava("<image>\nWhat is it?", "a red square", image="0.png"),
    llava("why?", "because", system="Brief."),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parents")
    noise(0, 60, 30).save(folder / "0.png")
    write_lines(folder / "rows.jsonl", ROWS)
    for kind, model_type in (("smolvlm", "idefics3"), ("internvl", "internvl")):
        vlm_parent(folder / kind, model_type)
        save_tokenizer(folder / kind, kind)
    rows = len(save_tokenizer(folder / "metaspace", "metaspace"))
    text_parent(folder / "metaspace", vocab_size=rows)  # With no row to spare.
    return folder


def preprocessed(folder, output, *arguments, recipe="tiny"):
    command = ["preprocess", "--recipe", str(recipe), "--stage", "3", *map(str, arguments), "--workers", "1"]
    cli.main([*command, "--input", str(folder / "rows.jsonl"), "--output", str(output)])
    return open_corpus(output)


def prepared(parent, data):
    settings = {"model.init": str(parent), "data.train": str(data), "run.dir": str(data.parent / "run")}
    return prepare_job(Request.parse("tiny", 3, settings=settings), 1)


@pytest.mark.parametrize("kind", ["smolvlm", "internvl", "metaspace"])
def test_training_accepts_the_data_of_its_own_parent_only(folder, tmp_path, kind):
    data = tmp_path / "data"
    corpus = preprocessed(folder, data, f"model.init={folder / kind}", "--preview", tmp_path / "preview.png")
    assert corpus.tokenizer.style == Tokenizer.load(folder / kind).style
    assert corpus.encoding.family == kind.replace("metaspace", "hive")
    assert json.loads((data / "hive-dataset.json").read_bytes())["version"] == 3
    skipped = json.loads((data / "report.json").read_bytes())["skipped"]
    assert skipped == ({"refused by the chat template": 1} if kind == "metaspace" else {})
    assert prepared(folder / kind, data).model.image_token == corpus.tokenizer.special.image
    other = "internvl" if kind == "smolvlm" else "smolvlm"
    with pytest.raises(UserError, match=f"another chat template.*not of {other}"):
        prepared(folder / other, data)


def test_a_recipes_parent_needs_no_weights_and_a_bare_file_keeps_huginns_template(folder, tmp_path):
    parent = tmp_path / "parent"
    parent.mkdir()
    for file in (folder / "smolvlm").iterdir():
        if file.suffix != ".safetensors":
            (parent / file.name).write_bytes(file.read_bytes())
    (tmp_path / "own.yaml").write_text(f"model: {{init: {parent}}}\nstages: {{3: {{}}}}")
    own = preprocessed(folder, tmp_path / "own", recipe=tmp_path / "own.yaml")
    assert (own.encoding.family, own.encoding.tile_size) == ("smolvlm", 32)
    borrowed = preprocessed(folder, tmp_path / "borrowed", "--tokenizer", parent)
    assert borrowed.tokenizer.fingerprint == own.tokenizer.fingerprint
    assert borrowed.encoding.family == "hive"
    bare = preprocessed(folder, tmp_path / "bare", "--tokenizer", parent / "tokenizer.json")
    manifest = json.loads((tmp_path / "bare" / "hive-dataset.json").read_bytes())
    assert manifest["version"] == 2 and "family" not in manifest["encoding"]
    with pytest.raises(UserError, match="Huginn's chat template"):
        bare.check_fits(borrowed.tokenizer, borrowed.encoding)
    with pytest.raises(UserError, match="the tiling of smolvlm, not of hive"):
        own.check_fits(own.tokenizer, replace(own.encoding, family="hive"))


@pytest.mark.parametrize("kind", ["smolvlm", "internvl"])
def test_a_parent_answers_as_it_does_in_transformers(folder, kind):
    from transformers import AutoProcessor

    generator, processor = (
        Generator.from_pretrained(folder / kind),
        AutoProcessor.from_pretrained(folder / kind),
    )
    image = noise(0, 60, 30)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What is it?"}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[image], return_tensors="pt")
    inputs.pop("token_type_ids", None)
    with torch.no_grad():
        expected = open_vlm(folder / kind).generate(
            **inputs, max_new_tokens=4, do_sample=False, pad_token_id=0
        )
    answer = generator.ask("What is it?", [image], max_new_tokens=4)
    assert [*generator.encode("What is it?", [image]).input_ids, *answer.tokens] == expected[0].tolist()


def test_a_reply_is_scored_as_it_is_trained(folder, tmp_path):
    parent = folder / "smolvlm"
    trained = next(
        each for each in preprocessed(folder, tmp_path / "d", f"model.init={parent}") if len(each.tiles)
    )
    scored = Generator.from_pretrained(parent, max_tiles=2).encode(
        "What is it?", [folder / "0.png"], "a red square"
    )
    np.testing.assert_array_equal(scored.input_ids, trained.input_ids[:-1])  # Less the line break at its end.
    np.testing.assert_array_equal(scored.supervised, trained.supervised[:-1])


def test_a_model_and_a_tokenizer_must_agree_on_the_image_token(folder, tmp_path):
    save_tokenizer(tmp_path, "smolvlm")
    vlm_parent(tmp_path)
    with pytest.raises(UserError, match="image token"):
        Generator.from_pretrained(tmp_path)


def test_a_parent_without_its_tokenizer_or_with_a_second_encoder_is_refused(folder, tmp_path):
    text_parent(tmp_path / "bare")
    with pytest.raises(SystemExit, match=r"has no tokenizer\.json"):
        preprocessed(folder, tmp_path / "data", f"model.init={tmp_path / 'bare'}")
    with pytest.raises(SystemExit, match="would go unused"):
        preprocessed(
            folder,
            tmp_path / "data",
            f"model.init={folder / 'smolvlm'}",
            f"model.vision_init={folder / 'internvl'}",
        )


def test_a_recipes_encoder_on_the_hub_decides_the_tiles(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "snapshot_download", lambda name, **options: folder / "smolvlm")
    (recipe := tmp_path / "own.yaml").write_text(
        f"model: {{init: {folder / 'metaspace'}, vision_init: some/vlm, vision: {{tile_size: 56}}}}"
    )
    corpus = preprocessed(folder, tmp_path / "data", "data.max_tokens=512", recipe=recipe)
    settings = {
        "data.train": str(tmp_path / "data"),
        "run.dir": str(tmp_path / "run"),
        "data.max_tokens": 512,
    }
    vision = prepare_job(Request.parse(recipe, 3, settings=settings), 1).model.vision
    assert corpus.encoding.tokens_per_tile == vision.tokens_per_tile != (56 // 28) ** 2


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [(1, []), pytest.param(4, ["parallel.tensor=2", "parallel.pipeline=2"], marks=pytest.mark.long)],
)
def test_on_text_alone_a_text_parent_gets_no_vision_tower_until_images_come(folder, tmp_path, ranks, layout):
    parent, run = f"model.init={folder / 'metaspace'}", tmp_path / "run"
    write_lines(tmp_path / "rows.jsonl", [llava("why?", "because"), llava("how?", "a red square")])
    preprocessed(tmp_path, tmp_path / "text", parent)
    command = [
        "train",
        "--recipe=tiny",
        "--stage=3",
        parent,
        f"data.train={tmp_path / 'text'}",
        f"run.dir={run}",
    ]
    run_ranks(ranks, cli.main, [*command, *layout, "train.steps=1"])
    run_ranks(1, cli.main, [*command, "train.steps=2"])
    (run / "checkpoints" / "step-00000002" / "zarr.json").write_text("cut")
    run_ranks(1, cli.main, [*command, "train.steps=3"])
    assert len([*run.glob("checkpoints/*.damaged-*")]) == 1
    assert not any(name.startswith("vision") for name in read_arrays(run))
    with pytest.raises(UserError, match="vision encoder"):
        Generator.from_pretrained(run).ask("What is it?", [folder / "0.png"])

    preprocessed(folder, data := tmp_path / "next" / "data", f"model.init={run}")
    job = prepared(run, data)
    assert any(name.startswith("vision") for name in job.initial_weights(torch.device("cpu")))
