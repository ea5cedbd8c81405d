"""The paper's ablation: a model trained at depth 1, a recurrent one without cues, and HIVE.

Each goes through the three stages with the same data and steps, for several seeds. The same command resumes.
"""

import argparse
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path

import torch

from experiment import Experiment, Inputs, Run
from hive_mega.commands.parsing import Parser
from hive_mega.config import load_config
from hive_mega.data.encoding.faults import MAX_SKIPPED
from hive_mega.demo.folder import claim_folder
from hive_mega.errors import UserError
from hive_mega.eval.questions import read_questions
from hive_mega.paths import local_path
from report import write_report
from sizes import SIZES, Size

HELD_OUT_SCENES = 300  # For each number of hops.
MOST_SCENES = 100_000  # Of each kind; longer runs see them again.
# The experiment sets these for each run.
RESERVED = (
    "data.train",
    "run.dir",
    "run.seed",
    "train.steps",
    "model.init",
    "depth.fixed",
    "train.global_batch",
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


def create_experiment(arguments: argparse.Namespace) -> Experiment:
    size, folder, settings = SIZES[arguments.size], arguments.output, tuple(arguments.settings)
    depth = round(load_config(size.recipe, 1, None, settings).depth.mean) + 1
    steps = tuple(max(1, round(arguments.scale * steps)) for steps in size.steps)
    size = replace(size, steps=steps, test_depths=tuple(sorted({*size.test_depths, depth})))
    # Only the seeds may grow, so that no table mixes two experiments.
    deciding = {
        key: value for key, value in vars(arguments).items() if key not in ("output", "seeds", "jobs")
    }
    claim_folder(folder, "ablation.json", json.dumps(deciding, default=str))
    if not arguments.train:
        inputs = draw_inputs(size, folder / "scenes", arguments.scale)
        return Experiment(folder, size, inputs, size.chain_settings + settings, depth)
    options = ("--images", arguments.images) if arguments.images else ()
    inputs = Inputs(arguments.captions or arguments.train, arguments.train, arguments.test, options)
    return Experiment(folder, size, inputs, settings, depth)


def draw_inputs(size: Size, folder: Path, scale: float) -> Inputs:
    if not folder.exists():
        print(f"drawing scenes in {folder}", flush=True)
        captions, questions = (min(steps * size.batch, MOST_SCENES) for steps in size.steps[1:])
        draft = folder.with_suffix(".unfinished")
        size.chains.write(draft, captions, questions, max(2, round(min(scale, 1) * HELD_OUT_SCENES)))
        draft.rename(folder)
    held_out = sorted(folder.glob("held-out/*.json"))
    return Inputs([folder / "captions.json"], [folder / "questions.json"], held_out)


def run_all(experiment: Experiment, runs: list[Run], jobs: int | None) -> None:
    """Small models do more on a core each than on all cores in turn."""
    cores = len(os.sched_getaffinity(0))
    jobs = min(jobs or cores, len(runs))
    print(
        f"\n{len(runs)} runs, {jobs} at a time; each has a log.txt under {runs[0].folder.parent}", flush=True
    )
    pool = ThreadPoolExecutor(jobs)
    try:
        # The baseline's runs are the shortest, so they fill the end.
        started = {
            pool.submit(experiment.train_and_test, run, max(1, cores // jobs)): run for run in runs[::-1]
        }
        for count, future in enumerate(as_completed(started), 1):
            if (error := future.exception()) and any(each.running() for each in started):
                print(f"{error}; waiting for the runs in progress, which Ctrl-C stops", file=sys.stderr)
            future.result()
            print(f"{count}/{len(runs)} done: {started[future].folder.name}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)


def main() -> None:
    arguments = parse_arguments()
    check(arguments)
    choose_device(arguments.size)
    experiment = create_experiment(arguments)
    experiment.preprocess()
    runs = experiment.runs(arguments.seeds)
    run_all(experiment, runs, arguments.jobs or (1 if arguments.size == "gpu" else None))
    print(f"\n{write_report(experiment, runs)}", flush=True)
    experiment.draw_latents(runs)
    print(f"The tables and the figures are in {experiment.folder}")


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("stopped; the same command continues")
