import pytest

from hive_mega.data.encoding.tokenizer import Tokenizer
from hive_mega.data.preprocess.passes import preprocess
from tests.data.examples import ENCODING, make_scenes


@pytest.fixture(scope="session")
def tokenizer():
    return Tokenizer.train(["user", "Huginn", "system", "What is in picture 12?", "It is a red square."] * 5)


@pytest.fixture(scope="session")
def tokenizer_folder(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(folder)
    return folder


@pytest.fixture(scope="session")
def make_data(tokenizer_folder, tmp_path_factory):
    """Preprocess some inputs into a fresh folder, and return it."""

    def make(*inputs, encoding=ENCODING, **options):
        output = tmp_path_factory.mktemp("made") / "data"
        preprocess(inputs, output, encoding, **{"tokenizer": tokenizer_folder, "workers": 1} | options)
        return output

    return make


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    return make_scenes(tmp_path_factory.mktemp("scenes"), rows=600, images=150)


@pytest.fixture(scope="session")
def scene_data(make_data, scenes):
    """About 40 shards. Tests that change it work on a copy."""
    return make_data(scenes, shard_mib=0.02)
