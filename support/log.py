"""Writes the values that it is given to a run's three logs, the progress bar and Weights & Biases."""

import json
import math
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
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


def why_no_gradient(latest: dict[str, float]) -> str:
    if latest.get("correct") == 0:
        if latest["cut_off"] == 1:
            return "every rollout was cut off. Raise --max_new_tokens, with another --out."
        if latest.get("no_box") == 1:
            return "no rollout has a \\boxed{} answer. With another --out, give solutions or a stronger --model."
        return "no rollout was correct. With another --out, give the rows solutions or use easier ones."
    if latest.get("correct") == 1:
        return "every rollout was correct, so every prompt was filtered. With another --out, use harder --data."
    return "every prompt was filtered, or its rollouts all earned the same. rollouts.jsonl has a few to read."


def accuracy(line: Json) -> str:
    score = f"accuracy {line['eval_accuracy']:.1%}"
    if line["eval_no_box"] is None:  # a user's own verifier may give part marks
        score += f", mean reward {line['eval_core_reward']:.3f}"
    if line["eval_trained_on"]:
        return f"{score} (with {line['eval_trained_on']:,} training problems among them)"
    return f"held-out {score}"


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
        self.had_gradient: bool = saved.get("had_gradient", False)  # in any step of the run
        self.advised: bool = saved.get("advised", False)
        self.warned: set[str] = set()
        self.wandb: Any = None
        self.bar: Any = None
        if RANK:
            return
        if not saved and (folder / LOGS[0]).exists() and (folder / LOGS[0]).stat().st_size:
            say("The run was stopped before its first save, so it starts again from step 0.")
        for name in LOGS:
            self.cut_back(name)
        if config["wandb"]:
            import wandb

            run = dict(id=config["run_id"], name=folder.name, config=config, dir=folder)
            self.wandb = wandb.init(project=config["wandb"], resume="allow", **run)
            self.wandb.define_metric("*", step_metric="step")

    def cut_back(self, name: str) -> None:
        with open(self.folder / name, "a+b") as file:
            file.seek(0)
            lengths = [len(line) for line in islice(file, self.lines[name]) if line.endswith(b"\n")]
            file.truncate(sum(lengths))
        if len(lengths) < self.lines[name]:
            say(f"{self.folder / name} has lost {self.lines[name] - len(lengths):,} lines since the last save.")
            self.lines[name] = len(lengths)

    def start(self, state: Json, prompts: int) -> None:
        """Starts the clock, and a bar that counts toward --steps, or else toward the run's prompts."""
        self.unit = unit = "step" if self.config["steps"] else "prompts"
        done, total = state[unit], self.config["steps"] or prompts
        pause = 0.2 if TERMINAL else 30
        self.bar = tqdm(total=total, initial=done, unit=f" {unit}", mininterval=pause, smoothing=0, disable=RANK > 0)
        self.sums.clear()
        self.clock = time.perf_counter()

    def bookmark(self) -> Json:
        for name in () if RANK else LOGS:
            flush(self.folder / name)
        return {"lines": self.lines, "latest": self.latest, "had_gradient": self.had_gradient, "advised": self.advised}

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
        shares = {"with no box": evaluation["eval_no_box"], "cut off": evaluation["eval_cut_off"]}
        say(
            f"step 0: {accuracy(evaluation)}"
            + "".join(f", {x:.1%} {name}" for name, x in shares.items() if x is not None)
        )

    def rollout(self, killed: bool, **values: float) -> None:
        self.sums["checks_killed"] += killed
        self.rollouts.append(values)

    def round(self, **counts: int) -> None:
        for name, count in counts.items():
            self.sums[name] += count
        if self.rollouts:
            self.latest |= {name: fmean(rollout[name] for rollout in self.rollouts) for name in self.rollouts[0]}

    def advise(self, advice: str) -> None:
        """Once in a run."""
        if not self.advised:
            say(advice)
        self.advised = True

    def example(self, group: Json, problem: str, answer: str, responses: list[str]) -> None:
        line = {"id": group["id"], "sampled_at": group["sampled_at"], "problem": problem, "answer": answer}
        self.append("rollouts.jsonl", [line | {"responses": responses, "rewards": group["rewards"]}])

    def samples(self, groups: list[Json], step: int | None) -> list[Json]:
        lines = []
        for g in groups:
            line = {
                "id": g["id"],
                "sampled_at": g["sampled_at"],
                "step": step,
                "core": g["core"],
                "rewards": g["rewards"],
            }
            line |= {name: g[name] if g["core"] else None for name in ("M", "D")} | {"alpha": g["alpha"]}
            if self.config["log_tokens"]:
                line |= {"prompt_ids": g["prompt"], "demo_ids": g["demo"] or None, "response_ids": g["responses"]}
            lines.append(line)
        self.append("samples.jsonl", lines)
        return lines

    def filtered(self, groups: list[Json]) -> None:
        self.sums["filtered"] += len(self.samples(groups, None))
        if groups and self.sums["filtered"] == self.sums["prompts"]:
            self.warn_of_no_gradient()

    def warn_of_no_gradient(self) -> None:
        if not self.had_gradient and (reason := why_no_gradient(self.latest)) not in self.warned:
            self.warned.add(reason)
            say(f"No step has had a gradient so far: {reason}")

    def step(
        self, state: Json, groups: list[Json], trained: Collection[tuple[str, tuple[int, ...]]], metrics: Json
    ) -> None:
        """alpha, M and D are over the step's prompts. Rewards and lengths are over all that was last sampled.

        `trained` holds each kind of loss with each prompt that got it.
        """
        line = {name: state[name] for name in ("step", "prompts", "demonstrations")}
        samples = self.samples(groups, state["step"])
        for name in ("alpha", "M", "D"):
            values = [sample[name] for sample in samples if sample[name] is not None]
            line[name] = fmean(values) if values else None
        for kind in ("sft", "rl"):
            line[f"{kind}_share"] = fmean((kind, tuple(group["prompt"])) in trained for group in groups)
        if self.rollouts:
            self.latest["filtered"] = self.sums["filtered"] / self.sums["prompts"]
        self.had_gradient |= metrics["grad_norm"] > 0
        self.warn_of_no_gradient()
        line |= {"kl": None} | self.latest | metrics | self.before
        line |= {name: self.sums[name] for name in ("tokens_generated", "decode_passes", "checks_killed")}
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
            say(f"step {line['step']}: {accuracy(line)}{rest}")

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        if self.wandb:
            self.wandb.finish()
        self.bar = self.wandb = None

    def sum_up(self, step: int, data_is_left: bool) -> None:
        """The run's last words. One that learned nothing has failed."""
        if not self.had_gradient:
            sys.exit(0 if RANK else f"No step had a gradient, so nothing was learned: {why_no_gradient(self.latest)}")
        if self.latest.get("correct") == 0:
            say(f"No rollout of the last round was correct. {self.folder / 'rollouts.jsonl'} has a few to read.")
        limits = ["--steps"] * (step >= (self.config["steps"] or math.inf)) + ["--epochs"] * (not data_is_left)
        where = f"its model is in {self.folder / 'model'}"
        say(f"The run is finished after {step:,} steps, and {where}. Raise {' and '.join(limits)} to go on.")
