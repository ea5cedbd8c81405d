import pytest
import torch

from hive_mega import Generator, HiveModel, cli
from hive_mega.eval.questions import read_questions


@pytest.fixture(scope="module")
def one_thread():
    """These models are far too small to gain from more."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def generator(world):
    return Generator.from_pretrained(world.init, device="cpu")


@pytest.fixture(scope="session")
def plain(world):
    return HiveModel.from_pretrained(world.init).requires_grad_(False)


@pytest.fixture(scope="session")
def questions(world):
    return read_questions([world.folder / "conversations.json"])[0]


@pytest.fixture(scope="session")
def prompts(generator, questions):
    """With no, one and two images; the last two ask again about the second's image."""
    again = [generator.encode(text, questions[1].images) for text in ("red", "red circle is left")]
    return [generator.encode(each.messages, each.images) for each in questions[:4]] + again


@pytest.fixture(scope="session")
def run_command():
    return lambda *words: cli.main([str(word) for word in words])


@pytest.fixture(scope="session")
def talker(world, tmp_path_factory):
    """Random weights say nothing that text can match, so this model is taught to name a picture's colour."""
    from tests.support.talker import Talker

    return Talker.create(world, tmp_path_factory.mktemp("talker"))
