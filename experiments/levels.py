"""Appendix D.1: sorts a training set into five levels of a model's mastery, and holds out 100 problems of each.

    torchrun --nproc_per_node=4 -m experiments.levels --model Qwen/Qwen2.5-Math-7B --out runs/levels

It takes sls.py's flags, and writes train-0.jsonl to train-4.jsonl and test-0.jsonl to test-4.jsonl.
rest-0.jsonl, rest-1.jsonl, ... are the sources without the held-out problems.
"""

import random
from collections import Counter
from collections.abc import Iterable
from itertools import repeat
from pathlib import Path

import data
import eval as evaluation
import rollout
import sls
from rewards import start_checker
from run_folder import claim, parse_flags, run_command
from support.console import RANK, say
from support.files import json_lines, read_lines, write
from support.ranks import from_rank_0, start_ranks
from support.rows import Row

HELD_OUT = 100  # or half of a level that has under 200
PART = 2000  # problems sampled between two saves


def records(rows: Iterable[Row]) -> str:
    """As a source that gives these rows back."""
    return json_lines(
        row.extra | {key: value for key, value in row._asdict().items() if key != "extra"} for row in rows
    )


def main(argv: list[str] | None = None) -> None:
    cfg = sls.configure(parse_flags(sls.Settings, __doc__, argv))
    out = Path(cfg.out)
    start_ranks()
    model, cfg = rollout.open_model(cfg.model, cfg.reward, cfg)
    recipe = data.Recipe(cfg.reward, cfg.context, cfg.max_new_tokens, cfg.paper_filters)

    def drawn(source: str, limit: int | None) -> list[Row]:
        """In the source's own order."""
        path = data.cached(source, cfg, recipe, model.chat, checker)
        chosen = set(data.draw(path, limit, [])[0])
        return [row for row in data.RowFile(path) if json_lines([row]) in chosen]

    with claim(out), start_checker(cfg.reward) as checker:
        sources = from_rank_0(lambda: list(map(drawn, cfg.data, cfg.rows or repeat(None))))
        rows = list({row.problem: row for source in sources for row in source}.values())
        parts = [evaluation.Benchmark(str(i), rows[i : i + PART], cfg.group_size) for i in range(0, len(rows), PART)]
        evaluation.evaluate_stored(
            cfg.model, rollout.Sampler(model, checker, cfg, cfg.reward, rows), parts, cfg.temperature, out
        )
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
        write(out / f"train-{level}.jsonl", records(members[cut:]))
        write(out / f"test-{level}.jsonl", records(members[:cut]))
        say(f"Level {level}: {len(members) - cut:,} to train on, {cut} held out")
        held_out |= {row.problem for row in members[:cut]}
    for i, own in enumerate(sources):
        write(out / f"rest-{i}.jsonl", records(row for row in own if row.problem not in held_out))


if __name__ == "__main__":
    run_command(main)
