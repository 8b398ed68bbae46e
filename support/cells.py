"""A record's values as text and as conversations, found by name or by path. No torch."""

import json
import re
from contextlib import suppress
from decimal import Decimal
from itertools import groupby

from support.files import Json
from support.formats import Number
from support.rows import Turn

MAX_TEXT = 2_000_000  # characters in a problem, a solution or a response: about half a million tokens
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "developer": "system"}
REASONING = ("reasoning_content", "thinking", "reasoning")


class Cells:
    """One record. It adds each name that gave a value to `used`."""

    def __init__(self, record: Json, used: dict[str, None]) -> None:
        self.original = record
        self.record = {name.strip().lower(): value for name, value in record.items()}
        self.used = used

    def peek(self, name: str) -> object:
        """A column, or a path into one, such as reward_model.ground_truth."""
        if name in self.record or "." not in name:
            return self.record.get(name)
        if name.partition(".")[0] not in self.record:
            return None
        value: object = self.record
        for key in name.split("."):
            value = decoded(value)
            inside = dict(enumerate(value)) if isinstance(value, list) else value if isinstance(value, dict) else {}
            value = next((each for field, each in inside.items() if str(field).lower() == key), None)
        return value

    def first(self, *names: str) -> str:
        """The first of these that has a value, or ""."""
        for name in names:
            if (name in self.record or "." in name) and self.peek(name) not in (None, ""):
                return name
        return ""

    def get(self, *names: str) -> object:
        if name := self.first(*names):
            self.used[name] = None
            return decoded(self.peek(name))
        return None


def typed(value: object) -> object:
    """With the type that the source gives it. What JSON has no type for, such as a date, becomes text."""
    match value:
        case Number():
            return json.loads(value)
        case dict():
            return {str(key): typed(each) for key, each in value.items()}
        case list() | tuple():
            return list(map(typed, value))
        case Decimal():
            return float(value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def decoded(value: object) -> object:
    """A list of strings or of objects that was stored as JSON inside a string. [1, 2] is an interval, and stays."""
    if isinstance(value, str) and value.startswith("[") and re.match(r'\[\s*(\{\s*)?"', value):
        with suppress(ValueError):
            return json.loads(value, parse_int=str, parse_float=str)
    return value


def text(value: object, separator: str = "\n") -> str:
    """A value as it was typed. A list, such as a solution's steps or a message's parts, is joined."""
    if value is None:
        return ""
    if isinstance(value, dict):
        if value.get("type") != "text":
            raise ValueError(f"a nested object with the keys {', '.join(value)} stands where text should.")
        return text(value.get("text"))
    if isinstance(value, list):
        value = separator.join(map(text, value))
    string = "" if value != value else str(value)  # pandas writes NaN for an empty cell
    if len(string) > MAX_TEXT:
        raise ValueError(f"a text of {len(string):,} characters is past the limit of {MAX_TEXT:,}.")
    if not string.isascii() and (half := re.search("[\ud800-\udfff]", string)):
        raise ValueError(f"{ascii(half[0])} is half of a character. Remove it.")
    return string.strip()


def with_reasoning(reasoning: str, reply: str) -> str:
    if not reasoning or not reply or "</think>" in reply or reasoning in reply:
        return reply or reasoning
    inside = reasoning.removeprefix("<think>").removesuffix("</think>").strip()
    return f"<think>\n{inside}\n</think>\n\n{reply}"


def conversation(value: object) -> list[Turn]:
    """The turns of a list of messages, in OpenAI's form or ShareGPT's. Anything else has none."""
    if not isinstance(value, list) or not all(
        isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in value
    ):
        return []
    turns = []
    for message in value:
        role = text(message.get("role") or message.get("from")).lower()
        if ROLES.get(role, role) not in ("system", "user", "assistant"):
            raise ValueError(f"the conversation has a {role} turn. Only system, user and assistant turns are read.")
        reasoning = text(next(filter(None, map(message.get, REASONING)), None))
        content = text(message.get("content") or message.get("value"))
        turns.append({"role": ROLES.get(role, role), "content": with_reasoning(reasoning, content)})
    return merged(turns)


def merged(turns: list[Turn]) -> list[Turn]:
    """With the system turns first, and no role twice in a row, as templates want them."""
    turns = sorted((turn for turn in turns if turn["content"]), key=lambda turn: turn["role"] != "system")
    runs = groupby(turns, key=lambda turn: turn["role"])
    return [{"role": role, "content": "\n\n".join(turn["content"] for turn in run)} for role, run in runs]
