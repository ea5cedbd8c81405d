"""A test of the paper's claims: that recurrence helps, that depth at test time does, and that cues do.

Each model goes through the three stages, for several seeds. The same command resumes.
"""

import argparse
import json
import os
import sys
from concurrent.futures import as_completed
from dataclasses import replace
from pathlib import Path

import torch

from design import OWN, SIZES
from experiment import Experiment
from hive_mega.commands.parsing import Parser
from hive_mega.config import Request, load_config
from hive_mega.data.encoding.faults import MAX_SKIPPED
from hive_mega.demo.folder import claim_folder
from hive_mega.demo.workers import run_workers
from hive_mega.errors import UserError
from hive_mega.eval.questions import read_questions
from hive_mega.paths import local_path
from report import write_report
from tasks import Task, drawn_tasks

# The experiment sets these for each run.
RESERVED = (
    "data.train",
    "run.dir",
    "run.seed",
    "train.steps",
    "model.init",
    "depth.fixed",
    "train.global_batch",
    "train.epochs",
    "train.schedule",
    "data.valid",
    "valid.every",
    "valid.depths",
)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not at least 1")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("settings", nargs="*", metavar="KEY=VALUE", help="for every stage of every run; give them first")
    add("--size", choices=SIZES, default="cpu", help="default: %(default)s")
    add(
        "--output", type=local_path, default=Path("hive-ablation"), metavar="DIR", help="default: %(default)s"
    )
    add("--seeds", type=positive, default=3, metavar="N", help="default: %(default)s")
    add("--scale", type=float, default=1.0, metavar="X", help="multiplies the steps and the scenes")
    add("--jobs", type=positive, metavar="N", help="runs at once (default: one a core, or 1 for gpu)")
    add = parser.add_argument_group("your own data, instead of drawn scenes").add_argument
    add("--train", nargs="+", type=local_path, metavar="FILE", help="conversations for stage 3")
    add("--test", nargs="+", type=local_path, metavar="FILE", help="held-out questions; each file gets a row")
    add("--captions", nargs="+", type=local_path, metavar="FILE", help="for stage 2 (default: --train)")
    add(
        "--images", type=local_path, metavar="DIR", help="where image paths start (default: beside each file)"
    )
    return parser.parse_args()


def check(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.scale <= 1000:
        raise UserError("--scale must be above 0 and at most 1000")
    own = [arguments.train, arguments.test, arguments.captions, arguments.images]
    if any(own) and not (arguments.train and arguments.test):
        raise UserError("your own data needs both --train and --test")
    for path in (path for paths in own[:3] for path in paths or ()):
        if not path.exists():
            raise UserError(f"{path} does not exist")
    for key in (setting.partition("=")[0] for setting in arguments.settings):
        if key in RESERVED:
            raise UserError(f"the ablation sets {key} itself; see --size, --seeds and --scale")
    if not load_config(SIZES[arguments.size].recipe, 1, None, arguments.settings).model.vision.taps:
        raise UserError("HIVE needs at least one of model.vision.taps")
    if arguments.test:
        check_held_out(arguments.test, arguments.images)


def check_held_out(files: list[Path], images: Path | None) -> None:
    """Now, rather than after the first model has trained."""
    questions, unread = read_questions(files, images)
    sources = {image for question in questions for image in question.images}
    if sum(isinstance(image, bytes) or image.is_file() for image in sources) < max(
        2, len(sources) * (1 - MAX_SKIPPED)
    ):
        cause = ": ".join(unread[0]) if unread else "check --images"
        raise UserError(f"--test must name at least two images, and most of them must exist ({cause})")


def choose_device(size: str) -> None:
    if size == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        raise UserError("--size gpu needs a GPU")


def create_experiments(arguments: argparse.Namespace) -> list[Experiment]:
    size, folder = SIZES[arguments.size], arguments.output.absolute()
    settings = {**Request.parse(size.recipe, 1, overrides=arguments.settings).given}
    steps = {
        task: tuple(max(1, round(arguments.scale * count)) for count in counts)
        for task, counts in size.steps.items()
    }
    size = replace(size, steps=steps)
    # Only the seeds may grow, so that no table mixes two experiments.
    deciding = {
        key: value for key, value in vars(arguments).items() if key not in ("output", "seeds", "jobs")
    }
    claim_folder(folder, "ablation.json", json.dumps(deciding | {"steps": steps}, default=str))
    if arguments.train:
        captions, test = arguments.captions or arguments.train, arguments.test
        tasks = [Task(OWN, captions, arguments.train, test, test, settings, arguments.images)]
    else:
        tasks = drawn_tasks(size, settings, folder, arguments.scale)
    return [Experiment(folder / task.name, size, task) for task in tasks]


def run_all(experiments: list[Experiment], seeds: int, jobs: int | None) -> None:
    runs = [(experiment, run) for experiment in experiments for run in experiment.runs(seeds)]
    print(f"\n{len(runs)} runs; each has a log.txt in its folder", flush=True)
    with run_workers(jobs) as pool:
        for is_matched in (False, True):  # The second kind needs the first one's arithmetic.
            started = {
                pool.submit(experiment.train_and_test, run): run
                for experiment, run in runs
                if bool(run.arm.matches) == is_matched
            }
            for future in as_completed(started):
                if (error := future.exception()) and any(each.running() for each in started):
                    print(f"{error}; waiting for the runs in progress, which Ctrl-C stops", file=sys.stderr)
                future.result()
                print(f"done: {started[future].folder}", flush=True)


def main() -> None:
    arguments = parse_arguments()
    check(arguments)
    choose_device(arguments.size)
    experiments = create_experiments(arguments)
    for experiment in experiments:
        experiment.preprocess()
    run_all(experiments, arguments.seeds, arguments.jobs)
    print(f"\n{write_report(arguments.output, experiments, arguments.seeds)}", flush=True)
    experiments[-1].draw_latents()
    print(f"The tables and the figures are in {arguments.output}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped; the same command continues")
