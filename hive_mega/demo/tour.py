"""Takes drawn scenes through the public commands, showing each."""

import json
from pathlib import Path

from hive_mega.demo.conversations import write_scenes
from hive_mega.demo.folder import claim_folder
from hive_mega.demo.scenes import best_blind_accuracy, caption, question
from hive_mega.demo.shell import hive_mega

STEPS = {1: 40, 2: 300, 3: 900}
DEPTH = "4"
MARKER = "made-by-hive-mega-demo"


def run_tour(folder: Path, scale: float) -> None:
    """Running it again resumes. `scale` multiplies the scenes and the steps."""
    claim_folder(folder, MARKER, "" if scale == 1 else f"--scale {scale}")

    def scaled(count: int) -> int:
        return max(2, round(scale * count))

    captions, questions, held_out = (
        folder / "scenes" / f"{name}.json" for name in ("captions", "questions", "held-out")
    )
    write_scenes(captions, scaled(2000), caption)
    write_scenes(questions, scaled(6000), question)
    exam = write_scenes(held_out, scaled(500), question)

    # The mixed set comes first, since its tokenizer must know both kinds of text.
    mixed, described, asked = (folder / "data" / name for name in ("mixed", "captions", "questions"))
    _preprocess(2, mixed, "--input", captions, questions)
    _preprocess(1, described, "--input", captions, "--tokenizer", mixed)
    _preprocess(3, asked, "--input", questions, "--tokenizer", mixed)
    start: list[str] = []
    for stage, data in enumerate((described, mixed, asked), 1):
        run = folder / f"stage{stage}"
        settings = [f"data.train={data}", f"run.dir={run}", *start, f"train.steps={scaled(STEPS[stage])}"]
        hive_mega("train", "--recipe", "tiny", "--stage", stage, *settings)
        start = [f"model.init={run}"]

    report = folder / "held-out-answers.json"
    report.unlink(missing_ok=True)
    hive_mega("eval", run, "--input", held_out, "--depths", DEPTH, "--json", report)
    image, (prompt, answer) = held_out.with_suffix("") / "0.png", exam[0]
    hive_mega("generate", run, "--image", image, "--prompt", prompt, "--depth", DEPTH)
    accuracy, blind = json.loads(report.read_bytes())["results"][0]["accuracy"], best_blind_accuracy(exam)
    print(f"(the scene's answer is: {answer})\n")
    print(f"Held-out questions: {accuracy:.1%} right. The best guess without the image gets {blind:.1%}.")


def _preprocess(stage: int, output: Path, *arguments: object) -> None:
    if not output.exists():
        hive_mega("preprocess", "--recipe", "tiny", "--stage", stage, "--output", output, *arguments)
