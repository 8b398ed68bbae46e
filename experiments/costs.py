"""Measures what users wait for besides a step, and how memory grows. Each measurement is a process of its own.

python -m experiments.costs --data gsm8k_train.jsonl --responses graded.jsonl
"""

import csv
import gzip
import json
import os
import random
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import cycle, islice
from pathlib import Path

import openpyxl
import pyarrow.parquet
import transformers

import data
from examples import lineup
from experiments.bench.random_models import SHAPES
from run_folder import parse_flags, run_command
from support import toy
from support.cells import Cells
from support.files import json_lines
from support.layouts import Columns
from support.rows import Notes, Row
from support.sources import records
from support.workers import Checker


@dataclass
class Settings:
    only: list[str] = field(default_factory=lambda: list(MEASUREMENTS))  # which measurements
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for start-up, a sync, a save and a resume
    data: str = data.GSM8K  # repeated, with a number added to each problem, to make large files
    responses: str | None = None  # real rows of {response, answer}; the data's solutions if not given
    out: str = "runs/costs"  # where its files are kept meanwhile


# A child's peak memory starts at its parent's, so a small process stands between us and the command.
PEAK = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"""


def measure(what: str, *arguments: object) -> None:
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    done = subprocess.run([sys.executable, "-c", PEAK, *command], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{done.stderr}")
    print(f"| {what} | {time.perf_counter() - start:.1f} | {int(done.stdout) / 1e9:.2f} |", flush=True)


def write_rows(path: Path, records: Iterable[object]) -> Path:
    path.write_text(json_lines(records))
    return path


def sample_rows(cfg: Settings) -> list[Row]:
    return list(data.prepare(cfg.data, Columns(), data.Recipe("base"), None, Checker(), Notes()))


def long_sequences(cfg: Settings, out: Path) -> None:
    for vocabulary, length in ((151_936, 1024), (151_936, 8192), (151_936, 16_384), (512, 16_384)):
        config, model = SHAPES["narrow-qwen"], out / f"model-{vocabulary}"
        config.vocab_size = vocabulary
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(model)
        toy.tokenizer(data.stock_phrases()).save_pretrained(model)
        solution = "".join(random.choices("abcdefgh", k=length)) + "\\boxed{1}"  # a token for each letter
        file = write_rows(out / "long.jsonl", [{"problem": "?", "answer": "1", "solution": solution}])
        flags = ["--model", model, "--data", file, "--max_new_tokens", 4, "--batch_size", 1, "--epochs", 2]
        what = f"two steps on a {length:,}-token sequence, vocabulary {vocabulary:,}"
        measure(what, "sls.py", *flags, "--out", out / f"run-{vocabulary}-{length}")


def many_rows(cfg: Settings, out: Path) -> None:
    for count in (32_000, 320_000):
        rows = enumerate(islice(cycle(sample_rows(cfg)), count))
        file = write_rows(
            out / f"{count}.jsonl", (row._asdict() | {"problem": f"{i}. {row.problem}"} for i, row in rows)
        )
        measure(f"data.py on {count:,} rows", "data.py", file)
        step = ["sls.py", "--model", "tiny", "--data", file, "--max_new_tokens", 4, "--batch_size", 2, "--steps", 1]
        for cache in ("cold", "warm"):
            measure(f"one tiny step on {count:,} rows, {cache} cache", *step, "--out", out / f"{cache}{count}")


def layouts(cfg: Settings, out: Path) -> None:
    real = sample_rows(cfg)
    for count in (1_000, 40_000):
        table = [(f"{i}. {row.problem}", row.answer, row.solution) for i, row in enumerate(islice(cycle(real), count))]
        with gzip.open(out / "table.csv.gz", "wt", 1, newline="") as file:
            csv.writer(file, delimiter=";").writerows([("Problem", "Answer", "Solution"), *table])
        book = openpyxl.Workbook()
        for line in [("Problem", "Answer", "Solution"), *table]:
            book.active.append(line)
        book.save(out / "table.xlsx")
        verl = [{"prompt": [{"role": "user", "content": p}], "reward_model": {"ground_truth": a}} for p, a, _ in table]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(verl), out / "verl.parquet")
        turns = ([{"from": "human", "value": p}, {"from": "gpt", "value": solution}] for p, _, solution in table)
        write_rows(out / "sharegpt.jsonl", ({"conversations": each} for each in turns))
        choices = ({"question": p, "choices": [f"{a}{'0' * i} kg" for i in range(4)], "answer": 0} for p, a, _ in table)
        write_rows(out / "choices.jsonl", choices)
        for name in ("table.csv.gz", "table.xlsx", "verl.parquet", "sharegpt.jsonl", "choices.jsonl"):
            measure(f"data.py on {count:,} rows of {name}", "data.py", out / name)


def own_task(cfg: Settings, out: Path) -> None:
    reward = ["--reward", lineup.__file__]
    for count in (1_000, 40_000):
        rows = [row | {"response": row["solution"]} for row in islice(lineup.puzzles(5), count + 100)]
        file, test = write_rows(out / "own.jsonl", rows[100:]), write_rows(out / "own_test.jsonl", rows[:100])
        measure(f"data.py on {count:,} rows, own verifier", "data.py", file, *reward)
        grade = ["eval.py", "--responses", file, *reward, "--out", out / "graded"]
        measure(f"eval.py on {count:,} responses, own verifier", *grade)
        step = ["sls.py", "--model", "tiny", "--data", file, "--bench", test, *reward, "--max_new_tokens", 4]
        measure(f"one tiny step on {count:,} rows, with a --bench", *step, "--steps", 1, "--out", out / f"own{count}")
    flags = ["--model", cfg.model, "--max_new_tokens", 16, *reward]
    for i, more in enumerate(("", "--kl 0.1", "--lora_rank 16", "--keep_every 1")):
        steps = ["--data", file, "--batch_size", 8, "--steps", 2, "--out", out / f"option{i}"]
        measure(f"two steps {more}", "sls.py", *flags, *steps, *more.split())
    for top_p in (1, 0.9):
        score = ["--bench", test, "--top_p", top_p, "--out", out / "graded"]
        measure(f"eval.py on 100 problems, --top_p {top_p}", "eval.py", *flags, *score)


def grading(cfg: Settings, out: Path) -> None:
    if cfg.responses:
        real = [Cells(record, {}).record for _, record in records(cfg.responses, "test", ("response",))]
    else:
        real = [{"response": row.solution, "answer": row.answer} for row in sample_rows(cfg)]
    for count in (1_000, 10_000):
        # Each repeat gets more spaces in its boxes, so that the checker's memory of earlier answers does not help.
        spaced = (
            record | {"response": record["response"].replace("\\boxed{", "\\boxed{" + "\\," * (i // len(real)))}
            for i, record in enumerate(islice(cycle(real), count))
        )
        file = write_rows(out / "responses.jsonl", spaced)
        measure(f"eval.py on {count:,} responses", "eval.py", "--responses", file, "--out", out / "graded")


def saving(cfg: Settings, out: Path) -> None:
    flags = ["--model", cfg.model, "--data", cfg.data, "--max_new_tokens", 4, "--batch_size", 1, "--save_every", 1]
    measure("start-up, two small steps and two saves", "sls.py", *flags, "--out", out / "real", "--steps", 2)
    measure("start-up and resuming", "sls.py", *flags, "--out", out / "real", "--steps", 2)
    first, second = map(json.loads, (out / "real" / "metrics.jsonl").read_text().splitlines())
    print(f"| a sync | {first['time_sync']:.2f} | |\n| a save | {second['time_save']:.1f} | |")


MEASUREMENTS: dict[str, Callable[[Settings, Path], None]] = {
    "memory": long_sequences,
    "rows": many_rows,
    "layouts": layouts,
    "grading": grading,
    "task": own_task,
    "model": saving,
}


def main() -> None:
    cfg = Settings(**parse_flags(Settings, __doc__, only=MEASUREMENTS))
    out = Path(cfg.out) / "scratch"
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    os.environ["SLS_CACHE"] = str(out / "cache")
    print("| Command | Seconds | Peak GB |\n|---|---|---|")
    for name in dict.fromkeys(cfg.only):
        MEASUREMENTS[name](cfg, out)
    shutil.rmtree(out)


if __name__ == "__main__":
    run_command(main)
