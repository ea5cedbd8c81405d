import shutil

import pytest

from tests.support.jobs import train


@pytest.fixture(scope="session")
def unbroken_job(world, tmp_path_factory):
    run = tmp_path_factory.mktemp("unbroken")
    settings = {"checkpoint.every": 3, "checkpoint.keep": 3, "data.valid": world.data, "run.log_every": 5}
    return run, train(world, run, 2, settings).succeeded()


@pytest.fixture(scope="session")
def unbroken(unbroken_job):
    """A run that two ranks finished in one go."""
    return unbroken_job[0]


@pytest.fixture
def finished(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "a run")


@pytest.fixture
def interrupted(unbroken, tmp_path):
    """As if killed after its last step, with checkpoints of steps 6 and 9."""
    return shutil.copytree(
        unbroken, tmp_path / "a run", ignore=shutil.ignore_patterns("step-00000012", "finished")
    )
