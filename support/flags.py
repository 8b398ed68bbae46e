"""The flags that sls.py and eval.py share, and the checks on their values."""

import importlib.util
import re
import sys
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Literal, TypeVar

from support.console import WORLD, require
from support.files import Json
from support.layouts import Columns
from support.ranks import CUDA, require_usable_gpus

LORA_RATE = 10
VLLM = "`pip install 'vllm==0.36.*'`"


@dataclass(kw_only=True)
class Shared(Columns):
    """Each command gives the first five their defaults, where its reader sees them."""

    max_new_tokens: int
    context: int
    rope_theta: float
    seed: int
    engine_memory: float
    system_prompt: str | None = None  # replaces the reward's
    top_p: float = 1.0  # in evaluation, sample from the likeliest tokens that add up to this
    engine: Literal["auto", "vllm", "torch"] = "auto"  # auto: vLLM on a GPU where it is installed
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # for compute; auto: bfloat16 on a GPU


class FullRate(float):
    """A default learning rate, which --lora_rank multiplies by LORA_RATE. One that the user gives is a plain float."""


Flags = TypeVar("Flags", bound=Shared)


def resolved(cfg: Flags, rope_theta: float, context: int) -> Flags:
    """A checked copy in which each 0 and auto has become its value, given the model's own two."""
    has_vllm = importlib.util.find_spec("vllm") is not None
    cfg = replace(cfg, rope_theta=float(cfg.rope_theta or rope_theta), context=cfg.context or context)
    cfg.max_new_tokens = cfg.max_new_tokens or min(8192, cfg.context // 2)
    if cfg.engine == "auto":
        cfg.engine = "vllm" if CUDA and has_vllm else "torch"
    if cfg.dtype == "auto":
        cfg.dtype = "bfloat16" if CUDA else "float32"
    require(
        (0 < cfg.engine_memory < 1, "--engine_memory is a share, between 0 and 1."),
        (0 < cfg.top_p <= 1, "--top_p is a share, above 0 and up to 1."),
        (has_vllm or cfg.engine != "vllm", f"--engine vllm needs {VLLM}. Or use --engine torch."),
    )
    if cfg.max_new_tokens >= cfg.context:
        sys.exit(f"--max_new_tokens {cfg.max_new_tokens} leaves no room for a prompt in a context of {cfg.context}.")
    if cfg.engine == "vllm" and not (found := version("vllm")).startswith("0.36."):
        sys.exit(f"vLLM {found} has not been tested. Run {VLLM}, or use --engine torch.")
    return cfg


def completed(settings: Flags, alpha_rules: tuple[str, ...]) -> Flags:
    """A checked copy of sls.py's settings, with the blanks filled in that need no model."""
    cfg: Json = dict(vars(settings))
    if cfg["preset"] != "demo":
        require_usable_gpus()
    cfg["out"] = cfg["out"] or f"runs/{cfg['preset']}"
    if isinstance(cfg["lr"], FullRate):
        cfg["lr"] = float(f"{cfg['lr'] * (LORA_RATE if cfg['lora_rank'] else 1):.3g}")
    cfg["rollout_batch"] = cfg["rollout_batch"] or 2 * cfg["batch_size"]
    cfg["token_budget"] = cfg["token_budget"] or (8192 if CUDA else 512 if WORLD == 1 else 1024)
    cfg |= {name: str(cfg[name]) for name in ("model", "out", "reward", "alpha")}  # a script may give paths or numbers
    for name in ("data", "bench"):
        cfg[name] = list(map(str, cfg[name] if isinstance(cfg[name], list | tuple) else [cfg[name]]))
    if re.fullmatch(r"0?\.\d+|0\.?|1(\.0*)?", cfg["alpha"]):
        cfg["alpha"] = str(float(cfg["alpha"]))
    elif cfg["alpha"] not in alpha_rules:
        sys.exit(f"--alpha {cfg['alpha']} must be from 0 to 1, or one of {', '.join(alpha_rules)}.")
    taus = cfg["tau_low"], cfg["tau_high"]
    positive = ("batch_size", "temperature", "epochs", "steps", "grad_clip", "eval_problems")
    require(
        *((cfg[name] is None or cfg[name] > 0, f"--{name} must be above 0.") for name in positive),
        (cfg["group_size"] >= 2, "--group_size must be at least 2: one rollout has no dispersion and no advantage."),
        (None in taus or taus[0] < taus[1], "--tau_low must be below --tau_high."),
        (cfg["lr_decay"] in ("none", "linear", "cosine"), "--lr_decay must be none, linear or cosine."),
        (cfg["seed"] < 2**32, "--seed must be below 2^32."),
        (cfg["data"], "--data needs at least one file or Hub id."),
        (len(cfg["rows"]) in (0, len(cfg["data"])) and all(cfg["rows"]), "--rows needs a count for each source."),
        (not cfg["wandb"] or importlib.util.find_spec("wandb"), "--wandb needs `pip install wandb`."),
    )
    return type(settings)(**cfg)
