import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.format import MANIFEST
from hive_mega.errors import UserError
from tests.data.examples import ENCODING, answer, contents, flip_bit, llava, open_corpus, write_lines


@pytest.fixture
def copy(scene_data, tmp_path):
    return shutil.copytree(scene_data, tmp_path / "copy")


@pytest.fixture
def texts(tmp_path):
    return write_lines(tmp_path / "texts.jsonl", [llava("?", "text" * n) for n in range(1, 11)])


def test_a_mix_has_the_samples_and_lengths_of_its_sets(scene_data, make_data, texts):
    corpus = open_corpus(f"{scene_data}@1, {make_data(texts)}@3")
    ids = corpus.order(0).ids(0, 40)
    assert sum(answer(corpus, index).startswith("text") for index in ids) == 30
    samples = [corpus[index] for index in ids]
    expected = [(len(s.input_ids), s.supervised.sum(), len(s.tiles)) for s in samples]
    assert list(zip(*corpus.lengths(ids), strict=True)) == expected
    for sample in samples:
        assert (sample.input_ids.dtype, sample.supervised.dtype) == (np.int32, bool)
        assert sample.tiles.shape == (
            (sample.input_ids == corpus.tokenizer.special.image).sum() // 4,
            3,
            16,
            16,
        )


def test_the_fingerprint_follows_content_and_weights_but_not_the_place(scene_data, copy, make_data, scenes):
    other = make_data(scenes, shard_mib=0.02, seed=1)
    assert open_corpus(copy).fingerprint == open_corpus(scene_data).fingerprint
    sources = [copy, other, f"{copy},{other}", f"{copy}@1,{other}@2", f"{copy}@2,{other}@1"]
    assert len({open_corpus(source).fingerprint for source in sources}) == len(sources)


def test_data_for_another_model_is_refused_with_the_difference(scene_data, tokenizer, make_data, texts):
    corpus = open_corpus(scene_data)
    corpus.check_fits(tokenizer, replace(ENCODING, max_tiles=1, max_tokens=100))
    for key, complaint in [
        ("tile_size", "tile size of 16, not 8"),
        ("tokens_per_tile", "4 tokens per tile, not 8"),
        ("max_tokens", "max_tokens=8"),
    ]:
        with pytest.raises(UserError, match=complaint):
            corpus.check_fits(None, replace(ENCODING, **{key: 8}))
    with pytest.raises(UserError, match="the tokenizer"):
        corpus.check_fits(Tokenizer.train(["other words"]), ENCODING)
    with pytest.raises(UserError, match="the tokenizer"):
        open_corpus(f"{scene_data},{make_data(texts, tokenizer=None)}")


def test_a_flipped_bit_anywhere_in_a_shard_never_changes_a_sample(copy):
    shard, corpus = copy / "shard.00000.mds", open_corpus(copy)
    count = int(np.frombuffer(shard.read_bytes()[:4], "<u4")[0])
    intact = [corpus[index] for index in range(count)]
    refusals = 0
    for position in [*range(4, 16), *np.random.default_rng(0).integers(600, shard.stat().st_size, 30)]:
        flip_bit(shard, position)
        for index, expected in enumerate(intact):
            try:
                np.testing.assert_equal(vars(corpus[index]), vars(expected))
            except UserError as error:
                assert "shard.00000.mds is corrupt" in str(error)
                refusals += 1
        flip_bit(shard, position)
    assert refusals >= 40


@pytest.mark.parametrize("name", ["lengths.npy", "tokenizer.model"])
def test_a_damaged_side_file_is_refused(copy, name):
    flip_bit(copy / name, -5)
    with pytest.raises(UserError, match=f"{name} is corrupt"):
        open_corpus(copy)


def test_a_missing_shard_is_found_on_opening(copy):
    (copy / "shard.00007.mds").unlink()
    with pytest.raises(UserError, match=r"shard\.00007\.mds is missing"):
        open_corpus(copy)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [('"version": 2', '"version": 4', "format version 4"), ("shard.00000", "../copy/shard.00000", "damaged")],
)
def test_a_foreign_manifest_is_refused(copy, old, new, complaint):
    (copy / MANIFEST).write_text((copy / MANIFEST).read_text().replace(old, new))
    with pytest.raises(UserError, match=complaint):
        open_corpus(copy)


def test_column_encodings_are_never_taken_from_the_data(copy, scene_data):
    index = json.loads((copy / "index.json").read_bytes())
    index["shards"][0]["column_encodings"] = ["pkl"] * 4
    (copy / "index.json").write_text(json.dumps(index))
    assert answer(open_corpus(copy), 0) == answer(open_corpus(scene_data), 0)


@pytest.mark.parametrize("source", ["a@1,b", "a@0,b@1", "a@-1", "a,"])
def test_an_impossible_mix_is_refused(source):
    with pytest.raises(UserError, match=r"positive weight|empty name"):
        open_corpus(source)


def test_loader_workers_read_a_folder_without_changing_it(scene_data):
    from torch.utils.data import DataLoader

    before, corpus = contents(scene_data), open_corpus(scene_data, cache_gib=1e-9)
    ids = corpus.order(0).ids(0, 60).tolist()
    loaded = DataLoader(corpus, batch_size=None, sampler=ids, num_workers=2, collate_fn=vars)
    np.testing.assert_equal(list(loaded), [vars(corpus[index]) for index in ids])
    assert contents(scene_data) == before


def test_opening_imports_nothing_heavy(scene_data):
    script = (
        "import sys; from hive_mega.data.corpus import Corpus, DataConfig\n"
        "Corpus(sys.argv[1], DataConfig())\n"
        "print({'torch', 'transformers', 'streaming'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, scene_data], text=True) == "set()\n"


def test_an_install_without_mosaicml_streaming_is_told_what_to_add(scene_data, monkeypatch):
    monkeypatch.setitem(sys.modules, "streaming", None)
    with pytest.raises(UserError, match=r"pip install --no-deps mosaicml-streaming==(\S+)") as refusal:
        open_corpus(scene_data)
    assert str(refusal.value).split()[-1] in (Path(__file__).parents[2] / "Makefile").read_text()
