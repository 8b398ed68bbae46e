"""The engine for machines without vLLM: batched sampling in plain PyTorch.

Axes: B rollouts being decoded, V vocabulary, d head size.
"""

import random
from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.cpu import packed, product
from support.engine import Request, Rollout, Sampled, Weights, cache_bytes_per_token
from support.model import Model
from support.ranks import CUDA, DEVICE, device_bytes, on_device
from support.scoring import Attend, Pack, Policy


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
    """It runs an unsharded copy of the model."""

    MAX_ROWS = 256  # rollouts decoded together
    STRETCH = 64  # tokens decoded between two resizings of the cache
    PREFILL = 8192 if CUDA else 4096  # tokens in one prefill

    def __init__(self, model: Model, memory: float) -> None:
        config = self.config = model.config
        self.chat = model.chat
        self.policy = Policy(config)
        weight_bytes = sum(p.numel() for p in self.policy.parameters()) * config.dtype.itemsize
        room = memory * device_bytes() - weight_bytes
        if room <= 0:  # the weights alone pass the engine's share, and one rollout at a time would take days
            room = (device_bytes() - weight_bytes) / 2
        self.cache_tokens = int(room) // cache_bytes_per_token(config)
        self.cache: list[Tensor] = []  # for each layer, [2, B, kv heads, width, d]
        self.head = torch.empty(0)

    def sync(self, weights: Weights) -> None:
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
        self.cache = []
        self.sync([(name, torch.empty(0)) for name, _ in self.policy.named_parameters()])

    @torch.no_grad()
    def generate(self, requests: list[Request], n: int, temperature: float, top_p: float = 1.0) -> Sampled:
        """Yields (a request's index, its n rollouts) as each request finishes."""
        groups = {i: [Rollout() for _ in range(n)] for i in range(len(requests))}
        waiting = [
            Slot(i, request.prompt, groups[i][j], random.Random(request.seed + j))
            for i, request in enumerate(requests)
            for j in range(n)
        ]
        live: list[Slot] = []  # live[b] owns row b of the cache
        finished = Counter[int]()  # for each request, its rollouts that have ended

        def has_ended(tokens: list[int], request: Request) -> bool:
            return self.chat.has_ended(tokens) or len(tokens) == request.max_new_tokens

        while live or waiting:
            live, waiting = self.refill(live, waiting)
            rows = len(live)
            for _ in range(self.STRETCH):
                self.decode(live, temperature, top_p)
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
        slots = live + waiting
        rows = width = 0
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

    def recorder(self, pack: Pack, start: int, rows: int, width: int) -> Attend:
        """The pack's attention, which also copies its sequences' keys and values into the cache, from row start on."""
        nodes = on_device(np.concatenate(pack.paths))
        row = on_device(start + np.repeat(np.arange(len(pack.paths)), [len(path) for path in pack.paths]))

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if layer == len(self.cache):
                self.cache.append(k.new_zeros(2, rows, k.shape[1], width, k.shape[2]))
            self.cache[layer][:, row, :, pack.positions[nodes]] = torch.stack([k, v], dim=1)[nodes]
            return pack.attend(layer, q, k, v)

        return attend

    def decode(self, live: list[Slot], temperature: float, top_p: float) -> None:
        """Adds a token to each live rollout."""
        lengths = [slot.length for slot in live]
        B, width = len(live), max(lengths)
        row = torch.arange(B, device=DEVICE)
        positions = on_device(lengths) - 1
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
        if top_p < 1:  # a token stays if those likelier than it add up to less
            descending, order = probs.sort(1, descending=True)
            kept = descending * (descending.cumsum(1) - descending < top_p)
            probs = probs.scatter(1, order, kept / kept.sum(1, keepdim=True))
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
        holes = [b for b in ended if b < size]
        movers = sorted(set(range(size, len(live))) - set(ended))
        if holes:
            to, source = on_device(holes), on_device(movers)
            for cache in self.cache:
                cache[:, to] = cache[:, source]
        for hole, mover in zip(holes, movers, strict=True):
            live[hole] = live[mover]
        del live[size:]
