"""Each task's files: drawn scenes, or the user's own."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from design import CHAINS, DETAILS, Settings, Size
from forgetting import make_encoder
from hive_mega.config import Request
from hive_mega.demo.chains import Scene
from hive_mega.demo.conversations import Draw, write_scenes

HELD_OUT_SCENES = 300  # In each file.
SHARE_LIKE_EXAM = 0.25
MOST_SCENES = 100_000  # Of each kind; longer runs see them again.


class Task(NamedTuple):
    name: str
    captions: list[Path]
    questions: list[Path]
    held_out: list[Path]
    decisive: list[Path]  # The held-out files that the verdicts rest on.
    settings: Settings
    images: Path | None = None
    encoder: Path | None = None  # It stays frozen.


def drawn_tasks(size: Size, settings: Settings, folder: Path, scale: float) -> list[Task]:
    chains, settings = size.chains, size.scene_settings | settings

    def task(name: str, question: Draw, exams: dict[str, Draw], own: Settings, **more: Any) -> Task:
        def write(draft: Path) -> None:
            for kind, draw, steps in zip(
                kinds, (chains.caption, question), size.steps[name][1:], strict=True
            ):
                write_scenes(draft / kind, min(steps * size.batch, MOST_SCENES), draw)
            for exam, draw in exams.items():
                write_scenes(draft / "held-out" / exam, max(2, round(min(scale, 1) * HELD_OUT_SCENES)), draw)

        kinds, scenes = ("captions.json", "questions.json"), folder / name / "scenes"
        _make_once(scenes, write)
        held_out = [scenes / "held-out" / exam for exam in exams]
        return Task(
            name, [scenes / kinds[0]], [scenes / kinds[1]], held_out, held_out[-1:], settings | own, **more
        )

    def following(chance: Random) -> Scene:
        """Some ask for one chain of a whole scene, or a model would fail the exam for its form."""
        if chance.random() < SHARE_LIKE_EXAM:
            return chains.exam(chance.randrange(1, max(chains.tested)), chance)
        return chains.question(chance)

    vision = Request.parse(size.recipe, 1, settings=settings).config().model.vision
    encoder = folder / DETAILS / "encoder"
    _make_once(encoder, partial(make_encoder, like=vision, chains=chains, scale=min(scale, 1)))
    hops = {f"{count}-hop.json": partial(chains.exam, count) for count in range(1, max(chains.tested))}
    return [
        task(CHAINS, following, {**hops}, size.chain_settings),
        task(DETAILS, chains.detail, {"one-dot.json": partial(chains.detail, most=1)}, {}, encoder=encoder),
    ]


def _make_once(folder: Path, make: Callable[[Path], None]) -> None:
    if not folder.exists():
        print(f"making {folder}", flush=True)
        make(draft := folder.with_suffix(".unfinished"))
        draft.rename(folder)
