"""Writes the values that it is given to a run's three logs, the progress bar and Weights & Biases."""

import json
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from tqdm import tqdm

from support.console import RANK, TERMINAL, say
from support.files import Json, flush, json_lines, write
from support.ranks import gather

LOGS = ("metrics.jsonl", "samples.jsonl", "rollouts.jsonl")
PHASES = ("sync", "sample", "grade", "wait", "check", "train", "eval", "save")
TOKENS = ("prompt_ids", "demo_ids", "response_ids")  # in samples.jsonl only under --log_tokens


class Log:
    """Every rank keeps one, and rank 0's writes."""

    def __init__(self, folder: Path, config: Json, saved: Json) -> None:
        """Cuts the logs back to `saved`, which is what bookmark() gave at the last save."""
        self.folder = folder
        self.config = config
        self.lines: dict[str, int] = dict(saved.get("lines", dict.fromkeys(LOGS, 0)))
        self.latest: dict[str, float] = dict(saved.get("latest", {}))  # means over the latest sampling
        self.sums: dict[str, float] = defaultdict(int)  # since the last line of metrics.jsonl
        self.rollouts: list[dict[str, float]] = []  # likewise
        self.before: Json = {}  # the evaluation before the first step, which goes into that step's line
        self.wandb: Any = None
        if RANK == 0:
            for name, count in self.lines.items():
                with open(folder / name, "a+b") as file:
                    file.seek(0)
                    file.truncate(sum(map(len, islice(file, count))))
            if config["wandb"]:
                import wandb

                run = dict(id=config["run_id"], name=folder.name, config=config, dir=folder)
                self.wandb = wandb.init(project=config["wandb"], resume="allow", **run)
                self.wandb.define_metric("*", step_metric="step")

    def start(self, unit: str, done: int, total: int) -> None:
        """Starts the clock, and a bar that follows the metric called `unit`."""
        self.unit = unit
        pause = 0.2 if TERMINAL else 30
        self.bar = tqdm(total=total, initial=done, unit=f" {unit}", mininterval=pause, smoothing=0, disable=RANK > 0)
        self.sums.clear()
        self.clock = time.perf_counter()

    def bookmark(self) -> Json:
        for name in () if RANK else LOGS:
            flush(self.folder / name)
        return {"lines": self.lines, "latest": self.latest}

    def append(self, name: str, rows: list[Json]) -> None:
        self.lines[name] += len(rows)
        if RANK == 0 and rows:
            with open(self.folder / name, "a") as file:
                file.write(json_lines(rows))

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.sums[f"time_{phase}"] += time.perf_counter() - start

    def baseline(self, evaluation: Json) -> None:
        self.before = {f"{name}_before": value for name, value in evaluation.items()}
        say(f"step 0: held-out accuracy {evaluation['eval_accuracy']:.1%}")

    def rollout(self, **values: float) -> None:
        self.rollouts.append(values)

    def round(self, prompts: int, gap: float, killed: int) -> None:
        self.sums["prompts"] += prompts
        self.sums["checks_killed"] += killed
        self.latest["logprob_gap"] = gap

    def samples(self, samples: list[Json], step: int | None) -> None:
        """The prompts of a step or, with no step, those that were filtered."""
        if step is None:
            self.sums["filtered"] += len(samples)
        left_out = () if self.config["log_tokens"] else TOKENS
        lines = [{key: value for key, value in sample.items() if key not in left_out} for sample in samples]
        self.append("samples.jsonl", [line | {"step": step} for line in lines])

    def step(self, totals: Json, samples: list[Json], metrics: Json) -> None:
        """alpha, M and D are over the step's prompts. Rewards and lengths are over all that was last sampled."""
        self.samples(samples, totals["step"])
        line = dict(totals)
        for name in ("alpha", "M", "D"):
            values = [sample[name] for sample in samples if sample[name] is not None]
            line[name] = fmean(values) if values else None
        if self.rollouts:
            self.latest |= {name: fmean(rollout[name] for rollout in self.rollouts) for name in self.rollouts[0]}
            self.latest["filtered"] = self.sums["filtered"] / self.sums["prompts"]
        line |= self.latest | metrics | self.before
        line["tokens_generated"] = sum(rollout["length"] for rollout in self.rollouts)
        line["checks_killed"] = self.sums["checks_killed"]
        line |= {f"time_{phase}": self.sums[f"time_{phase}"] for phase in PHASES}
        line["time_wait"] = fmean(gather(line["time_wait"]))
        line["seconds"] = time.perf_counter() - self.clock
        line["wait_share"] = line["time_wait"] / line["seconds"]
        self.clock = time.perf_counter()
        for since_last_line in (self.sums, self.rollouts, self.before):
            since_last_line.clear()
        self.append("metrics.jsonl", [line])
        self.show(line)

    def amend(self, more: Json) -> None:
        """Adds to the last line: only after a step is logged does the loop learn that it was the last."""
        if RANK == 0 and self.lines["metrics.jsonl"]:
            *lines, last = (self.folder / "metrics.jsonl").read_text().splitlines(keepends=True)
            line = json.loads(last) | more
            write(self.folder / "metrics.jsonl", "".join(lines) + json_lines([line]))
            self.show(line)

    def show(self, line: Json) -> None:
        if self.wandb:
            self.wandb.log({name: value for name, value in line.items() if value is not None})
        shown = {name: f"{line[name]:.3f}" for name in ("alpha", "core_reward", "loss") if line.get(name) is not None}
        self.bar.set_postfix(shown, refresh=False)
        self.bar.update(line[self.unit] - self.bar.n)
        if "eval_accuracy" in line:
            rest = "".join(f", {name} {value}" for name, value in shown.items())
            say(f"step {line['step']}: held-out accuracy {line['eval_accuracy']:.1%}{rest}")

    def close(self) -> None:
        self.bar.close()
        if self.wandb:
            self.wandb.finish()
