"""Checks the CUDA path on a random model of Qwen2.5-Math-1.5B's shape, with no network: `make gpu-check`.

It needs about 50 GB of GPU memory when there is one GPU, and 25 GB of disk, which it frees afterwards.
On a CPU, `--shape toy --length 256` runs the same code in seconds.
"""

import gc
import importlib.util
import random
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.optim import Optimizer

import data
import rollout
import run_folder
import sls
from experiments.bench import reference
from experiments.bench.random_models import SHAPES
from support import toy
from support.checkpoint import Checkpoint
from support.console import RANK, WORLD, say
from support.engine import Request
from support.model import Model, fill, full_weights, model_reader
from support.ranks import CUDA, DEVICE, barrier, gather, gather_lists, own_rows, require_usable_gpus, start_ranks
from support.scoring import Policy, Sequence, rescore
from support.workers import Checker

PEAK_TFLOPS = {"A100": 312, "A800": 312, "H100 PCIe": 756, "H100": 989, "H800": 989, "H200": 989}  # dense bf16


@dataclass
class Settings:
    shape: str = "qwen2.5-1.5b"  # a key of random_models.SHAPES
    length: int = 8192  # of the long sequences
    peak_tflops: float = 0  # the GPU's dense bf16 peak, for MFU; 0 looks it up by name
    scratch: str = "runs"  # where the model and the checkpoint are kept meanwhile


def report(passed: bool, what: str) -> None:
    peak = f" (peak memory {torch.cuda.max_memory_allocated() / 1e9:.1f} GB)" if CUDA else ""
    if not all(gather(passed)):
        sys.exit(f"FAILED  {what}")
    say(f"ok      {what}{peak}")
    gc.collect()
    if CUDA:
        torch.cuda.reset_peak_memory_stats()


def load(cfg: sls.Settings) -> tuple[Policy, Model]:
    model, cfg = rollout.open_model(cfg.model, cfg.reward, cfg)
    return sls.shard(model, model_reader(cfg.model, model.config, 0), cfg), model


def check_gradient(cfg: sls.Settings) -> None:
    """Groups with 0 to 3 correct, whose old log-probs put each rho well inside or well outside the clip."""
    model = transformers.AutoModelForCausalLM.from_pretrained(cfg.model, dtype=torch.float32).to(DEVICE)
    rng, groups = random.Random(0), []
    for correct in range(4):
        prompt, demo, *responses = ([rng.randrange(256) for _ in range(rng.randint(20, 60))] for _ in range(6))
        with torch.no_grad():
            rows = reference.padded_logps(model, [(prompt, response) for response in responses])[0].tolist()
        old = [[x + rng.choice([0, 0, 1, -1]) for x in row[: len(r)]] for row, r in zip(rows, responses, strict=True)]
        R = [1.0] * correct + [0.0] * (4 - correct)
        groups.append(sls.Group("", 0, 0, prompt, demo, responses, old, R, R, sls.mastery(R, cfg), sls.dispersion(R)))
    reference.sls_loss(model, groups).backward()
    for dtype, tolerance in (("float32", 1e-4), ("bfloat16", 0.1)):
        policy = load(replace(cfg, dtype=dtype, activation_gb=0.0))[0]  # type: ignore[arg-type]
        sls.backward(policy, next(sls.sls(groups, sls.State(4), cfg, last=True))[1], budget=256)
        error = reference.gradient_error(policy, model)
        del policy
        report(error < tolerance, f"the {dtype} gradient is {error:.1e} of its norm from the plain formula's")


def check_long_sequences(policy: Policy, optimizer: Optimizer, cfg: sls.Settings, check: Settings) -> None:
    rng, config, state = random.Random(0), policy.stock.config, sls.State(1, lr=cfg.lr)
    demos = [[rng.randrange(config.vocab_size) for _ in range(check.length)] for _ in range(4 * WORLD)]
    terms = [term for i, demo in enumerate(demos) for term in sls.sft_terms(sls.Group("", 0, 0, [i], demo), 0.25)]
    losses = []
    for _ in range(2):  # the first step warms up
        start = time.perf_counter()
        losses.append(sls.update(policy, optimizer, terms, state, cfg)["loss"])
        barrier()
        if CUDA:
            torch.cuda.synchronize()
    rate = 4 * check.length / (time.perf_counter() - start)
    attention = config.num_hidden_layers * config.hidden_size * check.length  # causal, so half of the full product
    tflops = rate * 6 * (sum(p.numel() for p in policy.parameters()) + attention) / 1e12
    name = torch.cuda.get_device_name() if CUDA else ""
    peak = check.peak_tflops or next((value for key, value in PEAK_TFLOPS.items() if key in name), 0)
    mfu = f"MFU {tflops / peak:.0%}" if peak else "MFU needs --peak_tflops"
    speed = f"{rate:,.0f} tokens/s and {tflops:.3g} TFLOP/s per rank, {mfu}"
    report(losses[1] < losses[0], f"{check.length:,}-token sequences train: {speed}")


def check_resuming(policy: Policy, optimizer: Optimizer, cfg: sls.Settings) -> None:
    def sums() -> list[float]:
        tensors = [t for p in policy.parameters() for t in (p, *map(optimizer.state[p].get, ("exp_avg", "exp_avg_sq")))]
        return [own_rows(t).abs().sum(dtype=torch.float64).item() for t in tensors]

    before, start = sums(), time.perf_counter()
    Checkpoint(Path(cfg.out)).save(policy, optimizer, 2, {})
    saving = time.perf_counter() - start
    optimizer.state.clear()
    for p in policy.parameters():
        p.detach().zero_()
    checkpoint = Checkpoint(Path(cfg.out))
    fill(policy.named_parameters(), checkpoint.reader())
    checkpoint.restore(policy, optimizer)
    seconds = f"{saving:.0f} s and {time.perf_counter() - start - saving:.0f} s"
    report(sums() == before, f"weights and Adam's moments survive saving and resuming: {seconds}")


def check_engine(policy: Policy, sampler: rollout.Sampler, cfg: sls.Settings) -> None:
    """Twice, with a large update and a sleep in between, so that stale weights or a stale cache would show."""
    config, chat = sampler.model
    limits = [cfg.max_new_tokens * (16 + i) // 32 for i in range(16)]  # uneven, so that rollouts end at different times
    requests = [Request(chat.prompt_ids(f"{RANK} + {i} " * 8), 4 * i, limit) for i, limit in enumerate(limits)]
    for attempt in ("first", "second"):
        for name, p in policy.named_parameters():
            p.detach().mul_(-1 if name.endswith(("v_proj.weight", "down_proj.weight")) else 1)
        sampler.sync(full_weights(policy, config.dtype))
        start = time.perf_counter()
        mine = [(requests[i].prompt, each) for i, group in sampler.engine.generate(requests, 4, 1.0) for each in group]
        rate = sum(len(sampled.tokens) for _, sampled in mine) / (time.perf_counter() - start)
        sampler.engine.sleep()
        everyone = gather_lists(mine)
        ours = rescore(policy, [Sequence(prompt, sampled.tokens) for prompt, sampled in everyone], cfg.token_budget)
        gaps = [
            np.abs(np.subtract(row, sampled.logps)).mean() for row, (_, sampled) in zip(ours, everyone, strict=True)
        ]
        what = f"log-prob gap {np.mean(gaps):.1e}, at worst {max(gaps):.1e}; {rate:,.0f} tokens/s per rank"
        report(max(gaps) < rollout.MAX_GAP, f"{sampler.cfg.engine} engine, {attempt} sync: {what}")


def run_checks(check: Settings, scratch: Path) -> None:
    if RANK == 0:
        torch.manual_seed(0)
        with DEVICE:
            model = transformers.AutoModelForCausalLM.from_config(SHAPES[check.shape], dtype=torch.bfloat16)
        model.save_pretrained(scratch / "model")
        toy.tokenizer(data.stock_phrases()).save_pretrained(scratch / "model")
        del model
    barrier()
    sizes = dict(context=2 * check.length, max_new_tokens=check.length // 32, dtype="bfloat16")
    cfg = sls.configure(dict(model=str(scratch / "model"), out=str(scratch / "run"), **sizes))
    check_gradient(cfg)
    policy, opened = load(cfg)
    optimizer = sls.adamw(policy, cfg)
    check_long_sequences(policy, optimizer, cfg, check)
    check_resuming(policy, optimizer, cfg)
    checker = Checker()
    for engine in ("torch", "vllm") if importlib.util.find_spec("vllm") else ("torch",):
        check_engine(policy, rollout.Sampler(opened, checker, replace(cfg, engine=engine)), cfg)  # type: ignore[arg-type]
    checker.close()
    say("All checks passed." + ("" if engine == "vllm" else " vLLM is not installed, and was not checked."))


def main(argv: list[str] | None = None) -> None:
    check = Settings(**run_folder.parse_flags(Settings, __doc__, argv))
    require_usable_gpus()
    if not CUDA and check.shape == Settings.shape:
        sys.exit("No GPU is visible. To try the check itself on a CPU, add --shape toy --length 256.")
    start_ranks()
    say(f"{WORLD} x {torch.cuda.get_device_name() if CUDA else 'CPU'}, torch {torch.__version__}")
    Path(check.scratch).mkdir(parents=True, exist_ok=True)
    scratch = Path(gather("" if RANK else tempfile.mkdtemp(prefix="gpu-check-", dir=check.scratch))[0])
    try:
        run_checks(check, scratch)
        barrier()
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    run_folder.run_command(main)
