"""Appendix D.1: sorts a training set into five levels of a model's mastery, and holds out 100 problems of each.

    torchrun --nproc_per_node=4 -m experiments.levels --model Qwen/Qwen2.5-Math-7B --out runs/levels

It takes sls.py's flags, and writes train-0.jsonl to train-4.jsonl and test-0.jsonl to test-4.jsonl.
rest-0.jsonl, rest-1.jsonl, ... are the sources without the held-out problems.
"""

import random
from collections import Counter
from pathlib import Path

import eval as evaluation
import rollout
import sls
from run_folder import parse_flags, run_command
from support.console import RANK, say
from support.files import json_lines, read_lines, write
from support.layouts import Row
from support.workers import Checker

HELD_OUT = 100  # or half of a level that has under 200
PART = 2000  # problems sampled between two saves


def main(argv: list[str] | None = None) -> None:
    cfg, checker = sls.configure(parse_flags(sls.Settings, __doc__, argv) | {"bench": []}), Checker()
    model, cfg = rollout.open_model(cfg.model, cfg.reward, cfg)
    sources = sls.load_data(cfg, model, checker, needs_demos=True)[0]
    rows = list({row.problem: row for row in sources}.values())
    parts = [evaluation.Benchmark(str(i), rows[i : i + PART], cfg.group_size) for i in range(0, len(rows), PART)]
    out = Path(cfg.out)
    evaluation.evaluate_stored(cfg.model, rollout.Sampler(model, checker, cfg), parts, cfg.temperature, out)
    checker.close()
    if RANK:
        return

    correct = Counter(
        int(line["benchmark"]) + line["problem"] for line in read_lines(out / "graded.jsonl") if line["correct"]
    )
    levels: list[list[Row]] = [[] for _ in range(5)]
    for i, row in enumerate(rows):
        levels[min(4, 5 * correct[i] // cfg.group_size)].append(row)  # [0, 0.2), [0.2, 0.4), ..., [0.8, 1]
    held_out: set[str] = set()
    for level, members in enumerate(levels):
        random.Random(cfg.seed).shuffle(members)
        cut = min(HELD_OUT, len(members) // 2)
        write(out / f"train-{level}.jsonl", json_lines(row._asdict() for row in members[cut:]))
        write(out / f"test-{level}.jsonl", json_lines(row._asdict() for row in members[:cut]))
        say(f"Level {level}: {len(members) - cut:,} to train on, {cut} held out")
        held_out |= {row.problem for row in members[:cut]}
    for i, offsets in enumerate(sources.offsets):
        own = (sources.read(i, offset) for offset in sorted(offsets))
        write(out / f"rest-{i}.jsonl", json_lines(row._asdict() for row in own if row.problem not in held_out))


if __name__ == "__main__":
    run_command(main)
