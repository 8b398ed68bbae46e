"""Rows: what one holds, files of them, the notes on a source's, and when two are one problem. No torch."""

import json
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from support.console import say
from support.files import Json, cache_folder, digest, locked, read_sealed, replacing, write_sealed

OPTION = re.compile(r"(?m)^ *\(?([A-J])[).:] *(\S.*)$")  # on a line of its own, after its letter
OTHER_FORMS = re.compile(r'####(?:(?=["\'`]| ?[<\[{])|(?<=after ####))|<answer>|Answer:(?= ?[$<\[])')
Turn = dict[str, str]  # a role and its content


class Row(NamedTuple):
    id: str  # source:line
    problem: str  # the user's last turn
    answer: str
    solution: str  # the demonstration, or "" if there is none
    type: str  # one of the paper's categories, or ""
    history: list[Turn] = []  # the turns before the problem, the row's own system turn among them
    extra: Json = {}  # for a user's own verifier: the other columns, as the source names and types them


class Notes(Counter[str]):
    """A count for each remark, and where to find its first row."""

    def __init__(self) -> None:
        self.first: dict[str, str] = {}
        self.read: list[str] = []  # which files and columns were used, and which were not

    def add(self, remark: str, row: Row) -> None:
        self[remark] += 1
        self.first.setdefault(remark, f" (see {row.id})")

    def __str__(self) -> str:
        counts = [f"{self[remark]:,} {remark}{self.first.get(remark, '')}" for remark in sorted(self)[::-1]]
        return "; ".join(counts + self.read)


class RowFile:
    """Prepared rows, left on disk and read by their number."""

    def __init__(self, path: Path) -> None:
        self.file = open(path, "rb")  # noqa: SIM115
        self.offsets = np.cumsum([0, *map(len, self.file)])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, i: int) -> Row:
        return Row(*json.loads(self.line(i)))

    def line(self, i: int) -> str:
        return os.pread(self.file.fileno(), self.offsets[i + 1] - self.offsets[i], self.offsets[i]).decode()


def cached_rows(key: str, prepare: Callable[[Notes], Iterable[Row]]) -> Path:
    """A file in the cache, with its notes and its hash beside it. One process makes it while the others wait."""
    path = cache_folder() / f"{key}.jsonl"
    with locked(path.with_suffix(".lock")):
        if about := read_sealed(path.with_suffix(".json")):
            if about["hash"] == digest([path]):
                return path
            say(f"{path} is damaged, so its rows are prepared again.")
        notes = Notes()
        with replacing(path) as file:
            file.writelines(json.dumps(row) + "\n" for row in prepare(notes))
        write_sealed(path.with_suffix(".json"), {"hash": digest([path]), "notes": str(notes)})
    return path


def all_text(row: Row) -> str:
    return "\n".join([*(turn["content"] for turn in row.history), row.problem])


def question(row: Row) -> str:
    """All that the model is asked, but for letter case, spacing and the order of the options."""
    text = unicodedata.normalize("NFC", all_text(row))
    options = sorted(option.casefold().split() for _, option in OPTION.findall(text))
    return " ".join(re.findall(r"\w+|\S", f"{OPTION.sub('', text).casefold()} {options}"))


def question_and_answer(row: Row) -> tuple[str, str]:
    """Rows that share these are one problem. An option counts by its text, not by its letter."""
    return question(row), dict(OPTION.findall(row.problem)).get(row.answer, row.answer) + json.dumps(row.extra)


def other_form(row: Row) -> str:
    """How the prompt asks for its answer to be given, if that is not in a box."""
    asked = all_text(row)
    found = OTHER_FORMS.search(asked) if "boxed" not in asked else None
    return f"with {found[0]}" if found else ""
