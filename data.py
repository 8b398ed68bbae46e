"""Rows in, token ids out: users' files, Hub sets, Appendix A's filters, mixing and the built-in task.

python data.py mine.csv     # prints the rows that training would get; the summary goes to stderr
"""

import argparse
import csv
import hashlib
import json
import os
import random
import re
import signal
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from itertools import compress, islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
from filelock import FileLock
from tqdm import tqdm

import rewards
from rewards import REWARDS, TAGS, TYPES, Checker, last_box

GSM8K, OPENR1 = "openai/gsm8k:main", "open-r1/OpenR1-Math-220k:default"
REVISIONS = {
    "open-r1/OpenR1-Math-220k": "e4e141ec9dea9f8326f4d347be56105859b2bd68",
    "TIGER-Lab/MMLU-Pro": "b189ec765aa7ed75c8acfea42df31fdae71f97be",
    "AI-MO/aimo-validation-amc": "69d78a4a2c840e82d69af6bc742bda09005f6316",
    "math-ai/aime25": "563bb8404243c5f09de6ec262f2db674fe5bce9b",
}
COLUMNS = {  # the names that each column goes by, in order of preference
    "problem": ("problem", "question", "prompt", "messages"),
    "answer": ("answer", "final_answer", "correct answer"),
    "solution": ("generations", "solution", "response", "completion", "messages"),
    "type": ("problem_type", "type"),
}
NUMBER = r"-?\d+(?:\.\d+)?"
Record = tuple[int, dict[str, Any]]  # a line or row number, and the values as the source holds them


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

    def pick(self, column: str, record: dict[str, Any]) -> Any:
        return next((record[name] for name in self.names(column) if record.get(name) not in (None, "")), None)

    def label(self, record: dict[str, Any]) -> str:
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


# ---- Sources to records ----------------------------------------------------------------------------------


def records(source: str, split: str, header: tuple[str, ...]) -> Iterator[Record]:
    """Reads a file, a folder, a Hub id (owner/name[:config[:split]]) or builtin:easy|hard[:split]."""
    if source.startswith("builtin:"):
        yield from builtin_records(*(source.split(":")[1:] + [split])[:2])
        return
    for part in [source] if Path(source).is_file() else dataset_parts(source, split):
        for n, record in file_records(Path(part), header) if isinstance(part, str) else enumerate(part, 1):
            yield n, {name.strip().lower(): value for name, value in record.items()}


def hub_builder(source: str) -> Any:
    """Finds a Hub set, or a folder laid out like one, without downloading it. Its cache_dir names its commit."""
    name, config, *_ = *source.split(":"), ""
    looks_like_file = re.search(r"(?i)\.(jsonl?|[ct]sv|txt|parquet|xlsx?)$", name)
    if not Path(name).is_dir() and (looks_like_file or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)):
        sys.exit(f"{source}: no such file or folder, and not a Hub id (owner/name).")
    import datasets

    config = config or ("main" if name == "openai/gsm8k" else "")
    # datasets knows a local folder by its name and its README, and would go on serving rows that have been replaced.
    cache = str(cache_folder() / digest([Path(name)])) if Path(name).is_dir() else None
    with or_exit(f"{source} is not a local file, and cannot be loaded as a data set"):
        return datasets.load_dataset_builder(name, config or None, revision=REVISIONS.get(name), cache_dir=cache)


def dataset_parts(source: str, split: str) -> list[Any]:
    """One split of a folder or a Hub set: its files, or a Dataset."""
    name, _, chosen, *_ = *source.split(":"), "", ""
    was_saved = any(Path(name, marker).exists() for marker in ("state.json", "dataset_dict.json"))
    builder: Any = None if was_saved else hub_builder(source)
    import datasets

    def pick(splits: Any) -> str:
        wanted = chosen or (split if len(splits) > 1 else next(iter(splits)))
        return wanted if wanted in splits else sys.exit(f"{source}: its splits are {', '.join(splits)}.")

    with or_exit(f"{source} cannot be loaded as a data set"):
        if was_saved:
            saved = datasets.load_from_disk(name)
            return [saved[pick(saved)] if isinstance(saved, dict) else saved]
        if builder.name in ("csv", "json"):  # datasets would guess the types, and turn 007 into 7
            files = builder.config.data_files
            return datasets.DownloadManager().download(list(files[pick(files)]))
        builder.download_and_prepare()
        return [builder.as_dataset(pick(builder.info.splits))]


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).split("\n")[0]


@contextmanager
def or_exit(message: str) -> Iterator[None]:
    """Turns a library's failure on a user's input into one line."""
    try:
        yield
    except Exception as error:
        sys.exit(f"{message}: {first_line(error)}")


def file_records(path: Path, header: tuple[str, ...]) -> Iterator[Record]:
    """No reader here guesses types: every value stays as it was typed."""
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet"):
        sys.exit(f"{path}: save it as .jsonl, .json, .csv, .tsv or .parquet.")
    try:
        if suffix == ".parquet":
            from pyarrow.parquet import ParquetFile

            batches = ParquetFile(path).iter_batches(256)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
        else:
            with open(path, encoding="utf-8-sig") as file:
                yield from json_records(file) if "json" in suffix else table_records(file, header)
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8).")
    except (OSError, ValueError) as error:
        sys.exit(f"{path}: {first_line(error)}")


# With one backslash, \frac, \boxed, \times, \right and \neq are valid JSON, and would decode to control characters.
BACKSLASH = re.compile(
    r"\\\\|\\(?=[bf][a-z]{2}|t(imes|ext[a-z]*\{|heta|frac|riangle|an ?[\\(^{])|r(ight|ho|angle)|neq[ \d\\](?!\d* *=))"
)


def json_records(file: TextIO) -> Iterator[Record]:
    """JSON Lines, or one array, whose rows are then numbered by their place in it."""

    def decode(text: str, line: int) -> Any:
        try:
            text = BACKSLASH.sub(lambda _: r"\\", text.rstrip())
            return json.loads(text, parse_int=str, parse_float=str, parse_constant=lambda _: None)
        except json.JSONDecodeError as error:
            hint = r" In JSON, a backslash is written \\." if "escape" in error.msg else ""
            raise ValueError(f"line {line + error.lineno - 1} is not valid JSON ({error.msg}).{hint}") from None

    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    lines = ((n, decode(line, n)) for n, line in enumerate(file, 1) if line.strip())
    for n, record in enumerate(decode(file.read(), 1), 1) if is_array else lines:
        if not isinstance(record, dict):
            raise ValueError(f"{'item' if is_array else 'line'} {n} is not a JSON object.")
        yield n, record


def table_records(file: TextIO, header: tuple[str, ...]) -> Iterator[Record]:
    """CSV or TSV. The header is the first line that has one of the `header` names beside another name."""
    csv.field_size_limit(2**31 - 1)  # the default is shorter than a long trace
    skipped = 0
    for line in islice(file, 100):
        skipped += 1
        splits = {d: [name.strip().lower() for name in next(csv.reader([line], delimiter=d))] for d in ",;\t|"}
        found = [d for d, names in splits.items() if set(header) & set(names) and sum(map(bool, names)) > 1]
        if found:
            break
    else:
        if not skipped:
            return
        raise ValueError(f"no header row with a {header[0]} column and an answer column. See --problem_column.")
    names = splits[found[0]]
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise ValueError(f"line {skipped} names the column {repeated[0]!r} twice.")
    reader = csv.reader(file, delimiter=found[0], strict=True)
    n, widths = skipped + 1, set()
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != names:
                widths.add(len(cells))  # empty cells beyond the header are harmless only if every row has them
                if max(widths) > len(names) and (len(widths) > 1 or "".join(cells[len(names) :]).strip()):
                    raise csv.Error(f"{max(widths)} values under {len(names)} columns")
                yield n, dict.fromkeys(names) | dict(zip(names, cells, strict=False))
            n = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {n}: {error}. Put quotes around a value that holds {found[0]!r} or a quote.") from None


# ---- Records to rows -------------------------------------------------------------------------------------


def text(value: Any, separator: str = "\n") -> str:
    """A cell's value as it was typed. A list, such as a solution's steps or a message's parts, is joined."""
    if isinstance(value, list):
        return separator.join(map(text, value))
    if isinstance(value, dict):
        if value.get("type") != "text":
            raise ValueError(f"a nested object with the keys {', '.join(value)} stands where text should.")
        return text(value.get("text"))
    return "" if value is None or value != value else str(value).strip()  # pandas writes NaN for an empty cell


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
        try:
            row, solutions = to_row(f"{Path(source).name}:{n}", record, columns, seed)
        except ValueError as error:
            sys.exit(f"{source}: line {n}: {error}")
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


def to_row(row_id: str, record: dict[str, Any], columns: Columns, seed: int) -> tuple[Row, list[str]]:
    def cell(column: str, role: str) -> Any:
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


# ---- Text to token ids -----------------------------------------------------------------------------------

PLAIN_TEMPLATE = (  # for a tokenizer that has none
    "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize }}: {{ m.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)


class Chat:
    """A tokenizer and a system prompt. Training and evaluation build every prompt here."""

    def __init__(self, tokenizer: Any, reward: str) -> None:
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_TEMPLATE
        self.tokenizer, self.system_prompt = tokenizer, REWARDS[reward].system_prompt
        self.special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        # Sampling stops on the end token or on the template's end of turn: Qwen's base models have two.
        turn = self.render("?", {"role": "assistant", "content": "REPLY"}).rpartition("REPLY")[2]
        end_of_turn = [i for i in self.encode(turn) if i in self.special][:1]
        self.stop_ids: list[int] = list(dict.fromkeys([tokenizer.eos_token_id, *end_of_turn]))
        self.overhead = len(self.prompt_ids("?")) + 8  # with room for merges at the problem's edges

    def render(self, problem: str, *reply: dict[str, str]) -> str:
        turns = [{"role": "system", "content": self.system_prompt}, {"role": "user", "content": problem}, *reply]
        return self.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=not reply)

    def encode(self, string: Any, as_text: bool = False) -> Any:
        """With as_text, a string such as <|im_end|> is spelled out and does not become the special token."""
        return self.tokenizer(string, add_special_tokens=False, split_special_tokens=as_text, verbose=False).input_ids

    def prompt_ids(self, problem: str) -> list[int]:
        if not any(token in problem for token in self.special.values()):
            return self.encode(self.render(problem))
        before, _, after = self.render("PROBLEM").rpartition("PROBLEM")
        return self.encode(before) + self.encode(problem, as_text=True) + self.encode(after)

    def demo_ids(self, solution: str) -> list[int]:
        return [*self.encode(solution, as_text=True), self.tokenizer.eos_token_id] if solution else []

    def decode(self, response: list[int]) -> str:
        return self.tokenizer.decode(response[:-1] if response[-1] in self.stop_ids else response)

    def fingerprint(self) -> str:
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return digest([json.dumps([vocabulary, self.tokenizer.chat_template, self.stop_ids])])


# ---- The training set ------------------------------------------------------------------------------------


class Recipe(NamedTuple):
    """Everything but the source, the columns and the tokenizer that decides what training gets."""

    reward: str
    context: int = sys.maxsize
    max_new_tokens: int = 0
    paper_filters: bool = False


def write_up(row: Row, solution: str, recipe: Recipe) -> tuple[str, str]:
    """(The solution as a demonstration, the first fault that its text shows.)"""
    if recipe.paper_filters and row.type != "Primary Math":  # GSM8K gets its box and tags from us
        thinking, *summary = solution.split("</think>")
        if len(summary) != 1 or not thinking.startswith("<think>") or not last_box(summary[0]):
            return "", "is not a think block and then a boxed summary"  # Appendix A (ii)
        if re.search(r"https?://|www\.", row.problem + solution):
            return "", "has a hyperlink"  # Appendix A (iv)
    if last_box(solution) is None:
        stated = re.search(rf"(?i)answer(?: is:?|:) *\$?({NUMBER})\$?\.?$", solution)
        if stated and re.fullmatch(NUMBER, row.answer) and float(stated[1]) != float(row.answer):
            return "", "states another answer"
        solution += "\nThe answer is $\\boxed{" + re.sub(r"(?<!\\)\$", "", row.answer) + "}$."
    reward = REWARDS[recipe.reward]
    if reward.demonstrate:
        solution = reward.demonstrate(solution, row.type)
        if reward.auxiliary(solution, row.type) < reward.high:
            return "", f"does not earn the whole {recipe.reward} reward"
    return solution, ""


def fits(texts: list[tuple[str, str]], recipe: Recipe, chat: Chat | None) -> list[bool]:
    """For each (problem, demonstration or ""). A token is at least a byte, so short texts are not encoded."""

    def within(prompt: int, demo: int) -> bool:  # Appendix A (iii) allows a trace under 8,192 tokens
        room = demo + 1 if demo else recipe.max_new_tokens
        return prompt + room <= recipe.context and not (recipe.paper_filters and demo >= 8192)

    if chat is None:
        return [True] * len(texts)
    fit = [within(chat.overhead + len(problem.encode()), len(demo.encode())) for problem, demo in texts]
    if unsure := [i for i in range(len(texts)) if not fit[i]]:
        for i, ids in zip(unsure, chat.encode([texts[i][1] for i in unsure], as_text=True), strict=True):
            fit[i] = within(len(chat.prompt_ids(texts[i][0])), len(ids))
    return fit


def prepare(
    source: str, columns: Columns, recipe: Recipe, chat: Chat | None, checker: Checker, notes: Notes
) -> Iterator[Row]:
    """The source's rows, each with the first of its solutions that is right, is well formed and fits, if any is."""
    stream = iter(tqdm(read_rows(source, "train", columns, notes), f"Preparing {source}", unit=" rows", delay=2))
    while chunk := list(islice(stream, 256)):  # in chunks, to keep all the checker's and tokenizer's threads busy
        rows, offers = zip(*chunk, strict=True)
        # The solutions pass through three stages: their text, the checker and their length. i is a solution's row.
        drafts = [(i, *write_up(row, solution, recipe)) for i, row in enumerate(rows) for solution in offers[i]]
        checks = [(i, demo, checker.check(demo, rows[i].answer)) for i, demo, fault in drafts if not fault]
        right = [(i, demo) for i, demo, verdict in checks if verdict.result()]  # Appendix A (i)
        fitting = list(compress(right, fits([(rows[i].problem, demo) for i, demo in right], recipe, chat)))
        demos = dict(reversed(fitting))  # each row's first

        faults = {i: fault for i, _, fault in drafts}  # a row with no demonstration names the last stage it reached
        faults |= {i: "boxes another answer" for i, _, _ in checks} | {i: "is too long" for i, _ in right}
        has_room = fits([(row.problem, "") for row in rows], recipe, chat)
        for i, row in enumerate(rows):
            why = f"the demonstration {faults[i]}" if i in faults else "no demonstration"
            if not has_room[i]:
                notes.add("left out: the prompt leaves no room for --max_new_tokens", row)
            elif recipe.reward == "type" and not row.type:
                notes.add("left out: --reward type needs a --type_column with one of the paper's types", row)
            elif recipe.paper_filters and i not in demos:
                notes.add(f"left out: {why}", row)
            else:
                notes["usable"] += 1
                if i not in demos:
                    notes.add(f"of them by RL alone: {why}", row)
                yield row._replace(solution=demos.get(i, ""))
    if not notes["usable"]:
        sys.exit(f"{source} has no usable rows: {notes}.")


def digest(parts: Iterable[str | Path]) -> str:
    """A hash of strings, and of the contents of files and folders."""
    sha = hashlib.sha256()
    for part in parts:
        if isinstance(part, str):
            sha.update(part.encode() + b"\0")
            continue
        for path in filter(Path.is_file, [part, *sorted(part.rglob("*"))]):
            with open(path, "rb") as file:
                hashlib.file_digest(file, lambda: sha)
    return sha.hexdigest()[:16]


def cache_folder() -> Path:
    folder = Path(os.environ.get("SLS_CACHE") or Path.home() / ".cache" / "sls")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def cached(source: str, columns: Columns, recipe: Recipe, chat: Chat, checker: Checker) -> Path:
    """A file of the prepared rows, with their notes beside it. One process prepares it while the others wait."""
    local = Path(source if Path(source).exists() else source.split(":")[0])
    content = local if local.exists() or source.startswith("builtin:") else hub_builder(source).cache_dir
    settings = [source, recipe, [columns.names(column) for column in COLUMNS], version("math-verify")]
    key = digest([repr(settings), content, chat.fingerprint(), Path(__file__), Path(rewards.__file__)])
    path, notes = cache_folder() / f"{key}.jsonl", Notes()
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            with open(path.with_suffix(".partial"), "w", encoding="utf-8") as file:
                for row in prepare(source, columns, recipe, chat, checker, notes):
                    print(json.dumps(row), file=file)
            path.with_suffix(".notes").write_text(str(notes))
            path.with_suffix(".partial").rename(path)
    return path


class TrainingSet:
    """Prepared rows, left on disk and read by their position in the run. The order is a function of the seed."""

    def __init__(self, paths: list[Path], limits: list[int], mix: str, seed: int) -> None:
        self.paths = paths
        self.files = [open(path, "rb") for path in paths]  # noqa: SIM115
        self.offsets = []  # for each source, where its rows start
        for file, limit in zip(self.files, limits or [sys.maxsize] * len(paths), strict=True):
            offsets = np.cumsum([0, *map(len, file)])[:-1]
            self.offsets.append(np.random.RandomState(0).permutation(offsets)[:limit])  # one draw for all seeds
        self.mix, self.seed = mix, seed
        self.epoch, self.order = -1, np.empty(0)

    def __len__(self) -> int:
        return sum(map(len, self.offsets))

    def __iter__(self) -> Iterator[Row]:
        return (self.read(source, offset) for source, offsets in enumerate(self.offsets) for offset in sorted(offsets))

    def read(self, source: int, offset: int) -> Row:
        self.files[source].seek(offset)
        return Row(*json.loads(self.files[source].readline()))

    def round(self, position: int, size: int) -> list[Row]:
        """The next rows of the run. A round stays within its epoch, so it holds no prompt twice."""
        return [self[position + i] for i in range(min(size, len(self) - position % len(self)))]

    def __getitem__(self, position: int) -> Row:
        epoch, index = divmod(position, len(self))
        if epoch != self.epoch:  # Table 6: give every row a time in the epoch, and sort by it
            rng = np.random.RandomState([self.seed, epoch])  # NumPy keeps this generator's stream fixed
            rows = []
            for source, offsets in enumerate(self.offsets):
                even = (rng.permutation(len(offsets)) + 0.5) / len(offsets)
                times = {"uniform": even, "random": rng.rand(len(offsets)), "curriculum": source + even}[self.mix]
                rows.append(np.stack([times, np.full(len(offsets), source), offsets], axis=1))
            table = np.concatenate(rows)
            self.epoch, self.order = epoch, table[table[:, 0].argsort(kind="stable"), 1:].astype(np.int64)
        return self.read(*self.order[index])


# ---- The built-in task -----------------------------------------------------------------------------------


def builtin_records(level: str, split: str) -> Iterator[Record]:
    """Sums, equations and remainders, worked a digit at a time. A problem's hash decides its split."""
    if level not in ("easy", "hard") or split not in ("train", "validation", "test"):
        sys.exit("The built-in task is builtin:easy or builtin:hard, then :train, :validation or :test.")
    rng, digits = random.Random(level), 2 if level == "easy" else 4
    seen: set[str] = set()
    while len(seen) < (18_000 if split == "train" else 1_000):
        a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in "ab")
        label = rng.choice(["Primary Math", "Algebra", "Number Theory"])
        steps, carry = [], 0
        if label == "Primary Math":  # column by column, from the right
            problem, answer = f"{a}+{b}", a + b
            for x, y in ((a // 10**i % 10, b // 10**i % 10) for i in range(digits)):
                steps.append(f"{x}+{y}{'+1' * carry}={x + y + carry}")
                carry = (x + y + carry) // 10
        elif label == "Algebra":  # the same, with borrowing
            problem, answer = f"x+{b}={a + b}", a
            for x, y in (((a + b) // 10**i % 10, b // 10**i % 10) for i in range(digits)):
                steps.append(f"{x}-{y}{'-1' * carry}={(x - y - carry) % 10}")
                carry = int(x - y - carry < 0)
        else:  # the sum of the digits, reduced as it goes
            problem, answer, carry = f"{a}{b} mod 9", int(f"{a}{b}") % 9, int(str(a)[0])
            for digit in map(int, f"{a}{b}"[1:]):
                steps.append(f"{carry}+{digit}={(carry := (carry + digit) % 9)}")
        bucket = zlib.crc32(problem.encode()) % 10
        if split == {0: "test", 1: "validation"}.get(bucket, "train") and problem not in seen:
            seen.add(problem)
            solution = f"{','.join(steps)},\\boxed{{{answer}}}"
            yield len(seen), {"problem": problem, "answer": answer, "solution": solution, "type": label}


def builtin_tokenizer() -> Any:
    """Bytes, and one token each for the system prompts, the tags and the phrases that the task repeats."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.BPE({byte: i for i, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tags = [f"{TAGS[0]}\n", f"\n{TAGS[1]}\n", f"{TAGS[2]}\n", f"\n{TAGS[3]}"]
    endings = [f"\nThis is a {label} question." for label in TYPES]
    core.add_tokens([reward.system_prompt for reward in REWARDS.values()] + tags + endings + ["\\boxed{", " mod 9"])
    template = (
        "{% for m in messages %}{{ m.content }}{{ {'user': '?', 'assistant': eos_token}.get(m.role, '') }}{% endfor %}"
    )
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=template)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="+", metavar="FILE", help="files, folders or Hub ids")
    parser.add_argument("--reward", choices=REWARDS, default="base", help="the reward that solutions must earn")
    for column in COLUMNS:
        parser.add_argument(f"--{column}_column", help=f"the name of the {column} column")
    args = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    columns, checker = Columns(*(getattr(args, f"{column}_column") for column in COLUMNS)), Checker()
    for source in args.sources:
        notes = Notes()
        for row in prepare(source, columns, Recipe(args.reward), None, checker, notes):
            fields = {"problem": row.problem, "answer": row.answer, "solution": row.solution or None}
            print(json.dumps(fields | ({"type": row.type} if args.reward == "type" else {})))
        print(f"{source}: {notes}", file=sys.stderr)
    checker.close()


if __name__ == "__main__":
    main()
