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
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

import rewards
from rewards import REWARDS, TAGS
from run_folder import run_command
from support import sources
from support.chat import Chat
from support.conclusions import conclusions
from support.console import printable
from support.files import digest, source_hash
from support.layouts import COLUMNS, TYPES, Columns, Offer, in_chunks, read_rows
from support.rows import Notes, Row, RowFile, cached_rows, question
from support.solutions import balanced, last_box, without_marks
from support.workers import Checker

GSM8K, OPENR1 = "openai/gsm8k:main", "open-r1/OpenR1-Math-220k:default"

# ---- Demonstrations and filters (Appendix A) -------------------------------------------------------------


class Recipe(NamedTuple):
    """Everything but the source, the columns and the tokenizer that decides what training gets."""

    reward: str
    context: int = sys.maxsize
    max_new_tokens: int = 0
    paper_filters: bool = False


def write_up(row: Row, solution: str, recipe: Recipe, thinks: bool) -> tuple[str, str]:
    """(The solution as the assistant's whole turn, the first fault that its text shows.)"""
    if recipe.paper_filters and row.type != "Primary Math":  # GSM8K gets its box and tags from us
        thinking, *summary = solution.split("</think>")
        if len(summary) != 1 or not thinking.startswith("<think>") or not last_box(summary[0]):
            return "", "is not a think block and then a boxed summary"  # Appendix A (ii)
        if re.search(r"https?://|www\.", row.problem + solution):
            return "", "has a hyperlink"  # Appendix A (iv)
    reward = REWARDS[recipe.reward]
    if reward.reads_boxes and last_box(solution := without_marks(solution)) is None:
        solution += "\nThe answer is $\\boxed{" + re.sub(r"(?<!\\)\$", "", row.answer) + "}$."
    if reward.demonstrate:
        solution = reward.demonstrate(solution, row.type)
    if (demo := balanced(solution, thinks, reward.reads_boxes)) is None:
        return "", "has tags that do not pair up"
    if reward.demonstrate and demo != solution:  # a block was closed, after the reward's own ending
        demo = reward.demonstrate(demo, row.type)
    if reward.demonstrate and reward.auxiliary(demo, row.type) < reward.high:
        return "", f"does not earn the whole {recipe.reward} reward"
    return demo, ""


def fits(texts: list[tuple[Row, str]], recipe: Recipe, chat: Chat | None) -> list[bool]:
    """For each (row, demonstration or ""). A token is at least a byte, so short texts are not encoded."""

    def within(row: Row, demo: int) -> bool:  # Appendix A (iii) allows a trace under 8,192 tokens
        left = recipe.context - (demo + 1 if demo else recipe.max_new_tokens)
        return not (recipe.paper_filters and demo >= 8192) and (not chat or chat.prompt_length(row, left) <= left)

    if chat is None:
        return [True] * len(texts)
    fit = [within(row, len(demo.encode())) for row, demo in texts]
    if unsure := [i for i, (_, demo) in enumerate(texts) if demo and not fit[i]]:
        for i, length in zip(unsure, chat.lengths([texts[i][1] for i in unsure]), strict=True):
            fit[i] = within(texts[i][0], length)
    return fit


def demonstrations(
    offers: list[Offer], recipe: Recipe, chat: Chat | None, checker: Checker
) -> tuple[dict[int, str], dict[int, str]]:
    """By row: the first solution that is well formed, is right and fits; and the fault of the one that got furthest."""
    reward = REWARDS[recipe.reward]
    faults, checks = {}, []
    for i, (row, solutions) in enumerate(offers):
        for solution in solutions:
            demo, faults[i] = write_up(row, solution, recipe, thinks=bool(chat and chat.opening))
            if demo:  # the box that we gave it proves nothing, so its own conclusion must be right too
                claims = conclusions(solution, row) if reward.reads_boxes else []
                grades = [checker.check(f"\\boxed{{{claim}}}", gold) for claim, gold in claims]
                checks.append((i, demo, [checker.grade(demo, row), *grades]))
    faults |= {i: "ends on another answer" if reward.reads_boxes else "does not earn full marks" for i, _, _ in checks}
    right = [(i, demo) for i, demo, grades in checks if all(r.result() == reward.core_high for r in grades)]  # A (i)
    faults |= {i: "is too long" for i, _ in right}
    fitting = list(compress(right, fits([(offers[i][0], demo) for i, demo in right], recipe, chat)))
    return dict(reversed(fitting)), faults


def prepare(
    source: str, columns: Columns, recipe: Recipe, chat: Chat | None, checker: Checker, notes: Notes
) -> Iterator[Row]:
    """The source's usable rows, each with its demonstration if it has one."""
    rows = read_rows(source, "train", columns, notes, boxes=REWARDS[recipe.reward].reads_boxes)
    stream = tqdm(rows, f"Preparing {source}", unit=" rows", delay=2)
    for offers in in_chunks(stream):  # to keep all the checker's and tokenizer's threads busy
        demos, faults = demonstrations(offers, recipe, chat, checker)
        has_room = fits([(row, "") for row, _ in offers], recipe, chat)
        for i, (row, _) in enumerate(offers):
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
    """A file of the prepared rows, made once for all that decides them."""
    settings = [source, recipe, [columns.names(column) for column in COLUMNS], version("math-verify")]
    tokens = [chat.fingerprint(), chat.system_prompt]
    key = digest([repr(settings), *sources.files(source, "train"), *tokens, source_hash(__file__, recipe.reward)])
    return cached_rows(key, lambda notes: prepare(source, columns, recipe, chat, checker, notes))


# ---- Drawing and mixing (Appendix A and Table 6) ---------------------------------------------------------


def draw(path: Path, limit: int | None, benchmarks: list[set[str]]) -> tuple[Iterator[str], int]:
    """(The lines to train on, how many are left out for being in a benchmark.) The draw is the same for all seeds."""
    rows = RowFile(path)
    questions = list(map(question, rows)) if benchmarks else []
    held_out = [bench for bench in benchmarks if not bench.issuperset(questions)]  # the others are this very source
    shared = {i for i, asked in enumerate(questions) if any(asked in bench for bench in held_out)}
    order = np.random.RandomState(0).permutation(len(rows)).tolist()
    return map(rows.line, [i for i in order if i not in shared][:limit]), len(shared)


class TrainingSet:
    """The drawn rows of each source, read by their position in the run. The order is a function of the seed."""

    def __init__(self, paths: list[Path], mix: str, seed: int) -> None:
        self.sources = list(map(RowFile, paths))
        self.mix = mix
        self.seed = seed
        self.epoch = -1
        self.order = np.empty(0)  # of that epoch: [rows, 2], each a source and a row of it

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def __iter__(self) -> Iterator[Row]:
        return (row for source in self.sources for row in source)

    def round(self, position: int, size: int) -> list[Row]:
        """The next rows of the run. A round stays within its epoch, so it holds no prompt twice."""
        return [self[position + i] for i in range(min(size, len(self) - position % len(self)))]

    def __getitem__(self, position: int) -> Row:
        epoch, index = divmod(position, len(self))
        if epoch != self.epoch:  # Table 6: give every row a time in the epoch, and sort by it
            rng = np.random.RandomState([self.seed, epoch])  # NumPy keeps this generator's stream fixed
            rows = []
            for source, n in enumerate(map(len, self.sources)):
                even = (rng.permutation(n) + 0.5) / n
                times = {"uniform": even, "random": rng.rand(n), "curriculum": source + even}[self.mix]
                rows.append(np.stack([times, np.full(n, source), np.arange(n)], axis=1))
            table = np.concatenate(rows)
            self.order = table[table[:, 0].argsort(kind="stable"), 1:].astype(np.int64)
            self.epoch = epoch
        source, i = self.order[index]
        return self.sources[source][i]


def stock_phrases() -> list[str]:
    """What prompts and demonstrations repeat word for word. The tiny model has a token for each."""
    tags = [f"{TAGS[0]}\n", f"\n{TAGS[1]}\n", f"{TAGS[2]}\n", f"\n{TAGS[3]}"]
    endings = [f"\nThis is a {label} question." for label in TYPES]
    return [reward.system_prompt for reward in rewards.built_in().values()] + tags + endings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sources", nargs="+", metavar="FILE", help="files, folders or Hub ids")
    parser.add_argument("--reward", default="base", help="what solutions must earn: base, format, type or FILE.py")
    for column in COLUMNS:
        parser.add_argument(f"--{column}_column", help=f"the {column} column's name, or a path such as a.b")
    args = parser.parse_args()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # so that `| head` ends it quietly
    columns = Columns(*(getattr(args, f"{column}_column") for column in COLUMNS))
    with rewards.start_checker(args.reward) as checker:
        for source in args.sources:
            notes = Notes()
            for row in prepare(source, columns, Recipe(args.reward), None, checker, notes):
                more = {"type": args.reward == "type" and row.type, "history": row.history, "extra": row.extra}
                fields = {"problem": row.problem, "answer": row.answer, "solution": row.solution or None}
                print(json.dumps(fields | {name: value for name, value in more.items() if value}))
            print(printable(f"{source}: {notes}"), file=sys.stderr)


if __name__ == "__main__":
    run_command(main)
