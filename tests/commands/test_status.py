import json
import os
import shutil

import numpy as np

from hive_mega import cli
from hive_mega.job.run_folder import RunFolder
from hive_mega.train.logging.monitor import Monitor
from tests.support.world import read_metrics


def test_status_follows_a_run_from_its_start_to_its_end(world, unbroken, tmp_path, capsys):
    def status():
        capsys.readouterr()
        cli.main(["status", str(tmp_path), "--json"])
        [found] = json.loads(capsys.readouterr().out)["runs"]
        return found

    assert status()["state"] == "not started"
    (run := tmp_path / "run").mkdir()
    shutil.copy(unbroken / "run.json", run)
    monitor = Monitor(RunFolder(run), "id", world.config(), 0, np.ones(10))
    monitor.record(first := read_metrics(unbroken)[0] | {"step_seconds": 2})
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 2, "lo')
    figures = {"step": 1, "steps": 10, "loss": first["loss"], "tokens_per_s": first["tokens_per_s"]}
    assert status() == {"run": str(run), "state": "training", "seconds_left": 18} | figures
    os.utime(run / "progress.json", (0, 0))
    assert status()["state"] == "silent"
    monitor.close()
    assert status()["state"] == "stopped"

    cli.main(["status", str(unbroken)])
    steps = len(read_metrics(unbroken))
    assert capsys.readouterr().out.splitlines()[1].split()[1:3] == ["finished", f"{steps}/{steps}"]
