"""From a file to its records. No reader here guesses types: every value stays as it was typed. No torch."""

import csv
import datetime
import gzip
import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import IO

from support.console import first_line
from support.files import Json

Record = tuple[int | str, Json]  # where it is, such as its line, and the values as the source holds them
SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt", ".parquet", ".arrow", ".xlsx")
MAX_LINE = 64_000_000  # characters. One line may hold many traces, or a problem's thousand responses
SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


class Number(str):
    """A number as it was typed, so that the gold answer 1.50 keeps its digits."""


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def of_split(source: str, names: list[str], split: str, exact: bool = False) -> list[str]:
    """The files or sheets of a split, by the words in their names. Those that name none are for training."""

    def naming(words: str) -> list[str]:
        return [name for name in names if re.search(rf"(?i)(?<![a-z])({words})(set|data)?(?![a-z])", name)]

    splits = {each: naming(words) for each, words in SPLIT_WORDS.items()}
    held_out = {*splits["validation"], *splits["test"]}
    splits["train"] = [name for name in splits["train"] or names if name not in held_out]
    found = {each: members for each, members in splits.items() if members}
    if chosen := found.get(split) or (split not in splits and naming(re.escape(split))):
        return chosen
    if len(found) > 1 or (exact and names):
        sys.exit(f"{source} has no {split} split among {', '.join(names[:10])}. Name the file to use.")
    return names


def file_records(path: Path, split: str, header: tuple[str, ...]) -> Iterator[Record]:
    """`header` holds the names of which a table's header has one."""
    kind = suffix(path)
    if kind not in SUFFIXES:
        sys.exit(f"{path}: save it as .jsonl, .json, .csv, .tsv, .xlsx or .parquet.")
    try:
        if kind in (".parquet", ".arrow"):
            from pyarrow import ipc, parquet

            batches = parquet.ParquetFile(path).iter_batches(256) if kind == ".parquet" else ipc.open_stream(path)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
        elif kind == ".xlsx":
            yield from sheet_records(path, split, header)
        else:
            with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
                yield from json_records(file, kind != ".json") if "json" in kind else table_records(lines(file), header)
    except UnicodeDecodeError:
        sys.exit(f"{path} is not UTF-8 text. Save it as UTF-8 (in a spreadsheet, as CSV UTF-8).")
    except Exception as error:  # each library has errors of its own for a file that is cut short or is something else
        sys.exit(f"{path}: {first_line(error)}")


def lines(file: IO[str]) -> Iterator[str]:
    for n, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
        if len(line) > MAX_LINE:
            raise ValueError(f"line {n} is longer than the limit of {MAX_LINE:,} characters.")
        yield line


# ---- JSON ------------------------------------------------------------------------------------------------

# With one backslash, these LaTeX commands are valid JSON, and would decode to a control character and some letters.
COMMAND = re.compile(
    r"\\\\|\\(?:(?P<sure>[bf][a-z]|t(?:imes|au\b|ext[a-z]*\{|heta|frac|binom|riangle|ilde|herefore|anh? ?[\\(^{])"
    r"|r(?:ight|ho|angle|floor|ceil|brace|vert)|n(?:abla|otin|eq[ \d\\](?!\d* *=)|ewline|leq|geq|subseteq))"
    r"|(?P<short>t(?:o|op|anh?|t|ag|ext)|rm|n(?:e|eq|u|i|ot|eg|mid))(?![a-zA-Z]))"
)


def restore_backslash(match: re.Match[str]) -> str:
    """Some commands, such as \\nu, are also a line break or a tab before a word. Only inside a formula are they not."""
    if match["short"]:
        before = match.string[max(0, match.start() - 500) : match.start()].rpartition('"')[2]
        after = match.string[match.end() : match.end() + 500].partition('"')[0]
        opened = before.count("$") % 2 and not before.rpartition("$")[2].startswith(" ")  # a price is no formula
        in_formula = opened and re.match(r"([^$]*[^\s$])?\$(?!\d)", after) and "\\\\" not in before + after
        between_terms = re.search(r"[\w)}] $", before) and re.match(r" (-?\d|[a-zA-Z]\b|\\)", after)  # x \ne 3
        is_function = match["short"].startswith("tan") and re.match(r" (\d|[a-z]\b)", after)  # \tan x
        is_arrow = match["short"] == "to" and re.search(r"(?<!\\)[\w)}]$", before) and after[:1] in " \\"  # A\to B
        at_an_end = not before or not after and " " not in before  # where a line break would be pointless
        if not (in_formula or between_terms or is_function or is_arrow or at_an_end):
            return match[0]
    return "\\" + match[0] if match.lastgroup else match[0]


def json_records(file: IO[str], is_lines: bool) -> Iterator[Record]:
    """JSON Lines, or one array, alone or in an object, whose rows are numbered by their place in it."""

    def decode(text: str, line: int) -> list[object]:
        try:
            text = COMMAND.sub(restore_backslash, text.rstrip())
            return json.loads(text, parse_int=Number, parse_float=Number, parse_constant=lambda _: None)
        except json.JSONDecodeError as error:
            hint = r" In JSON, a backslash is written \\." if "escape" in error.msg else ""
            raise ValueError(f"line {line + error.lineno - 1} is not valid JSON ({error.msg}).{hint}") from None
        except RecursionError:
            raise ValueError(f"line {line} is nested too deeply.") from None

    def whole_file() -> list[object]:
        content = decode(file.read(), 1)
        if not isinstance(content, dict):
            return content
        lists = [each for each in content.values() if isinstance(each, list) and each and isinstance(each[0], dict)]
        is_wrapper = len(lists) == 1 and not lists[0][0].keys() & {"role", "from", "label"}  # as BBH's "examples"
        return lists[0] if is_wrapper else [content]

    start = file.read(4096).lstrip()
    is_one_object = re.match(r'\{\s*\n|\{(\s*"\w+":\s*"[^"]*",)*\s*"(data|examples|rows)":\s*\[', start)
    is_array = start.startswith("[") or (is_one_object and not is_lines)
    file.seek(0)
    by_line = ((n, decode(line, n)) for n, line in enumerate(lines(file), 1) if line.strip())
    for n, record in enumerate(whole_file(), 1) if is_array else by_line:
        if not isinstance(record, dict):
            raise ValueError(f"{'item' if is_array else 'line'} {n} is not a JSON object.")
        yield n, record


# ---- Tables ----------------------------------------------------------------------------------------------


def as_header(cells: Iterable[str], header: tuple[str, ...]) -> list[str] | None:
    """The names, if one of the `header` names stands beside another name."""
    names = [name.strip() for name in cells]
    lowered = list(map(str.lower, names))
    if not set(header) & set(lowered) or sum(map(bool, names)) < 2:
        return None
    if repeated := [name for name in lowered if name and lowered.count(name) > 1]:
        raise ValueError(f"the header names the column {repeated[0]!r} twice.")
    return names


def no_header(header: tuple[str, ...]) -> ValueError:
    return ValueError(f"no header row with a {header[0]} column and an answer column. See --problem_column.")


def is_data(cells: list[str], names: list[str]) -> bool:
    return any(cell.strip() for cell in cells) and [cell.strip().lower() for cell in cells] != list(
        map(str.lower, names)
    )


def table_records(text: Iterator[str], header: tuple[str, ...]) -> Iterator[Record]:
    """CSV or TSV, with its header in the first 100 lines."""
    csv.field_size_limit(MAX_LINE)  # the default is shorter than a long trace
    skipped = 0
    for line in islice(text, 100):
        skipped += 1
        headers = ((d, as_header(next(csv.reader([line], delimiter=d)), header)) for d in ",;\t|")
        if found := next(((d, names) for d, names in headers if names), None):
            break
    else:
        if not skipped:
            return
        raise no_header(header)
    delimiter, names = found
    reader = csv.reader(text, delimiter=delimiter, strict=True)
    n = skipped + 1
    widths = set()
    try:
        for cells in reader:
            if is_data(cells, names):
                widths.add(len(cells))  # empty cells beyond the header are harmless only if every row has them
                if max(widths) > len(names) and (len(widths) > 1 or "".join(cells[len(names) :]).strip()):
                    raise csv.Error(f"{max(widths)} values under {len(names)} columns")
                yield n, dict.fromkeys(names) | dict(zip(names, cells, strict=False))
            n = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {n}: {error}. Put quotes around a value that holds {delimiter!r} or a quote.") from None


def sheet_records(path: Path, split: str, header: tuple[str, ...]) -> Iterator[Record]:
    """A workbook's sheets that have a header are like a folder's files. A formula gives its saved value."""
    try:
        from openpyxl import load_workbook
    except ImportError:
        raise ValueError("reading it needs `pip install openpyxl`. Or save it as CSV.") from None

    def typed(value: object) -> str:
        if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
            return "#DATE!"  # what was typed is lost: Excel makes dates of 1/2 and 3-4
        if type(value) in (int, float):
            return Number(f"{value:.15g}")
        return "" if value is None else str(value)

    tables = {}
    for sheet in load_workbook(path, read_only=True, data_only=True):
        sheet.reset_dimensions()  # some programs write a size that would cut the sheet short
        rows = enumerate((list(map(typed, cells)) for cells in sheet.iter_rows(values_only=True)), 1)
        if names := next(filter(None, (as_header(cells, header) for _, cells in islice(rows, 100))), None):
            tables[sheet.title] = names, rows
    if not tables:
        raise no_header(header)
    for title in of_split(str(path), list(tables), split):
        names, rows = tables[title]
        for n, cells in rows:
            if is_data(cells, names):
                place = f"{title}:{n}" if len(tables) > 1 else n
                yield place, dict.fromkeys(names) | dict(zip(names, cells, strict=False))
