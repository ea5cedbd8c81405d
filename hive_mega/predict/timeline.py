"""Draws a step's timetable: one row per pipeline stage."""

from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure

from hive_mega.planning.timetable import Compute, Timetable


def draw_timeline(timetable: Timetable, title: str, file: Path) -> None:
    stages = len(timetable.programs)
    figure = Figure(figsize=(14, 1.6 + 0.7 * stages), layout="constrained")
    axes, palette = figure.subplots(), colormaps["tab20"]
    for stage, program in enumerate(timetable.programs):
        computes = [op for op in program if isinstance(op, Compute)]
        for in_core, band in ((True, (stage - 0.4, 0.8)), (False, (stage - 0.2, 0.4))):
            shown = [op for op in computes if (op.segment.part == "core") == in_core]
            colours = [palette((2 * op.segment.micro_batch + (not op.backward)) % palette.N) for op in shown]
            axes.broken_barh([(op.start, op.end - op.start) for op in shown], band, facecolors=colours)
    labels = [
        f"stage {stage}\n{timetable.busy_seconds(stage) / timetable.seconds:.0%} busy"
        for stage in range(stages)
    ]
    axes.set_yticks(range(stages), labels)
    axes.invert_yaxis()
    axes.set(xlim=(0, timetable.seconds), title=title)
    axes.set_xlabel(
        "seconds. A hue per micro-batch; light is forward, dark backward; tall is the core, low the rest"
    )
    figure.savefig(file, dpi=110)
