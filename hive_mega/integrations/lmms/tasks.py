"""Runs lmms-eval's tasks in this process, with all that it prints sent to a log."""

import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

from hive_mega.config.reading import suggestion
from hive_mega.errors import UserError, file_errors_explained, first_line
from hive_mega.eval.paper import BENCHMARKS
from hive_mega.eval.ranks import gather_all, join_ranks
from hive_mega.eval.results import Result, make_result
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.generator import Generator


class Tasks:
    """`folder` takes the log, and the submission files that some tasks write."""

    def __init__(
        self, names: Sequence[str], include_path: Path | None, folder: Path, limit: int | None
    ) -> None:
        if not find_spec("lmms_eval"):
            raise UserError("--tasks needs lmms-eval: pip install 'hive-mega[eval]'")
        self.names, self.folder, self.limit = names, folder, limit
        rank, _ = join_ranks()
        with file_errors_explained(f"cannot write to {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            self._log = (folder / f"lmms-eval-rank{rank}.log").open("a", buffering=1, encoding="utf-8")
        with self._logged("starting"):
            from lmms_eval.tasks import TaskManager

            self._manager = TaskManager(include_path=str(include_path) if include_path else None)
        known = self._manager.all_tasks
        if unknown := next((name for name in names if name not in known), None):
            raise UserError(f"lmms-eval has no task {unknown}{suggestion(unknown, known)}")

    def evaluate(self, generator: Generator, sweep: Sequence[Decoding]) -> Iterator[Result]:
        """Under a launcher every rank calls this, and the first gets the results."""
        for name in self.names:
            for decoding in sweep:
                with self._logged(f"on {name}"):
                    results = self._run(name, generator, decoding)
                yield from results

    def _run(self, name: str, generator: Generator, decoding: Decoding) -> list[Result]:
        from lmms_eval.evaluator import simple_evaluate

        from hive_mega.integrations.lmms.plugin import Hive

        model = Hive(generator, **decoding.model_dump())
        report = simple_evaluate(
            model,
            tasks=[name],
            task_manager=self._manager,
            limit=self.limit,
            bootstrap_iters=0,
            log_samples=False,
            distributed_executor_backend="torchrun",
            cli_args=Namespace(output_path=str(self.folder), process_with_media=False),
        )
        noted = dict(gather_all(list(model.depths.items())))
        results = []
        for task, figures in report["results"].items() if report else ():
            if depths := [each for (owner, *_), each in noted.items() if owner == task]:  # Groups have none.
                metrics = _metrics(figures)
                paper = BENCHMARKS.get(task)
                metric = paper.metric if paper else next(iter(metrics))
                score = metrics[metric] / (paper.full_marks if paper else 1)
                documents = {document for owner, document, _ in noted if owner == task}
                more = {"questions": len(documents), "metrics": metrics}
                results.append(make_result(task, metric, score, decoding, depths) | more)
        return results

    @contextmanager
    def _logged(self, doing: str) -> Iterator[None]:
        terminal = sys.stderr
        with redirect_stdout(self._log), redirect_stderr(self._log):
            try:
                import lmms_eval.evaluator  # noqa: F401 (sets up loguru, so it comes first)
                from loguru import logger

                logger.remove()
                logger.add(self._log, level="INFO")
                # Errors, such as a judge that fails, reach the terminal too.
                logger.add(terminal, level="ERROR", format="lmms-eval: {message}")
                yield
            except UserError:
                raise
            except Exception as error:  # A task is arbitrary code, and raises anything.
                traceback.print_exc()
                reason = first_line(error.__cause__ or error)[:200]
                raise UserError(f"lmms-eval failed {doing}: {reason}; see {self._log.name}") from None


def _metrics(figures: dict[str, Any]) -> dict[str, float]:
    """lmms-eval's keys are "metric,filter". A metric's first filter counts."""
    metrics: dict[str, float] = {}
    for key, value in figures.items():
        metric, is_metric, _ = key.partition(",")
        if is_metric and "_stderr" not in metric and isinstance(value, Real):
            metrics.setdefault(metric, float(value))
    return metrics
