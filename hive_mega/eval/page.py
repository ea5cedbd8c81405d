"""One HTML file of the answers beside their images. It loads nothing and runs no script."""

import base64
import io
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from statistics import fmean

from jinja2 import Environment

from hive_mega.data.encoding.images import decode_image, read_image
from hive_mega.eval.questions import Question
from hive_mega.eval.results import Result, depth_label, is_loss, score_texts

MOST_QUESTIONS = 1000
THUMBNAIL = (384, 384)
TEMPLATE = Path(__file__).with_suffix(".html")


def render_page(model: str, questions: Sequence[Question], results: Sequence[Result]) -> str:
    """`results` are of `questions`. The worst answered come first."""
    answered = [each for each in results if not is_loss(each["metric"])]
    sign, deciding = (1, answered) if answered else (-1, results)
    order = sorted(
        range(len(questions)),
        key=lambda index: sign * fmean(each["answers"][index]["score"] for each in deciding),
    )
    return (
        Environment(autoescape=True, trim_blocks=True, keep_trailing_newline=True)
        .from_string(TEMPLATE.read_text(encoding="utf-8"))
        .render(
            model=model,
            questions=questions,
            order=order[:MOST_QUESTIONS],
            results=results,
            thumbnail=cache(_thumbnail),
            depth_label=depth_label,
            score_texts=score_texts,
        )
    )


def _thumbnail(source: Path | bytes) -> str:
    image, file = decode_image(read_image(source)), io.BytesIO()
    image.thumbnail(THUMBNAIL)
    image.save(file, "WEBP", quality=80)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
