"""When does SLS pay? It, SFT, GRPO and SFT-then-RL get equal seconds, with good, scarce or flawed demonstrations.

python -m experiments.choosing                       # both tasks; docs/results.md has the protocol
python -m experiments.choosing --tasks arithmetic

Each run gets one thread. Run the command again to go on: finished runs are kept.
"""

import gc
import json
import math
import multiprocessing
import os
import random
import re
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass, field
from itertools import islice
from multiprocessing.process import BaseProcess
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, cast

import sls
from examples import lineup
from experiments import baselines
from experiments.paper.runs import START
from experiments.tables import cell, estimate, markdown, save
from experiments.trials import keep, trial_folder
from run_folder import parse_flags, run_command
from support import toy
from support.files import Json, json_lines, read_lines, write

METHODS = {"start": "The start", "sls": "SLS", "sft": "SFT", "grpo": "GRPO", "sft_then_rl": "SFT-then-RL"}
RATES = [1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
SCARCE = 20  # one row in this many keeps its demonstration
FLAWED = 0.3  # the chance that a step of the working gets a wrong result


class Task(NamedTuple):
    seconds: float
    conditions: list[str]
    first_rates: dict[str, float]  # where each method's search begins. For sft_then_rl, of its second stage
    flags: Json


TASKS = {
    "arithmetic": Task(
        20,
        ["all", "scarce", "flawed"],
        dict(sls=3e-4, sft=1e-3, grpo=1e-4, sft_then_rl=1e-4),
        dict(preset="demo"),
    ),
    "lineup": Task(
        80,
        ["all", "scarce"],
        dict(sls=1e-4, sft=1e-4, grpo=3e-5, sft_then_rl=1e-5),
        dict(reward=lineup.__file__, batch_size=8, max_new_tokens=16),
    ),
}


@dataclass
class Settings:
    tasks: list[str] = field(default_factory=lambda: list(TASKS))  # the built-in one, and examples/lineup.py
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for lineup
    scale: float = 1.0  # multiplies every run's seconds
    seeds: list[int] = field(default_factory=lambda: [1, 2, 3])  # that are reported. Seed 0 chooses the rates
    out: str = "runs/choosing"  # gets each task's table as .md and .csv, and its runs as .jsonl


def under(condition: str, rows: list[Json]) -> list[Json]:
    """A flawed demonstration still ends on the right answer, so no filter catches it."""
    rng = random.Random(0)

    def slip(result: re.Match[str]) -> str:
        return str((int(result[0]) + rng.randrange(1, 10)) % 10) if rng.random() < FLAWED else result[0]

    if condition == "flawed":
        return [row | {"solution": re.sub(r"\d(?=,)", slip, row["solution"])} for row in rows]
    return [row | {"solution": ""} if condition == "scarce" and i % SCARCE else row for i, row in enumerate(rows)]


def run(flags: Json, seconds: float) -> Json:
    """Trains until no more steps can begin within these seconds. Start-up, saving and scoring are off the clock."""
    deadline = None

    def timed(groups: list[sls.Group], state: sls.State, cfg: baselines.Settings, last: bool) -> sls.Steps:
        nonlocal deadline
        deadline = deadline or time.perf_counter() + seconds
        for step in baselines.chosen_method(groups, state, cfg, last):
            if state.step and time.perf_counter() > deadline:
                break
            yield step
        if time.perf_counter() > deadline:
            cfg.steps = max(1, state.step)

    out = Path(flags["out"])
    shutil.rmtree(out, ignore_errors=True)  # of a run that was stopped: its clock cannot resume
    flags = {"epochs": 100_000, "eval_every": 0, "save_minutes": math.inf} | flags
    with open(f"{out}.log", "w") as log, redirect_stdout(log), redirect_stderr(log):
        try:
            sls.train(cast(baselines.Settings, sls.configure(flags, baselines.Settings)), timed)
        except SystemExit as stop:
            if "not finite" in str(stop):
                return {"steps": 0, "seconds": 0, "accuracy": [0.0] * len(flags["bench"])}
            if not (out / "benchmarks").exists():  # a run with no gradient is scored first, and that is a result
                raise RuntimeError(f"{out}: {stop}") from None
    gc.collect()
    shutil.rmtree(out / "checkpoint")
    scores = json.loads((out / "benchmarks" / "results.json").read_text())["benchmarks"] if flags["bench"] else {}
    lines = list(read_lines(out / "metrics.jsonl"))
    totals = {"steps": len(lines), "seconds": round(sum(line["seconds"] for line in lines), 1)}
    return totals | {"accuracy": [100 * score["accuracy"] for score in scores.values()]}


class Study:
    """One task's files and runs."""

    def __init__(self, cfg: Settings, name: str, pool: Executor) -> None:
        self.cfg, self.name, self.task, self.pool = cfg, name, TASKS[name], pool
        self.folder = Path(cfg.out) / name
        self.folder.mkdir(parents=True, exist_ok=True)
        if name == "lineup":
            lineup.write_puzzles(self.folder)
            rows, self.start = list(read_lines(self.folder / "train.jsonl")), cfg.model
            self.validation, *self.tests = (f"{self.folder}/{x}.jsonl" for x in ("validation", "test", "harder"))
        else:
            rows = [row for _, row in islice(toy.records("easy", "train"), 6400)]
            self.validation, *self.tests = "builtin:easy:validation", "builtin:easy", "builtin:hard"
            start = trial_folder(f"{name}/start", cfg, START, __file__) / "sft"
            stages = [START | {"seed": 2, "out": start}]
            keep(start.parent, (pool.submit(run, flags, math.inf).result() for flags in stages))
            self.start = str(start / "model")
        for condition in self.task.conditions:
            own = under(condition, rows)
            write(self.folder / f"{condition}.jsonl", json_lines(own))
            write(self.folder / f"{condition}-sft.jsonl", json_lines(row for row in own if row["solution"]))

    def trial(self, condition: str, stages: dict[str, float], seed: int) -> Json:
        """Each stage is a method and its rate. They share the seconds equally, and each starts a new optimizer."""
        own = {"task": self.name, "demonstrations": condition, "rates": stages, "seed": seed}
        folder = trial_folder(f"{self.name}/{condition}-{'-'.join(stages)}-{seed}", self.cfg, own, __file__)
        seconds = self.task.seconds * self.cfg.scale / len(stages) * any(stages.values())

        def results() -> Iterator[Json]:
            model = self.start
            for i, (method, lr) in enumerate(stages.items(), 1):
                data = f"{self.folder}/{condition}{'-sft' * (method == 'sft')}.jsonl"
                bench = [] if i < len(stages) else self.tests if seed else [self.validation]
                flags: Json = dict(method=method, lr=lr, model=model, data=[data], bench=bench)
                flags["seed"] = seed + 1000 * (len(stages) - i)  # or the second would replay the first one's prompts
                yield self.pool.submit(run, self.task.flags | flags | {"out": f"{folder}/{method}"}, seconds).result()
                model = f"{folder}/{method}/model"
            for method in stages:
                shutil.rmtree(folder / method / "model", ignore_errors=True)

        done = keep(folder, results())
        totals = {key: sum(stage[key] for stage in done) for key in ("steps", "seconds")}
        print(json.dumps(result := own | done[-1] | totals), flush=True)
        return result

    def compare(self, condition: str, method: str, before: dict[str, float]) -> list[Json]:
        """The search's runs and then the seeds'. The search climbs RATES until both neighbours are no better."""
        last = "grpo" if before else method
        best = RATES.index(self.task.first_rates[method])
        tried: dict[int, Json] = {}
        with ThreadPoolExecutor() as threads:
            while new := [i for i in (best, best - 1, best + 1) if i in range(len(RATES)) and i not in tried]:
                runs = threads.map(lambda i: self.trial(condition, before | {last: RATES[i]}, 0), new)
                tried |= zip(new, runs, strict=True)
                best = max(tried, key=lambda i: tried[i]["accuracy"])
            seeds = threads.map(lambda seed: self.trial(condition, before | {last: RATES[best]}, seed), self.cfg.seeds)
            return [result | {"method": method} for result in (*tried.values(), *seeds)]

    def results(self) -> list[Json]:
        """GRPO reads no demonstration, so it runs once."""

        def line_of(condition: str, method: str) -> list[Json]:
            own = self.compare(condition, method, {})
            return own + (self.compare(condition, "sft_then_rl", own[-1]["rates"]) if method == "sft" else [])

        cells = [(condition, method) for condition in self.task.conditions for method in ("sls", "sft")]
        with ThreadPoolExecutor(len(cells) + 1) as threads:
            trained = threads.map(lambda each: line_of(*each), [("all", "grpo"), *cells])
            start = self.trial("all", {"sft": 0.0}, self.cfg.seeds[0]) | {"method": "start"}  # one step, at a rate of 0
            return sum(trained, [start])


def write_results(path: Path, results: list[Json]) -> None:
    write(path.with_suffix(".jsonl"), json_lines(results))
    cells: dict[tuple[str, str], list[Json]] = {}
    for result in results:
        if result["seed"]:
            condition = "" if result["method"] in ("start", "grpo") else result["demonstrations"]
            cells.setdefault((condition, METHODS[result["method"]]), []).append(result)
    table = [["Demonstrations", "Method", "Rate", "Steps", "Like the training problems", "Harder"]]
    records: list[list[object]] = [[*table[0][:4], "Like", "Its stderr", "Harder", "Its stderr"]]
    for key, runs in cells.items():
        like, harder = ([run["accuracy"][i] for run in runs] for i in (0, 1))
        rates = ", ".join(f"{rate:.0e}".replace("e-0", "e-") for rate in runs[0]["rates"].values() if rate)
        label = [*key, rates, rates and f"{fmean(run['steps'] for run in runs):.0f}"]
        table.append([*label, cell(like), cell(harder)])
        records.append([*label, *estimate(like), *estimate(harder)])
    save(path, markdown(table), records)


def end_with_parent() -> None:
    def watch() -> None:
        cast(BaseProcess, multiprocessing.parent_process()).join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(argv: list[str] | None = None) -> None:
    cfg = Settings(**parse_flags(Settings, __doc__, argv, tasks=TASKS))
    if not cfg.scale or 0 in cfg.seeds:
        sys.exit("--scale must be above 0, and --seeds must leave out 0, which chooses the rates.")
    os.environ["OMP_NUM_THREADS"] = "1"
    cores = min(8, os.cpu_count() or 1)
    with ProcessPoolExecutor(cores, multiprocessing.get_context("spawn"), end_with_parent) as pool:
        for name in cfg.tasks:
            write_results(Path(cfg.out) / name, Study(cfg, name, pool).results())


if __name__ == "__main__":
    run_command(main)
