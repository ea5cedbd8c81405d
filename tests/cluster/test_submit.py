"""What examples/slurm would queue. test_slurm.py has it run."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).parents[2] / "examples" / "slurm"


def dry_run(folder, edits):
    edits = f"VENV={shlex.quote(sys.prefix)}\n{edits}"
    settings = folder / "settings.sh"
    settings.write_text(
        f"{(JOBS / 'settings.sh').read_text()}\nWORK={shlex.quote(str(folder / 'my work'))}\n{edits}"
    )
    return subprocess.run([JOBS / "submit.sh", "--dry-run", settings], capture_output=True, text=True)


def test_a_dry_run_prints_the_jobs_that_are_left_and_changes_nothing(tmp_path):
    (tmp_path / "my work/runs/stage1").mkdir(parents=True)
    (tmp_path / "my work/runs/stage1/finished").touch()
    before = {*(tmp_path / "my work").rglob("*")}
    site = (
        "ACCOUNT= QOS=long GRES=gpu:h100:8 TRAIN_TIME=4:00:00 PREPROCESS_PARTITION=cpu PREPROCESS_QOS=short"
    )
    done = dry_run(
        tmp_path, f"{site} PREPROCESSED=([2]=s3://a/b) EXPORT=(--precision bf16) EVAL=(--tasks paper)"
    )
    commands = [
        dict(word.partition("=")[::2] for word in shlex.split(line)) for line in done.stdout.splitlines()
    ]
    jobs = {each["--job-name"].removeprefix("hive-"): each for each in commands}
    assert [*jobs] == ["preflight", "stage2", "encode3", "merge3", "stage3", "export", "eval"], done.stderr
    keys = ("--partition", "--qos", "--gres", "--time", "--dependency", "--gpus-per-node", "--account")
    assert [*map(jobs["stage3"].get, keys)] == [
        *("my-gpu-partition", "long", "gpu:h100:8", "4:00:00", "afterok:stage2:merge3", None, None)
    ]
    assert [*map(jobs["export"].get, keys)] == ["cpu", "short", None, None, "afterok:stage3", None, None]
    assert (jobs["eval"]["--nodes"], jobs["eval"]["--chdir"]) == ("1", str(tmp_path / "my work"))
    assert {*(tmp_path / "my work").rglob("*")} == before


@pytest.mark.parametrize(
    ("edits", "complaint"),
    [
        ("CONTAINER=docker CONTAINER_IMAGE=a", "must be pyxis"),
        ("PREPROCESSED=(s3://a/1 s3://a/2)", "needs its stage"),
        ("PREPROCESSED=([1]=/no/such/data)", "is not a folder"),
        ("EVAL=(--taks paper)", "that is in EVAL"),
        ("GRES=gpu:h100:4", "RANKS_PER_NODE=8"),
        ("set_up() { false; }", "set_up ended with status 1"),
        ("CONTAINER=pyxis", "needs a CONTAINER_IMAGE"),
        ("MOUNTS=(/data)", "need CONTAINER="),
        ("CONTAINER=pyxis CONTAINER_IMAGE=a MOUNTS=(/a,b)", "cannot be mounted"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_is_queued(tmp_path, edits, complaint):
    done = dry_run(tmp_path, edits)
    assert done.returncode and complaint in done.stderr and not done.stdout
