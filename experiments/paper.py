"""Runs the paper's tables and figures by name, and writes each as Markdown, CSV and, for a figure, a picture.

    python -m experiments.paper --only table2 figure4               # small: the built-in task, on any machine
    python -m experiments.paper --scale paper --only table2 --print # the commands, for a cluster's scheduler

Runs are shared between tables. Finished ones are skipped, and the others resume. paper_runs.py declares them.
"""

import csv
import json
import math
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal, NamedTuple

from matplotlib.figure import Figure

import data
import eval as evaluation
from experiments.paper_runs import EXHIBITS, Entry, Exhibit
from experiments.plot import curve, read_log
from rewards import REWARDS
from run_folder import parse_flags, run_command


@dataclass
class Settings:
    only: list[str] = field(default_factory=lambda: list(EXHIBITS))  # which tables and figures
    scale: Literal["small", "paper"] = "small"  # paper: its models, data and benchmarks, on GPUs
    seeds: list[int] = field(default_factory=list)  # 1 2 3 at the small scale, and 1 at the paper's
    ranks: int = 0  # for each run; 0 is 4 at the paper's scale, and 1 at the small one
    extra: str = ""  # more flags for every training run, in quotes
    print: bool = False  # print the commands that are still to run, in order, and run none
    out: str = "runs"  # everything goes under OUT/SCALE


BUILTIN = ["builtin:easy", "builtin:hard"]
SMALL = dict(preset="demo", data=BUILTIN, rows=[3200, 3200], bench=BUILTIN, eval_every=20)
START = dict(preset="demo", method="sft", data=BUILTIN, bench=BUILTIN, rows=[18000, 6000], steps=450, lr=2e-3)
STARTS = {"Qwen2.5-Math-1.5B": 0, "Qwen2.5-Math-7B": 0, "small only": 0, "Qwen2.5-7B": 1, "Qwen3-4B-Base": 2}  # seeds
SUITES: dict[str, dict[str, dict[str, Any]]] = {  # flags of eval.py
    "paper": {
        "main": dict(bench=evaluation.PAPER),
        "nft": dict(bench=["aime24", "math500", "aime25", "amc23", "olympiadbench", "minerva"]),
        "pass": dict(bench=["aime24", "aime25"]),
        "type": dict(bench=[f"{{levels}}/test-{level}.jsonl" for level in range(5)]),  # benchmarks have no types
    },
    "small": {
        **dict.fromkeys(["main", "nft", "type"], dict(bench=BUILTIN, max_new_tokens=64)),
        "pass": dict(bench=BUILTIN, max_new_tokens=64, k=32, limit=200),
    },
}


class Job(NamedTuple):
    module: str
    arguments: list[str]
    folder: Path
    result: Path  # exists once the job is finished


class Plan:
    """Turns entries into jobs, each after those that it needs. Equal flags give one folder, and so one job."""

    def __init__(self, cfg: Settings) -> None:
        self.cfg, self.root, self.small = cfg, Path(cfg.out) / cfg.scale, cfg.scale == "small"
        self.jobs: dict[Path, Job] = {}

    def add(self, module: str, folder: Path, flags: dict[str, Any], result: str, extra: str = "") -> Path:
        arguments = []
        for name, value in (flags | {"out": folder}).items():
            if value is True:
                arguments.append(f"--{name}")
            elif value is not None:
                arguments += [f"--{name}", *map(str, value if isinstance(value, list) else [value])]
        self.jobs.setdefault(folder, Job(module, arguments + shlex.split(extra), folder, folder / result))
        return folder

    def train(self, name: str, flags: dict[str, Any]) -> Path:
        return self.add("experiments.baselines", self.root / name, flags, "benchmarks/results.json", self.cfg.extra)

    def has(self, entry: Entry) -> bool:
        return entry.flags["model"] in STARTS if self.small else entry.flags["model"] != "small only"

    def model(self, name: str, reward: str = "base") -> tuple[str, str]:
        """(A short name, what --model takes.) At the small scale, a brief SFT run stands in for pretraining."""
        if not self.small:
            return name, f"Qwen/{name}"
        start = f"start{STARTS[name]}"
        model = self.train(start, START | {"seed": STARTS[name]}) / "model"
        if reward != "base":  # a pretrained model half follows another system prompt, and ours must learn to
            model = (
                self.train(f"{start}-{reward}", START | dict(model=model, reward=reward, steps=50, lr=1e-3)) / "model"
            )
        return start, str(model)

    def levels(self) -> Path:
        source: dict[str, Any] = dict(data=[data.GSM8K, data.OPENR1], paper_filters=True)
        if self.small:
            source = dict(preset="demo", data=BUILTIN, rows=[6000, 6000])
        flags = {"model": self.model("Qwen2.5-Math-7B")[1], **source}
        return self.add("experiments.levels", self.root / "levels", flags, "test-4.jsonl", self.cfg.extra)

    def run(self, entry: Entry, seed: int) -> Path:
        """The folder of the entry's training run, or just a place for the scores of a model that is not trained."""
        flags = dict(entry.flags)
        short, model = self.model(flags.pop("model"), flags.get("reward", "base"))
        name = "-".join([short, *(f"{key}_{value}" for key, value in sorted(flags.items())), f"seed{seed}"])
        if "method" not in flags:
            return self.root / name
        shared: dict[str, Any] = SMALL if self.small else dict(preset="paper", bench=["math500"])
        shared = shared | {"epochs": None if flags["method"].startswith("sft") else 1}
        if (level := flags.pop("level", None)) is not None:
            files = [f"{self.levels()}/train-{i}.jsonl" for i in range(5) if level in (i, "all")]
            shared |= dict(data=files, rows=None, bench=[f"{self.levels()}/test-{i}.jsonl" for i in range(5)])
        return self.train(name, shared | flags | {"model": model, "seed": seed})

    def scores(self, entry: Entry, seed: int, suite: str) -> Path:
        run, flags = self.run(entry, seed), dict(SUITES[self.cfg.scale][suite])
        if suite == "type" and not self.small:
            flags["bench"] = [path.format(levels=self.levels()) for path in flags["bench"]]
        if self.small and suite != "pass":
            suite = "main"  # they are all the same
        model = run / "model" if "method" in entry.flags else self.model(entry.flags["model"])[1]
        return self.add("eval", run / f"eval-{suite}", flags | {"model": model, "seed": seed}, "results.json")

    def needs(self, exhibit: Exhibit, entry: Entry, seed: int) -> dict[str, Path]:
        folders = {"run": self.run(entry, seed)}
        if exhibit.suite:
            folders["scores"] = self.scores(entry, seed, exhibit.suite)
        if "auxiliary" in exhibit.shows and entry.flags.get("reward") == "type":
            folders["type"] = self.scores(entry, seed, "type")
        return folders


def command(job: Job, ranks: int) -> list[str]:
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={ranks}"] if ranks > 1 else []
    return [sys.executable, *launcher, "-m", job.module, *job.arguments]


def execute(job: Job, ranks: int) -> None:
    if subprocess.run(command(job, ranks)).returncode:
        sys.exit(f"The job for {job.folder} failed. Once that is mended, run this again to go on.")


# ---- Reading results -------------------------------------------------------------------------------------


def benchmark_scores(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "results.json").read_text())["benchmarks"]


def table_row(exhibit: Exhibit, entry: Entry, folders: dict[str, Path], scale: str) -> dict[str, float | None]:
    """One seed's value for each column. Scores are percentages."""
    row: dict[str, float | None] = {}
    if exhibit.suite:
        scores, names = benchmark_scores(folders["scores"]), SUITES[scale][exhibit.suite]["bench"]
        averaged = [name for name in names if name not in ("mmlu_pro", "gpqa")]  # those are out of distribution
        accuracy = {name: 100 * score["accuracy"] for name, score in scores.items()}
        accuracy["average"] = fmean(accuracy[name] for name in averaged)
        row = {name: accuracy.get(name) for name in [*averaged, "average", *names[len(averaged) :]]}
    if "auxiliary" in exhibit.shows:
        reward, scores = entry.flags.get("reward"), benchmark_scores(folders.get("type", folders["scores"]))
        values = [score[reward] for score in scores.values() if score.get(reward) is not None]
        row["auxiliary"] = 100 * fmean(values) if values else None
    if "steps" in exhibit.shows:
        metrics, config = (folders["run"] / name for name in ("metrics.jsonl", "config.json"))
        lines = list(read_log(metrics))
        seconds = sum(line["seconds"] - line["time_eval"] for line in lines) * json.loads(config.read_text())["ranks"]
        used = lines[-1]["demonstrations"] if lines else 0
        costs = {"device hours": seconds / 3600, "demonstrations": used, "steps": len(lines)}
        row |= {name: value for name, value in costs.items() if name in exhibit.shows}
    return row


def figure_points(exhibit: Exhibit, entry: Entry, folders: dict[str, Path]) -> dict[tuple[str, float], float]:
    """One seed's value at each (panel, x)."""
    if exhibit.suite:
        scores = benchmark_scores(folders["scores"])
        return {(name, int(k)): value for name, score in scores.items() for k, value in score["pass_at"].items()}
    metrics = list(read_log(folders["run"] / "metrics.jsonl"))
    for line, when in ((line, when) for line in metrics for when in ("", "_before")):
        if f"eval_accuracy{when}" in line:  # Figure 3's total reward on held-out problems
            format_reward = line[f"eval_format{when}"] * REWARDS["format"].high
            line[f"eval_reward{when}"] = line[f"eval_accuracy{when}"] + format_reward
    return {(name, x): y for name in exhibit.shows for x, y in zip(*curve(metrics, name), strict=True)}


def over_seeds(results: list[dict[Any, Any]]) -> dict[Any, tuple[float | None, float | None]]:
    """The mean and its standard error, for each key that every seed has."""
    summary: dict[Any, tuple[float | None, float | None]] = {}
    for key in (key for key in results[0] if all(key in result for result in results)):
        values = [result[key] for result in results if result[key] is not None]
        error = stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        summary[key] = (fmean(values) if values else None, error)
    return summary


# ---- Writing them ----------------------------------------------------------------------------------------


def cell(mean: float | None, error: float | None, *, published: str | None = None) -> str:
    digits = 3 if mean and abs(mean) < 1 else 1
    ours = "-" if mean is None else f"{mean:,.{digits}f}" + ("" if error is None else f" ± {error:,.{digits}f}")
    return f"{ours} ({published})" if published else ours


def save(path: Path, heading: str, table: list[list[str]], records: list[list[Any]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in (table[0], ["---"] * len(table[0]), *table[1:])]
    path.with_suffix(".md").write_text(text := "\n".join([heading, "", *lines, ""]), encoding="utf-8")
    with open(path.with_suffix(".csv"), "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(records)
    print(text)


def write_table(path: Path, heading: str, rows: list[tuple[str, str, Any]]) -> None:
    table, records = [["", *rows[0][2]]], [["row", "column", "mean", "stderr", "published"]]
    for label, published, summary in rows:
        theirs = dict(zip(summary, published.split(), strict=True)) if published else {}
        table.append([label, *(cell(*summary[column], published=theirs.get(column)) for column in summary)])
        records += [[label, column, *summary[column], theirs.get(column, "")] for column in summary]
    note = " The paper's own values are in brackets." if any(published for _, published, _ in rows) else ""
    save(path, heading + note, table, records)


def write_figure(path: Path, heading: str, rows: list[tuple[str, str, Any]], x_name: str) -> None:
    panels = list(dict.fromkeys(panel for _, _, summary in rows for panel, _ in summary))
    figure = Figure(figsize=(6 * max(1, len(panels)), 4), layout="constrained")
    axes = dict(zip(panels, figure.subplots(1, max(1, len(panels)), squeeze=False)[0], strict=False))
    table, records = [["last value", *panels]], [["curve", "panel", x_name, "mean", "stderr"]]
    for i, (label, _, summary) in enumerate(rows):
        table.append([label])
        for panel, ax in axes.items():
            points = [(x, mean, error) for (name, x), (mean, error) in summary.items() if name == panel]
            records += [[label, panel, *point] for point in points]
            table[-1].append(cell(*points[-1][1:]) if points else "-")
            xs = [x for x, _, _ in points]
            ax.plot(xs, [mean for _, mean, _ in points], color=f"C{i}", label=label, marker="." if len(xs) < 30 else "")
            bounds = ([mean + sign * (error or 0) for _, mean, error in points] for sign in (-1, 1))
            ax.fill_between(xs, *bounds, color=f"C{i}", alpha=0.2, linewidth=0)
            ax.set(xlabel=x_name, title=panel)
            ax.legend(frameon=False)
    figure.savefig(path.with_suffix(".png"), dpi=100)
    save(path, f"{heading}\n\n![{path.name}]({path.name}.png)", table, records)


def write_exhibit(name: str, plan: Plan) -> None:
    exhibit, cfg, rows = EXHIBITS[name], plan.cfg, {}
    entries = list(filter(plan.has, exhibit.entries))
    models = {entry.flags["model"]: plan.model(entry.flags["model"])[0] for entry in entries}
    for entry in entries:
        label = f"{entry.label}, {models[entry.flags['model']]}" if len(set(models.values())) > 1 else entry.label
        seeds = [plan.needs(exhibit, entry, seed) for seed in cfg.seeds]
        results: list[dict[Any, Any]] = [
            table_row(exhibit, entry, folders, cfg.scale) if "table" in name else figure_points(exhibit, entry, folders)
            for folders in seeds
        ]
        rows[label] = (label, "" if plan.small else entry.published, over_seeds(results))
    heading = f"### {name}: {exhibit.title}\n\nMean and standard error over seeds {', '.join(map(str, cfg.seeds))}."
    (plan.root / "results").mkdir(exist_ok=True)
    if "table" in name:
        write_table(plan.root / "results" / name, heading, list(rows.values()))
    else:
        write_figure(plan.root / "results" / name, heading, list(rows.values()), "k" if exhibit.suite else "step")


def main(argv: list[str] | None = None) -> None:
    cfg = Settings(**parse_flags(Settings, __doc__, argv))
    if unknown := set(cfg.only) - EXHIBITS.keys():
        sys.exit(f"--only {unknown.pop()} is not one of {', '.join(EXHIBITS)}.")
    plan = Plan(cfg)
    cfg.seeds, ranks = cfg.seeds or ([1, 2, 3] if plan.small else [1]), cfg.ranks or (1 if plan.small else 4)
    for name in cfg.only:
        done = len(plan.jobs)
        for entry in filter(plan.has, EXHIBITS[name].entries):
            for seed in cfg.seeds:
                plan.needs(EXHIBITS[name], entry, seed)
        for job in list(plan.jobs.values())[done:]:
            record = job.folder / "command.json"  # so that other flags are refused by the job, not skipped by us
            if job.result.exists() and (not record.exists() or json.loads(record.read_text()) == job.arguments):
                continue
            print(shlex.join(command(job, ranks)), flush=True)
            if not cfg.print:
                execute(job, ranks)
                record.write_text(json.dumps(job.arguments))
        if not cfg.print:
            write_exhibit(name, plan)


if __name__ == "__main__":
    run_command(main)
