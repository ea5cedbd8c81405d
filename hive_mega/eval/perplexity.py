"""Perplexity on plain text."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from more_itertools import chunked

from hive_mega.data.encoding.chat import ChatTemplate
from hive_mega.data.encoding.faults import BadRecord
from hive_mega.data.encoding.records import Document
from hive_mega.data.encoding.sample import Sample, StoredSample
from hive_mega.eval.questions import Skipped, check_skips
from hive_mega.eval.ranks import gather_all, own_share
from hive_mega.eval.results import PERPLEXITY, Result, make_result
from hive_mega.eval.summary import summarised
from hive_mega.generate.batching import WINDOW
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.engine import Likelihood
from hive_mega.generate.generator import Generator


@dataclass
class Perplexity:
    """A document is split as in preprocessing, at the model's context."""

    name: str
    passages: Sequence[tuple[str, Document]]
    unread: Sequence[Skipped] = ()
    max_skipped: float | None = None

    def __post_init__(self) -> None:
        check_skips(self.max_skipped, len(self.passages), self.unread)

    def evaluate(self, generator: Generator, sweep: Sequence[Decoding]) -> Iterator[Result]:
        """Under a launcher every rank calls this, and scores its share."""
        parts, skipped = self._encode(generator)
        for decoding in sweep:
            own: list[Likelihood] = []
            for window in chunked(own_share([sample for _, sample in parts]), WINDOW):
                own += generator.engine.likelihoods(window, decoding)
            found = gather_all(own)
            # The parts of a long text are far enough apart to count as units of their own.
            answers = [
                {"place": place, "unit": unit, "score": each.mean_loss, "tokens": each.tokens}
                for unit, ((place, _), each) in enumerate(zip(parts, found, strict=True))
            ]
            result = make_result(self.name, PERPLEXITY, None, decoding, [[each.depth] for each in found])
            yield (
                result
                | summarised(PERPLEXITY, answers)
                | {
                    "questions": len(self.passages) + len(self.unread) - len(skipped),
                    "skipped": [row._asdict() for row in skipped],
                }
            )

    def _encode(self, generator: Generator) -> tuple[list[tuple[str, Sample]], list[Skipped]]:
        template, encoding = ChatTemplate(generator.tokenizer), generator.encoding
        samples, skipped = [], [*self.unread]
        for place, document in self.passages:
            try:
                parts = template.encode_document(document, encoding.max_tokens)
                samples += [(place, StoredSample(part, [], []).with_tiles(encoding)) for part in parts]
            except BadRecord as fault:
                skipped.append(Skipped(place, str(fault)))
        check_skips(self.max_skipped, len(self.passages) + len(self.unread) - len(skipped), skipped)
        return samples, skipped
