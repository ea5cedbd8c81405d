"""What is refused before any work, and leaves the run as it was."""

import pytest

from hive_mega import cli
from hive_mega.data.preprocess.passes import preprocess
from hive_mega.job.run_folder import RunFolder
from tests.support.jobs import SETTINGS, contents, run_job, train
from tests.support.slips import SLIPS, Slip
from tests.support.world import write_conversations


@pytest.fixture
def refusal(world, tmp_path):
    def refuse(run, settings):
        before = contents(tmp_path)
        with pytest.raises(SystemExit) as stop:
            cli.main(world.command(run, 3, SETTINGS | settings))
        assert contents(tmp_path) == before and "\n" not in stop.value.code
        return stop.value.code

    return refuse


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"train.global_batch": 4}, "train.global_batch is 2, not 4"),
        ({"model.backbone.core_blocks": 2}, "model.backbone.core_blocks is 4, not 2"),
        ({"run.seed": 1}, "run.seed is 0, not 1"),
        ({"train.steps": 5}, "at step 9, past the 5 steps"),
    ],
)
def test_a_run_does_not_continue_as_another(refusal, interrupted, settings, reason):
    assert reason in refusal(interrupted, settings)


@pytest.mark.parametrize("slip", SLIPS, ids=str)
def test_a_slip_is_refused(world, interrupted, slip):
    slip.assert_refused(world, interrupted)


@pytest.mark.parametrize(
    "slip",
    [Slip("has finished, and its train.lr is 0.001", {"train.lr": 1}), Slip("cannot use", path="finished")],
)
def test_a_finished_run_is_not_passed_off_as_another(world, finished, slip):
    slip.assert_refused(world, finished, ranks=2)


def test_connectors_do_not_train_on_text(world, refusal, tmp_path):
    (tmp_path / "text.json").write_text('[{"instruction": "red", "response": "blue"}]')
    preprocess([tmp_path / "text.json"], tmp_path / "text", world.corpus.encoding, tokenizer=world.data)
    settings = {"data.train": tmp_path / "text", "train.parts": "connectors"}
    assert "would train nothing" in refusal(tmp_path / "run", settings)


def test_a_run_does_not_continue_on_other_data(world, refusal, interrupted, tmp_path):
    conversations, corpus = write_conversations(tmp_path, seed=1), world.corpus
    preprocess([conversations], tmp_path / "other", corpus.encoding, workers=1, tokenizer=world.data)
    assert "holds other data" in refusal(interrupted, {"data.train": tmp_path / "other"})


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"train.stepz": 1}, "did you mean 'train.steps'"),
        ({"train.lr": -1}, "train.lr=-1"),
        ({"data.train": "/no/such/data"}, "/no/such/data"),
        ({"model.init": "/no/such/model"}, "/no/such/model"),
        ({"parallel.tensor": 2}, "Nearest possible"),
        (
            {"depth.fixed": 32},
            "4 of the 4 cue mergers would never get a gradient. Add 'model.vision.taps=[]'",
        ),
        (
            {"depth.fixed": 1},
            "3 of the 4 cue mergers would never get a gradient. Add 'model.vision.taps=[1]'",
        ),
        ({"depth.mean": 1000, "depth.sigma": 0.5}, "4 of the 4 cue mergers"),
        ({"depth.grad_window": 1}, "1 of the 4 cue mergers"),
        ({"train.profile": 13}, "past the run's last step"),
        ({"run.branch_from": "/no/such/checkpoint"}, "is not a checkpoint"),
    ],
)
def test_bad_settings_create_nothing(refusal, tmp_path, settings, reason):
    assert reason in refusal(tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def test_a_folder_of_other_files_is_not_taken_over(refusal, tmp_path):
    (tmp_path / "metrics.jsonl").write_text("another program's")
    assert "is not a run" in refusal(tmp_path, {})


def test_a_stage_does_not_start_from_an_unfinished_one(refusal, interrupted, tmp_path):
    line = refusal(tmp_path / "next", {"model.init": interrupted})
    assert "has not finished" in line and line.endswith("step-00000009")


def test_a_stage_does_not_start_from_less_than_the_last_step(refusal, interrupted, tmp_path):
    (interrupted / "finished").write_text("12\n")
    assert "no checkpoint of its last step, 12" in refusal(tmp_path / "next", {"model.init": interrupted})


def test_a_stage_does_not_write_over_the_one_before(refusal, finished):
    assert "a folder of its own" in refusal(finished, {"model.init": finished, "train.steps": 20})


@pytest.mark.parametrize("settings", [{"train.stepz": 1}, {"data.train": "/no/such/data"}])
def test_several_ranks_refuse_in_one_line(world, tmp_path, settings):
    job = train(world, tmp_path, 3, settings)
    assert job.text == f"{job.refusal()}\n"


def test_several_ranks_refuse_a_bad_option_once():
    job = run_job(["train", "--recipe", "tiny", "--stage", "4"], 2)
    assert job.codes == [2, 2] and "invalid choice" in job.outputs[0] and job.outputs[1] == ""


def test_two_jobs_cannot_write_one_run(world, interrupted):
    before = contents(interrupted)
    with RunFolder(interrupted).claimed():
        assert "another job is writing" in train(world, interrupted, 2).refusal()
    assert contents(interrupted) == before


def test_a_finished_run_stays_finished(world, finished):
    before = contents(finished)
    assert "has already finished" in train(world, finished, 2).succeeded().text
    assert contents(finished) == before
