"""Records to rows: finds the prompt, the answer and the solutions among a source's columns. No torch."""

import ast
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import cycle, product
from pathlib import Path

from support.cells import MAX_TEXT, REASONING, Cells, conversation, merged, text, typed, with_reasoning
from support.choices import Choices, choices, ways_that_fit
from support.console import or_exit
from support.formats import suffix
from support.rows import Notes, Row, Turn, other_form
from support.solutions import MARKED, boxed_answer, is_prose, last_box, stated_answer
from support.sources import folder_summary, local_files, records

TYPES = (
    "Algebra", "Geometry", "Number Theory", "Combinatorics", "Primary Math",
    "Calculus", "Logic and Puzzles", "Inequalities", "Other",
)  # fmt: skip
SPELLED = {label.lower(): label for label in TYPES}
CHATS = ("messages", "conversations", "conversation")
COLUMNS = {  # the names that each column goes by, in order of preference
    "problem": ("problem", "question.stem", "question", "prompt", *CHATS, "instruction", "query", "input"),
    "answer": ("answer", "final_answer", "correct answer", "reward_model.ground_truth", "ground_truth", "answerkey"),
    "solution": ("generations", "solution", "response", "completion", "output"),
    "type": ("problem_type", "type"),
}
BEFORE, AFTER = ("body", "context", "passage"), ("input",)  # columns with more of the problem
OPTION_COLUMNS = [list("abcdefghij"), ["opa", "opb", "opc", "opd"]] + [
    [f"{word}{gap}{label}" for label in labels]
    for word, gap, labels in product(("option", "choice"), ("_", " ", ""), ("abcdefghij", "123456789"))
]
ERROR_CELL = re.compile(r"#[^\s#]+[!?]|#N/?[ADV]|#{3,}|Err:\d+")  # a spreadsheet's, in any language
PLACEHOLDERS = ("proof", "notfound")  # NuminaMath's, for a problem with no answer to check
DECIMAL_COMMA = re.compile(r"-?\d+(\.\d{3})*,\d{1,2}")
THREE_PLACES = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")  # decimals or thousands
Offer = tuple[Row, list[str]]  # a row, and the solutions that might become its demonstration


@dataclass
class Columns:
    """The flags that name a source's columns, shared by sls.py, eval.py and data.py."""

    problem_column: str | None = None  # if it is not problem, question, prompt, ... Several are joined: body,question
    answer_column: str | None = None  # if it is not answer, final_answer, ... Each may be a path: reward.target
    solution_column: str | None = None  # if it is not solution, response, completion, ...
    type_column: str | None = None  # if it is not problem_type or type

    def names(self, column: str) -> tuple[str, ...]:
        chosen = (getattr(self, f"{column}_column") or "").strip().lower()
        return (chosen, *filter(None, map(str.strip, chosen.split(",")))) if chosen else COLUMNS[column]

    def label(self, cells: Cells) -> str:
        """The record's problem type, spelled as in TYPES, or "" if it has none of those."""
        name = cells.first(*self.names("type"))
        label = SPELLED.get(str(cells.peek(name)).strip().lower(), "") if name else ""
        if label:
            cells.used[name] = None
        return label


class Unusable(Exception):
    """A row that is left out, and why."""


def read_rows(
    source: str, split: str, columns: Columns, notes: Notes, seed: int = 0, boxes: bool = True
) -> Iterator[Offer]:
    """Each usable row, with the solutions that it offers. `notes` counts the others by reason.

    Without `boxes`, the rows are for a user's own verifier: they need no answer, and keep their other columns.
    """

    def answers() -> Iterator[tuple[Cells, str]]:
        """A second pass, for a row that only the whole source can explain."""
        everyone = (Cells(record, {}) for _, record in records(source, split, columns.names("problem")))
        return ((cells, answer_cell(cells, columns)) for cells in everyone)

    @cache
    def numbering() -> set[str]:
        return ways_that_fit((found, answer) for cells, answer in answers() if (found := options(cells, answer)))

    @cache
    def has_decimal_commas() -> bool:
        is_table = {".csv", ".tsv", ".txt"} & set(map(suffix, local_files(source, split)))  # elsewhere, 1,5 is a list
        return bool(is_table) and any(DECIMAL_COMMA.fullmatch(answer) for _, answer in answers())

    seen: dict[str, None] = {}  # every column so far
    used: dict[str, None] = {}
    usable = 0
    name = Path(source).name
    for n, record in records(source, split, columns.names("problem")):
        cells = Cells(record, used)
        seen |= dict.fromkeys(filter(None, cells.record))
        row_id = f"{name}:{n}"
        with or_exit(f"{source}: line {n}"):
            try:
                offer = (
                    to_row(row_id, cells, columns, seed, split == "train", numbering)
                    if boxes
                    else as_written(row_id, cells, columns)
                )
                if boxes and THREE_PLACES.fullmatch(offer[0].answer) and has_decimal_commas():
                    raise Unusable("an answer like 2.400 or 2,400 may be 2400 or 2.4, as others have a decimal comma")
            except Unusable as reason:
                notes.add(f"left out: {reason}", Row(row_id, "", "", "", ""))
                continue
        usable += 1
        if boxes and (form := other_form(offer[0])):
            notes.add(f"of them ask for the answer {form}, which counts if there is no box", offer[0])
        yield offer
    if not seen:
        sys.exit(f"{source} has no rows.")
    for column in COLUMNS:
        named, essential = getattr(columns, f"{column}_column"), column in ("problem", "answer")
        needed = (named or not usable) if essential else (named and split == "train")  # a test needs no solutions
        present = [name in used or name in seen for name in columns.names(column)]
        if needed and not (present[0] or (all(present[1:]) if named else any(present))):
            sys.exit(f"{source} has no {column} column among {', '.join(seen)}. Name it with --{column}_column.")
    if not usable:
        sys.exit(f"{source}: no row has both a problem and an answer: {notes}.")
    unused = [name for name in seen if not any(name in (path, path.partition(".")[0]) for path in used)]
    summary = (
        f"columns used: {', '.join(used)}"
        + f"; {'not used' if boxes else 'only in row.extra'}: {', '.join(unused)}" * bool(unused)
    )
    notes.read += filter(None, [folder_summary(source, split), summary])


def to_row(
    row_id: str, cells: Cells, columns: Columns, seed: int, training: bool, numbering: Callable[[], set[str]]
) -> Offer:
    history, problem, reply = prompt(cells, columns)
    solutions = offered(cells, columns, reply)
    answer = answer_cell(cells, columns)
    if not problem:
        raise Unusable("no problem")
    if ERROR_CELL.fullmatch(problem) or ERROR_CELL.fullmatch(answer):
        raise Unusable("a cell holds a spreadsheet's error, or a date in place of what was typed")
    is_gsm8k = any(MARKED.search(each) for each in (answer, *solutions[:1]))
    label = columns.label(cells) or ("Primary Math" if is_gsm8k else "")  # Appendix C

    if answer and cells.first("incorrect answer 1"):  # GPQA
        texts = [answer, *(text(cells.get(f"incorrect answer {i}")) for i in (1, 2, 3))]
        problem, answer = Choices(texts, []).ask(problem, 0, seed)
        return Row(row_id, problem, answer, "", label, history), []
    listed = options(cells, answer)
    if not (listed and listed.readings(answer)):
        answer, solutions = gold_answer(answer, solutions, cells)
    if listed:
        if not listed.readings(answer):
            raise Unusable("the answer is none of the options: not its letter, its text or its index")
        keep_order = training and solutions  # a solution speaks of the letters as they were published
        problem, answer = listed.ask(problem, listed.right(answer, numbering), None if keep_order else seed)
    return Row(row_id, problem, answer, "", label, history), solutions


def as_written(row_id: str, cells: Cells, columns: Columns, needs_problem: bool = True) -> Offer:
    own = Cells(cells.original, {})  # to learn which columns this row's prompt and solutions take
    history, problem, reply = prompt(own, columns)
    solutions = offered(own, columns, reply)
    cells.used |= own.used
    if needs_problem and (not problem or ERROR_CELL.fullmatch(problem)):
        raise Unusable("no problem")
    taken = own.used.keys() - {*BEFORE, *AFTER}
    extra = {name: typed(value) for name, value in cells.original.items() if name and name.strip().lower() not in taken}
    answer = as_facts(cells.get(*columns.names("answer")), ", ")
    return Row(row_id, problem, answer, "", columns.label(cells), history, extra), solutions


def prompt(cells: Cells, columns: Columns) -> tuple[list[Turn], str, str]:
    """(The earlier turns, the problem, the reply if it comes from a conversation that has one.)"""
    names = columns.names("problem")
    if columns.problem_column and "," in names[0] and names[0] not in cells.record:  # just these columns
        return [], "\n\n".join(filter(None, (as_facts(cells.get(name)) for name in names[1:]))), ""
    name = cells.first(*names)
    turns = conversation(value := cells.get(name))
    if not turns:
        turns = [{"role": "user", "content": text(value)}]
        chat = conversation(cells.peek(cells.first(*CHATS)))
        asked = [i for i, turn in enumerate(chat) if turn["role"] == "user" and turns[0]["content"] in turn["content"]]
        if asked and asked[-1]:  # the same problem, with turns before it
            turns[:0] = conversation(cells.get(*CHATS))[: asked[-1]]
    reply = turns.pop()["content"] if turns[-1]["role"] == "assistant" else ""
    if name not in CHATS and not last_box(reply):  # in a prompt's column, it only opens the response
        reply = ""
    if not turns or turns[-1]["role"] != "user" or not (problem := turns.pop()["content"]):
        return [], "", ""
    for other in (*reversed(BEFORE), *AFTER):
        facts = as_facts(cells.get(other)) if other != name and other in cells.record else ""
        if facts and not (len(facts) > 40 and facts in problem):  # some sets repeat them in the question
            problem = f"{facts}\n\n{problem}" if other in BEFORE else f"{problem}\n\n{facts}"
    if not turns and not cells.first("system", "system_prompt", "history"):
        return [], problem, reply

    system = {"role": "system", "content": text(cells.get("system", "system_prompt"))}
    earlier = cells.get("history")
    if isinstance(earlier, list) and all(isinstance(pair, list) for pair in earlier):  # Alpaca's
        roles = cycle(("user", "assistant"))
        earlier = [{"role": next(roles), "content": each} for pair in earlier for each in pair]
    history = merged([system] * (system not in turns) + conversation(earlier) + turns)
    return history, problem, reply


def as_facts(value: object, separator: str = "\n") -> str:
    """A table or an object is shown as JSON."""
    is_nested = isinstance(value, dict) or (isinstance(value, list) and any(isinstance(x, dict | list) for x in value))
    return text(json.dumps(typed(value), ensure_ascii=False) if is_nested else value, separator)


def offered(cells: Cells, columns: Columns, reply: str) -> list[str]:
    traces = cells.peek("generations")  # OpenR1's, which come with the Hub's flags
    if isinstance(traces, list) and not columns.solution_column:
        cells.get("generations")
        flags = [cells.get(name) for name in ("correctness_math_verify", "is_reasoning_complete")]
        failed = {i for each in flags if isinstance(each, list) for i, flag in enumerate(each) if flag is False}
        return [found for i, trace in enumerate(traces) if i not in failed and (found := text(trace))]
    names = columns.names("solution")
    if not columns.solution_column:  # LUFFY's target is a conversation. Elsewhere that word means the answer
        names = tuple(name for name in names if name in cells.record and not isinstance(cells.record[name], dict))
        chats = {name: conversation(cells.record[name]) for name in ("target", *CHATS) if name in cells.record}
        names += tuple(name for name, turns in chats.items() if turns and turns[-1]["role"] == "assistant")
    turns = conversation(value := cells.get(*names))
    solution = (turns[-1]["content"] if turns[-1]["role"] == "assistant" else "") if turns else text(value)
    solution = solution or ("" if columns.solution_column else reply)
    reasoning = cells.first(*(name for name in REASONING if isinstance(cells.record.get(name), str)))
    if not solution and " " not in str(cells.peek(reasoning)):  # a label, such as arithmetic
        return []
    return [with_reasoning(text(cells.get(reasoning)), solution)]


def answer_cell(cells: Cells, columns: Columns) -> str:
    return text(cells.get(*columns.names("answer")), ", ")


def gold_answer(cell: str, solutions: list[str], cells: Cells) -> tuple[str, list[str]]:
    """The answer's cell may hold a worked solution, which is then offered. An empty one leaves it to the solutions."""
    if cell.lower() in PLACEHOLDERS:
        raise Unusable("no answer")
    if cell.isalnum() or cell and not (MARKED.search(cell) or last_box(cell) or is_prose(cell) or stated_answer(cell)):
        return cell, [solution for solution in solutions if solution != cell]  # a bare answer demonstrates nothing
    for worked in [cell] if cell else solutions:
        stated = stated_answer(worked)  # a closing statement outranks the boxes on the way to it
        answer = stated if stated and not last_box(stated) and not is_prose(f"{stated}.") else boxed_answer(worked)
        if answer is None:
            raise Unusable("several boxes could be the answer, and no column says which")
        if answer:
            has_working = len(cell) > len(answer) + len("$\\boxed{}$.")
            return answer, solutions or [cell] * has_working
    if answer := text(cells.get("answer_number", "final_answer")):  # MGSM's
        return answer, solutions or [cell] * bool(cell)
    if not cell and solutions and re.fullmatch(r"\S{1,40}(?<![.!])", solutions[0]):  # Alpaca's output may be no more
        return solutions[0], []
    raise Unusable("the answer is a paragraph with no box (see --answer_column)" if cell else "no answer")


def options(cells: Cells, answer: str) -> Choices | None:
    match value := cells.get("options", "choices", "question.choices", "endings"):
        case {"text": list(texts), "label": list(labels)}:
            return choices(list(map(text, texts)), list(map(text, labels)))
        case dict():
            given = {label: text(option) for label, option in value.items() if option is not None}
            return choices(list(given.values()), list(given))
        case [{"text": _, "label": _}, *_] if isinstance(value, list):
            return choices([text(each["text"]) for each in value], [text(each["label"]) for each in value])
        case [_, *_] if isinstance(value, list):
            return choices(list(map(text, value)))
        case str():
            with suppress(ValueError, SyntaxError):  # a list as pandas writes it into a cell. This runs no code
                if isinstance(listed := ast.literal_eval(value), list) and len(listed) > 1:
                    return choices(list(map(text, listed)))
            raise ValueError('the options must be a list, such as ["one", "two"], or stand in the columns A, B, ...')
    for names in OPTION_COLUMNS:
        if names[0] in cells.record and names[1] in cells.record:
            found = choices([text(cells.peek(name)) for name in names])
            are_numbers = not any(re.search(r"[^\W\d]", each) for each in found.texts)
            if names[0] == "a" and (are_numbers or len(found.texts) < 4) and "label" not in found.readings(answer):
                return None  # the a, b and c of an equation
            cells.used |= dict.fromkeys(names[: len(found.texts)])
            return found if found.texts else None
    return None


def in_chunks(offers: Iterable[Offer]) -> Iterator[list[Offer]]:
    """256 rows at a time, or fewer if they are long: tokenising takes a hundred times their size."""
    chunk, size = [], 0
    for row, solutions in offers:
        chunk.append((row, solutions))
        size += len(row.problem) + sum(map(len, solutions))
        if len(chunk) == 256 or size > 2 * MAX_TEXT:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def read_responses(source: str, columns: Columns, boxes: bool) -> Iterator[tuple[str, Row, list[str]]]:
    """Saved responses, as (the benchmark that they name, their row, their texts). A row with none has an empty one."""
    column = columns.names("solution")[0] if columns.solution_column else "response"
    for n, record in records(source, "test", (column,)):
        row_id = f"{Path(source).name}:{n}"
        cells = Cells(record, {})
        with or_exit(f"{source}: line {n}"):
            given = cells.peek(column)
            if given is None and column.partition(".")[0] not in cells.record:
                raise ValueError(f"it needs a {column}. See --solution_column.")
            responses = list(map(text, given if isinstance(given, list) else [given]))
            if not boxes:
                row = as_written(row_id, cells, replace(columns, solution_column=column), needs_problem=False)[0]
            elif cell := answer_cell(cells, columns):
                history, problem, _ = prompt(cells, columns)
                if problem and (listed := options(cells, cell)):  # a shared stem does not make two rows one problem
                    problem = listed.ask(problem, 0, None)[0]
                row = Row(row_id, problem, gold_answer(cell, [], cells)[0], "", columns.label(cells), history)
            else:
                raise ValueError("it needs an answer. See --answer_column.")
        yield str(cells.peek("benchmark")), row, responses or [""]
