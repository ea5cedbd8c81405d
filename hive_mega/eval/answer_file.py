"""Answers a file of prompts into a file of JSON lines, from which the same call goes on."""

import fcntl
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any

import xxhash
from more_itertools import chunked
from tqdm import tqdm

from hive_mega.errors import UserError
from hive_mega.eval.questions import Question, Skipped
from hive_mega.eval.ranks import gather_all, join_ranks, own_share
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.generator import Generator

log = logging.getLogger(__name__)

BETWEEN_WRITES = 64  # Prompts for each rank.
OPENING = b'{"place": '

Prompt = Question | Skipped


def answer_into(path: Path, prompts: Sequence[Prompt], generator: Generator, decoding: Decoding) -> None:
    """One line for each prompt, in order. Under a launcher every rank calls this."""
    rank, ranks = join_ranks()
    settings = [generator.identity, decoding.model_dump(exclude={"wavefront"})]
    keys = [_key(prompt, settings) for prompt in prompts]
    with nullcontext() if rank else _claimed(path) as file:
        [done] = gather_all([_keep_whole_lines(file, path, keys)] if file else [])
        if done:
            log.info("%s has %d of the %d already", path, done, len(prompts))
        with tqdm(
            total=len(prompts), initial=done, unit="prompt", leave=False, disable=rank > 0 or None
        ) as bar:
            for window in chunked(range(done, len(prompts)), BETWEEN_WRITES * ranks):
                own = {index: prompts[index] for index in own_share(window)}
                for index, line in zip(window, gather_all(_lines(own, generator, decoding)), strict=True):
                    if file:
                        file.write(
                            json.dumps(line | {"digest": keys[index]}, ensure_ascii=False).encode() + b"\n"
                        )
                        file.flush()
                bar.update(len(window))
        if file:
            _report(file, path)


def _lines(prompts: dict[int, Prompt], generator: Generator, decoding: Decoding) -> list[dict[str, Any]]:
    lines, samples = {}, {}
    for index, prompt in prompts.items():
        lines[index] = line = dict[str, Any](place=prompt.place)
        if isinstance(prompt, Skipped):
            line["skipped"] = prompt.reason
            continue
        line |= {**prompt.fields, "question": prompt.text}
        try:
            samples[index] = generator.encode(prompt.messages, prompt.images)
        except UserError as error:
            line["skipped"] = str(error)
    for index, answer in zip(samples, generator.answer_all(samples.values(), decoding, samples), strict=True):
        lines[index] |= {"answer": answer.text, "ended_by": answer.ended_by, "tokens": len(answer.tokens)}
    return [*lines.values()]


def _key(prompt: Prompt, settings: Any) -> str:
    """Of all that decides its line. Paths count by their names, so the files may move."""
    asked = []
    if isinstance(prompt, Question):
        images = [
            each.name if isinstance(each, Path) else xxhash.xxh3_64_hexdigest(each) for each in prompt.images
        ]
        asked = [prompt.messages, images]
    return xxhash.xxh3_64_hexdigest(json.dumps([settings, asked]).encode())


@contextmanager
def _claimed(path: Path) -> Iterator[IO[bytes]]:
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another command is writing to {path}") from None
        yield file


def _keep_whole_lines(file: IO[bytes], path: Path, keys: Sequence[str]) -> int:
    """Returns their number. A kill may have cut the last one."""
    file.seek(0)
    done = size = 0
    for line in file:
        if not line.endswith(b"\n") and OPENING.startswith(line[: len(OPENING)]):
            break
        if done == len(keys) or not line.rstrip().endswith(f'"digest": "{keys[done]}"}}'.encode()):
            raise UserError(
                f"line {done + 1} of {path} is not of this model, this prompt and these settings; "
                "choose another --output"
            )
        done, size = done + 1, size + len(line)
    file.truncate(size)
    return done


def _report(file: IO[bytes], path: Path) -> None:
    file.seek(0)
    lines = [*map(json.loads, file)]
    skipped = [line for line in lines if "skipped" in line]
    cut = sum(line.get("ended_by") == "length" for line in lines)
    log.info(
        "%s has %d answers%s", path, len(lines) - len(skipped), f", {cut} cut at their limit" * bool(cut)
    )
    if skipped:
        log.warning(
            "skipped %d, the first at %s: %s", len(skipped), skipped[0]["place"], skipped[0]["skipped"]
        )
