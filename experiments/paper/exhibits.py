"""Boils each run down to a small summary, and turns summaries into tables and figures."""

import json
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from eval import OUT_OF_DISTRIBUTION
from experiments.paper.runs import Entry, Exhibit
from experiments.plot import curve
from experiments.tables import Values, markdown, over_seeds, save, write_figure, write_table
from rewards import REWARDS
from support.files import Json, read_lines

Summary = Json


def summarise(folder: Path) -> Summary:
    """All that the exhibits need from a training run or from eval.py's folder: a few kilobytes."""
    trained = (folder / "metrics.jsonl").exists()
    scores = json.loads((folder / ("benchmarks" if trained else "") / "results.json").read_text())["benchmarks"]
    kept = ("problems", "accuracy", "stderr", "format", "format_stderr", "type", "pass_at", "cut_off", "tokens")
    summary: Summary = {"benchmarks": {name: {key: s.get(key) for key in kept} for name, s in scores.items()}}
    if trained:
        lines = list(read_lines(folder / "metrics.jsonl"))
        ranks = json.loads((folder / "config.json").read_text())["ranks"]
        seconds = [0.0, *accumulate(ranks * (line["seconds"] - line["time_eval"]) for line in lines)]
        demonstrations = [0, *(line["demonstrations"] for line in lines)]
        summary |= {"steps": len(lines), "seconds": seconds[-1], "demonstrations": demonstrations[-1]}
        curves = {name: [x[::5] for x in curve(lines, name)] for name in ("entropy", "core_reward", "length")}
        steps, accuracy = curves["eval_accuracy"] = list(curve(lines, "eval_accuracy"))
        curves["eval_reward"] = [steps, accuracy + REWARDS["format"].high * curve(lines, "eval_format")[1]]  # Figure 3
        summary["curves"] = {name: [xs.astype(int).tolist(), ys.tolist()] for name, (xs, ys) in curves.items()}
        costs = {"seconds": seconds, "demonstrations": demonstrations}
        summary["spent"] = {name: [spent[int(step)] for step in steps] for name, spent in costs.items()}
    return json.loads(json.dumps(summary), parse_float=lambda number: float(f"{float(number):.4g}"))


def accuracies(summary: Summary) -> dict[str, float]:
    """In percent."""
    found = {name: 100 * score["accuracy"] for name, score in summary["benchmarks"].items()}
    return found | {"average": fmean(value for name, value in found.items() if name not in OUT_OF_DISTRIBUTION)}


def table_row(exhibit: Exhibit, entry: Entry, summaries: Summary, benchmarks: list[str], small: bool) -> Summary:
    """One seed's value for each column."""
    row: dict[str, float | None] = {}
    if benchmarks:
        found, last = accuracies(summaries["scores"]), [name for name in benchmarks if name in OUT_OF_DISTRIBUTION]
        row = {name: found.get(name) for name in [*benchmarks[: len(benchmarks) - len(last)], "average", *last]}
    if "auxiliary" in exhibit.shows:
        reward, scores = entry.flags.get("reward"), summaries["type" if "type" in summaries else "scores"]["benchmarks"]
        values = [score[reward] for score in scores.values() if score.get(reward) is not None]
        row["auxiliary"] = 100 * fmean(values) if values else None
    if "device hours" in exhibit.shows:
        seconds = summaries["run"]["seconds"]
        row |= {"seconds": seconds} if small else {"device hours": seconds / 3600}
    return row | {name: summaries["run"][name] for name in ("demonstrations", "steps") if name in exhibit.shows}


def figure_points(exhibit: Exhibit, summaries: Summary) -> dict[tuple[str, Any], float]:
    """One seed's value at each (panel, x)."""
    if exhibit.suite:
        scores = summaries["scores"]["benchmarks"]
        return {(name, int(k)): value for name, score in scores.items() for k, value in score["pass_at"].items()}
    curves = summaries["run"]["curves"]
    return {(name, x): y for name in exhibit.shows for x, y in zip(*curves[name], strict=True)}


def cost_points(exhibit: Exhibit, runs: list[Summary]) -> Values:
    """Accuracy at each evaluation, against the mean that the seeds had spent by then. Each seed's last is kept."""
    accuracy, points = [run["curves"]["eval_accuracy"][1] for run in runs], {}
    for panel in exhibit.shows:
        for i in [*range(min(map(len, accuracy)) - 1), -1]:
            points[panel, fmean(run["spent"][panel][i] for run in runs)] = [each[i] for each in accuracy]
    return points


def write_search(path: Path, found: dict[str, dict[float, float]]) -> None:
    table = [["method", *(f"lr {lr:g}" for lr in next(iter(found.values()), ()))]]
    for method, scores in found.items():
        table.append([method, *(f"**{x:.1f}**" if x == max(scores.values()) else f"{x:.1f}" for x in scores.values())])
    records = [[method, *trial] for method, scores in found.items() for trial in scores.items()]
    heading = "### search: Learning rates\n\nAverage accuracy on the validation sets."
    save(path, f"{heading}\n\n{markdown(table)}", [["method", "lr", "average"], *records])


def write_exhibit(
    path: Path, exhibit: Exhibit, rows: list[tuple[Entry, list[Summary]]], benchmarks: list[str], cfg: Any
) -> dict[str, Values]:
    """Takes each entry with its summaries, seed by seed. Returns the values behind each row or curve."""
    values, small = {}, cfg.scale == "small"
    for entry, seeds in rows:
        if "table" in path.name:
            values[entry.label] = over_seeds([table_row(exhibit, entry, each, benchmarks, small) for each in seeds])
        elif path.name == "cost":
            values[entry.label] = cost_points(exhibit, [each["run"] for each in seeds])
        else:
            values[entry.label] = over_seeds([figure_points(exhibit, each) for each in seeds])
    seed_list = ", ".join(map(str, cfg.seeds))
    heading = f"### {path.name}: {exhibit.title}\n\nMean and standard error over seeds {seed_list}."
    if "table" in path.name:
        write_table(path, heading, values, {entry.label: entry.published for entry, _ in rows})
    else:
        write_figure(path, heading, values, "cost" if path.name == "cost" else "k" if exhibit.suite else "step")
    return values
