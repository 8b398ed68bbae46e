"""Runs the policy: scores tokens for the trainer, and samples them with vLLM or with plain PyTorch.

Both paths use a stock transformers model whose attention is handed in with each call, so nothing is padded.
Axes: T tokens in a pack, S scored tokens, B rollouts being decoded, H hidden, V vocabulary, d head size.
"""

import heapq
import importlib.util
import json
import math
import os
import random
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field, fields
from datetime import timedelta
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from filelock import FileLock
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from data import Chat, Columns, builtin_tokenizer, cache_folder, digest, or_exit
from rewards import REWARDS, Checker

Weights = Iterable[tuple[str, Tensor]]  # whole tensors in the compute dtype, one at a time
TINY = dict(hidden_size=64, intermediate_size=192, num_hidden_layers=3, num_attention_heads=4, initializer_range=0.06)


@dataclass
class Shared(Columns):
    """The flags that say how a model is run, shared by sls.py and eval.py."""

    engine: Literal["auto", "vllm", "torch"] = "auto"  # auto: vLLM on a GPU where it is installed
    engine_memory: float = 0.5  # the share of a device's memory that the engine may take while it samples
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # for compute; auto: bfloat16 on a GPU
    rope_theta: float = 0  # 0 is the model's own; 40,000 for Qwen2.5-Math (Appendix A)
    context: int = 0  # in tokens; 0 is the model's own; 16,384 for Qwen2.5-Math
    max_new_tokens: int = 0  # a response's limit; 0 is 8,192, or half of the context if that is less
    seed: int = 0  # decides the order of the data and every sample


# ---- Ranks -----------------------------------------------------------------------------------------------

RANK, WORLD = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LOCAL_RANK, LOCAL_WORLD = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda", LOCAL_RANK) if CUDA else torch.device("cpu")
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors: far fewer page faults


def start_ranks(inputs: str = "") -> None:
    """Joins the process group, which under plain `python` has one member. Slow set-up belongs before this."""
    if CUDA:
        torch.cuda.set_device(DEVICE)
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length; the flash kernel does not
    if not dist.is_initialized():
        os.environ.update(RANK=str(RANK), LOCAL_RANK=str(LOCAL_RANK))  # vLLM reads them
        backend, store = "nccl" if CUDA else "gloo", dist.HashStore() if WORLD == 1 else None
        patience = timedelta(hours=6)  # a collective must outlast the slowest rank's benchmark
        dist.init_process_group(backend, rank=RANK, world_size=WORLD, store=store, timeout=patience)
    if len(set(gather(inputs))) > 1:
        sys.exit("The ranks loaded different data or benchmarks. Give all machines one SLS_CACHE and one Hub login.")


def gather(value: Any) -> list[Any]:
    """Every rank's value, on every rank. Also a barrier."""
    values = [value] * WORLD
    if WORLD > 1:
        dist.all_gather_object(values, value)
    return values


def gather_lists(items: list[Any]) -> list[Any]:
    return [item for share in gather(items) for item in share]


def whole(tensor: Tensor) -> Tensor:
    """All the rows of a tensor that FSDP may have split over the ranks."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def device_bytes() -> int:
    """The memory that one rank can count on. On a CPU, half is left to other programs."""
    if CUDA:
        return torch.cuda.get_device_properties(DEVICE).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // (2 * LOCAL_WORLD)


# ---- The model -------------------------------------------------------------------------------------------


def open_model(name: str, reward: str | None, cfg: Shared) -> tuple[Any, Chat]:
    """The config and the tokenizer, without the weights. Checks cfg against them, and fills in its blanks."""
    if CUDA and torch.cuda.device_count() < LOCAL_WORLD:
        sys.exit(f"--nproc_per_node={LOCAL_WORLD} needs a GPU per rank, and {torch.cuda.device_count()} are visible.")
    if reward and reward not in REWARDS:
        sys.exit(f"--reward {reward} is not one of {', '.join(REWARDS)}.")
    if not 0 < cfg.engine_memory < 1:
        sys.exit("--engine_memory is a share, between 0 and 1.")
    has_vllm = importlib.util.find_spec("vllm") is not None
    if cfg.engine == "vllm" and not has_vllm:
        sys.exit("--engine vllm needs vLLM: run `pip install vllm`, or use --engine torch.")
    if cfg.engine == "auto":
        cfg.engine = "vllm" if CUDA and has_vllm else "torch"
    if cfg.dtype == "auto":
        cfg.dtype = "bfloat16" if CUDA else "float32"

    fault = "is not a model's folder" if Path(name).exists() else "is no folder here, and cannot be loaded from the Hub"
    if Path(name, "metrics.jsonl").exists():
        fault = f"looks like a run's folder. Its model is {Path(name, 'model')}, from the first save on"
    with or_exit(f"--model {name} {fault}"):
        if name == "tiny":
            tokenizer = builtin_tokenizer()
            config: Any = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, **TINY)
        else:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    rope = config.__dict__.get("rope_parameters") or {}
    for unsupported, what in (  # what our attention and head would score wrongly
        (config.model_type not in ("llama", "qwen2", "qwen3"), f"the {config.model_type} architecture"),
        ("sliding_attention" in (getattr(config, "layer_types", None) or ()), "sliding-window attention"),
        (rope.get("rope_type") in ("dynamic", "longrope"), "RoPE that changes with the length"),
        (getattr(config, "quantization_config", None), "quantised weights"),
        (tokenizer.eos_token_id is None, "a tokenizer with no end token"),
    ):
        if unsupported:
            sys.exit(f"--model {name} has {what}, which is not supported. Use a Llama, Qwen2 or Qwen3 model.")

    is_qwen_math = (config.model_type, rope["rope_theta"], config.max_position_embeddings) == ("qwen2", 1e4, 4096)
    rope["rope_theta"] = cfg.rope_theta = float(cfg.rope_theta or (40_000 if is_qwen_math else rope["rope_theta"]))
    context = cfg.context or (16_384 if is_qwen_math else config.max_position_embeddings)
    config.max_position_embeddings = cfg.context = context
    cfg.max_new_tokens = cfg.max_new_tokens or min(8192, context // 2)
    if cfg.max_new_tokens >= context:
        sys.exit(f"--max_new_tokens {cfg.max_new_tokens} leaves no room for a prompt in a context of {context}.")
    config.sls_reward = reward or getattr(config, "sls_reward", "base")  # so eval.py finds the system prompt
    chat = Chat(tokenizer, config.sls_reward)
    config.dtype, config.eos_token_id = getattr(torch, cfg.dtype), chat.stop_ids
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    return config, chat


download = lru_cache(partial(snapshot_download, allow_patterns="model*.safetensors*"))


def weight_files(name: str) -> list[Path]:
    """The model's safetensors files, downloaded if need be. Other formats are pickles, which can run code."""
    with or_exit(f"--model {name} cannot be downloaded"):
        folder = Path(name if Path(name).is_dir() else download(name))
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    if missing := [file for file in names if not (folder / file).exists()]:
        sys.exit(f"--model {name} has no {missing[0]}. Only safetensors weights are read.")
    return [folder / file for file in sorted(names)]


# ---- Scoring tokens --------------------------------------------------------------------------------------

# On AVX-512 CPUs from AMD, oneDNN's fp32 products are twice as fast as those of MKL, which F.linear calls.
ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(cache, "64")  # it keeps a kernel for each shape, and the default 1,024 take 0.45 GB


def suits_onednn(weight: Tensor) -> bool:
    return ONEDNN and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= 2**16


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, outside autograd."""
    if weight.is_mkldnn or suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return F.linear(x, weight)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors  # [1, T, in], [out, in]
        return product(grad, weight.T), product(grad[0].T, x[0].T)


def linear(module: nn.Linear, x: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    if not suits_onednn(weight):
        return F.linear(x, weight, bias)
    y = Product.apply(x, weight) if torch.is_grad_enabled() else product(x, weight)
    return y if bias is None else y + bias


class Head(torch.autograd.Function):
    """log softmax(hidden @ weight.T / temperature)[target], a slice of the vocabulary at a time.

    The [S, V] logits never exist at once: the backward pass computes each slice again.
    """

    LOGITS = 2**26 if CUDA else 2**21  # in a slice: enough to fill a GPU, or to stay in a CPU's cache

    @staticmethod
    def slices(hidden: Tensor, weight: Tensor, targets: Tensor, temperature: Tensor) -> Iterator[Any]:
        width = max(1, Head.LOGITS // (256 * len(hidden))) * 256
        for start in range(0, len(weight), width):
            rows = slice(start, start + width)
            logits = product(hidden, weight[rows]).float().div_(temperature)  # [S, width]
            column = (targets - start).clamp(0, logits.shape[1] - 1)
            yield rows, logits, column, column == targets - start

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
        chosen = torch.zeros_like(temperature)  # [S, 1], like targets
        log_total = torch.full_like(temperature, -torch.inf)
        for _, logits, column, here in Head.slices(hidden, weight, targets, temperature):
            chosen = torch.where(here, logits.gather(1, column), chosen)
            log_total = torch.logaddexp(log_total, logits.logsumexp(1, keepdim=True))
        ctx.save_for_backward(hidden, weight, targets, temperature, log_total)
        return (chosen - log_total).flatten().clone()  # FSDP's hooks want no view

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, targets, temperature, log_total = ctx.saved_tensors
        grad_hidden, grad_weight = torch.zeros_like(hidden, dtype=torch.float32), torch.empty_like(weight)
        for rows, logits, column, here in Head.slices(hidden, weight, targets, temperature):
            slope = logits.sub_(log_total).exp_().scatter_add_(1, column, -here.float())  # softmax - one-hot
            slope = slope.mul_(-grad[:, None] / temperature).to(weight.dtype)
            grad_hidden += product(slope, weight[rows].T)
            grad_weight[rows] = product(slope.T, hidden.T)
        return grad_hidden.to(hidden.dtype), grad_weight, None, None


def on_device(values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
    return torch.as_tensor(values, dtype=dtype).to(DEVICE, non_blocking=True)


class Pack:
    """Sequences stored as a prefix tree, so that what they share goes through the linear layers once.

    [a, b, c] and [a, b, d] are stored as the T = 4 tokens [a, b, c, d], with the paths [0, 1, 2] and [0, 1, 3].
    """

    def __init__(self, sequences: list[list[int]]) -> None:
        nodes: dict[tuple[int, int], int] = {}  # (parent, token) -> its place among the T tokens
        self.paths = []
        by_shape: dict[tuple[int, int], list[list[int]]] = {}  # paths by (queries, keys): equals share a kernel call
        for tokens in sequences:
            node, known = -1, len(nodes)
            path = [node := nodes.setdefault((node, token), len(nodes)) for token in tokens]
            self.paths.append(path)
            if new := len(nodes) - known:
                # Attention is plain and causal over the whole sequence, which suits flash kernels. On a CPU, a
                # short branch off a long prompt is worth a small mask, so as not to repeat the prompt's queries.
                branch = not CUDA and new <= 256 and len(path) - new >= max(32, new / 2)
                by_shape.setdefault((new if branch else len(path), len(path)), []).append(path)
        self.calls = [(len(paths), n_q, n_k) for (n_q, n_k), paths in by_shape.items()]
        queries = np.concatenate([path[-n_q:] for (n_q, _), paths in by_shape.items() for path in paths])
        positions = np.concatenate([np.tile(np.arange(n_k - n_q, n_k), count) for count, n_q, n_k in self.calls])
        _, first = np.unique(queries, return_index=True)  # for each of the T tokens, a query that stands for it
        self.tokens, self.positions = on_device([token for _, token in nodes]), on_device(positions[first])  # [T]
        self.queries, self.first = on_device(queries), on_device(first)
        self.keys = on_device(np.concatenate([path for paths in by_shape.values() for path in paths]))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Gathers q, k and v, each [T, heads, d], back into sequences, so that none sees another."""
        if CUDA and q.dtype == torch.float32:  # the only fused kernel for fp32 wants as many key heads as query heads
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        qs = q.index_select(0, self.queries).split([count * n_q for count, n_q, _ in self.calls])
        ks, vs = (x.index_select(0, self.keys).split([count * n_k for count, _, n_k in self.calls]) for x in (k, v))
        outputs, grouped = [], q.shape != k.shape
        for (count, n_q, n_k), *qkv in zip(self.calls, qs, ks, vs, strict=True):
            q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in qkv)
            mask = None if n_q == n_k else q.new_full((n_q, n_k), -torch.inf).triu_(n_k - n_q + 1)
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.first)


def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, attend: Any, **_: Any) -> tuple[Tensor, None]:
    """Lets each call of a transformers model bring its own attention. Dropout is ignored: it would add noise to rho."""
    return attend(module.layer_idx, *(x[0].transpose(0, 1) for x in (q, k, v))), None


transformers.AttentionInterface.register("sls", attention)


class Sequence(NamedTuple):
    prompt: list[int]
    completion: list[int]  # the tokens to score
    temperature: float = 1.0


class Policy(nn.Module):
    """A language model that returns token log-probs, not logits. It is built without weights."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        config = type(config).from_dict(config.to_dict())  # building a model writes to its config
        with torch.device("meta"):  # the parameters keep the names that they have in the model's files
            self.model = transformers.AutoModel.from_config(config, attn_implementation="sls", dtype=torch.float32)
            tied = config.tie_word_embeddings
            self.lm_head = None if tied else nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.reset_rope()
        self.kept_tokens = sys.maxsize  # how many tokens' activations fit in memory; more are recomputed
        for i, block in enumerate(self.model.layers):
            block.forward = partial(self.run_block, i, block.forward)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.forward = partial(linear, module)  # type: ignore[method-assign]

    def reset_rope(self) -> None:
        """RoPE's frequencies are not among the weights, and must stay in fp32."""
        self.model.rotary_emb = type(self.model.rotary_emb)(self.model.config).to(DEVICE)

    def run_block(self, i: int, forward: Callable[..., Tensor], x: Tensor, **kwargs: Any) -> Tensor:
        """Activation checkpointing, on only as many of the first blocks as this pack's size calls for."""
        blocks = len(self.model.layers)
        kept_blocks = blocks * self.kept_tokens / x.shape[1]  # twice the tokens, half of the blocks
        if i < blocks - kept_blocks and torch.is_grad_enabled():
            return checkpoint(forward, x, use_reentrant=False, **kwargs)
        return forward(x, **kwargs)

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        output = self.model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
        return output.last_hidden_state[0]  # [T, H]

    def forward(self, pack: Pack, scored: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
        hidden = self.hidden(pack.tokens, pack.positions, pack.attend).index_select(0, scored)
        weight = (self.lm_head or self.model.embed_tokens).weight
        return Head.apply(hidden, weight, targets[:, None], temperature[:, None])  # [S]


def score(policy: Policy, sequences: list[Sequence]) -> tuple[Tensor, ...]:
    """For each sequence, the log-prob of each token of its completion. Targets are shifted here alone."""
    pack = Pack([s.prompt + s.completion[:-1] for s in sequences])
    scored = [node for s, path in zip(sequences, pack.paths, strict=True) for node in path[len(s.prompt) - 1 :]]
    targets = [token for s in sequences for token in s.completion]
    temperature = on_device([s.temperature for s in sequences for _ in s.completion], torch.float32)
    logps = policy(pack, on_device(scored), on_device(targets), temperature)
    return logps.split([len(s.completion) for s in sequences])


class Bundle(NamedTuple):
    tokens: int
    indices: list[int]


def micro_batches(items: list[list[Sequence]], budget: int) -> list[list[int]]:
    """This rank's micro-batches, as indices into items. Every rank gets as many, some of them perhaps empty."""
    new_tokens = [sum(len(s.completion) for s in item) for item in items]
    share = (sum(new_tokens) + sum(len(item[0].prompt) for item in items)) / WORLD  # more would leave ranks idle
    bundles: list[Bundle] = []  # neighbours with one prompt stay together, and share it
    for i, item in enumerate(items):
        if i and item[0].prompt == items[i - 1][0].prompt and bundles[-1].tokens + new_tokens[i] <= min(budget, share):
            bundles[-1] = Bundle(bundles[-1].tokens + new_tokens[i], bundles[-1].indices + [i])
        else:
            bundles.append(Bundle(len(item[0].prompt) + new_tokens[i], [i]))

    per_rank = max(1, math.ceil(sum(min(bundle.tokens, budget) for bundle in bundles) / (budget * WORLD)))
    batches = [Bundle(0, [])] * (per_rank * WORLD)  # a heap
    for tokens, indices in sorted(bundles, reverse=True):  # largest first, each into the lightest micro-batch
        if batches[0].tokens and batches[0].tokens + tokens > budget:  # no room: every rank gets one more
            batches = sorted(batches + [Bundle(0, [])] * WORLD)
        heapq.heapreplace(batches, Bundle(batches[0].tokens + tokens, batches[0].indices + indices))
    return [indices for _, indices in sorted(batches, reverse=True)[RANK::WORLD]]  # those that run together are alike


# ---- The engines: sync, weight, generate, sleep ----------------------------------------------------------


class Request(NamedTuple):
    prompt: list[int]
    seed: int
    max_new_tokens: int


@dataclass
class Rollout:
    tokens: list[int] = field(default_factory=list)  # with the end token, unless cut off
    logps: list[float] = field(default_factory=list)  # as the engine sampled them


def cache_bytes_per_token(config: Any) -> int:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * config.num_key_value_heads * head_size * config.dtype.itemsize


class Slot(NamedTuple):
    """A rollout in TorchEngine. Its random stream is its own, so its batch-mates do not change it."""

    request: int
    prompt: list[int]
    rollout: Rollout
    rng: random.Random

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.rollout.tokens)


class TorchEngine:
    """Batched sampling in plain PyTorch, on an unsharded copy of the model."""

    MAX_ROWS = 256  # rollouts decoded together
    STRETCH = 64  # tokens decoded between two resizings of the cache
    PREFILL = 8192 if CUDA else 4096  # tokens in one prefill

    def __init__(self, config: Any, chat: Chat, memory: float) -> None:
        self.config, self.policy = config, Policy(config)
        weight_bytes = sum(p.numel() for p in self.policy.parameters()) * config.dtype.itemsize
        room = memory * device_bytes() - weight_bytes
        if room <= 0:  # the weights alone pass the engine's share, and one rollout at a time would take days
            room = (device_bytes() - weight_bytes) / 2
        self.cache_tokens = int(room) // cache_bytes_per_token(config)
        self.cache: list[Tensor] = []  # for each layer, [2, B, kv heads, width, d]
        self.head = torch.empty(0)

    def sync(self, weights: Weights) -> None:
        def packed(weight: Tensor) -> Tensor:  # oneDNN's own layout is faster still for a few rows
            return torch.ops.mkldnn._reorder_linear_weight(weight, 32) if suits_onednn(weight) else weight

        for name, tensor in weights:
            module, _, kind = name.rpartition(".")
            if module == ("lm_head" if self.policy.lm_head else "model.embed_tokens"):
                self.head = packed(tensor)
            tensor = packed(tensor) if name.endswith("proj.weight") else tensor
            setattr(self.policy.get_submodule(module), kind, nn.Parameter(tensor, requires_grad=False))

    def weight(self, name: str) -> Tensor:
        return self.policy.get_parameter(name).to_dense()

    def sleep(self) -> None:
        """Gives all memory back to the trainer. The next sync wakes the engine."""
        self.cache, self.head = [], torch.empty(0)
        self.sync([(name, torch.empty(0)) for name, _ in self.policy.named_parameters()])

    @torch.no_grad()
    def generate(self, requests: list[Request], n: int, temperature: float) -> Iterator[tuple[int, list[Rollout]]]:
        """Yields (a request's index, its n rollouts) as each request finishes."""
        groups = {i: [Rollout() for _ in range(n)] for i in range(len(requests))}
        waiting = [
            Slot(i, request.prompt, groups[i][j], random.Random(request.seed + j))
            for i, request in enumerate(requests)
            for j in range(n)
        ]
        live: list[Slot] = []  # live[b] owns row b of the cache
        finished, stop_ids = Counter[int](), self.config.eos_token_id

        def has_ended(tokens: list[int], request: Request) -> bool:
            return tokens[-1] in stop_ids or len(tokens) == request.max_new_tokens

        while live or waiting:
            live, waiting = self.refill(live, waiting)
            rows = len(live)
            for _ in range(self.STRETCH):
                self.decode(live, temperature)
                ended = [b for b, slot in enumerate(live) if has_ended(slot.rollout.tokens, requests[slot.request])]
                for i in [live[b].request for b in ended]:
                    finished[i] += 1
                    if finished[i] == n:
                        yield i, groups.pop(i)
                self.drop(live, ended)
                if len(live) <= (rows // 4 if waiting else 0):  # too few are left to be worth a pass
                    break

    def refill(self, live: list[Slot], waiting: list[Slot]) -> tuple[list[Slot], list[Slot]]:
        """Takes as many rollouts as the cache can hold for one more stretch. Any that are put back lose no tokens."""
        slots, rows, width = live + waiting, 0, 0
        for slot in slots[: self.MAX_ROWS]:
            needed = max(width, slot.length + self.STRETCH)
            if rows and (rows + 1) * needed > self.cache_tokens:
                break
            rows, width = rows + 1, needed
        kept = min(rows, len(live))
        for layer, old in enumerate(self.cache if kept else []):
            self.cache[layer] = F.pad(old[:, :kept], (0, 0, 0, width - old.shape[3], 0, 0, 0, rows - kept))
        self.cache = self.cache if kept else []

        step = max(1, self.PREFILL // width)
        for start in range(kept, rows, step):  # decode() will feed each rollout's last token
            pack = Pack([(s.prompt + s.rollout.tokens)[:-1] for s in slots[start : min(rows, start + step)]])
            self.policy.hidden(pack.tokens, pack.positions, self.recorder(pack, start, rows, width))
        return slots[:rows], slots[rows:]

    def recorder(self, pack: Pack, start: int, rows: int, width: int) -> Callable[..., Tensor]:
        """The pack's attention, which also copies its sequences' keys and values into the cache, from row start on."""
        nodes = on_device(np.concatenate(pack.paths))
        row = on_device(start + np.repeat(np.arange(len(pack.paths)), [len(path) for path in pack.paths]))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if layer == len(self.cache):
                self.cache.append(k.new_zeros(2, rows, k.shape[1], width, k.shape[2]))
            self.cache[layer][:, row, :, pack.positions[nodes]] = torch.stack([k, v], dim=1)[nodes]
            return pack.attend(layer, q, k, v)

        return attend

    def decode(self, live: list[Slot], temperature: float) -> None:
        """Adds a token to each live rollout."""
        lengths = [slot.length for slot in live]
        B, width = len(live), max(lengths)
        row, positions = torch.arange(B, device=DEVICE), on_device(lengths) - 1
        unseen = torch.arange(width, device=DEVICE) > positions[:, None, None, None]  # [B, 1, 1, width]
        mask = torch.where(unseen, -torch.inf, 0.0).to(self.config.dtype)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            cache = self.cache[layer]
            cache[:, row, :, positions] = torch.stack([k, v], dim=1)
            queries = q.unflatten(1, (k.shape[1], -1))  # heads that share keys act as one head's several queries
            keys, values = cache[:, :B, :, :width]
            return F.scaled_dot_product_attention(queries, keys, values, mask).flatten(1, 2)

        last = on_device([(slot.rollout.tokens or slot.prompt)[-1] for slot in live])
        logits = product(self.policy.hidden(last, positions, attend), self.head).float()  # [B, V]
        probs = logits.div_(temperature or 1.0).softmax(1)
        if temperature:  # invert the cumulative distribution: one random number a token, not V of them
            cumulative = probs.cumsum(1, dtype=torch.float64)
            draws = on_device([slot.rng.random() for slot in live], torch.float64)[:, None] * cumulative[:, -1:]
            tokens = torch.searchsorted(cumulative, draws, right=True).clamp_(max=probs.shape[1] - 1)
        else:
            tokens = logits.argmax(1, keepdim=True)
        logps = probs.gather(1, tokens).log_()
        for slot, (token,), (logp,) in zip(live, tokens.tolist(), logps.tolist(), strict=True):
            slot.rollout.tokens.append(token)
            slot.rollout.logps.append(logp)

    def drop(self, live: list[Slot], ended: list[int]) -> None:
        """Moves the last rows into the places of those that ended."""
        size = len(live) - len(ended)
        holes, movers = [b for b in ended if b < size], sorted(set(range(size, len(live))) - set(ended))
        if holes:
            to, source = on_device(holes), on_device(movers)
            for cache in self.cache:
                cache[:, to] = cache[:, source]
        for hole, mover in zip(holes, movers, strict=True):
            live[hole] = live[mover]
        del live[size:]


class VllmEngine:
    """vLLM inside this process, one engine per rank. All ranks must build it together."""

    def __init__(self, config: Any, chat: Chat, memory: float) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM, EngineArgs

        context = config.max_position_embeddings
        options: dict[str, Any] = dict(gpu_memory_utilization=memory, enable_sleep_mode=CUDA)
        if not CUDA:
            cache_bytes = 2**28 + 8 * context * cache_bytes_per_token(config)
            options |= dict(enforce_eager=True, kv_cache_memory_bytes=cache_bytes)
        if "enable_extensible_kv_cache" in {f.name for f in fields(EngineArgs)}:  # from vLLM 0.34
            options["enable_extensible_kv_cache"] = False  # it would cap the trainer's allocator
        precision = torch.get_float32_matmul_precision()
        # vLLM reads our config, RoPE included, and sync brings the weights. Its compile cache is keyed by this path.
        folder = cache_folder() / digest([config.to_json_string(), chat.fingerprint()])
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / "config.json").exists():
                chat.tokenizer.save_pretrained(folder)
                config.save_pretrained(folder)
        self.llm = LLM(
            str(folder),
            load_format="dummy",
            distributed_executor_backend="external_launcher",
            dtype=config.dtype,
            max_model_len=context,
            generation_config="vllm",  # not the checkpoint's, which may be greedy
            logprobs_mode="processed_logprobs",  # with the temperature
            **options,
        )
        torch.set_float32_matmul_precision(precision)
        self.stop_ids, self.can_sleep, self.asleep = config.eos_token_id, CUDA, False

    def sync(self, weights: Weights) -> None:
        if self.asleep:
            self.llm.wake_up(["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if self.asleep:
            torch.cuda.empty_cache()  # of the gathered weights
            self.llm.wake_up(["kv_cache"])
        self.asleep = False
        if not self.llm.reset_prefix_cache():  # its keys and values came from the old weights
            raise RuntimeError("vLLM did not reset its prefix cache")

    def weight(self, name: str) -> Tensor:
        return self.llm.apply_model(lambda model: model.get_parameter(name).detach())[0]

    def sleep(self) -> None:
        if self.can_sleep:
            self.llm.sleep(level=2)  # discards the weights and the cache
            self.asleep = True

    def generate(self, requests: list[Request], n: int, temperature: float) -> Iterator[tuple[int, list[Rollout]]]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self.llm.llm_engine
        for i, request in enumerate(requests):
            params = SamplingParams(
                n=n if temperature else 1,  # vLLM refuses several greedy samples, which would be the same
                temperature=temperature,
                seed=request.seed,
                max_tokens=request.max_new_tokens,
                stop_token_ids=self.stop_ids,
                logprobs=0,  # of the sampled token alone
                detokenize=False,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            engine.add_request(str(i), {"type": "token", "prompt_token_ids": request.prompt}, params)
        while engine.has_unfinished_requests():
            for result in engine.step():
                rollouts = [
                    Rollout(list(o.token_ids), [at[t].logprob for t, at in zip(o.token_ids, o.logprobs, strict=True)])
                    for o in result.outputs
                ]
                yield int(result.request_id), rollouts * (n // len(rollouts))


# ---- Sampling and grading --------------------------------------------------------------------------------


class Problem(NamedTuple):
    prompt: list[int]
    answer: str
    seed: str  # with --seed, it decides the rollouts


class Response(NamedTuple):
    rollout: Rollout
    text: str
    verdict: Future[bool | None]  # the checker works on it while sampling goes on


class Sampler:
    """An engine, started on first use, with the tokenizer and the checker. Training and evaluation share it."""

    def __init__(self, config: Any, chat: Chat, checker: Checker, cfg: Shared) -> None:
        self.config, self.chat, self.checker, self.cfg = config, chat, checker, cfg
        self.engine: Any = None

    def sync(self, weights: Weights) -> None:
        """Wakes the engine with these weights, and proves on one tensor that they arrived."""
        if CUDA:
            torch.cuda.empty_cache()  # vLLM allocates outside PyTorch's pool
        if self.engine is None:
            kind = VllmEngine if self.cfg.engine == "vllm" else TorchEngine
            self.engine = kind(self.config, self.chat, self.cfg.engine_memory)
        # Every step changes this matrix, and vLLM keeps its name and layout.
        probe, sent = f"model.layers.{self.config.num_hidden_layers - 1}.mlp.down_proj.weight", []

        def watched() -> Weights:
            for name, tensor in weights:
                if name == probe:
                    sent.append(tensor.clone())
                yield name, tensor

        self.engine.sync(watched())
        if not sent or not torch.equal(self.engine.weight(probe), sent[0]):
            sys.exit(f"The weight sync failed: the {self.cfg.engine} engine's {probe} is not the trainer's.")

    def sample(self, problems: list[Problem], n: int, temperature: float) -> Iterator[tuple[int, list[Response]]]:
        """Yields (a problem's index, its n responses) for this rank's share of the problems."""
        mine, requests = range(RANK, len(problems), WORLD), []
        for prompt, _, seed in problems[RANK::WORLD]:
            room = min(self.cfg.max_new_tokens, self.cfg.context - len(prompt))
            requests.append(Request(prompt, random.Random(f"{self.cfg.seed} {seed}").getrandbits(62), room))
        for i, rollouts in self.engine.generate(requests, n, temperature):
            texts, answer = [self.chat.decode(rollout.tokens) for rollout in rollouts], problems[mine[i]].answer
            yield mine[i], [Response(r, t, self.checker.check(t, answer)) for r, t in zip(rollouts, texts, strict=True)]
