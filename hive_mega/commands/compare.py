"""Compare two models, or one model's depths, on the questions of `eval`'s reports."""

import argparse
import json

from tabulate import tabulate

from hive_mega.errors import UserError
from hive_mega.paths import local_path

COLUMNS = (
    "metric",
    "depths",
    "first",
    "second",
    "difference",
    "95% interval",
    "p",
    "better",
    "worse",
    "questions",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("first", type=local_path, metavar="REPORT", help="what `eval --json` wrote")
    add("second", type=local_path, nargs="?", metavar="OTHER_REPORT", help="default: compare REPORT's depths")
    add("--json", action="store_true", help="print JSON in place of the table")


def run(arguments: argparse.Namespace) -> None:
    from hive_mega.eval.comparison import compare, pairs_to_compare, read_report
    from hive_mega.eval.results import is_loss

    reports = [read_report(path) for path in (arguments.first, arguments.second) if path]
    if not (comparisons := [*filter(None, (compare(*pair) for pair in pairs_to_compare(*reports)))]):
        raise UserError(
            "there is nothing to compare: that takes two reports with a metric in common, or two depths"
        )
    if arguments.json:
        return print(json.dumps({"comparisons": comparisons}, indent=1))
    rows = []
    for each in comparisons:
        metric, style = ("loss", ".4f") if is_loss(each["metric"]) else (each["metric"], ".2%")
        scores = [*(f"{score:{style}}" for score in each["scores"]), f"{each['difference']:+{style}}"]
        interval = " to ".join(f"{end:+{style}}" for end in each["interval"] or ())
        questions = f"{each['questions']}" + f" ({each['unpaired']} unpaired)" * bool(each["unpaired"])
        counts = f"{each['p_value']:.2g}", each["better"], each["worse"], questions
        rows.append([metric, ", ".join(each["depths"]), *scores, interval, *counts])
    return print(tabulate(rows, COLUMNS, "plain", disable_numparse=True, stralign="right", colalign=["left"]))
