"""For rlgssl.py and selfplay.py: keeps each run's metrics, and draws and compares runs over their seeds."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from data import digest
from experiments.plot import read_log
from experiments.tables import over_seeds, write_figure
from run_folder import json_lines, lock, write

Metrics = list[dict[str, Any]]


def trial_folder(name: str, cfg: Any, own: dict[str, Any], *sources: str) -> Path:
    """Named after all that decides the run, so that other settings or edited code never overwrite or reuse it."""
    settings = {key: value for key, value in vars(cfg).items() if key != "out" and not isinstance(value, list)} | own
    folder = Path(cfg.out) / f"{name}-{digest([json.dumps(settings), *map(Path, sources)])[:8]}"
    with lock(folder):
        write(folder / "config.json", json.dumps(settings, indent=2))
    return folder


def keep(folder: Path, lines: Iterable[dict[str, Any]]) -> Metrics:
    """Runs a generator of metrics into the folder, unless it has already run to its end there."""
    if not (folder / "finished").exists():
        with lock(folder), open(folder / "metrics.jsonl", "w", buffering=1) as file:
            file.writelines(json_lines([line]) for line in lines)
        (folder / "finished").touch()
    return list(read_log(folder / "metrics.jsonl"))


def draw(out: str, title: str, runs: dict[str, list[Metrics]], x: str, panels: list[str]) -> None:
    """Writes and prints the mean and standard error over each label's seeds."""
    rows = {
        label: over_seeds([{(name, line[x]): line.get(name) for name in panels for line in run} for run in seeds])
        for label, seeds in runs.items()
    }
    measured = {label: {key: each for key, each in values.items() if each} for label, values in rows.items()}
    write_figure(Path(out) / "results", f"### {title}", measured, x)
