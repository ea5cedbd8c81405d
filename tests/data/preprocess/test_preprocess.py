import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from hive_mega.cli import main
from hive_mega.config.options import PreprocessingOptions
from hive_mega.data.preprocess import pieces
from hive_mega.data.preprocess.passes import Preprocessing, preprocess
from hive_mega.data.preprocess.pieces import Task
from hive_mega.data.preprocess.pool import parallel_map
from hive_mega.errors import UserError
from hive_mega.files import locked
from tests.data.examples import (
    ENCODING,
    answer,
    contents,
    llava,
    make_scenes,
    noise,
    open_corpus,
    report,
    write_lines,
)

FORK = multiprocessing.get_context("fork")


def test_every_row_is_written_once_and_shuffled(scene_data):
    corpus = open_corpus(scene_data)
    rows = [int(answer(corpus, index)) for index in range(len(corpus))]
    assert sorted(rows) == list(range(600))
    assert abs(np.corrcoef(rows, np.arange(600))[0, 1]) < 0.15


def test_workers_do_not_change_the_result(make_data, scenes, scene_data):
    assert contents(make_data(scenes, shard_mib=0.02, workers=3)) == contents(scene_data)


def test_an_array_of_tasks_gives_the_same_data(scenes, scene_data, tokenizer_folder, tmp_path):
    def job():
        options = {"tokenizer": tokenizer_folder, "shard_mib": 0.02, "workers": 1}
        return Preprocessing(
            ENCODING, PreprocessingOptions.checked(input=scenes, output=tmp_path / "data", **options)
        )

    read = job().encode(Task(1, 2)).read
    with pytest.raises(UserError, match=r"tasks \[0\] of 2 have not finished"):
        job().merge(2)
    assert 0 < read == 600 - job().encode(Task(0, 2)).read
    job().merge(2)
    assert contents(tmp_path / "data") == contents(scene_data)
    assert list(tmp_path.iterdir()) == [tmp_path / "data"]


@pytest.mark.parametrize(
    ("step", "done", "left"),
    [
        ("hive_mega.data.preprocess.pieces.encode_record", 300, 600 - 256),
        ("hive_mega.data.preprocess.shards.read_columns", 590, 40),
    ],
    ids=["encoding", "sharding"],
)
def test_a_killed_run_continues(
    scenes, scene_data, tokenizer_folder, tmp_path, monkeypatch, step, done, left
):
    module, _, name = step.rpartition(".")
    original, calls, parent = getattr(sys.modules[module], name), [], os.getpid()

    def counted(*arguments):
        calls.append(None)
        if len(calls) == done and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    def run():
        preprocess(
            [scenes], tmp_path / "data", ENCODING, tokenizer=tokenizer_folder, shard_mib=0.02, workers=1
        )

    monkeypatch.setattr(step, counted)
    victim = FORK.Process(target=run)
    victim.start()
    victim.join()
    assert victim.exitcode == -signal.SIGKILL
    with pytest.raises(UserError, match="not finished"):
        open_corpus(tmp_path / "data")
    run()
    assert len(calls) <= left
    assert contents(tmp_path / "data") == contents(scene_data)


def test_a_task_that_is_running_cannot_be_started_again(scenes, tokenizer_folder, tmp_path):
    options = PreprocessingOptions.checked(input=scenes, output=tmp_path / "data", tokenizer=tokenizer_folder)
    job = Preprocessing(ENCODING, options)
    job.work.mkdir(parents=True)
    with locked(job.work / f"{Task().name}.lock"), pytest.raises(UserError, match="already making"):
        job.encode(Task())


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_end_with_a_killed_parent():
    started = FORK.Semaphore(0)
    parent = FORK.Process(
        target=lambda: list(parallel_map(lambda _: (started.release(), signal.pause()), range(2), 2))
    )
    parent.start()
    assert started.acquire(timeout=30) and started.acquire(timeout=30)
    workers = psutil.Process(parent.pid).children()
    parent.kill()
    parent.join()
    assert len(workers) == 2
    for _ in range(300):
        workers = [worker for worker in psutil.wait_procs(workers, 0.1)[1] if is_running(worker)]
    assert not workers


def test_a_wrong_image_folder_stops_early_and_supplying_the_images_cures_it(tokenizer_folder, tmp_path):
    file = write_lines(tmp_path / "rows.jsonl", [llava("?", "!", image="a.png")] * 1000)
    arguments, options = ([file], tmp_path / "data", ENCODING), {"tokenizer": tokenizer_folder, "workers": 2}
    with pytest.raises(
        UserError, match=f"{pieces.CHUNK_ROWS} rows were skipped.*missing image.*row 1.*--images"
    ):
        preprocess(*arguments, **options)
    assert not (tmp_path / "data").exists()
    noise(0).save(tmp_path / "a.png")
    assert preprocess(*arguments, **options)["written"] == 1000


def test_no_image_is_in_both_splits(make_data, scenes):
    pairs = [llava("?", f"{n} {n + 1}", image=[f"{n}.png", f"{n + 1}.png"]) for n in range(149) if n % 3]
    data = make_data(scenes, write_lines(scenes.with_name("pairs.jsonl"), pairs), valid_share=0.2)
    train, valid = (
        {int(n) % 150 for index in range(len(corpus)) for n in answer(corpus, index).split()}
        for corpus in (open_corpus(data), open_corpus(data / "valid"))
    )
    assert train.isdisjoint(valid)
    assert len(train | valid) == 150
    counts = report(data)
    assert counts["held_out"] == report(data / "valid")["written"] == counts["read"] - counts["written"]
    assert counts["held_out"] / counts["read"] == pytest.approx(0.2, abs=0.02)


def test_streaming_dataset_reads_our_shards(scene_data):
    script = (
        "import json, sys; from streaming import StreamingDataset\n"
        "data = StreamingDataset(local=sys.argv[1], batch_size=1, validate_hash='xxh128')\n"
        "print(json.dumps([data[i]['input_ids'].hex() for i in range(len(data))]))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", script, scene_data], capture_output=True, check=True
    ).stdout
    corpus = open_corpus(scene_data)
    assert json.loads(printed) == [corpus[i].input_ids.tobytes().hex() for i in range(600)]


def test_the_tool_prints_only_its_summary_and_draws_a_preview(tmp_path):
    tool = Path(__file__).parents[3] / "tools" / "preprocess_data.py"
    arguments = ["--recipe", "tiny", "--stage", "3", "--output", "data", "--preview", "data/preview.png"]
    arguments += ["--input", make_scenes(tmp_path, 20, 5), "data.max_tiles=1"]
    done = subprocess.run([sys.executable, tool, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert "read 20, written 20" in done.stdout
    assert "20 samples with 1" in done.stdout
    colours = Image.open(tmp_path / "data" / "preview.png").getcolors(2**24)
    assert (0xB8, 0xF0, 0xC2) in [colour for _, colour in colours]


@pytest.mark.parametrize("words", ["model.init={}", "--tokenizer {}"])
def test_a_model_gives_its_tokenizer_and_its_tiles(world, tmp_path, tokenizer_folder, words):
    shutil.copytree(world.init, tmp_path / "run" / "checkpoints" / "step-00000001")
    command = ["preprocess", "--recipe", "paper", "--stage", "3", "data.max_tokens=512", "--input"]
    command += [str(world.folder / "conversations.json"), *words.format(tmp_path / "run").split()]
    main([*command, "--output", str(tmp_path / "data")])
    open_corpus(tmp_path / "data").check_fits(world.corpus.tokenizer, world.corpus.encoding)
    with pytest.raises(SystemExit, match="tile_size is 32, not 448"):
        main([*command, "--output", str(tmp_path / "other"), "model.vision.tile_size=448"])
    with pytest.raises(SystemExit, match="another tokenizer"):
        main([*command, "--output", "no", "--tokenizer", str(tokenizer_folder), f"model.init={world.init}"])


def test_a_given_limit_on_skips_holds_for_few_rows_too(tmp_path, monkeypatch):
    write_lines(tmp_path / "rows.jsonl", [llava("?", "!"), {}, llava("?", "?")])
    monkeypatch.chdir(tmp_path)
    command = ["preprocess", "--recipe", "tiny", "--stage", "3", "--output", "data", "--input", "rows.jsonl"]
    with pytest.raises(SystemExit, match="1 of 3 rows were skipped"):
        main([*command, "--max-skipped", "0.3"])
    main(command)
    assert len(open_corpus(tmp_path / "data")) == 2


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--input gone.json", "gone.json does not exist"),
        ("--exclude speech", "matches no input"),
        ("--images gone", "gone does not exist"),
        ("--tokenizer ./gone", "gone does not exist"),
        ("--output .", "never overwritten"),
        ("--workers 0", "--workers"),
        ("--valid-share 1", "--valid-share"),
        ("--max-skipped nan", "--max-skipped"),
        ("--task 2/2", "K/N"),
        ("--merge 2", "have not finished"),
        ("--preview gone/a.png", "does not exist"),
        ("data.max_tile=2", "data.max_tiles"),
    ],
)
def test_a_mistake_is_refused_before_any_work(tmp_path, monkeypatch, arguments, complaint):
    file = write_lines(tmp_path / "rows.jsonl", [llava("?", "!")])
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=complaint):
        main(f"preprocess --recipe tiny --stage 3 --output data --input rows.jsonl {arguments}".split())
    assert list(tmp_path.iterdir()) == [file]
