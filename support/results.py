"""Writes and prints the scores that it is given: results.json, graded.jsonl and the table."""

import json
import sys
from pathlib import Path

from support.console import say
from support.files import Json, json_lines, replacing, write

COLUMNS = {  # each heading's key and format
    "problems": ("problems", "d"), "k": ("k", "d"), "avg@k": ("accuracy", ".1%"), "std err": ("stderr", ".1%"),
    "pass@k": ("pass@k", ".1%"), "reward": ("core_reward", ".3f"), "no box": ("no_box", ".1%"),
    "cut off": ("cut_off", ".1%"), "format": ("format", ".1%"), "type": ("type", ".1%"),
    "killed": ("checks_killed", "d"),
}  # fmt: skip


def refuse_foreign(out: Path) -> None:
    if not (out / "scored").is_dir() and any((out / name).exists() for name in ("results.json", "graded.jsonl")):
        sys.exit(f"--out {out} holds results that are not ours. Choose another folder.")


def write_results(out: Path, results: Json, graded: dict[str, list[Json]]) -> None:
    (out / "scored").mkdir(exist_ok=True)  # it marks the folder as ours
    with replacing(out / "graded.jsonl") as file:
        for name, lines in graded.items():
            file.write(json_lines({"benchmark": name} | line for line in lines))
    write(out / "results.json", json.dumps(results, indent=2))

    table = results["benchmarks"]
    boxes = all(score["no_box"] is not None for score in table.values())
    hidden = ("reward",) if boxes else ("no box", "format", "type")
    shown = {heading: column for heading, column in COLUMNS.items() if heading not in hidden}
    width = max(map(len, ["benchmark", *table]))
    say("benchmark".ljust(width) + "".join(f"{heading:>9}" for heading in shown))
    for name, score in table.items():
        score = score | {"pass@k": score["pass_at"][str(score["k"])]}
        cells = ("-" if score[key] is None else format(score[key], form) for key, form in shown.values())
        say(name.ljust(width) + "".join(f"{cell:>9}" for cell in cells))
    if boxes:
        say("format and type score the tags of Eq. 7 and the label of Eq. 8, which only their own --reward asks for.")
    else:
        say("avg@k is the share that earn full marks, and reward the mean core reward.")
    for name, score in table.items():
        if score.get("trained_on"):
            say(f"{name} is not held out: {score['trained_on']:,} of its problems are in the training set.")
    if "in_distribution_average" in results:
        say(f"In-distribution average: {results['in_distribution_average']:.1%}")
