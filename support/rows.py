"""A row, the notes on what became of a source's rows, and when two rows are one problem. No torch."""

import re
from collections import Counter
from typing import NamedTuple

OPTION = re.compile(r"(?m)^ *\(?([A-J])[).:] *(\S.*)$")  # on a line of its own, after its letter
Turn = dict[str, str]  # a role and its content


class Row(NamedTuple):
    id: str  # source:line
    problem: str  # the user's last turn
    answer: str
    solution: str  # the demonstration, or "" if there is none
    type: str  # one of the paper's categories, or ""
    history: list[Turn] = []  # the turns before the problem, the row's own system turn among them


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


def all_text(row: Row) -> str:
    return "\n".join([*(turn["content"] for turn in row.history), row.problem])


def question(row: Row) -> str:
    """All that the model is asked, but for letter case, spacing and the order of the options."""
    text = all_text(row)
    options = sorted(option.casefold().split() for _, option in OPTION.findall(text))
    return " ".join(re.findall(r"\w+|\S", f"{OPTION.sub('', text).casefold()} {options}"))


def question_and_answer(row: Row) -> tuple[str, str]:
    """Rows that share these are one problem. An option counts by its text, not by its letter."""
    return question(row), dict(OPTION.findall(row.problem)).get(row.answer, row.answer)
