"""A conversation's turns, however they are spelled."""

import ast
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from more_itertools import always_iterable

from hive_mega.data.encoding.faults import BadRecord, Reason
from hive_mega.data.encoding.records import (
    ASSISTANT,
    PLACEHOLDER,
    SYSTEM,
    USER,
    Message,
    as_text,
    make_message,
)
from hive_mega.data.reading.fields import Fields, as_switch, is_absent, unsupported

# All of a row's are joined, in this order. Of its answers, the first counts.
JOINED_QUESTIONS = ("instruction", "prompt", "question", "query", "problem", "inputs", "input")
QUESTIONS = (*JOINED_QUESTIONS, "user", "human")
ANSWERS = ("output", "response", "completion", "answer", "assistant", "solution", "targets", "target")
SYSTEMS = ("system_prompt", "system", "system_message")
# What a turn's flag says when the turn is to be learned.
LOSS_FLAGS = {
    **dict.fromkeys(("loss", "weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), True),
    **dict.fromkeys(("train", "training", "trainable", "output_with_loss"), True),
    "masked": False,
}
TOOL_ROLES = ("tool", "function", "function_call", "tool_call", "tool_response", "observation", "ipython")
PLAIN_TURNS = {frozenset(keys): keys for keys in (("from", "value"), ("role", "content"))}
XTUNER_PLACEHOLDER = "<IMG_CONTEXT>"


@dataclass
class Conversation:
    """Collects turns, and the images and fields that come with them."""

    ignored: list[str]
    messages: list[Message] = field(default_factory=list)
    muted: set[int] = field(default_factory=set)  # Answers that are only context.
    images: list[Any] = field(default_factory=list)
    indices: list[int] = field(default_factory=list)  # Of the row's images, where its parts give them.
    parts: list[Fields] = field(default_factory=list)  # For the rule on what is left of them.

    def add_turns(self, turns: Any) -> None:
        for turn in _as_list(turns):
            if isinstance(turn, list) and len(turn) == 2:
                self._say(USER, turn[0])
                self._say(ASSISTANT, turn[1])
            elif isinstance(turn, dict) and (keys := PLAIN_TURNS.get(frozenset(turn))):
                role, content = map(turn.get, keys)  # Nearly all are so, and leave no field to account for.
                self._say(role, None if is_absent(content) else content)
            elif isinstance(turn, dict):
                self._add_turn(self._fields(turn))
            else:
                raise BadRecord(Reason.MALFORMED, f"a turn is a {type(turn).__name__}, with no role")

    def add_exchange(self, questions: list[Any], answers: list[Any]) -> None:
        """Each from one field or several. Two lists of texts side by side are so many exchanges."""
        if not questions:
            raise BadRecord(Reason.NO_QUESTION)
        questions, answers = ([_turns_in(each) or each for each in side] for side in (questions, answers))
        sides = [*questions, *answers]
        if len(sides) == 2 and all(map(is_texts, sides)) and len(sides[0]) == len(sides[1]):
            return self.add_turns([*map(list, zip(*sides, strict=True))])
        if all(not isinstance(each, list | dict) or is_texts(each) for each in questions):
            texts = ("\n".join(map(as_text, _as_parts(each))) for each in questions)
            self._say(USER, "\n".join(dict.fromkeys(filter(None, texts))))
        else:  # Whole turns. As in TRL, only the answer that follows them is learned.
            first = len(self.messages)
            for each in questions:
                self._add(USER, each)
            self.muted |= {*range(first, len(self.messages))}
            if len(answers) == 1 and _turns_in(answers[0]) and _turns_in(questions[0]):
                asked, answered = _as_parts(questions[0]), _as_parts(answers[0])
                answers = [answered[len(asked) :] or None] if answered[: len(asked)] == asked else answers
        return self.add_answer(answers)

    def add_answer(self, answers: list[Any]) -> None:
        if len(answers) != 1:
            self._say(ASSISTANT, "\n".join(map(as_text, answers)))
        elif is_texts(answers[0]) and len({*answers[0]}) > 1:
            raise BadRecord(Reason.MALFORMED, f"it has {len(answers[0])} answers to one question")
        else:
            self._add(ASSISTANT, answers[0][0] if is_texts(answers[0]) else answers[0])

    def _add(self, role: str, content: Any) -> None:
        """Whole turns, or else one turn's content."""
        if turns := _turns_in(content):
            self.add_turns(turns)
        else:
            self._say(role, content)

    def _add_turn(self, turn: Fields) -> None:
        role = turn.take("from", "role")
        if role is None and turn.has(ANSWERS):  # A question and its answer in one.
            if prompt := turn.take(*SYSTEMS):
                self._say(SYSTEM, prompt)
            questions, answers = take_questions(turn), turn.take_first(ANSWERS)
            if not questions and not self.messages and turn.has(["input"]):  # XTuner's plain text.
                self.add_answer(answers)
            else:
                self.add_exchange(questions, answers)
        else:
            if {*turn.names}.isdisjoint(("value", "content", "text")):
                raise BadRecord(Reason.MALFORMED, f"a turn has only {turn.names}, and no 'content'")
            own_images = [image for each in turn.take_all(("images", "image")) for image in as_images(each)]
            self._say(role, turn.take("value", "content", "text"), own_images)
        self._take_loss_flags(turn)

    def _take_loss_flags(self, turn: Fields) -> None:
        for name in turn:
            if name not in LOSS_FLAGS and not (name == "label" and isinstance(turn.peek(name), bool)):
                continue
            switch = as_switch(value := turn.take(name))
            is_learned = switch == LOSS_FLAGS.get(name, True)
            if switch is None or (is_learned and self.messages[-1].role != ASSISTANT):
                raise unsupported(name, f"it is {value} on a turn; only an answer is learned, wholly or not")
            if not is_learned:
                self.muted.add(len(self.messages) - 1)

    def _say(self, role: Any, content: Any, own_images: list[Any] | None = None) -> None:
        if role in TOOL_ROLES:
            raise BadRecord(f"unsupported role '{role}'", "tool calls are not trained")
        if own_images or isinstance(content, list):
            self.images += own_images or ()
            parts = [None] * len(own_images or ()) + [self._part(part) for part in _as_parts(content)]
            # Where the text has placeholders of its own, the image parts only supply the files.
            texts = [part.replace(XTUNER_PLACEHOLDER, PLACEHOLDER) for part in parts if part is not None]
            if not any(PLACEHOLDER in text for text in texts):
                texts = [PLACEHOLDER if part is None else part for part in parts]
            content = "\n".join(texts)
        self.messages.append(make_message(ASSISTANT if role == "pretrain" else role, content))

    def _part(self, part: Any) -> str | None:
        """A text part's text, or None for an image."""
        if not isinstance(part, dict):
            return as_text(part)
        fields = self._fields(part)
        kind = fields.take("type") or next((name for name in fields if name in ("text", "image")), None)
        fields.take("detail")
        if kind in ("text", "input_text", "output_text"):
            return as_text(fields.take("text", "value", "content"))
        if kind not in ("image", "image_url", "input_image"):
            raise BadRecord(f"unsupported part '{str(kind)[:40]}'", "only text and images are trained")
        if isinstance(index := fields.take("index"), int):
            self.indices.append(index)
        image = fields.take("image", "image_url", "url", "path", "value", "base64", "content")
        self.images += as_images(image)
        return None

    def _fields(self, mapping: Mapping[Any, Any]) -> Fields:
        self.parts.append(Fields(mapping, self.ignored))
        return self.parts[-1]


def take_questions(fields: Fields) -> list[Any]:
    return fields.take_all(JOINED_QUESTIONS) or fields.take_first(QUESTIONS)


def as_images(value: Any) -> list[Any]:
    images = always_iterable(parsed_cell(value), (str, bytes, dict))
    return [image for image in images if image and (not isinstance(image, dict) or any(image.values()))]


def _as_list(turns: Any) -> list[Any]:
    turns = parsed_cell(turns)
    if isinstance(turns, dict):
        if not all(isinstance(column, list) for column in turns.values()):
            return [turns]
        if len({len(column) for column in turns.values()}) == 1:  # As `datasets` stores a Sequence of dicts.
            return [dict(zip(turns, values, strict=True)) for values in zip(*turns.values(), strict=True)]
    if not isinstance(turns, list):
        raise BadRecord(Reason.MALFORMED, "the conversation is not a list of turns")
    return turns


def _as_parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content] * (content is not None)


def parsed_cell(cell: Any) -> Any:
    """A table without lists holds them as JSON, or as Python prints them."""
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) and cell.startswith("[") else ():
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return cell


def _turns_in(value: Any) -> Any:
    """The value, if it is one turn or a list of them."""
    value = parsed_cell(value) if isinstance(value, str) and value.startswith("[{") else value
    first = value[0] if isinstance(value, list) and value else value
    has_role = isinstance(first, dict) and not first.keys().isdisjoint(("role", "from"))
    return value if has_role and not first.keys().isdisjoint(("content", "value", "text")) else None


def is_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and not any(isinstance(one, list | dict) for one in value)
