"""Opens run folders of format version 1 (releases 0.1.0 to 0.3.0), which hold no rows and no hashes."""

import hashlib
import json
import sys
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path

from safetensors import safe_open

from support.chat import Chat
from support.console import or_exit, say
from support.files import Json, cache_folder, digest, read_lines
from support.sources import local_files


def checkpoint(path: Path) -> Json | None:
    """A state.json in today's form, if it is of version 1. That knew AdamW alone, with every parameter's moments."""
    try:
        saved = json.loads(path.read_bytes())
        step = saved["adam_step"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None
    weights = path.parent / saved["folder"] / "weights-0.safetensors"
    with or_exit(f"{weights} is damaged or missing"), safe_open(weights, "pt") as file:
        names = file.keys() if step else []
    moments = {"step": step, "exp_avg": {"by_rows": "exp_avg"}, "exp_avg_sq": {"by_rows": "exp_avg_sq"}}
    optimizer = {"type": "AdamW", "state": dict.fromkeys(names, moments), "groups": []}
    metrics = path.parent.parent / "metrics.jsonl"
    had_gradient = not metrics.exists() or any(line["grad_norm"] for line in read_lines(metrics))
    log = {"latest": saved["state"].pop("round_metrics"), "had_gradient": had_gradient}
    return saved | log | {"optimizer": optimizer, "files": {}}


def state(saved: Json, epoch_size: int) -> Json:
    """The loop's state, at the same place in its epoch, should the rows have been prepared again."""
    epoch, index = divmod(saved["prompts"], saved["epoch_size"])
    return saved | {"epoch_size": epoch_size, "prompts": epoch * epoch_size + min(index, epoch_size)}


def data_hash(chat: Chat, paths: Iterable[Path]) -> str:
    """As version 1 took it, when a row had five fields."""
    vocabulary = sorted(chat.tokenizer.get_vocab().items())
    sha = hashlib.sha256(
        digest([json.dumps([vocabulary, chat.tokenizer.chat_template, chat.stop_ids])]).encode() + b"\0"
    )
    for path in paths:
        with open(path, "rb") as file:
            for line in file:
                sha.update(json.dumps(json.loads(line)[:5]).encode() + b"\n")
    return sha.hexdigest()[:16]


def cached_files(source: str) -> list[Path]:
    """The files that an earlier release prepared from a source of this name."""
    start = json.dumps([f"{Path(source).name}:"])[:-2].encode()  # of its first row, up to the line's number
    found = []
    for notes in cache_folder().glob("*.notes"):
        if (path := notes.with_suffix(".jsonl")).exists():
            with open(path, "rb") as file:
                found += [path] * (file.read(len(start)) == start)
    return found


def prepared_rows(old: Json, sources: list[str], chat: Chat, prepare: Callable[[str], Path]) -> list[Path]:
    """A file of prepared rows for each source of the run whose config.json is `old`."""

    def are_the_runs(paths: Iterable[Path]) -> bool:
        try:
            return data_hash(chat, paths) == old["data_hash"]
        except ValueError:  # a damaged file in the cache
            return False

    began = int(old["run_id"], 16)  # in nanoseconds
    written = [path.stat().st_mtime_ns for source in sources for path in local_files(source, "train")]
    untouched = [Path(each).name for each in sources] == [Path(each).name for each in old["data"]] and max(
        written, default=0
    ) <= began
    if untouched and (cached := next(filter(are_the_runs, product(*map(cached_files, sources))), None)):
        return list(cached)
    paths = list(map(prepare, sources))
    if are_the_runs(paths):
        say("The run's rows are no longer in the cache, so they were prepared again. They are the same.")
    elif untouched:
        say("The run's rows are no longer in the cache, so they were prepared again. It goes on with rows that differ.")
    else:
        advice = "If it has only moved, keep its name and its times (cp -p). Otherwise choose another --out."
        sys.exit(
            f"{old['out']} holds another run: its --data has been written since it began, or is other data. {advice}"
        )
    return paths
