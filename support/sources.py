"""Files, folders and Hub sets to records, with every value as it was typed. No torch."""

import csv
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from support import toy
from support.console import first_line, or_exit
from support.files import Json, cache_folder, digest

REVISIONS = {
    "open-r1/OpenR1-Math-220k": "e4e141ec9dea9f8326f4d347be56105859b2bd68",
    "TIGER-Lab/MMLU-Pro": "b189ec765aa7ed75c8acfea42df31fdae71f97be",
    "AI-MO/aimo-validation-amc": "69d78a4a2c840e82d69af6bc742bda09005f6316",
    "math-ai/aime25": "563bb8404243c5f09de6ec262f2db674fe5bce9b",
}
Record = tuple[int, Json]  # a line or row number, and the values as the source holds them


def records(source: str, split: str, header: tuple[str, ...]) -> Iterator[Record]:
    """Reads a file, a folder, a Hub id (owner/name[:config[:split]]) or builtin:easy|hard[:split]."""
    if source.startswith("builtin:"):
        yield from toy.records(*(source.split(":")[1:] + [split])[:2])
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
