"""For RLGSSL and self-play: keeps each run's metrics, and draws and compares runs over their seeds."""

import json
from collections.abc import Iterable
from pathlib import Path

from experiments.tables import over_seeds, write_figure
from run_folder import claim
from support.files import Json, digest, json_lines, read_lines, source_hash, write

Metrics = list[Json]


def trial_folder(name: str, cfg: object, own: Json, script: str) -> Path:
    """Named after all that decides the run, so that other settings or edited code never overwrite or reuse it."""
    settings = {key: value for key, value in vars(cfg).items() if key != "out" and not isinstance(value, list)} | own
    folder = Path(vars(cfg)["out"]) / f"{name}-{digest([json.dumps(settings), source_hash(script)])[:8]}"
    with claim(folder):
        write(folder / "config.json", json.dumps(settings, indent=2))
    return folder


def keep(folder: Path, lines: Iterable[Json]) -> Metrics:
    """Runs a generator of metrics into the folder, unless it has already run to its end there."""
    if not (folder / "finished").exists():
        with claim(folder), open(folder / "metrics.jsonl", "w", buffering=1) as file:
            file.writelines(json_lines([line]) for line in lines)
        (folder / "finished").touch()
    return list(read_lines(folder / "metrics.jsonl"))


def draw(out: str, title: str, runs: dict[str, list[Metrics]], x: str, panels: list[str]) -> None:
    """Writes and prints the mean and standard error over each label's seeds."""
    rows = {
        label: over_seeds([{(name, line[x]): line.get(name) for name in panels for line in run} for run in seeds])
        for label, seeds in runs.items()
    }
    measured = {label: {key: each for key, each in values.items() if each} for label, values in rows.items()}
    write_figure(Path(out) / "results", f"### {title}", measured, x)
