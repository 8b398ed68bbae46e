"""From --bench to problems: names, Hub ids and files, with repeats merged and training problems counted."""

import random
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from support.chat import Chat
from support.console import say
from support.flags import Shared
from support.formats import SUFFIXES, suffix
from support.inputs import Inputs
from support.layouts import Columns, read_rows
from support.rows import Notes, Row, question, question_and_answer

BENCHMARKS = {
    "aime24": "HuggingFaceH4/aime_2024:default:train",
    "aime25": "math-ai/aime25:default:test",
    "amc": "AI-MO/aimo-validation-amc:default:train",
    "amc23": "math-ai/amc23:default:test",
    "math500": "HuggingFaceH4/MATH-500:default:test",
    "mmlu_pro": "TIGER-Lab/MMLU-Pro:default:test",
    "mmlu_pro_validation": "TIGER-Lab/MMLU-Pro:default:validation",
    "gpqa": "Idavidrein/gpqa:gpqa_diamond:train",
    "olympiadbench": "Hothan/OlympiadBench:OE_TO_maths_en_COMP:train",
    "minerva": "math-ai/minervamath:default:test",
    "gsm8k": "openai/gsm8k:main:test",
}
GPQA_ACCESS = "GPQA is gated: accept the terms at https://huggingface.co/datasets/Idavidrein/gpqa and `hf auth login`."


class Benchmark(NamedTuple):
    name: str
    rows: list[Row]  # each a problem of its own
    k: int
    trained_on: int | None = None  # how many of them a run's training set holds too

    def subset(self, limit: int | None) -> "Benchmark":
        """Always the same problems. Not the first ones, since benchmarks are often sorted by subject."""
        chosen = random.Random(0).sample(range(len(self.rows)), min(len(self.rows), limit or len(self.rows)))
        return self._replace(rows=[self.rows[i] for i in sorted(chosen)])


def name_and_source(spec: str) -> tuple[str, str]:
    """Reads one value of --bench."""
    name, named, source = spec.partition("=")
    if named and not Path(spec).exists():
        return name, source
    for name, hub in BENCHMARKS.items():
        if spec in (name, hub, hub.split(":")[0]):
            return name, hub
    is_local = Path(spec).exists() or Path(spec).is_absolute() or suffix(Path(spec)) in SUFFIXES  # or it once was
    return Path(spec).stem if is_local else spec, spec


def read_benchmark(source: str, cfg: Shared, boxes: bool) -> list[Row]:
    if source.isidentifier() and not Path(source).exists():
        sys.exit(f"--bench {source} is neither a file nor one of {', '.join(BENCHMARKS)}.")
    ours = source in BENCHMARKS.values() or source.startswith("builtin:")  # the column flags are for users' files
    notes = Notes()
    rows = [row for row, _ in read_rows(source, "test", Columns() if ours else cfg, notes, cfg.seed, boxes)]
    if notes or not ours:
        say(f"{source}: {notes}")
    return rows


def read_benchmarks(specs: list[str], cfg: Shared, chat: Chat, boxes: bool, kept: Inputs | None) -> list[Benchmark]:
    """Loads them all before any slow work, so that one that is missing is known at once."""
    benchmarks: dict[str, Benchmark] = {}
    for name, source in map(name_and_source, specs):
        if name in benchmarks:
            sys.exit(f"--bench has two benchmarks called {name}. Name them: NAME=FILE.")
        try:
            read = partial(read_benchmark, source, cfg, boxes)
            rows = kept.benchmark(source, read) if kept else read()
        except SystemExit as stop:
            if source != BENCHMARKS["gpqa"] or not isinstance(stop.code, str):
                raise
            if len(specs) == 1:
                sys.exit(f"{stop.code} {GPQA_ACCESS}")
            say(f"Skipping gpqa. {stop.code}\n{GPQA_ACCESS}")
            continue
        for row in rows:
            if chat.prompt_length(row, exact_above=cfg.context - 1) >= cfg.context:
                sys.exit(f"{row.id}: the problem is longer than the context of {cfg.context} tokens. See --context.")
        copies: dict[tuple[str, str], list[Row]] = {}  # some sets repeat each problem, to have it answered k times
        for row in rows:
            copies.setdefault(question_and_answer(row), []).append(row)
        k = min(map(len, copies.values()))
        if len(copies) < len(rows):
            say(f"{name}: its {len(rows):,} rows are {len(copies):,} problems.")
        benchmarks[name] = Benchmark(name, [same[0] for same in copies.values()], k)
    return list(benchmarks.values())


def questions(benchmarks: list[Benchmark]) -> list[set[str]]:
    return [set(map(question, bench.rows)) for bench in benchmarks]


def count_trained_on(benchmarks: list[Benchmark], training: Iterable[Row]) -> list[Benchmark]:
    asked = set(map(question, training if benchmarks else ()))
    return [bench._replace(trained_on=sum(question(row) in asked for row in bench.rows)) for bench in benchmarks]
