"""Draws one or more runs, finished or not, as one picture.

python -m experiments.plot runs/demo                      # writes runs/demo/plot.png
python -m experiments.plot runs/sls runs/grpo --out both.png
"""

import argparse
import json
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from support.files import Json, read_lines

matplotlib.rcParams.update({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False})
PANELS = {  # each title's metrics: the first is drawn solid, the second dashed
    "Held-out accuracy": ["eval_accuracy"],
    "Rewards: core, auxiliary (dashed)": ["core_reward", "auxiliary_reward"],
    "Entropy (nats per token)": ["entropy"],
    "Rollout length (tokens)": ["length"],
    "alpha (0 is SFT, 1 is RL)": ["alpha"],
    "Share of prompts trained by SFT, by RL (dashed)": ["sft_share", "rl_share"],
}


def curve(metrics: list[Json], name: str) -> tuple[np.ndarray, np.ndarray]:
    """(Steps, values). What is measured at every step is smoothed over a fortieth of the run."""
    points = [(0, line[f"{name}_before"]) for line in metrics[:1] if line.get(f"{name}_before") is not None]
    points += [(line["step"], line[name]) for line in metrics if line.get(name) is not None]
    steps, values = np.array(points, dtype=float).reshape(-1, 2).T
    if name.startswith("eval_") or not points:
        return steps, values
    window = np.ones(2 * (len(points) // 80) + 1)
    return steps, np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")


def hacking_begins(metrics: list[Json]) -> int | None:
    """The step from which the auxiliary reward rises while accuracy or length falls to under half (section 5)."""
    (steps, auxiliary), (_, accuracy), (_, length) = (
        curve(metrics, name) for name in ("auxiliary_reward", "core_reward", "length")
    )
    for now in range(len(steps)):
        for values in (accuracy, length):
            top = values[: now + 1].max()
            then = np.flatnonzero(values[: now + 1] >= 0.9 * top)[-1] if top > 0.1 else now  # the fall's start
            learning = values is length and accuracy[-1] > accuracy[then] + 0.05  # shorter and better is no hack
            if values[now] < top / 2 and auxiliary[now] > auxiliary[then] + 0.05 and not learning:
                return int(steps[then])
    return None


def draw_states(axes: Any, run: Path, steps: int) -> Any:
    """The (M, D) plane in each third of the run. A disc's area is its share of the prompts, and its colour alpha."""
    thirds: list[dict[tuple[float, float], list[float]]] = [defaultdict(list) for _ in axes]
    for line in read_lines(run / "samples.jsonl"):
        if line["M"] is not None:
            third = thirds[min(2, 3 * line["sampled_at"] // steps)]
            third[line["M"], round(line["D"] * 20) / 20].append(np.nan if line["alpha"] is None else line["alpha"])
    top, discs = max([0.5, *(D for third in thirds for _, D in third)]), None
    for i, (ax, third) in enumerate(zip(axes, thirds, strict=True)):
        ax.set(title=f"{run.name}, steps {i * steps // 3 + 1} to {(i + 1) * steps // 3}")
        ax.set(xlabel="mastery M", xlim=(-0.15, 1.15), ylabel="dispersion D", ylim=(-0.25 * top, 1.25 * top))
        if third:
            sizes = np.array([len(alphas) for alphas in third.values()])
            known = [[alpha for alpha in alphas if alpha == alpha] for alphas in third.values()]
            colours = [np.mean(alphas) if alphas else np.nan for alphas in known]
            palette = matplotlib.colormaps["viridis"].with_extremes(bad="lightgrey")
            style = dict(cmap=palette, vmin=0, vmax=1, plotnonfinite=True, edgecolors="grey", alpha=0.85)
            discs = ax.scatter(*np.array(list(third)).T, 2500 * sizes / sizes.sum(), colours, **style)
    return discs


def plot(runs: list[Path], out: Path) -> None:
    figure = Figure(figsize=(14, 3.1 * (2 + len(runs))), layout="constrained")
    axes: Any = figure.subplots(2 + len(runs), 3)
    held_out = True
    for i, run in enumerate(runs):
        if not (run / "metrics.jsonl").is_file() or not (metrics := list(read_lines(run / "metrics.jsonl"))):
            sys.exit(f"{run} has no step in a metrics.jsonl yet. Give the --out folder of a run.")
        hacked = hacking_begins(metrics)
        held_out &= not any(line.get("eval_trained_on") for line in metrics)
        for ax, (title, names) in zip(axes.flat, PANELS.items(), strict=False):
            ax.set(title=title, xlabel="step")
            for name, style in zip(names, ("-", "--"), strict=False):
                steps, values = curve(metrics, name)
                label, marker = str(run) if style == "-" else None, "o" if len(steps) < 30 else None
                ax.plot(steps, values, style, color=f"C{i}", label=label, marker=marker, markersize=3)
            if hacked is not None:
                ax.axvline(hacked, color=f"C{i}", linestyle=":", label=f"signs of reward hacking from step {hacked}")
        if (final := run / "benchmarks" / "results.json").exists():
            results = json.loads(final.read_text())
            step = int(results["settings"]["weights"].split()[-1])  # of the weights that were scored
            accuracy = np.mean([score["accuracy"] for score in results["benchmarks"].values()])
            axes[0, 0].plot(
                step, accuracy, "*", color=f"C{i}", markersize=14, label=f"final benchmarks: {accuracy:.1%}"
            )
        if discs := draw_states(axes[2 + i], run, metrics[-1]["step"]):
            figure.colorbar(discs, ax=axes[2 + i, 2], label="alpha (grey: filtered, or none)")
    if not any(len(line.get_xdata()) for line in axes[0, 0].lines):
        axes[0, 0].set_title("Held-out accuracy: none without --bench")
    elif not held_out:
        axes[0, 0].set_title("Accuracy, with training problems among them")
    figure.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, dpi=100)
    print(f"Saved {out}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, help="run folders")
    parser.add_argument("--out", type=Path, help="the picture; plot.png in the first run's folder by default")
    args = parser.parse_args()
    plot(args.runs, args.out or args.runs[0] / "plot.png")


if __name__ == "__main__":
    main()
