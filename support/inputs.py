"""A run's own copy of what it was given, so that it can go on without the start model, the data or the cache.

Each file of RUN/inputs/ is written once. inputs.json, which is written last, has their hashes and their origins.
"""

import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from support import version1
from support.chat import Chat
from support.console import WORLD, say
from support.files import Json, damaged, digest, json_lines, read_sealed, replacing, seal, write, write_sealed
from support.model import Model, copy_weights, model_hash, save_description
from support.paths import traits
from support.ranks import DEVICE
from support.rows import Row
from support.sources import local_files


def model_folder(run: Path) -> str:
    """The config and the tokenizer, and under --kl or --lora_rank the start model's weights."""
    return str(run / "inputs" / "model")


def keeps_start(settings: Json) -> bool:
    """As the reference, or as the frozen weights."""
    return bool(settings["kl"] or settings["lora_rank"])


def start_model(settings: Json) -> str:
    return model_folder(Path(settings["out"])) if keeps_start(settings) else settings["model"]


def row_files(run: Path, sources: int) -> list[Path]:
    return [run / "inputs" / f"rows-{i}.jsonl" for i in range(sources)]


def content(source: str, split: str) -> str | None:
    """A hash of a source's files, if they are on this machine."""
    files = local_files(source, split)
    return digest(files) if files else None


def describe_model(name: str, model: Model, cfg: Json) -> str:
    rope = f", RoPE theta {cfg['rope_theta']:,.0f}" * bool(cfg["rope_theta"])
    return f"Model   {name}: context {cfg['context']:,}{rope}, {cfg['dtype']}, {traits(model.config)}"


def announce(model: Model, cfg: Json) -> None:
    """The start-up summary's first lines. Inputs.summarise prints the rest."""
    say(describe_model(cfg["model"], model, cfg))
    if cfg["lora_rank"]:
        adapted = len(traits(model.config).projections)
        say(f"LoRA    rank {cfg['lora_rank']} on {adapted} projections. All else is frozen, as are a mixture's experts")
    say("Run     {out}: {0} x {1}, {engine} engine, {reward} reward, lr {lr:g}".format(WORLD, DEVICE.type, **cfg))
    say("Steps   {batch_size} prompts x {group_size} rollouts of up to {max_new_tokens:,} tokens".format(**cfg))


class Inputs:
    """For rank 0 alone."""

    def __init__(self, run: Path, old: Json) -> None:
        """`old` is the config.json of the run that goes on, if one does."""
        self.run = run
        self.folder = run / "inputs"
        self.old = old
        self.record: Json = {"files": {}, "sources": [], "benchmarks": []}
        self.are_kept = bool(old) and old["format_version"] > 1
        if not self.are_kept:
            shutil.rmtree(self.folder, ignore_errors=True)  # of a launch that got nowhere
            return
        record = read_sealed(self.folder / "inputs.json")
        path = damaged(self.folder, record["files"]) if record else self.folder / "inputs.json"
        if path or not record:
            advice = f"Restore it from a copy, or start from --model {run / 'model'} with another --out."
            sys.exit(f"{path} is damaged or missing. {advice}")
        self.record = record

    def model(self, name: str) -> str:
        """Where to find the config and the tokenizer. Format version 1 has them in model/."""
        if self.are_kept:
            return model_folder(self.run)
        return str(self.run / "model") if self.old and (self.run / "model" / "config.json").exists() else name

    def start_hash(self, name: str, needed: bool) -> str | None:
        """The start model's. If it is `needed` again, or has a new name, it must still be the same."""
        if not self.old:
            return model_hash(name)
        known = self.old.get("model_hash")
        in_doubt = name != self.old["model"] or (needed and known)
        if in_doubt and not known:
            sys.exit(f"{self.run} began from --model {self.old['model']}. Give that name: it need not exist any more.")
        if in_doubt and model_hash(name) != known:
            sys.exit(f"{self.run} holds another run: --model {name} is not its start. Choose another --out.")
        return known

    def check_sources(self, sources: list[str]) -> None:
        """Each must be gone or be what it was, under any name."""
        kept = self.record["sources"]
        if len(sources) != len(kept):
            sys.exit(f"{self.run} holds another run: --data was {self.old['data']}. Choose another --out.")
        for source, first, last_name in zip(sources, kept, self.old["data"], strict=True):
            is_gone = source == first["name"] and first["files"] and not any(map(os.path.exists, first["files"]))
            found = None if is_gone else content(source, "train")  # what is left of a folder may be another split
            if not (found == first["content"] if found else source in (first["name"], last_name)):
                sys.exit(
                    f"{self.run} holds another run: --data {source} is not what it began with. Choose another --out."
                )

    def prepared(self, sources: list[str], chat: Chat, prepare: Callable[[str], Path]) -> list[Path]:
        """For each source, a file of prepared rows to draw from. A run that has its rows needs none."""
        if self.are_kept:
            self.check_sources(sources)
            return []
        return version1.prepared_rows(self.old, sources, chat, prepare) if self.old else list(map(prepare, sources))

    def keep_rows(self, source: str, prepared: Path, lines: Iterable[str], left_out: int) -> None:
        """The next source's rows, as drawn."""
        path = row_files(self.run, len(self.record["sources"]) + 1)[-1]
        self.folder.mkdir(exist_ok=True)
        with replacing(path) as file:
            file.writelines(lines)
        if not path.stat().st_size:
            sys.exit(f"Every row of --data {source} is in a --bench, which leaves none to train on.")
        notes = (read_sealed(prepared.with_suffix(".json")) or {"notes": "an earlier release's cache"})["notes"]
        notes += f"; {left_out:,} left out: they are in a --bench" * bool(left_out)
        self.record["files"] |= seal(self.folder, [path.name])
        files = list(map(str, local_files(source, "train")))
        self.record["sources"].append(dict(name=source, files=files, content=content(source, "train"), notes=notes))

    def summarise(self, sources: list[str], sizes: list[int], benchmarks: list[tuple[str, int, int | None]]) -> None:
        """Each benchmark comes as (its name, its problems, how many of those are trained on)."""
        for source, size, kept in zip(sources, sizes, self.record["sources"], strict=True):
            say(f"Data    {source}: {size:,} rows, from {kept['notes']}")
        for name, size, shared in benchmarks:
            status = f"not held out, as {shared:,} are in the training set" if shared else "held out"
            say(f"Bench   {name}: {size:,} problems, {status}")

    def benchmark(self, source: str, read: Callable[[], list[Row]]) -> list[Row]:
        """The kept rows, unless the source is new to the run or has been edited."""
        found = content(source, "test")
        for kept in reversed(self.record["benchmarks"]):
            if kept["name"] == source and found in (None, kept["content"]):
                return [Row(*json.loads(line)) for line in (self.folder / kept["file"]).read_text().splitlines()]
        rows = read()
        name = f"bench-{len(self.record['benchmarks'])}.jsonl"
        self.folder.mkdir(exist_ok=True)
        write(self.folder / name, json_lines(rows))
        self.record["files"] |= seal(self.folder, [name])
        self.record["benchmarks"].append({"name": source, "content": found, "file": name})
        return rows

    def finish(self, model: Model, settings: Json, was_saved: bool) -> str | None:
        """Returns the start model's hash."""
        start = self.start_hash(settings["model"], needed=not (was_saved or keeps_start(settings)))
        if not self.are_kept:
            save_description(self.folder / "model", model)
            if keeps_start(settings):
                copy_weights(settings["model"], self.folder / "model", model.config, settings["seed"])
            self.record["files"] |= seal(self.folder, [f"model/{name}" for name in os.listdir(self.folder / "model")])
        write_sealed(self.folder / "inputs.json", self.record)
        return start
