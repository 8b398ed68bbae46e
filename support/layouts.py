"""Records to rows: finds the problem, the answer and the solutions among a source's columns. No torch."""

import random
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from support.answers import last_box
from support.console import or_exit
from support.files import Json
from support.sources import records

TYPES = (
    "Algebra", "Geometry", "Number Theory", "Combinatorics", "Primary Math",
    "Calculus", "Logic and Puzzles", "Inequalities", "Other",
)  # fmt: skip
MAX_TEXT = 2_000_000  # characters in a problem, a solution or a response: about half a million tokens
COLUMNS = {  # the names that each column goes by, in order of preference
    "problem": ("problem", "question", "prompt", "messages"),
    "answer": ("answer", "final_answer", "correct answer"),
    "solution": ("generations", "solution", "response", "completion", "messages"),
    "type": ("problem_type", "type"),
}


class Row(NamedTuple):
    id: str  # source:line
    problem: str
    answer: str
    solution: str  # the demonstration, or "" if there is none
    type: str  # one of TYPES, or ""


@dataclass
class Columns:
    """The flags that name a source's columns, shared by sls.py, eval.py and data.py."""

    problem_column: str | None = None  # for a file that does not say problem, question, prompt or messages
    answer_column: str | None = None  # ... answer or final_answer
    solution_column: str | None = None  # ... solution, response or completion
    type_column: str | None = None  # ... problem_type or type

    def names(self, column: str) -> tuple[str, ...]:
        chosen = getattr(self, f"{column}_column")
        return (chosen.strip().lower(),) if chosen else COLUMNS[column]

    def pick(self, column: str, record: Json) -> object:
        return next((record[name] for name in self.names(column) if record.get(name) not in (None, "")), None)

    def label(self, record: Json) -> str:
        """The record's problem type, spelled as in TYPES, or "" if it has none of those."""
        given = text(self.pick("type", record)).lower()
        return next((name for name in TYPES if name.lower() == given), "")


class Notes(Counter[str]):
    """What became of a source's rows: a count for each remark, and where to find its first row."""

    def __init__(self) -> None:
        self.first: dict[str, str] = {}

    def add(self, remark: str, row: Row) -> None:
        self[remark] += 1
        self.first.setdefault(remark, f" (see {row.id})")

    def __str__(self) -> str:
        return "; ".join(f"{self[remark]:,} {remark}{self.first.get(remark, '')}" for remark in sorted(self)[::-1])


def text(value: object, separator: str = "\n") -> str:
    """A cell's value as it was typed. A list, such as a solution's steps or a message's parts, is joined."""
    if isinstance(value, list):
        return separator.join(map(text, value))
    if isinstance(value, dict):
        if value.get("type") != "text":
            raise ValueError(f"a nested object with the keys {', '.join(value)} stands where text should.")
        return text(value.get("text"))
    typed = "" if value is None or value != value else str(value)  # pandas writes NaN for an empty cell
    if len(typed) > MAX_TEXT:
        raise ValueError(f"a text of {len(typed):,} characters is past the limit of {MAX_TEXT:,}.")
    if not typed.isascii() and (half := re.search("[\ud800-\udfff]", typed)):
        raise ValueError(f"{ascii(half[0])} is half of a character. Remove it.")
    return typed.strip()


def split_answer(cell: str) -> tuple[str, str]:
    """(The answer, the worked solution if the cell holds one.) GSM8K's have <<notes>> and end in "#### 72"."""
    if final := re.search(r"(?:^|\s)#### *(\S+)$", cell):
        return final[1], re.sub(r"<<[^<>]*>>", "", cell[: final.start()]).strip()
    box = last_box(cell)
    return (box, cell if len(cell) > len(box) + len("$\\boxed{}$.") else "") if box else (cell, "")


def read_rows(
    source: str, split: str, columns: Columns, notes: Notes, seed: int = 0
) -> Iterator[tuple[Row, list[str]]]:
    """Each usable row, with the solutions that it offers. `notes` counts the others by reason."""
    seen: dict[str, None] = {}  # every column so far
    usable = 0
    for n, record in records(source, split, columns.names("problem")):
        seen |= dict.fromkeys(record)
        with or_exit(f"{source}: line {n}"):
            row, solutions = to_row(f"{Path(source).name}:{n}", record, columns, seed)
        if row.problem and row.answer:
            usable += 1
            yield row, solutions
        else:
            notes.add(f"left out: no {'answer' if row.problem else 'problem'}", row)
    if not seen:
        sys.exit(f"{source} has no rows.")
    for column in COLUMNS:
        named, essential = getattr(columns, f"{column}_column"), column in ("problem", "answer")
        needed = (named or not usable) if essential else (named and split == "train")  # a test needs no solutions
        if needed and not seen.keys() & columns.names(column):
            sys.exit(f"{source} has no {column} column among {', '.join(seen)}. Name it with --{column}_column.")
    if not usable:
        sys.exit(f"{source}: no row has both a problem and an answer.")


def in_chunks(rows: Iterable[tuple[Row, list[str]]]) -> Iterator[list[tuple[Row, list[str]]]]:
    """256 rows at a time, or fewer if they are long: tokenising takes a hundred times their size."""
    chunk, size = [], 0
    for row, solutions in rows:
        chunk.append((row, solutions))
        size += len(row.problem) + sum(map(len, solutions))
        if len(chunk) == 256 or size > 2 * MAX_TEXT:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def to_row(row_id: str, record: Json, columns: Columns, seed: int) -> tuple[Row, list[str]]:
    def cell(column: str, role: str) -> object:
        value = columns.pick(column, record)
        if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
            value = [turn.get("content") for turn in value if turn["role"] == role]
            if len(value) > 1:
                raise ValueError(f"the conversation has {len(value)} {role} turns, and only one is supported.")
        return value

    problem, given = text(cell("problem", "user")), text(columns.pick("answer", record), ", ")
    (answer, worked), is_gsm8k = split_answer(given), "####" in given
    offered = record.get("generations")  # OpenR1's traces, which come with the Hub's flags
    if isinstance(offered, list) and not columns.solution_column:
        flags = [record.get(name) or [] for name in ("correctness_math_verify", "is_reasoning_complete")]
        solutions = [text(trace) for i, trace in enumerate(offered) if all(f[i : i + 1] != [False] for f in flags)]
    else:
        solutions = [text(cell("solution", "assistant")) or worked]
        if last_box(solutions[0]) is None and (parts := split_answer(solutions[0]))[1]:  # GSM8K's form, renamed
            answer, solutions, is_gsm8k = answer or parts[0], [parts[1]], True
    label = columns.label(record) or ("Primary Math" if is_gsm8k else "")  # Appendix C
    answer = answer or next(filter(None, map(last_box, solutions)), "")

    options = record.get("options") or record.get("choices")
    if "incorrect answer 1" in record:  # GPQA
        options = [answer, *(text(record.get(f"incorrect answer {i}")) for i in (1, 2, 3))]
        problem, answer = multiple_choice(problem, options, 0, seed)
    elif options and answer:  # MMLU-Pro
        listed = [option for option in map(text, options) if option != "N/A"] if isinstance(options, list) else []
        names = [*(chr(ord("A") + i) for i in range(len(listed))), *listed]
        if answer not in names:
            raise ValueError(f"the options must be a list, and the answer {answer!r} one of them or its letter.")
        problem, answer = multiple_choice(problem, listed, names.index(answer) % len(listed), seed)
        solutions = []  # they would speak of the letters before shuffling
    return Row(row_id, problem, answer, "", label), list(filter(None, solutions))


def multiple_choice(question: str, options: list[str], right: int, seed: int) -> tuple[str, str]:
    """The question with its options shuffled and lettered, and the right letter."""
    order = list(range(len(options)))
    if not any(re.search(r"(?i:(of the|the|all|none) above)|^(Both )?\(?[A-J]\)? and \(?[A-J]\b", o) for o in options):
        random.Random(f"{seed} {question}").shuffle(order)  # unless an option points at others by their place
    listed = "\n".join(f"({chr(ord('A') + place)}) {options[i]}" for place, i in enumerate(order))
    request = "Put the letter of the correct option within \\boxed{}."
    return f"{question}\n\n{listed}\n\n{request}", chr(ord("A") + order.index(right))


def read_responses(source: str, columns: Columns) -> Iterator[tuple[str, Row, list[str]]]:
    """Saved responses, as (the benchmark that they name, their row, their texts). A row with none has an empty one."""
    column = (columns.solution_column or "response").lower()
    for n, record in records(source, "test", (column,)):
        with or_exit(f"{source}: line {n}"):
            answer = split_answer(text(columns.pick("answer", record), ", "))[0]
            if column not in record or not answer:
                raise ValueError(f"it needs a {column} and an answer. See --solution_column and --answer_column.")
            responses = list(map(text, record[column] if isinstance(record[column], list) else [record[column]]))
            problem = str(columns.pick("problem", record) or "")
        row = Row(f"{Path(source).name}:{n}", problem, answer, "", columns.label(record))
        yield str(record.get("benchmark")), row, responses or [""]


OPTION = re.compile(r"(?m)^ *\(?([A-J])[).:] *(\S.*)$")  # on a line of its own, after its letter


def question(row: Row) -> str:
    """All that the model is asked, but for letter case, spacing and the order of the options."""
    options = sorted(option.casefold().split() for _, option in OPTION.findall(row.problem))
    return " ".join(re.findall(r"\w+|\S", f"{OPTION.sub('', row.problem).casefold()} {options}"))


def question_and_answer(row: Row) -> tuple[str, str]:
    """Rows that share these are one problem. An option counts by its text, not by its letter."""
    return question(row), dict(OPTION.findall(row.problem)).get(row.answer, row.answer)
