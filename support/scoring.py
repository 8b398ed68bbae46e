"""Token log-probs from a stock transformers model, with no padding: packs, the head and micro-batches.

Each call of the model brings its own attention, so that the trainer and the PyTorch sampler share one forward pass.
Axes: T tokens in a pack, S scored tokens, H hidden, V vocabulary, d head size.
"""

import heapq
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from support.console import RANK, WORLD
from support.cpu import Context, linear, product
from support.ranks import CUDA, DEVICE, device_bytes, gather_lists, on_device

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # from a layer's number and its q, k and v to its output


class Sequence(NamedTuple):
    prompt: list[int]
    completion: list[int]  # the tokens to score
    temperature: float = 1.0


FILLER = Sequence([0], [0])  # scored at weight 0, it keeps an idle rank in FSDP's collectives


class Head(torch.autograd.Function):
    """log softmax(hidden @ weight.T / temperature)[target], a slice of the vocabulary at a time.

    The [S, V] logits never exist at once: the backward pass computes each slice again.
    """

    LOGITS = 2**26 if CUDA else 2**21  # in a slice: enough to fill a GPU, or to stay in a CPU's cache

    @staticmethod
    def slices(
        hidden: Tensor, weight: Tensor, targets: Tensor, temperature: Tensor
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """For each slice: its rows of the weight, its logits, each target's column, and whether that is in it."""
        width = max(1, Head.LOGITS // (256 * len(hidden))) * 256
        for start in range(0, len(weight), width):
            rows = slice(start, start + width)
            logits = product(hidden, weight[rows]).float().div_(temperature)  # [S, width]
            column = (targets - start).clamp(0, logits.shape[1] - 1)
            yield rows, logits, column, column == targets - start

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
        chosen = torch.zeros_like(temperature)  # [S, 1], like targets
        log_total = torch.full_like(temperature, -torch.inf)
        for _, logits, column, here in Head.slices(hidden, weight, targets, temperature):
            chosen = torch.where(here, logits.gather(1, column), chosen)
            log_total = torch.logaddexp(log_total, logits.logsumexp(1, keepdim=True))
        ctx.save_for_backward(hidden, weight, targets, temperature, log_total)
        return (chosen - log_total).flatten().clone()  # FSDP's hooks want no view

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, targets, temperature, log_total = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight)
        for rows, logits, column, here in Head.slices(hidden, weight, targets, temperature):
            slope = logits.sub_(log_total).exp_().scatter_add_(1, column, -here.float())  # softmax - one-hot
            slope = slope.mul_(-grad[:, None] / temperature).to(weight.dtype)
            grad_hidden += product(slope, weight[rows].T)
            grad_weight[rows] = product(slope.T, hidden.T)
        return grad_hidden.to(hidden.dtype), grad_weight, None, None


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
        self.tokens = on_device([token for _, token in nodes])  # [T]
        self.positions = on_device(positions[first])
        self.first = on_device(first)
        self.queries = on_device(queries)
        self.keys = on_device(np.concatenate([path for paths in by_shape.values() for path in paths]))

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Gathers q, k and v, each [T, heads, d], back into sequences, so that none sees another."""
        if CUDA and q.dtype == torch.float32:  # the only fused kernel for fp32 wants as many key heads as query heads
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
        qs = q.index_select(0, self.queries).split([count * n_q for count, n_q, _ in self.calls])
        ks, vs = (x.index_select(0, self.keys).split([count * n_k for count, _, n_k in self.calls]) for x in (k, v))
        grouped = q.shape != k.shape
        outputs = []
        for (count, n_q, n_k), *qkv in zip(self.calls, qs, ks, vs, strict=True):
            q, k, v = (x.unflatten(0, (count, -1)).transpose(1, 2) for x in qkv)
            mask = None if n_q == n_k else q.new_full((n_q, n_k), -torch.inf).triu_(n_k - n_q + 1)
            output = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=grouped)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.first)


def attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, attend: Attend, **_: object
) -> tuple[Tensor, None]:
    """Lets each call of a transformers model bring its own attention. Dropout is ignored: it would add noise to rho."""
    return attend(module.layer_idx, *(x[0].transpose(0, 1) for x in (q, k, v))), None


transformers.AttentionInterface.register("sls", attention)


class Policy(nn.Module):
    """A language model that returns token log-probs, not logits. It is built without weights."""

    def __init__(self, config: PreTrainedConfig) -> None:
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

    def limit_activations(self, gigabytes: float | None, dtype: torch.dtype) -> None:
        """Has all activations past that size recomputed. The default is half of what a GPU has left."""
        config = self.model.config
        state_bytes = 16 * sum(p.numel() for p in self.parameters()) / WORLD  # weights, gradients, two moments
        default = (device_bytes() - state_bytes) / 2 if CUDA else 0.6e9  # a CPU gains little from more
        allowed = default if gigabytes is None else gigabytes * 1e9
        per_token = 12 * config.hidden_size + 4 * config.intermediate_size  # the numbers that a block saves, about
        self.kept_tokens = int(allowed / (config.num_hidden_layers * per_token * dtype.itemsize))

    def run_block(self, i: int, forward: Callable[..., Tensor], x: Tensor, **kwargs: Any) -> Tensor:
        """Activation checkpointing, on only as many of the first blocks as this pack's size calls for."""
        blocks = len(self.model.layers)
        kept_blocks = blocks * self.kept_tokens / x.shape[1]  # twice the tokens, half of the blocks
        if i < blocks - kept_blocks and torch.is_grad_enabled():
            return checkpoint(forward, x, use_reentrant=False, **kwargs)
        return forward(x, **kwargs)

    def hidden(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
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


@torch.no_grad()
def rescore(policy: Policy, sequences: list[Sequence], budget: int) -> list[list[float]]:
    """The trainer's log-probs of these sequences, on every rank."""
    found: dict[int, Tensor] = {}
    for indices in micro_batches([[sequence] for sequence in sequences], budget):
        logps = score(policy, [sequences[i] for i in indices] or [FILLER])
        found |= dict(zip(indices, logps, strict=False))
    if isinstance(policy, FSDPModule):
        policy.reshard()  # with no backward pass, the root would stay gathered
    return [logp for _, logp in sorted(gather_lists([(i, logp.tolist()) for i, logp in found.items()]))]
