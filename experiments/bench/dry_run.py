"""Traces one real training step with no GPU and no weights, and prints what each card would hold, compute and send.

    python -m experiments.bench.dry_run --model qwen2.5-1.5b --ranks 4 --gigabytes 80 --length 8192
    python -m experiments.bench.dry_run --table                 # the table in docs/gpus.md

The tensors have shapes and no values, and the other ranks do not exist. The code takes its CUDA branches.
It cannot see fragmentation, the CUDA context or kernels' own workspace. The figure for sampling is the least that will
do: what the trainer keeps between steps, the engine's weights, and its cache for one sequence.
"""

import os
import subprocess
import sys
import weakref
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import sls
from experiments.bench.random_models import SHAPES
from run_folder import parse_flags, run_command
from support import packs, scoring
from support.console import WORLD, or_exit, require
from support.lora import is_adapter
from support.model import Model
from support.paths import traits

PROMPT = 200  # tokens
TABLE = [  # (model, ranks, a card's GB, tokens, LoRA's rank)
    ("qwen2.5-1.5b", 4, 80, 8192, 0),
    ("qwen2.5-1.5b", 4, 80, 16384, 0),
    ("qwen2.5-1.5b", 1, 80, 16384, 0),
    ("qwen2.5-1.5b", 1, 48, 8192, 0),
    ("qwen2.5-1.5b", 4, 24, 8192, 0),
    ("qwen3-4b", 2, 80, 8192, 0),
    ("qwen2.5-7b", 4, 80, 8192, 0),
    ("qwen2.5-7b", 2, 80, 8192, 0),
    ("qwen2.5-1.5b", 1, 24, 16384, 16),
    ("qwen3-4b", 1, 24, 8192, 16),
    ("qwen2.5-7b", 1, 24, 4096, 16),
]
HEADER = "| Model | LoRA rank | Cards | Tokens | Sampling, GB | Training, GB | TFLOP | Sent, GB |\n" + "|---" * 8 + "|"


@dataclass
class Settings:
    model: str = "qwen2.5-1.5b"  # a key of random_models.SHAPES, or a folder or Hub id, of which the config is read
    ranks: int = 4
    gigabytes: float = 80  # of a card's memory
    length: int = 8192  # of each sequence, with its prompt
    sequences: int = 4  # on each card
    lora_rank: int = 0
    token_budget: int = 8192  # as in sls.py
    activation_gb: float | None = None  # likewise
    table: bool = False  # run the manual's cases instead


class Meter(TorchDispatchMode):
    """Counts this rank's live bytes, its FLOPs, and the bytes that it sends if the ranks form a ring."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}  # of each live storage
        self.live = self.peak = self.flops = self.sent = 0

    def resize(self, key: int, size: int) -> None:
        self.live += size - self.sizes.pop(key, 0)
        self.peak = max(self.peak, self.live)
        if size:
            self.sizes[key] = size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:  # it comes back as operations on this rank's shard
            return NotImplemented
        result = func(*args, **kwargs or {})
        name = str(func)
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **kwargs or {}, out_val=result)
        elif "flash_attention" in name:  # causal: half of two products forward, and of five backward
            q, k = args[1:3] if "backward" in name else args[:2]
            self.flops += (5 if "backward" in name else 2) * q.numel() * k.shape[2]
        elif "allgather" in name or "reduce_scatter" in name:
            self.sent += max(x.nbytes for x in args[:2]) * (WORLD - 1) // WORLD
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.device.type != "meta":
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    weakref.finalize(storage, self.resize, id(storage), 0)
                self.resize(id(storage), storage.nbytes())
        return result


def trace(cfg: Settings) -> str:
    """The second of two steps, by when Adam has its state. Returns a row of the table."""
    with or_exit(f"--model {cfg.model} is neither one of {', '.join(SHAPES)} nor a model"):
        config = SHAPES.get(cfg.model) or transformers.AutoConfig.from_pretrained(cfg.model).get_text_config()
    config.dtype = torch.bfloat16
    traits(config)  # its trials need values
    dist.init_process_group("fake", rank=0, world_size=WORLD, store=FakeStore())
    mesh = sls.init_device_mesh("cpu", (WORLD,))
    settings = sls.Settings(lora_rank=cfg.lora_rank, token_budget=cfg.token_budget, activation_gb=cfg.activation_gb)
    groups = [sls.Group("", 0, 0, [i] * PROMPT, [1] * (cfg.length - PROMPT)) for i in range(cfg.sequences * WORLD)]
    terms = [term for group in groups for term in sls.sft_terms(group, 1.0)]
    meter, resize = Meter(), torch.UntypedStorage.resize_

    def resized(storage: Any, size: int) -> None:  # how FSDP frees what it has gathered
        resize(storage, size)
        meter.resize(id(storage), size)

    with (
        patch.multiple(scoring, CUDA=True, device_bytes=lambda: cfg.gigabytes * 1e9, gather=lambda value: [value]),
        patch.multiple(sls, init_device_mesh=lambda *_: mesh, fill=lambda *_: None),
        patch.object(packs, "CUDA", True),
        patch.multiple(scoring.Head, LOGITS=scoring.GPU_LOGITS, KEPT=0),
        patch.object(torch.UntypedStorage, "resize_", resized),
        patch.object(torch.Tensor, "item", lambda _: 1.0),  # there are no values to read
        patch("torch._subclasses.FakeTensor.tolist", lambda tensor: [1.0] * len(tensor)),
    ):
        policy = scoring.Policy(config, cfg.lora_rank)  # building one computes its buffers
        with patch.object(sls, "Policy", lambda *_: policy), FakeTensorMode(allow_non_fake_inputs=True), meter:
            sls.shard(Model(config, None), None, settings)  # type: ignore[arg-type]
            optimizer, state = sls.adamw(policy, settings), sls.State(1)
            for _ in range(2):
                meter.peak = meter.flops = meter.sent = 0
                sls.update(policy, optimizer, terms, state, settings)
    cards = f"{WORLD} x {cfg.gigabytes:g} GB"
    weights = sum(p.numel() for name, p in policy.named_parameters() if not is_adapter(name))
    engine = config.dtype.itemsize * (weights + cfg.length * policy.traits.cached)
    sizes = [size / 1e9 for size in (meter.live + engine, meter.peak)]
    cells = [cfg.model, cfg.lora_rank or "", cards, f"{cfg.length:,}"]
    cells += [f"{size:.1f}" + " (too much)" * (size > cfg.gigabytes) for size in sizes]
    return "| " + " | ".join(map(str, [*cells, f"{meter.flops / 1e12:,.0f}", f"{meter.sent / 1e9:.1f}"])) + " |"


def main() -> None:
    cfg = Settings(**parse_flags(Settings, __doc__))
    require(
        (cfg.ranks and cfg.sequences and cfg.token_budget, "--ranks, --sequences and --token_budget must be above 0."),
        (cfg.length > PROMPT, f"--length must be above {PROMPT}, which is the prompt's."),
    )
    if "SLS_DRY_RUN" in os.environ:
        print(trace(cfg))
        return
    print(HEADER, flush=True)
    names = ("model", "ranks", "gigabytes", "length", "lora_rank")
    for case in TABLE if cfg.table else [[vars(cfg)[name] for name in names]]:
        flags = [f"--{name}={value}" for name, value in zip(names, case, strict=True)]
        as_rank_0 = dict(SLS_DRY_RUN="1", RANK="0", WORLD_SIZE=str(case[1]), CUDA_VISIBLE_DEVICES="")  # read at import
        command = [sys.executable, "-m", "experiments.bench.dry_run", *sys.argv[1:], *flags]
        if status := subprocess.run(command, env=os.environ | as_rank_0).returncode:
            sys.exit(status)


if __name__ == "__main__":
    run_command(main)
