"""The training set: Appendix A's filters, demonstrations that earn the whole reward, and Table 6's mixing.

python data.py mine.csv     # prints the rows that training would get; the summary goes to stderr
"""

import argparse
import json
import re
import signal
import sys
from collections.abc import Iterator
from importlib.metadata import version
from itertools import compress, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from rewards import REWARDS, TAGS
from support.answers import last_box
from support.chat import Chat
from support.files import cache_folder, digest, locked, replacing, source_hash
from support.layouts import COLUMNS, TYPES, Columns, Notes, Row, read_rows
from support.sources import hub_builder
from support.workers import Checker

GSM8K, OPENR1 = "openai/gsm8k:main", "open-r1/OpenR1-Math-220k:default"
NUMBER = r"-?\d+(?:\.\d+)?"

# ---- Demonstrations and filters (Appendix A) -------------------------------------------------------------


class Recipe(NamedTuple):
    """Everything but the source, the columns and the tokenizer that decides what training gets."""

    reward: str
    context: int = sys.maxsize
    max_new_tokens: int = 0
    paper_filters: bool = False


def write_up(row: Row, solution: str, recipe: Recipe) -> tuple[str, str]:
    """(The solution as a demonstration, the first fault that its text shows.)"""
    if recipe.paper_filters and row.type != "Primary Math":  # GSM8K gets its box and tags from us
        thinking, *summary = solution.split("</think>")
        if len(summary) != 1 or not thinking.startswith("<think>") or not last_box(summary[0]):
            return "", "is not a think block and then a boxed summary"  # Appendix A (ii)
        if re.search(r"https?://|www\.", row.problem + solution):
            return "", "has a hyperlink"  # Appendix A (iv)
    if last_box(solution) is None:
        stated = re.search(rf"(?i)answer(?: is:?|:) *\$?({NUMBER})\$?\.?$", solution)
        if stated and re.fullmatch(NUMBER, row.answer) and float(stated[1]) != float(row.answer):
            return "", "states another answer"
        solution += "\nThe answer is $\\boxed{" + re.sub(r"(?<!\\)\$", "", row.answer) + "}$."
    reward = REWARDS[recipe.reward]
    if reward.demonstrate:
        solution = reward.demonstrate(solution, row.type)
        if reward.auxiliary(solution, row.type) < reward.high:
            return "", f"does not earn the whole {recipe.reward} reward"
    return solution, ""


def fits(texts: list[tuple[str, str]], recipe: Recipe, chat: Chat | None) -> list[bool]:
    """For each (problem, demonstration or ""). A token is at least a byte, so short texts are not encoded."""

    def within(prompt: int, demo: int) -> bool:  # Appendix A (iii) allows a trace under 8,192 tokens
        room = demo + 1 if demo else recipe.max_new_tokens
        return prompt + room <= recipe.context and not (recipe.paper_filters and demo >= 8192)

    if chat is None:
        return [True] * len(texts)
    fit = [within(chat.overhead + len(problem.encode()), len(demo.encode())) for problem, demo in texts]
    if unsure := [i for i in range(len(texts)) if not fit[i]]:
        for i, length in zip(unsure, chat.lengths([texts[i][1] for i in unsure]), strict=True):
            fit[i] = within(len(chat.prompt_ids(texts[i][0])), length)
    return fit


def prepare(
    source: str, columns: Columns, recipe: Recipe, chat: Chat | None, checker: Checker, notes: Notes
) -> Iterator[Row]:
    """The source's rows, each with the first of its solutions that is right, is well formed and fits, if any is."""
    stream = iter(tqdm(read_rows(source, "train", columns, notes), f"Preparing {source}", unit=" rows", delay=2))
    while chunk := list(islice(stream, 256)):  # in chunks, to keep all the checker's and tokenizer's threads busy
        rows, offers = zip(*chunk, strict=True)
        # The solutions pass through three stages: their text, the checker and their length. i is a solution's row.
        drafts = [(i, *write_up(row, solution, recipe)) for i, row in enumerate(rows) for solution in offers[i]]
        checks = [(i, demo, checker.check(demo, rows[i].answer)) for i, demo, fault in drafts if not fault]
        right = [(i, demo) for i, demo, verdict in checks if verdict.result()]  # Appendix A (i)
        fitting = list(compress(right, fits([(rows[i].problem, demo) for i, demo in right], recipe, chat)))
        demos = dict(reversed(fitting))  # each row's first

        faults = {i: fault for i, _, fault in drafts}  # a row with no demonstration names the last stage it reached
        faults |= {i: "boxes another answer" for i, _, _ in checks} | {i: "is too long" for i, _ in right}
        has_room = fits([(row.problem, "") for row in rows], recipe, chat)
        for i, row in enumerate(rows):
            why = f"the demonstration {faults[i]}" if i in faults else "no demonstration"
            if not has_room[i]:
                notes.add("left out: the prompt leaves no room for --max_new_tokens", row)
            elif recipe.reward == "type" and not row.type:
                notes.add("left out: --reward type needs a --type_column with one of the paper's types", row)
            elif recipe.paper_filters and i not in demos:
                notes.add(f"left out: {why}", row)
            else:
                notes["usable"] += 1
                if i not in demos:
                    notes.add(f"of them by RL alone: {why}", row)
                yield row._replace(solution=demos.get(i, ""))
    if not notes["usable"]:
        sys.exit(f"{source} has no usable rows: {notes}.")


def cached(source: str, columns: Columns, recipe: Recipe, chat: Chat, checker: Checker) -> Path:
    """A file of the prepared rows, with their notes beside it. One process prepares it while the others wait."""
    local = Path(source if Path(source).exists() else source.split(":")[0])
    content = local if local.exists() or source.startswith("builtin:") else hub_builder(source).cache_dir
    settings = [source, recipe, [columns.names(column) for column in COLUMNS], version("math-verify")]
    key = digest([repr(settings), content, chat.fingerprint(), source_hash(__file__)])
    path, notes = cache_folder() / f"{key}.jsonl", Notes()
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            with replacing(path) as file:
                for row in prepare(source, columns, recipe, chat, checker, notes):
                    print(json.dumps(row), file=file)
                path.with_suffix(".notes").write_text(str(notes))
    return path


class TrainingSet:
    """Prepared rows, left on disk and read by their position in the run. The order is a function of the seed."""

    def __init__(self, paths: list[Path], limits: list[int], mix: str, seed: int) -> None:
        self.paths = paths
        self.files = [open(path, "rb") for path in paths]  # noqa: SIM115
        self.offsets = []  # for each source, where its rows start
        for file, limit in zip(self.files, limits or [sys.maxsize] * len(paths), strict=True):
            offsets = np.cumsum([0, *map(len, file)])[:-1]
            self.offsets.append(np.random.RandomState(0).permutation(offsets)[:limit])  # one draw for all seeds
        self.mix, self.seed = mix, seed
        self.epoch, self.order = -1, np.empty(0)

    def __len__(self) -> int:
        return sum(map(len, self.offsets))

    def __iter__(self) -> Iterator[Row]:
        return (self.read(source, offset) for source, offsets in enumerate(self.offsets) for offset in sorted(offsets))

    def read(self, source: int, offset: int) -> Row:
        self.files[source].seek(offset)
        return Row(*json.loads(self.files[source].readline()))

    def round(self, position: int, size: int) -> list[Row]:
        """The next rows of the run. A round stays within its epoch, so it holds no prompt twice."""
        return [self[position + i] for i in range(min(size, len(self) - position % len(self)))]

    def __getitem__(self, position: int) -> Row:
        epoch, index = divmod(position, len(self))
        if epoch != self.epoch:  # Table 6: give every row a time in the epoch, and sort by it
            rng = np.random.RandomState([self.seed, epoch])  # NumPy keeps this generator's stream fixed
            rows = []
            for source, offsets in enumerate(self.offsets):
                even = (rng.permutation(len(offsets)) + 0.5) / len(offsets)
                times = {"uniform": even, "random": rng.rand(len(offsets)), "curriculum": source + even}[self.mix]
                rows.append(np.stack([times, np.full(len(offsets), source), offsets], axis=1))
            table = np.concatenate(rows)
            self.epoch, self.order = epoch, table[table[:, 0].argsort(kind="stable"), 1:].astype(np.int64)
        return self.read(*self.order[index])


def stock_phrases() -> list[str]:
    """What prompts and demonstrations repeat word for word. The tiny model has a token for each."""
    tags = [f"{TAGS[0]}\n", f"\n{TAGS[1]}\n", f"{TAGS[2]}\n", f"\n{TAGS[3]}"]
    endings = [f"\nThis is a {label} question." for label in TYPES]
    return [reward.system_prompt for reward in REWARDS.values()] + tags + endings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="+", metavar="FILE", help="files, folders or Hub ids")
    parser.add_argument("--reward", choices=REWARDS, default="base", help="the reward that solutions must earn")
    for column in COLUMNS:
        parser.add_argument(f"--{column}_column", help=f"the name of the {column} column")
    args = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    columns, checker = Columns(*(getattr(args, f"{column}_column") for column in COLUMNS)), Checker()
    for source in args.sources:
        notes = Notes()
        for row in prepare(source, columns, Recipe(args.reward), None, checker, notes):
            fields = {"problem": row.problem, "answer": row.answer, "solution": row.solution or None}
            print(json.dumps(fields | ({"type": row.type} if args.reward == "type" else {})))
        print(f"{source}: {notes}", file=sys.stderr)
    checker.close()


if __name__ == "__main__":
    main()
