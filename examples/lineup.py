"""A task with several right answers: line people up so that every rule holds. `make example` trains on it.

python -m examples.lineup runs/lineup                      # writes the puzzles
python sls.py --reward examples/lineup.py --data runs/lineup/train.jsonl --model ...
"""

import json
import random
import re
import sys
from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from math import factorial
from pathlib import Path
from statistics import fmean
from typing import Any

from rewards import Reward

NAMES = ["Ann", "Bob", "Dan", "Eve", "Joe", "Kim", "Lee", "Max", "Pat", "Ray", "Sam", "Tom"]
SPLITS = {"test": (5, 500), "validation": (5, 200), "train": (5, 4000), "harder": (6, 200)}  # (people, puzzles)


def names_in(text: str) -> list[str]:
    return [word for word in re.findall(r"\w+", text) if word in NAMES]


def obeys(order: Sequence[str], rules: list[list[str]]) -> bool:
    """Each rule is two names, the earlier first."""
    everyone = sorted({name for rule in rules for name in rule})
    return sorted(order) == everyone and all(order.index(a) < order.index(b) for a, b in rules)


def verify(response: str, row: Any) -> float:
    """Words and punctuation are free. A response that names someone twice is wrong, so it cannot hedge."""
    return float(obeys(names_in(response), row.extra["rules"]))


REWARD = Reward("Line the people up so that every rule holds. Reply with their names, first to last.", core=verify)


def puzzles(people: int) -> Iterator[dict[str, Any]]:
    """No set of rules comes twice. The rules form a tree, so they never contradict each other."""
    rng, seen = random.Random(people), set()
    while True:
        names = rng.sample(NAMES, people)
        rules = [rng.sample([names[i], rng.choice(names[:i])], 2) for i in range(1, people)]
        rng.shuffle(rules)
        if (key := frozenset(map(tuple, rules))) not in seen:
            seen.add(key)
            right = [order for order in permutations(names) if obeys(order, rules)]
            problem = " ".join(f"{a} is before {b}." for a, b in rules)
            chance = len(right) / factorial(people)
            yield {"problem": problem, "solution": ", ".join(rng.choice(right)), "rules": rules, "chance": chance}


def write_puzzles(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    streams = {people: puzzles(people) for people, _ in SPLITS.values()}
    for split, (people, size) in SPLITS.items():
        rows = list(islice(streams[people], size))
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        chance = fmean(row["chance"] for row in rows)
        copying = fmean(obeys(list(dict.fromkeys(names_in(row["problem"]))), row["rules"]) for row in rows)
        print(f"{split}: {size:,} puzzles. A random order solves {chance:.1%}, and the order of mention {copying:.1%}.")


if __name__ == "__main__":
    write_puzzles(Path(sys.argv[1] if sys.argv[1:] else "runs/lineup"))
