"""Answers a file of prompts into a file of JSON lines, from which the same call goes on."""

import fcntl
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, Any, NamedTuple

import xxhash
from more_itertools import chunked
from tqdm import tqdm

from hive_mega.data.encoding.prompts import check_sight
from hive_mega.data.encoding.sample import stored_prompt
from hive_mega.errors import UserError
from hive_mega.eval.questions import Question, Skipped, check_skips
from hive_mega.eval.ranks import gather_all, join_ranks, own_share
from hive_mega.files import write_atomically
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.generator import Generator

log = logging.getLogger(__name__)

BETWEEN_WRITES = 64  # Prompts for each rank.
OPENING = b'{"digest": "'

Line = dict[str, Any]


class _Checked(NamedTuple):
    digest: str  # Of all that decides its answer. For a prompt that is skipped, of the settings alone.
    fault: str | None = None


def answer_into(
    path: Path,
    prompts: Sequence[Question | Skipped],
    generator: Generator,
    decoding: Decoding,
    max_skipped: float | None,
) -> None:
    """One line for each prompt, in order. Under a launcher every rank calls this."""
    rank, ranks = join_ranks()
    settings = _digest(generator.identity, decoding.model_dump(exclude={"wavefront"}))
    checks = gather_all([_check(prompt, generator, settings) for prompt in own_share(prompts)])
    skipped = [Skipped(each.place, fault) for each, (_, fault) in zip(prompts, checks, strict=True) if fault]
    check_skips(max_skipped, len(prompts) - len(skipped), skipped)

    def answered(indices: Sequence[int]) -> list[Line]:
        return gather_all(
            _lines({i: (prompts[i], checks[i]) for i in own_share(indices)}, generator, decoding)
        )

    with nullcontext() if rank else _claimed(path) as file:
        lines = gather_all(_keep_whole_lines(file, path, checks, settings) if file else [])
        if done := len(lines):
            log.info("%s has %d of the %d already", path, done, len(prompts))
        mended = [index for index, line in enumerate(lines) if line["digest"] != checks[index].digest]
        with tqdm(total=len(prompts), initial=done, leave=False, disable=rank > 0 or None) as bar:
            for window in chunked(range(done, len(prompts)), BETWEEN_WRITES * ranks):
                lines += (new := answered(window))
                if file:
                    file.write(_as_text(new).encode())
                    file.flush()
                bar.update(len(window))
        for window in chunked(mended, BETWEEN_WRITES * ranks):
            for index, line in zip(window, answered(window), strict=True):
                lines[index] = line
        if file and mended:
            write_atomically(path, _as_text(lines))
    cut = sum(line.get("ended_by") == "length" for line in lines)
    log.info(
        "%s has %d answers%s", path, len(lines) - len(skipped), f", {cut} cut at their limit" * bool(cut)
    )
    if skipped and not rank:
        log.warning("skipped %d, the first at %s: %s", len(skipped), *skipped[0])


def _check(prompt: Question | Skipped, generator: Generator, settings: str) -> _Checked:
    if isinstance(prompt, Skipped):
        return _Checked(settings, prompt.reason)
    try:
        check_sight(prompt.images, generator.encoding)
        stored = stored_prompt(prompt.messages, prompt.images, generator.tokenizer, generator.encoding)
    except UserError as error:
        return _Checked(settings, str(error))
    images = [*map(xxhash.xxh3_64_hexdigest, stored.images)]
    return _Checked(_digest(settings, prompt.messages, prompt.fields, images))


def _digest(*parts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(parts).encode())


def _lines(
    prompts: dict[int, tuple[Question | Skipped, _Checked]], generator: Generator, decoding: Decoding
) -> list[Line]:
    lines, samples = dict[int, Line](), {}
    for index, (prompt, (digest, fault)) in prompts.items():
        lines[index] = {"digest": digest, "place": prompt.place}
        if isinstance(prompt, Question):
            lines[index] |= {**prompt.fields, "question": prompt.text}
            if not fault:
                samples[index] = generator.encode(prompt.messages, prompt.images)
        lines[index] |= {"skipped": fault} if fault else {}
    for index, answer in zip(samples, generator.answer_all(samples.values(), decoding, samples), strict=True):
        lines[index] |= {"answer": answer.text, "ended_by": answer.ended_by, "tokens": len(answer.tokens)}
    return [*lines.values()]


def _as_text(lines: Sequence[Line]) -> str:
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)


@contextmanager
def _claimed(path: Path) -> Iterator[IO[bytes]]:
    with path.open("a+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another command is writing to {path}") from None
        yield file


def _keep_whole_lines(file: IO[bytes], path: Path, checks: Sequence[_Checked], settings: str) -> list[Line]:
    """A kill may have cut the last one."""
    file.seek(0)
    lines, size = list[Line](), 0
    for text in file:
        digests = (checks[len(lines)].digest, settings) if len(lines) < len(checks) else ()
        starts = [OPENING + digest.encode() for digest in digests]
        if not text.endswith(b"\n") and any(each.startswith(text[: len(each)]) for each in starts):
            break
        if not text.startswith(tuple(starts)):
            raise UserError(
                f"line {len(lines) + 1} of {path} is not of this model, this prompt and these settings; "
                "choose another --output"
            )
        try:
            lines.append(json.loads(text))
        except ValueError:
            raise UserError(f"line {len(lines) + 1} of {path} is damaged; cut the file before it") from None
        size += len(text)
    file.truncate(size)
    return lines
