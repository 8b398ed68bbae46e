"""Times one step of ours and one of TRL's, in turn, on the same model, prompts, lengths, precision and cores.

python -m experiments.bench                      # workloads A to E; needs `pip install trl`
python -m experiments.bench --workloads B --device cuda      # the 1.5B shape in bf16

Each timing is a process of its own, and is kept in --out: run the command again to go on, or delete a file to redo it.
Other code, another model or other data is timed anew.
"""

import json
import math
import os
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Literal, NamedTuple

import torch
import transformers

import data
import eval as evaluation
import rollout
import sls
from experiments.bench import random_models
from experiments.bench.random_models import save_rigged
from run_folder import parse_flags, run_command
from support.console import RANK, WORLD
from support.files import Json, digest, json_lines, read_lines, source_hash, write
from support.layouts import Columns
from support.model import model_hash, stored_weights
from support.ranks import CUDA, gather, start_ranks
from support.rows import Notes, Row
from support.sources import local_files
from support.workers import Checker


class Workload(NamedTuple):
    peers: tuple[str, ...] = ("plain", "tuned")
    shape: str = "smollm2"  # of a rigged random model; "" is the real one
    mean_length: float = 64
    late: float = 0  # see save_rigged
    stuck: float = 0  # likewise
    model: str = ""  # a real one, in place of --model
    rounds: int = 1  # that are timed
    max_new_tokens: int = 192
    prompts: int = 8
    G: int = 4
    padding: int = 0  # other problems put before each one, to lengthen it
    alpha: str = "sls"


WORKLOADS = {
    "A": Workload(shape=""),
    "B": Workload(),
    "C": Workload(("stock",), alpha="1"),
    "D": Workload(shape="narrow", mean_length=2200, late=7000, max_new_tokens=4000),
    "E": Workload(("generate",), shape="", G=8),
    "long_prompts": Workload(shape="narrow", padding=16),
    "G16": Workload(prompts=2, G=16),
    "straggler": Workload(shape="narrow", mean_length=200, max_new_tokens=4000),
    "qwen3": Workload(shape="qwen3-cut"),
    "gemma": Workload(("tuned",), shape="gemma3"),
    "hybrid": Workload(("tuned",), shape="qwen3.5-cut"),
    "lora": Workload(("lora",), shape="", model="HuggingFaceTB/SmolLM2-360M-Instruct", prompts=4),
    "ranks": Workload(("two_ranks",)),
    "tail": Workload(("sliced",), stuck=0.1, max_new_tokens=1024, rounds=10),
}
OURS: dict[str, Json] = {
    "ours": {},
    "two_ranks": {},
    "lora": {"lora_rank": 16},
    "sliced": {"slice": 256},
}  # sides' flags
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local_addr=127.0.0.1", "--nproc_per_node=2"]


@dataclass
class Settings:
    workloads: list[str] = field(default_factory=lambda: list("ABCDE"))  # docs/performance.md describes them
    peers: list[str] = field(default_factory=list)  # time only these of a workload's other sides
    repeats: int = 3  # timings of each side, each on other prompts
    device: Literal["cpu", "cuda"] = "cpu"  # cuda: bf16, and the random model has Qwen2.5-Math-1.5B's shape
    engine: Literal["torch", "vllm"] = "torch"  # for both sides; TRL's counterpart of torch is `generate`
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"  # for A and E; the random models take its tokenizer
    data: str = data.GSM8K  # the prompts
    micro_batch: int = 1  # TRL's, in sequences
    out: str = "runs/bench"  # holds the random models and the timings
    worker: list[str] = field(default_factory=list)  # WORKLOAD SIDE REPEAT: take one timing, in this process


def time_training(cfg: sls.Settings, warm_up: list[Row], rows: list[Row]) -> Json:
    """The steps after the first, through sls.train. The first warms up, as the peer does."""

    def whole_rounds(groups: list[sls.Group], state: sls.State, cfg: sls.Settings, last: bool) -> sls.Steps:
        return sls.sls(groups, state, cfg, last=True)  # nothing waits in the queue, so a step pays for all it sampled

    for path, part in zip(cfg.data, (warm_up, rows), strict=True) if RANK == 0 else ():
        Path(path).write_text(json_lines(row._asdict() for row in part))
    sls.train(cfg, whole_rounds)
    _, *lines = read_lines(Path(cfg.out) / "metrics.jsonl")
    names = {name.removeprefix("time_"): name for name in lines[0] if name.startswith("time_")}
    names |= {"seconds": "seconds", "tokens": "tokens_generated", "passes": "decode_passes"}
    return {short: sum(line[name] for line in lines) for short, name in names.items()}


def time_evaluation(cfg: sls.Settings, rows: list[Row]) -> Json:
    """What eval.py does between loading the model and writing its files."""
    model, cfg = rollout.open_model(cfg.model, "base", cfg)
    start_ranks()
    sampler = rollout.Sampler(model, Checker(), cfg)
    sampler.sync(stored_weights(cfg.model, model.config, cfg.seed))
    start = time.perf_counter()
    lines = evaluation.run_benchmark(sampler, evaluation.Benchmark("E", rows, cfg.group_size), evaluation.TEMPERATURE)
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "sample": seconds, "tokens": sum(line["tokens"] for line in lines)}


def take_timing(bench: Settings, name: str, side: str, repeat: int) -> Json:
    work, scratch = WORKLOADS[name], Path(bench.out) / "scratch"
    if RANK == 0:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
    source = data.prepare(bench.data, Columns(), data.Recipe("base"), None, Checker(), Notes())
    pool = [next(source) for _ in range(((repeat + 1) * work.rounds + 1) * work.prompts + work.padding)]
    rows = []
    for i, row in enumerate(pool[: len(pool) - work.padding]):
        problem = " ".join(other.problem for other in pool[i : i + work.padding + 1][::-1])
        solution = row.solution.rpartition("\\boxed")[0] + "\\boxed{1}"
        rows.append(row._replace(problem=problem, answer="1", solution=solution) if work.shape else row)
    warm_up, rows = rows[: work.prompts], rows[-work.rounds * work.prompts :]

    sizes = dict(batch_size=work.rounds * work.prompts, rollout_batch=work.prompts, group_size=work.G)
    files = dict(data=[f"{scratch}/warm_up.jsonl", f"{scratch}/timed.jsonl"], mix="curriculum", out=f"{scratch}/run")
    rest = dict(max_new_tokens=work.max_new_tokens, alpha=work.alpha, seed=repeat, engine=bench.engine)
    rest |= {"lr": 1e-12} | OURS.get(side, {})  # a real rate would lengthen a rigged model's rollouts at each step
    cfg = sls.configure({"model": str(model_of(bench, work)), "save_minutes": math.inf, **sizes, **files, **rest})
    if side in OURS:
        result = time_evaluation(cfg, rows) if "generate" in work.peers else time_training(cfg, warm_up, rows)
    else:
        from experiments.bench import trl_peer

        if side == "generate":
            result = trl_peer.time_generate(cfg, rows)
        else:
            result = trl_peer.time_trl(side, cfg, rows, bench.micro_batch)
    resident = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    peak = torch.cuda.max_memory_allocated() if CUDA else resident
    return result | {"peak_gb": (sum(gather(peak)) if WORLD > 1 else peak) / 1e9}


def model_of(bench: Settings, work: Workload) -> str | Path:
    """The real model's name, or the folder of a random one, which is built on first use."""
    if not work.shape:
        return work.model or bench.model
    shape = "qwen2.5-1.5b" if bench.device == "cuda" else work.shape
    origins = digest([bench.model, source_hash(random_models.__file__)])
    folder = Path(bench.out) / f"{shape}-{work.mean_length:g}-{work.stuck:g}-{origins[:8]}"
    if not (folder / "tokenizer_config.json").exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
        save_rigged(folder, shape, tokenizer, work.mean_length, work.late, work.stuck)
    return folder


def timing_file(bench: Settings, name: str, side: str, repeat: str) -> Path:
    model = model_hash(str(model_of(bench, WORKLOADS[name])))
    origins = digest([source_hash(__file__), model, bench.data, *local_files(bench.data, "train")])
    return Path(bench.out) / f"{name}-{side}-{repeat}-{origins[:8]}.json"


def report(name: str, timings: dict[str, list[Json]]) -> None:
    for side, runs in timings.items():
        typical = {key: median(run[key] for run in runs) for key in runs[0]}
        seconds, tokens, peak = (typical.pop(key) for key in ("seconds", "tokens", "peak_gb"))
        ratios = [run["seconds"] / ours["seconds"] for run, ours in zip(runs, timings["ours"], strict=True)]
        ratio = "" if side == "ours" else f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
        phases = ", ".join(f"{phase} {spent:.2f}" for phase, spent in typical.items() if spent >= 0.005)
        print(f"| {name} | {side} | {seconds:.1f} | {ratio} | {tokens:,.0f} | {peak:.2f} | {phases} |", flush=True)


def main() -> None:
    bench = Settings(**parse_flags(Settings, __doc__, workloads=WORKLOADS))
    out = Path(bench.out)
    if bench.worker:
        name, side, repeat = bench.worker
        timing = take_timing(bench, name, side, int(repeat))
        if RANK == 0:
            write(timing_file(bench, name, side, repeat), json.dumps(timing))
        return
    if bench.device == "cuda" and not CUDA:
        sys.exit("--device cuda needs a GPU.")
    out /= f"{bench.device}-{torch.backends.cpu.get_cpu_capability()}-{bench.engine}-{bench.micro_batch}"
    out.mkdir(parents=True, exist_ok=True)
    bench.out = str(out)
    devices = os.environ | ({"CUDA_VISIBLE_DEVICES": ""} if bench.device == "cpu" else {})
    worker = ["-m", "experiments.bench", *sys.argv[1:], "--out", bench.out, "--worker"]
    print("| Workload | Side | Seconds | Our speed-up | Tokens | Peak GB | Phases |\n|---|---|---|---|---|---|---|")
    for name in bench.workloads:
        peers = [side for side in WORKLOADS[name].peers if side in (bench.peers or [side])]
        timings: dict[str, list[Json]] = {side: [] for side in ("ours", *peers)}
        for repeat in map(str, range(bench.repeats)):
            for side, runs in timings.items():
                path = timing_file(bench, name, side, repeat)
                if not path.exists():
                    launcher = [sys.executable, *TORCHRUN * (side == "two_ranks")]
                    done = subprocess.run(
                        [*launcher, *worker, name, side, repeat], env=devices, capture_output=True, text=True
                    )
                    if done.returncode:
                        sys.exit(f"{name}, {side} failed:\n{done.stderr}")
                runs.append(json.loads(path.read_text()))
        report(name, timings)


if __name__ == "__main__":
    run_command(main)
