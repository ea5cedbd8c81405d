"""A conversation in a terminal."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from hive_mega.data.encoding.records import (
    ASSISTANT,
    PLACEHOLDER,
    SYSTEM,
    USER,
    Message,
    put_placeholders_first,
)
from hive_mega.errors import UserError
from hive_mega.generate.decoding import Decoding
from hive_mega.generate.generator import Generator

HELP = "/image FILE shows it with your next message, /depth N sets the depth, /new starts anew, /quit ends"


@dataclass
class Chat:
    generator: Generator
    decoding: Decoding
    system: str | None = None
    shows_depth: bool = False
    _waiting: list[str] = field(default_factory=list)  # Images that no message has shown yet.
    _turns: list[Message] = field(default_factory=list)
    _images: list[str] = field(default_factory=list)

    def say(self, text: str, images: Sequence[str]) -> None:
        """Prints the answer as it grows. A message that is refused or interrupted leaves no trace."""
        turns = self._turns + put_placeholders_first(
            [Message(USER, text)], len(images) - text.count(PLACEHOLDER)
        )
        system = [Message(SYSTEM, self.system)] if self.system else []
        prompt, shown = self.generator.encode(system + turns, [*self._images, *images]), ""
        for answer in self.generator.growing(prompt, self.decoding):
            print(answer.text[len(shown) :], end="", flush=True)
            shown = answer.text
        print()
        if self.shows_depth:
            drafts = f"; {answer.accepted} of {answer.drafts} drafts held" * bool(answer.drafts)
            print(
                f"[{answer.depths[0]} iterations for the prompt, {fmean(answer.depths):.1f} a token{drafts}]"
            )
        self._turns, self._images = [*turns, Message(ASSISTANT, shown)], [*self._images, *images]

    def attach(self, image: str) -> None:
        self.generator.encode("?", [image])  # A bad file is refused now, or no message would get past it.
        self._waiting.append(image)

    def listen(self) -> None:
        """Until /quit or the input's end. Ctrl-C stops an answer."""
        if is_typed := sys.stdin.isatty():
            import readline  # noqa: F401 (gives `input` editing and a history)

            print(HELP)
        while True:
            try:
                if (line := input("> " * is_typed).strip()) == "/quit":
                    return
                self._take(line)
            except EOFError:
                return
            except UserError as error:
                print(f"error: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                if not is_typed:
                    raise
                print()

    def _take(self, line: str) -> None:
        match line.split(maxsplit=1):
            case []:
                pass
            case ["/image", name]:
                self.attach(name.strip("'\"").replace("\\ ", " "))  # As a terminal pastes a file.
            case ["/depth", depth]:
                self.decoding = self.decoding.changed(depth=depth)
            case ["/new"]:
                self._turns, self._images, self._waiting = [], [], []
            case [word, *_] if word.startswith("/") and word[1:].isalpha():
                raise UserError(HELP)
            case _:
                self.say(line, self._waiting)
                self._waiting = []
