"""Runs the paper's tables and figures by name, and writes each as Markdown, CSV and, for a figure, a picture.

    python -m experiments.paper --only table2 figure4               # small: the built-in task, on any machine
    python -m experiments.paper --scale paper --only table2 --print # the commands, for a cluster's scheduler

Runs are shared between tables. Finished ones are skipped, and the others resume. runs.py declares them.
"""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import data
import eval as evaluation
from experiments.paper import claims, exhibits, runs
from experiments.paper.jobs import Runner
from experiments.paper.runs import EXHIBITS, LARGE, SMALL, START, STARTS, TEST, Entry, Exhibit
from run_folder import parse_flags, run_command
from sls import PRESETS
from support.files import Json


@dataclass
class Settings:
    only: list[str] = field(default_factory=lambda: list(EXHIBITS))  # which tables and figures
    scale: Literal["small", "paper"] = "small"  # paper: its models, data and benchmarks, on GPUs
    seeds: list[int] = field(default_factory=list)  # 1 2 3 at the small scale, and 1 at the paper's
    ranks: int = 0  # for each run; 0 is 4 at the paper's scale, and 1 at the small one
    parallel: int = 0  # jobs at once, a core each; 0 is up to 8 for small one-rank runs, and otherwise 1
    extra: str = ""  # more flags for every training run, in quotes. Give other flags another --out
    print: bool = False  # print the commands that are still to run, in order, and run none
    out: str = "runs"  # the runs go under OUT/SCALE
    results: str = ""  # gets the tables, the pictures and a summary of each run: OUT/SCALE/results


SUITES: dict[str, dict[str, Json]] = {  # flags of eval.py
    "paper": {
        "main": dict(bench=evaluation.PAPER),
        "nft": dict(bench=["aime24", "math500", "aime25", "amc23", "olympiadbench", "minerva"]),
        "pass": dict(bench=["aime24", "aime25"]),
        "type": dict(bench=[f"{{levels}}/test-{level}.jsonl" for level in range(5)]),  # benchmarks have no types
    },
    "small": {
        **dict.fromkeys(["main", "nft", "type"], dict(bench=TEST, max_new_tokens=64)),
        "pass": dict(bench=TEST, max_new_tokens=64, k=32, limit=200),
    },
}


class Plan:
    """Turns entries into jobs. Equal flags give one folder, and so one job."""

    def __init__(self, cfg: Settings, runner: Runner) -> None:
        self.cfg, self.small = cfg, cfg.scale == "small"
        self.root, self.jobs, self.add = runner.root, runner.jobs, runner.add
        self.lr: dict[str, float] = {}  # each method's, once its search is done

    def train(self, name: str, flags: Json) -> Path:
        return self.add("experiments.baselines", self.root / name, flags, "benchmarks/results.json")

    def entries(self, exhibit: Exhibit) -> list[Entry]:
        if self.small:
            return [entry for entry in exhibit.entries if entry.flags["model"] in STARTS]
        return [entry for entry in exhibit.entries if entry.flags["model"] != "small only"]

    def model(self, name: str, reward: str = "base") -> tuple[str, str]:
        """(A short name, what --model takes.)"""
        if not self.small:
            return name, f"Qwen/{name}"
        start = f"start{STARTS[name]}"
        model = self.train(start, START | {"seed": STARTS[name]}) / "model"
        if reward != "base":  # a pretrained model half follows another system prompt, and ours must learn to
            further = dict(model=model, reward=reward, steps=50, lr=1e-3)
            model = self.train(f"{start}-{reward}", START | further) / "model"
        return start, str(model)

    def levels(self) -> Path:
        source: Json = dict(data=[data.GSM8K, data.OPENR1], paper_filters=True)
        if self.small:
            source = dict(preset="demo", data=TEST, rows=[6000, 6000])
        flags = {"model": self.model(LARGE)[1], **source}
        return self.add("experiments.levels", self.root / "levels", flags, "rest-1.jsonl")

    def method_flags(self, method: str) -> Json:
        flags = dict(SMALL, lr=self.lr.get(method)) if self.small else dict(preset="paper", bench=["math500"])
        if not method.startswith("sft"):
            return flags | {"epochs": 1}
        if self.small:  # they take three or four epochs
            flags |= {"eval_every": 3 * SMALL["eval_every"], "sft_lr": self.lr["sft"] if method != "sft" else None}
        return flags

    def search(self, method: str) -> dict[float, Path]:
        shared = self.method_flags(method) | dict(method=method, model=self.model(LARGE)[1]) | runs.SEARCH
        return {lr: self.train(f"search-{method}-lr_{lr:g}", shared | {"lr": lr}) for lr in runs.LEARNING_RATES}

    def run(self, entry: Entry, seed: int) -> Path:
        """The folder of the entry's training run, or just a place for the scores of a model that is not trained."""
        flags = dict(entry.flags)
        short, model = self.model(flags.pop("model"), flags.get("reward", "base"))
        name = "-".join([short, *(f"{key}_{value}" for key, value in sorted(flags.items())), f"seed{seed}"])
        if "method" not in flags:
            return self.root / name
        shared = self.method_flags(flags["method"])
        if flags.get("reward") == "type" and not self.small:  # the levels' test sets score it, so leave those out
            shared |= dict(data=[f"{self.levels()}/rest-{i}.jsonl" for i in (0, 1)], rows=PRESETS["paper"]["rows"])
        if (level := flags.pop("level", None)) is not None:
            files = [f"{self.levels()}/train-{i}.jsonl" for i in range(5) if level in (i, "all")]
            shared |= dict(data=files, rows=None, bench=[f"{self.levels()}/test-{i}.jsonl" for i in range(5)])
        return self.train(name, shared | flags | {"model": model, "seed": seed})

    def scores(self, entry: Entry, seed: int, suite: str) -> Path:
        run, flags = self.run(entry, seed), dict(SUITES[self.cfg.scale][suite])
        if suite == "type" and not self.small:
            flags["bench"] = [path.format(levels=self.levels()) for path in flags["bench"]]
        if self.small and suite != "pass":  # the others are all the same, and a run ends by scoring them
            if run in self.jobs:
                return run
            suite = "main"
        model = run / "model" if run in self.jobs else self.model(entry.flags["model"])[1]
        return self.add("eval", run / f"eval-{suite}", flags | {"model": model, "seed": seed}, "results.json")

    def needs(self, exhibit: Exhibit, entry: Entry, seed: int) -> dict[str, Path]:
        folders = {"run": self.run(entry, seed)} if "method" in entry.flags else {}
        if exhibit.suite:
            folders["scores"] = self.scores(entry, seed, exhibit.suite)
        if "auxiliary" in exhibit.shows and entry.flags.get("reward") == "type":
            folders["type"] = self.scores(entry, seed, "type")
        return folders


def choose_learning_rates(methods: set[str], plan: Plan, runner: Runner) -> bool:
    """Fills plan.lr. Returns False if the search has only been printed."""
    found: dict[str, dict[float, float]] = {}
    two_stage = methods & {"sft_then_rl"}  # its first stage takes the rate that suits sft, so it is searched last
    for wave in (methods - two_stage | ({"sft"} if two_stage else set()), two_stage):
        trials = {(method, lr): folder for method in sorted(wave) for lr, folder in plan.search(method).items()}
        for folder in trials.values():
            runner.request(folder)
        summaries = {trial: runner.summary(folder) for trial, folder in trials.items()}
        if not all(summaries.values()):
            return False
        for (method, lr), summary in summaries.items():
            found.setdefault(method, {})[lr] = exhibits.accuracies(summary)["average"]
        plan.lr = {method: max(scores, key=scores.__getitem__) for method, scores in found.items()}
    if not plan.cfg.print:
        exhibits.write_search(runner.results / "search", found)
    return True


def write_exhibits(plan: Plan, runner: Runner) -> None:
    cfg, chosen = plan.cfg, {name: plan.entries(EXHIBITS[name]) for name in plan.cfg.only}
    methods = {entry.flags["method"] for entries in chosen.values() for entry in entries if "method" in entry.flags}
    if plan.small and not choose_learning_rates(methods, plan, runner):
        print("The other commands depend on these searches. Run them, then print again.", file=sys.stderr)
        return
    folders = {
        name: [[plan.needs(EXHIBITS[name], entry, seed) for seed in cfg.seeds] for entry in entries]
        for name, entries in chosen.items()
    }
    for folder in (f for rows in folders.values() for row in rows for needs in row for f in needs.values()):
        runner.request(folder)

    values = {}
    for name, entries in chosen.items():
        exhibit, rows = EXHIBITS[name], []
        models = [plan.model(entry.flags["model"])[0] for entry in entries]
        for entry, model, seeds in zip(entries, models, folders[name], strict=True):
            label = f"{entry.label}, {model}" if len(set(models)) > 1 else entry.label
            summaries = [{role: runner.summary(folder) for role, folder in needs.items()} for needs in seeds]
            rows.append((entry._replace(label=label, published="" if plan.small else entry.published), summaries))
        if not cfg.print:
            benchmarks = SUITES[cfg.scale][exhibit.suite]["bench"] if exhibit.suite else []
            values[name] = exhibits.write_exhibit(runner.results / name, exhibit, rows, benchmarks, cfg)
    if plan.small and values.keys() >= claims.EXHIBITS and len(cfg.seeds) > 1:
        claims.write_claims(runner.results / "claims", values)


def main(argv: list[str] | None = None) -> None:
    cfg = Settings(**parse_flags(Settings, __doc__, argv, only=EXHIBITS))
    small = cfg.scale == "small"
    cfg.seeds, cfg.ranks = cfg.seeds or ([1, 2, 3] if small else [1]), cfg.ranks or (1 if small else 4)
    cores = min(8, os.cpu_count() or 1) if small and cfg.ranks == 1 else 1
    cfg.parallel = 1 if cfg.print else cfg.parallel or cores
    runner = Runner(cfg, exhibits.summarise)
    try:
        write_exhibits(Plan(cfg, runner), runner)
    finally:
        runner.pool.shutdown(cancel_futures=True)


if __name__ == "__main__":
    run_command(main)
