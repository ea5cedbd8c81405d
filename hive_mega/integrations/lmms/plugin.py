"""HIVE as an lmms-eval model."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import count, groupby
from typing import Any

from lmms_eval.api.instance import GenerationResult, Instance
from lmms_eval.api.model import lmms

from hive_mega.config import Precision
from hive_mega.data.encoding.sample import Sample
from hive_mega.errors import UserError
from hive_mega.eval.ranks import in_windows, join_ranks
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.generator import Generator


class Hive(lmms):
    """`settings` are `Decoding`'s. Batches fit the memory, up to a `batch_size` above 1."""

    def __init__(
        self,
        pretrained: str | Generator,
        precision: Precision | None = None,
        device: str | None = None,
        compiled: bool = False,
        max_tiles: int | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **settings: Any,
    ) -> None:
        super().__init__()
        self.decoding = Decoding.checked(**settings)
        if str(batch_size).isdigit() and int(str(batch_size)) > 1:  # lmms-eval passes 1 unasked.
            max_batch_size = max_batch_size or int(str(batch_size))
        self._rank, self._world_size = join_ranks()
        if not isinstance(pretrained, Generator):
            pretrained = Generator.from_pretrained(
                str(pretrained),
                precision=precision,
                device=device,
                compiled=compiled,
                max_tiles=max_tiles,
                batch_size=max_batch_size,
            )
        self.generator, self.device = pretrained, pretrained.engine.device
        # The iterations behind each token, by task, document and request. Ranks are padded with repeats.
        self.depths: dict[tuple[str, int, int], list[int]] = {}

    def generate_until(self, requests: list[Instance]) -> list[str]:
        texts, repeats = [], defaultdict[tuple[str, int], Iterator[int]](count)

        def index(request: Instance) -> int:
            """The same on any number of ranks, and another for each repeat of a document."""
            document, task, _ = request.args[-3:]
            return next(repeats[task, document]) * 2**32 + document

        for window in in_windows(requests, sys.__stderr__):
            for options, group in groupby(window, key=lambda request: request.args[1]):
                alike = list(group)
                prompts, decoding = map(self._encode, alike), self._decoding(options)
                answers = self.generator.answer_all(prompts, decoding, map(index, alike))
                for request, answer in zip(alike, answers, strict=True):
                    self._note(request, answer.depths)
                    texts.append(answer.text)
        return texts

    def loglikelihood(self, requests: list[Instance]) -> list[Any]:
        """Each reply's loss, since lmms-eval takes the least, and whether it is the greedy reply."""
        results = []
        for window in in_windows(requests, sys.__stderr__):
            samples = [self._encode(request, self._reply(request)) for request in window]
            likelihoods = self.generator.engine.likelihoods(samples, self.decoding)
            for request, found in zip(window, likelihoods, strict=True):
                self._note(request, [found.depth])
                # lmms-eval 0.7.3 turns a bare pair into its printed form, and then fails to score it.
                results.append(GenerationResult((-found.log_probability, found.is_greedy)))
        return results

    def generate_until_multi_round(self, requests: list[Instance]) -> list[list[str]]:
        return [
            self._rounds(request) for window in in_windows(requests, sys.__stderr__) for request in window
        ]

    def _rounds(self, request: Instance) -> list[str]:
        """The task makes each later round's prompt and images from the answers so far."""
        text, options, find_images, next_round, *_ = request.args
        document = self._document(request)
        images, notes = find_images(document), None
        answers: Sequence[str] = []
        for number in count(1):
            [answer] = self.generator.answer_all(
                [self.generator.encode(text, images or ())], self._decoding(options), [request.args[-3]]
            )
            self._note(request, answer.depths)
            images, text, is_over, answers, notes = next_round(
                document, previous_output=[*answers, answer.text], round_idx=number, previous_round_info=notes
            )
            if is_over:
                break
        return list(answers)

    def _decoding(self, options: Mapping[str, Any]) -> Decoding:
        if options.get("num_beams", 1) > 1:
            raise UserError("the task asks for beam search, which hive-mega does not have")
        until = options.get("until") or ()
        settings = {
            key: options[key]
            for key in ("max_new_tokens", "temperature", "top_k", "top_p")
            if options.get(key)
        }
        if not options.get("do_sample", True):
            settings["temperature"] = 0
        return self.decoding.changed(**settings, stop=[until] if isinstance(until, str) else until)

    def _encode(self, request: Instance, reply: str | None = None) -> Sample:
        text, _, find_images, document, task, _ = request.args
        try:
            return self.generator.encode(text, find_images(self._document(request)) or (), reply)
        except UserError as error:
            raise UserError(f"{task}, document {document}: {error}") from None

    def _reply(self, request: Instance) -> str:
        reply = request.args[1]
        return str(reply(self._document(request)) if callable(reply) else reply)

    def _document(self, request: Instance) -> dict[str, Any]:
        document, task, split = request.args[-3:]
        return self.task_dict[task][split][document]

    def _note(self, request: Instance, depths: list[int]) -> None:
        document, task, _ = request.args[-3:]
        self.depths[task, document, request.idx] = depths
