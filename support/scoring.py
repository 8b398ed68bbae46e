"""Token log-probs from a stock transformers model: the policy, its head and micro-batches.

Axes: T tokens in a micro-batch, S scored tokens, H hidden, V vocabulary.
"""

import heapq
import math
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig

from support import lora
from support.console import RANK, WORLD
from support.cpu import Context, product
from support.packs import Pack, hidden
from support.paths import traits
from support.ranks import CUDA, DEVICE, device_bytes, gather, gather_lists, on_device
from support.stock import build, replace


class Sequence(NamedTuple):
    prompt: list[int]
    completion: list[int]  # the tokens to score
    temperature: float = 1.0


GPU_LOGITS = 2**26
FILLER = Sequence([0], [0])  # scored at weight 0, it keeps an idle rank in FSDP's collectives


class Head(torch.autograd.Function):
    """log softmax(hidden @ weight.T / temperature)[target], a slice of the vocabulary at a time.

    A long sequence's [S, V] logits never exist at once: the backward pass computes again each slice that is not kept.
    """

    LOGITS = GPU_LOGITS if CUDA else 2**21  # in a slice: enough to fill a GPU, or to stay in a CPU's cache
    KEPT = 0 if CUDA else 10  # slices. A GPU is shorter of memory than of arithmetic

    @staticmethod
    def slices(
        hidden: Tensor, weight: Tensor, targets: Tensor, temperature: Tensor, kept: list[Tensor]
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """For each slice: its rows of the weight, its logits, each target's column, and whether that is in it."""
        width = max(1, Head.LOGITS // (256 * len(hidden))) * 256
        for start in range(0, len(weight), width):
            rows = slice(start, start + width)
            logits = kept.pop(0) if kept else product(hidden, weight[rows]).float().div_(temperature)  # [S, width]
            column = (targets - start).clamp(0, logits.shape[1] - 1)
            yield rows, logits, column, column == targets - start

    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
        chosen = torch.zeros_like(temperature)  # [S, 1], like targets
        log_total = torch.full_like(temperature, -torch.inf)
        ctx.kept = []
        for _, logits, column, here in Head.slices(hidden, weight, targets, temperature, []):
            if len(ctx.kept) < Head.KEPT and hidden.requires_grad:
                ctx.kept.append(logits)
            chosen = torch.where(here, logits.gather(1, column), chosen)
            log_total = torch.logaddexp(log_total, logits.logsumexp(1, keepdim=True))
        ctx.save_for_backward(hidden, weight, targets, temperature, log_total)
        return (chosen - log_total).flatten().clone()  # FSDP's hooks want no view

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, weight, targets, temperature, log_total = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        for rows, logits, column, here in Head.slices(hidden, weight, targets, temperature, ctx.kept):
            slope = logits.sub_(log_total).exp_().scatter_add_(1, column, -here.float())  # softmax - one-hot
            slope = slope.mul_(-grad[:, None] / temperature).to(weight.dtype)
            grad_hidden += product(slope, weight[rows].T)
            if grad_weight is not None:
                grad_weight[rows] = product(slope.T, hidden.T)
        return grad_hidden.to(hidden.dtype), grad_weight, None, None


def log_probs(logits: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
    return -F.cross_entropy(logits.float() / temperature[:, None], targets, reduction="none")


class Policy(nn.Module):
    """A language model that returns token log-probs, not logits. It is built without weights."""

    stock: Any

    def __init__(self, config: PreTrainedConfig, lora_rank: int = 0) -> None:
        super().__init__()
        self.traits = traits(config)
        stock = build(config, self.traits.attention)
        # It takes over the model's parts and not the model, so that each keeps the name that transformers gives it.
        vars(self).update(stock=stock, _modules=stock._modules, _parameters=stock._parameters, _buffers=stock._buffers)
        self._non_persistent_buffers_set = stock._non_persistent_buffers_set
        if lora_rank:
            lora.adapt(self, self.traits.projections, lora_rank)
        for p in self.parameters():  # a frozen one stays in the compute dtype
            replace(p, p.detach().to(torch.float32 if p.requires_grad else config.dtype), p.requires_grad)
        self.blocks: list[Any] = list(map(self.get_submodule, self.traits.blocks))
        self.stays_gathered = False  # for a whole step
        self.kept_tokens = sys.maxsize  # how many tokens' activations fit in memory; more are recomputed
        self.kept_blocks = math.inf  # whose activations do, in the pass under way
        for i, block in enumerate(self.blocks):
            block.forward = partial(self.run_block, len(self.blocks) - i, block.forward)

    def allocate(self) -> None:
        """Gives each parameter, or this rank's shard of it, memory of its own. Tied ones stay tied."""
        for p in self.parameters():
            replace(p, torch.empty_like(p, device=DEVICE), p.requires_grad)
        self.to(DEVICE)  # tells FSDP

    def plan_memory(self, gigabytes: float | None, dtype: torch.dtype) -> None:
        """Has all activations past that size recomputed. The default is half of what a GPU has left."""
        # A parameter that is trained has a gradient and two moments.
        smallest = min(gather(device_bytes()))  # ranks that planned differently would wait for each other for ever
        room = smallest - sum(p.nbytes * (4 if p.requires_grad else 1) for p in self.parameters()) / WORLD
        gathered = sum(p.numel() * (dtype.itemsize + 4 * p.requires_grad) for p in self.parameters())  # with gradients
        self.stays_gathered = WORLD > 1 and gathered < room / 3
        room -= gathered * self.stays_gathered
        default = room / 2 if CUDA else 0.6e9  # a CPU gains little from more
        allowed = default if gigabytes is None else gigabytes * 1e9
        self.kept_tokens = int(allowed / (self.traits.activations * dtype.itemsize))

    def accumulating(self, batches: list[list[int]]) -> Iterator[list[int]]:
        """A step's micro-batches. Where memory allows, FSDP gathers in the first alone, and reduces in the last."""
        if not (self.stays_gathered and isinstance(self, FSDPModule)):
            yield from batches
            return
        for block in self.blocks:
            block.set_reshard_after_forward(False)
        for i, batch in enumerate(batches, 1):
            self.set_requires_gradient_sync(i == len(batches))
            self.set_reshard_after_backward(i == len(batches))
            yield batch
        for block in self.blocks:
            block.set_reshard_after_forward(True)  # a pass with no backward must leave nothing gathered

    def run_block(self, from_end: int, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        """Activation checkpointing, on only as many of the first blocks as this micro-batch's size calls for."""
        if from_end > self.kept_blocks and torch.is_grad_enabled():
            return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)
        return forward(*args, **kwargs)

    def forward(self, inputs: Pack | Tensor, scored: Tensor, targets: Tensor, temperature: Tensor) -> Tensor:
        """`inputs` is a pack, or sequences padded on the right, where a causal model never looks."""
        T = (inputs.tokens if isinstance(inputs, Pack) else inputs).numel()
        self.kept_blocks = len(self.blocks) * self.kept_tokens / T  # twice the tokens, half of the blocks
        if isinstance(inputs, Pack):
            states = hidden(self.stock, inputs.tokens, inputs.positions, inputs.attend)
        elif self.traits.bare_head:
            states = self.stock.base_model(input_ids=inputs, use_cache=False).last_hidden_state.flatten(0, 1)
        else:
            logits = self.stock(input_ids=inputs, use_cache=False).logits.flatten(0, 1).index_select(0, scored)
            rows = max(1, Head.LOGITS // logits.shape[1])  # at a time, so that few are ever in fp32
            parts = zip(logits.split(rows), targets.split(rows), temperature.split(rows), strict=True)
            return torch.cat([checkpoint(log_probs, *part, use_reentrant=False) for part in parts])
        weight = self.stock.get_output_embeddings().weight
        return Head.apply(
            states.index_select(0, scored).to(weight.dtype), weight, targets[:, None], temperature[:, None]
        )  # [S]


def score(policy: Policy, sequences: list[Sequence]) -> tuple[Tensor, ...]:
    """For each sequence, the log-prob of each token of its completion. Targets are shifted here alone."""
    fed = [s.prompt + s.completion[:-1] for s in sequences]
    inputs: Pack | Tensor
    if policy.traits.fast:
        inputs = Pack(fed)
        paths = inputs.paths
    else:
        width = max(map(len, fed))
        inputs = on_device([ids + [0] * (width - len(ids)) for ids in fed])
        paths = [list(range(b * width, b * width + len(ids))) for b, ids in enumerate(fed)]
    scored = [node for s, path in zip(sequences, paths, strict=True) for node in path[len(s.prompt) - 1 :]]
    targets = [token for s in sequences for token in s.completion]
    temperature = on_device([s.temperature for s in sequences for _ in s.completion], torch.float32)
    logps = policy(inputs, on_device(scored), on_device(targets), temperature)
    return logps.split([len(s.completion) for s in sequences])


class Bundle(NamedTuple):
    tokens: int
    indices: list[int]


def padded_batches(items: list[list[Sequence]], budget: int) -> list[list[int]]:
    """For the plain path: like lengths go together, and the padding counts toward the budget."""
    widths = [max(len(s.prompt) + len(s.completion) for s in item) for item in items]
    budget = min(budget, math.ceil(sum(width * len(item) for width, item in zip(widths, items, strict=True)) / WORLD))
    batches: list[list[int]] = []
    room = 0  # for sequences, in the last of them
    for i in sorted(range(len(items)), key=lambda i: -widths[i]):
        if len(items[i]) > room or widths[i] < 0.75 * widths[batches[-1][0]]:
            batches.append([])
            room = budget // widths[i]
        batches[-1].append(i)
        room -= len(items[i])
    batches += [[]] * (-len(batches) % WORLD if batches else WORLD)
    return batches[RANK::WORLD]


def micro_batches(items: list[list[Sequence]], budget: int, packed: bool = True) -> list[list[int]]:
    """This rank's micro-batches, as indices into items. Every rank gets as many, some of them perhaps empty."""
    if not packed:
        return padded_batches(items, budget)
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
    for indices in micro_batches([[sequence] for sequence in sequences], budget, policy.traits.fast):
        logps = score(policy, [sequences[i] for i in indices] or [FILLER])
        found |= dict(zip(indices, logps, strict=False))
    if isinstance(policy, FSDPModule):
        policy.reshard()  # with no backward pass, the root would stay gathered
    return [logp for _, logp in sorted(gather_lists([(i, logp.tolist()) for i, logp in found.items()]))]
