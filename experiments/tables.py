"""Writes values over seeds as a Markdown table with its CSV, or as a figure."""

import csv
from pathlib import Path
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from eval import standard_error

Values = dict[Any, list[float]]  # for each column of a table, or each (panel, x) of a figure, a value per seed


def over_seeds(results: list[dict[Any, Any]]) -> Values:
    """Keeps the keys that every seed has."""
    shared = [key for key in results[0] if all(key in result for result in results)]
    return {key: [result[key] for result in results if result[key] is not None] for key in shared}


def estimate(values: list[float]) -> tuple[float | None, float | None]:
    return fmean(values) if values else None, standard_error(values)


def cell(values: list[float], published: str | None = None) -> str:
    mean, error = estimate(values)
    digits = 3 if mean and abs(mean) <= 1 else 0 if mean and mean > 1000 else 1
    ours = "-" if mean is None else f"{mean:,.{digits}f}" + ("" if error is None else f" ± {error:,.{digits}f}")
    return f"{ours} ({published})" if published else ours


def markdown(table: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (table[0], ["---"] * len(table[0]), *table[1:]))


def save(path: Path, text: str, records: list[list[Any]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".md").write_text(text, encoding="utf-8")
    with open(path.with_suffix(".csv"), "w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(records)
    print(text)


def write_table(path: Path, heading: str, rows: dict[str, Values], published: dict[str, str]) -> None:
    table = [["", *next(iter(rows.values()))]]
    records: list[list[Any]] = [["row", "column", "mean", "stderr", "published"]]
    for label, values in rows.items():
        theirs = dict(zip(values, published[label].split(), strict=True)) if published[label] else {}
        table.append([label, *(cell(values[column], theirs.get(column)) for column in values)])
        records += [[label, column, *estimate(values[column]), theirs.get(column, "")] for column in values]
    note = " The paper's own values are in brackets." if any(published.values()) else ""
    save(path, f"{heading}{note}\n\n{markdown(table)}", records)


def write_figure(path: Path, heading: str, rows: dict[str, Values], x_name: str) -> None:
    panels = list(dict.fromkeys(panel for values in rows.values() for panel, _ in values))
    grid = (1 + (len(panels) - 1) // 3, min(3, len(panels))) if panels else (1, 1)
    figure = Figure(figsize=(6 * grid[1], 4 * grid[0]), layout="constrained")
    axes = {panel: figure.add_subplot(*grid, i) for i, panel in enumerate(panels, 1)}
    table = [["last value", *panels]]
    records: list[list[Any]] = [["curve", "panel", x_name, "mean", "stderr"]]
    for i, (label, values) in enumerate(rows.items()):
        table.append([label])
        for panel, ax in axes.items():
            xs = [x for name, x in values if name == panel]
            points: list[Any] = [estimate(values[panel, x]) for x in xs]
            records += [[label, panel, x, *point] for x, point in zip(xs, points, strict=True)]
            table[-1].append(cell(values[panel, xs[-1]]) if xs else "-")
            ax.plot(xs, [mean for mean, _ in points], color=f"C{i}", label=label, marker="." if len(xs) < 30 else "")
            low, high = ([mean + sign * (error or 0) for mean, error in points] for sign in (-1, 1))
            ax.fill_between(xs, low, high, color=f"C{i}", alpha=0.2, linewidth=0)
            ax.set(**dict(xlabel=panel, ylabel="accuracy") if x_name == "cost" else dict(xlabel=x_name, title=panel))
            ax.legend(frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path.with_suffix(".png"), dpi=80)
    save(path, f"{heading}\n\n![{path.name}]({path.name}.png)\n\n{markdown(table)}", records)
