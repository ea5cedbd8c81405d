"""The shipped job scripts on real Slurm with two nodes. tools/local_slurm.sh starts it and runs these."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import boto3
import pytest

from hive_mega.config.recipe import SHIPPED
from tests.data.test_remote import store  # noqa: F401
from tests.support import world as small_world
from tests.support.jobs import SETTINGS, assert_equals_unbroken, column, run_job

pytestmark = pytest.mark.skipif("HIVE_LOCAL_SLURM" not in os.environ, reason="run by tools/local_slurm.sh")

REPO = Path(__file__).parents[2]
JOBS = REPO / "examples" / "slurm"
STEPS = 60
OVERRIDES = small_world.as_overrides(small_world.SETTINGS | SETTINGS | {"train.steps": STEPS})


def slurm(*command, **options):
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, **options).stdout.strip()


def wait_for(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, slurm("squeue")
        for line in slurm("squeue", "--noheader", "--format=%A %r").splitlines():
            if line.endswith("BeginTime"):  # Slurm holds a requeued job for two minutes.
                slurm("scontrol", "update", f"JobId={line.split()[0]}", "StartTime=now")
        time.sleep(0.2)


def queue_is_empty():
    return not slurm("squeue", "--noheader")


def job_named(name):
    return slurm("squeue", "--noheader", "--format=%A", f"--name=hive-{name}")


@pytest.fixture
def work(tmp_path):
    (tmp_path / "my work" / "logs").mkdir(parents=True)
    return tmp_path / "my work"


def write_settings(world, work, overrides, more=""):
    """The shipped settings, with what a user edits and what a tiny cluster needs."""
    conversations, images = (
        shlex.quote(str(path)) for path in (world.folder / "conversations.json", world.folder)
    )
    edits = f"""
        ACCOUNT=root PARTITION=local NODES=2 VENV={shlex.quote(sys.prefix)} WORK={shlex.quote(str(work))}
        INPUT=([1]={conversations} [2]={conversations} [3]={conversations})
        IMAGES=([1]={images} [2]={images} [3]={images})
        MORE_INPUT_3=(--input {conversations} --seed 0)
        RECIPE="my recipe.yaml" SETTINGS=({shlex.join(overrides)}) RANKS_PER_NODE=1 TRAIN_OPTIONS=()
        PREPROCESS_TASKS=2 PREPROCESS_OPTIONS=() MAX_ATTEMPTS=2
        export OMP_NUM_THREADS=1 SLURM_TMPDIR={shlex.quote(str(work))}
    """
    shutil.copy(SHIPPED / "tiny.yaml", work / "my recipe.yaml")
    (work / "settings.sh").write_text((JOBS / "settings.sh").read_text() + edits + more)
    return work / "settings.sh"


def logs(work, name="*"):
    return "".join(path.read_text() for path in sorted(work.glob(f"logs/{name}-*.log")))


def steps_taken(run):
    return (run / "metrics.jsonl").read_text().count("\n") if (run / "metrics.jsonl").exists() else 0


@pytest.fixture
def stored(world, store):  # noqa: F811
    s3 = boto3.client("s3", endpoint_url=os.environ["S3_ENDPOINT_URL"])
    s3.create_bucket(Bucket="bucket")
    for file in world.data.iterdir():
        s3.upload_file(str(file), "bucket", f"data/{file.name}")
    return "s3://bucket/data"


def test_a_rerun_survives_signals_and_equals_an_unbroken_one(world, work, stored):
    """As a site runs it. With HIVE_TEST_IMAGE, in that image under Apptainer."""
    site = f"""
        set_up() {{ echo "set up $UNSET_AS_IN_MODULE_SCRIPTS${{SLURM_JOB_PARTITION:-}}"; }}
        QOS=normal TRAIN_TIME=1:00:00 GRES=gpu:1 PREPROCESS_PARTITION=small PREPROCESS_TIME=30
        TRAIN_OPTIONS=(--gpus-per-node=8) NETWORK=(GLOO_SOCKET_IFNAME=lo) HOST_SUFFIX=-ib
        export GLOO_SOCKET_IFNAME=no-such-interface
        PREPROCESSED=([2]={stored}) MORE_INPUT_1=(--tokenizer {world.data})
        EXPORT=(--precision bf16) EVAL=(--input {world.folder}/conversations.json --limit 4 --depths 2)
    """
    if image := os.environ.get("HIVE_TEST_IMAGE"):
        mounts = shlex.join([sys.base_prefix, str(world.folder)])
        site += f"CONTAINER=apptainer CONTAINER_IMAGE={image} CONTAINER_VENV=$VENV MOUNTS=({mounts})"
    settings = write_settings(world, work, OVERRIDES, site)
    slurm(JOBS / "submit.sh", settings)
    asked = slurm("squeue", "--noheader", "--format=%j %P %l %b").splitlines()
    assert {"hive-merge3 small 30:00 N/A", "hive-stage2 local 1:00:00 gres:gpu:1"} <= {*asked}, asked
    assert (
        "still queued"
        in subprocess.run([JOBS / "submit.sh", settings], capture_output=True, text=True).stderr
    )
    for stage, signal in ((1, "USR1"), (3, "TERM")):
        run = work / "runs" / f"stage{stage}"
        wait_for(lambda run=run: steps_taken(run) or queue_is_empty())
        assert steps_taken(run), logs(work)
        status = slurm(JOBS / "submit.sh", "--status", settings)
        slurm("scancel", f"--signal={signal}", job_named(f"stage{stage}"))
    wait_for(queue_is_empty)
    print(logs(work))

    assert re.search(
        f"stage2 +finished +{STEPS}/{STEPS}.*stage3 +training.*hive-eval PENDING", status, re.S
    ), status
    assert "set up small" in logs(work, "export") and (work / "export" / "config.json").exists()
    assert json.loads((work / "scores.json").read_text())["results"][0]["questions"] == 4
    assert "preflight passed" in logs(work, "preflight")
    for stage in (1, 3):
        log = logs(work, f"stage{stage}")
        assert all(
            log.count(words) == 1 for words in ("stopped after", "requeueing", "resuming", "finished:")
        )
    for stage in (1, 2, 3):
        data = world.data if stage == 2 else f"{work}/data/stage{stage}"
        paths = [f"data.train={data}", f"run.dir={work}/unbroken{stage}"]
        init = [f"model.init={work}/unbroken{stage - 1}"] if stage > 1 else []
        run_job(
            ["train", "--recipe", "tiny", "--stage", str(stage), *OVERRIDES, *paths, *init], 2
        ).succeeded()
        assert column(work / "runs" / f"stage{stage}", "loss") == column(work / f"unbroken{stage}", "loss")
    assert "all three stages have finished" in slurm(JOBS / "submit.sh", settings)


def submit_stage_1(world, work, overrides):
    (work / "data").mkdir()
    (work / "data" / "stage1").symlink_to(world.data)
    environment = os.environ | {
        "REPO": str(REPO),
        "HIVE_SETTINGS": str(write_settings(world, work, overrides)),
    }
    options = ["--parsable", "--nodes=2", "--output=logs/stage1-%j.log", f"--chdir={work}"]
    return slurm("sbatch", *options, JOBS / "train.sbatch", "1", env=environment)


def test_a_job_that_keeps_failing_gives_up(world, work):
    job = submit_stage_1(world, work, [*OVERRIDES, "train.stepz=1"])
    wait_for(queue_is_empty)
    log = logs(work)
    assert (
        log.count("unknown setting") == 2 and log.count("requeueing job") == 1 and "not requeueing" in log
    ), log
    assert "JobState=FAILED" in slurm("scontrol", "show", "job", job)


def test_a_cancelled_job_stays_cancelled(world, work):
    job = submit_stage_1(world, work, [*OVERRIDES, "train.steps=100000"])
    wait_for(lambda: steps_taken(work / "runs" / "stage1"))
    slurm("scancel", job)
    wait_for(queue_is_empty)
    print(logs(work))
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", job) and "requeueing" not in logs(work)


def test_plain_srun_needs_no_address(world, unbroken, interrupted):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MASTER_")}
    arguments = ["--recipe", "tiny", *world.overrides(SETTINGS), f"run.dir={interrupted}"]
    output = slurm(
        "srun", "--nodes=2", sys.executable, REPO / "pretrain" / "run_stage3.py", *arguments, env=environment
    )
    assert "DP2" in output
    assert_equals_unbroken(world, interrupted, unbroken)
