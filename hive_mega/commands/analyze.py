"""Draw the paper's figures for one model, or for two side by side."""

import argparse
import logging
from typing import TYPE_CHECKING, Any

from hive_mega.commands.arguments import MODEL_HELP, add_model_options, add_question_options, options_for
from hive_mega.config import MAX_DEPTH
from hive_mega.config.options import ExamOptions
from hive_mega.errors import UserError, file_errors_explained
from hive_mega.generate.decoding import EXIT_THRESHOLD, STEADY_FACTOR, Decoding
from hive_mega.paths import local_path

if TYPE_CHECKING:
    from hive_mega.api.exams import Exam

log = logging.getLogger(__name__)

DEPTHS = (1, 2, 4, 8, 16, 32)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help=MODEL_HELP)
    add(
        "--output",
        type=local_path,
        required=True,
        metavar="DIR",
        help="where the figures and analysis.json go",
    )
    add("--labels", nargs="+", action="extend", metavar="TEXT", help="the models' names in the figures")
    add("--depths", nargs="+", action="extend", type=int, metavar="N", help="default: 1 to 32")
    add("--exit-threshold", type=float, default=EXIT_THRESHOLD, metavar="X", help="default: %(default)s")
    add(
        "--prompt",
        metavar="TEXT",
        help="the question whose latents are drawn (default: the first of --input)",
    )
    add("--image", action="append", default=[], metavar="FILE", help="an image of --prompt")
    add_question_options(parser)
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    arguments.depths = arguments.depths or DEPTHS
    labels = _check(arguments)
    fixed = [Decoding.checked(depth=depth, seed=arguments.seed) for depth in sorted(set(arguments.depths))]
    sweep = [*fixed, fixed[-1].changed(exit_threshold=arguments.exit_threshold)]
    options = ExamOptions.checked(**options_for(ExamOptions, arguments))
    from hive_mega.api.exams import open_exams, write_json
    from hive_mega.eval.perplexity import Perplexity
    from hive_mega.eval.ranks import join_ranks

    rank, _ = join_ranks()
    *_, exam = open_exams(options)
    if isinstance(exam, Perplexity):
        raise UserError(
            f"the figures are of questions, and {exam.passages[0][0]} is plain text; `eval` takes that"
        )
    with file_errors_explained(f"cannot make {arguments.output}"):
        arguments.output.mkdir(parents=True, exist_ok=True)

    studies = {
        label: _study(model, options, exam, sweep, arguments)
        for label, model in zip(labels, arguments.models, strict=True)
    }
    if rank == 0:
        from hive_mega.eval.figures import draw_figures

        write_json(arguments.output / "analysis.json", studies)
        names = ", ".join(path.name for path in draw_figures(studies, arguments.output))
        print(f"wrote {names} and analysis.json to {arguments.output}")


def _check(arguments: argparse.Namespace) -> list[str]:
    """Returns the models' labels."""
    labels = arguments.labels or arguments.models
    if not len(labels) == len(set(labels)) == len(arguments.models):
        raise UserError("each model needs a label of its own; give them with --labels")
    if not 2 <= max(arguments.depths) <= (limit := MAX_DEPTH // STEADY_FACTOR):
        raise UserError(f"the greatest of --depths must be at least 2, and at most {limit}")
    if not arguments.prompt and (arguments.tasks or arguments.image):
        raise UserError("--tasks and --image need a --prompt, whose latents are drawn")
    if len({*(arguments.metrics or ())}) > 1 or "loss" in (arguments.metrics or ()):
        raise UserError("the figures show one of --metrics, and not the loss; `eval` takes those")
    return labels


def _study(
    model: str, options: ExamOptions, exam: "Exam", sweep: list[Decoding], arguments: argparse.Namespace
) -> dict[str, Any]:
    from hive_mega.api.exams import measure
    from hive_mega.eval.latents import study_latents, study_state_use
    from hive_mega.eval.quiz import Quiz
    from hive_mega.generate.generator import Generator

    generator = Generator.with_options(model, options)
    prompt = generator.encode(arguments.prompt, arguments.image) if arguments.prompt else None
    results = list(measure([exam], generator, sweep, heading=model))
    if prompt is None:
        assert isinstance(exam, Quiz), "--tasks needs a --prompt"
        prompt = generator.encode(exam.asked[0].messages, exam.asked[0].images)
    loop = study_state_use(generator, exam.asked, sweep[-2]) if isinstance(exam, Quiz) else None
    if loop and loop["warning"]:
        log.warning("%s: %s", model, loop["warning"])
    return {
        "loop": loop,
        "results": [{key: each[key] for key in each if key != "answers"} for each in results],
        "latents": study_latents(generator, prompt, sweep[-1]),
    }
