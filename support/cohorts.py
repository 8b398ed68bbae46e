"""The fast path's cache of keys and values, for a batch of rollouts of like lengths.

Axes: B rollouts, P distinct prompts, G rollouts of one prompt, h query heads to a key head, d head size.
"""

from collections import Counter
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from support.engine import Slot
from support.packs import Pack, hidden
from support.ranks import CUDA, DEVICE, on_device
from support.stock import Stock

STRETCH = 64  # tokens that a cache grows by
PREFILL = 8192 if CUDA else 4096  # tokens in one pass
SHARED_FROM = 48  # tokens. Reading a shorter prompt once for its group saves less than joining two parts costs
Cache = list[Tensor]  # each layer's keys, then its values: [rows, key heads, tokens, d]


def prefilled(stock: Stock, sequences: list[list[int]], width: int) -> Cache:
    cache: Cache = []

    def run(pack: Pack, start: int) -> None:
        nodes = on_device(np.concatenate(pack.paths))
        rows = on_device(start + np.repeat(np.arange(len(pack.paths)), [len(path) for path in pack.paths]))
        places = count()

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            for x in (k, v):
                if (i := next(places)) == len(cache):
                    cache.append(x.new_zeros(len(sequences), x.shape[1], width, x.shape[2]))
                cache[i][rows, :, pack.positions[nodes]] = x[nodes]
            return pack.attend(q, k, v, scale)

        hidden(stock, pack.tokens, pack.positions, attend)

    step = max(1, PREFILL // width)
    for start in range(0, len(sequences), step):
        run(Pack(sequences[start : start + step]), start)
    return cache


def close_ranks(cache: Cache, alive: list[bool]) -> list[int]:
    """Moves the last rows that are alive into the places of those that are not. Returns where each row came from."""
    order = list(range(sum(alive)))
    holes, movers = [b for b in order if not alive[b]], [b for b in range(len(order), len(alive)) if alive[b]]
    for hole, mover in zip(holes, movers, strict=True):
        order[hole] = mover
    to, source = on_device(holes), on_device(movers)
    for i, x in enumerate(cache):
        if holes:
            x[to] = x[source]
        cache[i] = x[: len(order)]
    return order


def mask_beyond(lengths: list[int], dtype: torch.dtype) -> Tensor:
    unseen = torch.arange(max(lengths), device=DEVICE) >= on_device(lengths)[:, None, None, None]
    return torch.where(unseen, -torch.inf, 0.0).to(dtype)  # [rows, 1, 1, longest]


class Cohort:
    """On a CPU, a group's prompt is kept and read once, apart from each rollout's own tokens."""

    def __init__(self, stock: Stock, slots: list[Slot]) -> None:
        self.slots = slots  # slots[b] owns row b of `own`
        places: dict[tuple[int, ...], int] = {}  # the next pass will feed each rollout's last token
        self.prompt_of = [places.setdefault(tuple(slot.ids[:-1]), len(places)) for slot in slots]
        self.lengths = list(map(len, places))  # of the prompts
        self.shared = prefilled(stock, list(map(list, places)), max(self.lengths))
        self.own: Cache = []
        is_worth_it = len(slots) >= 2 * len(places) and max(self.lengths) >= SHARED_FROM
        if not CUDA and is_worth_it and self.shared[0].shape == self.shared[1].shape:  # which the kernel needs
            self.own = [x.new_empty(len(slots), x.shape[1], 0, x.shape[3]) for x in self.shared]
            self.seat()
        else:
            while self.shared:
                x = self.shared.pop(0)
                self.own.append(F.pad(x if len(x) == len(slots) else x[on_device(self.prompt_of)], (0, 0, 0, STRETCH)))

    def seat(self) -> None:
        """Gives each rollout a place among its prompt's queries."""
        taken = Counter[int]()
        seats = []
        for prompt in self.prompt_of:
            seats.append(taken[prompt])
            taken[prompt] += 1
        self.G = max(taken.values())
        self.seats = (on_device(self.prompt_of), slice(None), on_device(seats))  # into [P, key heads, G]
        self.shared_mask = mask_beyond(self.lengths, self.shared[0].dtype)

    def begin_pass(self) -> Tensor:
        """Returns the positions of the tokens that it feeds."""
        lengths = [len(slot.ids) for slot in self.slots]
        positions = on_device(lengths) - 1
        if self.shared:  # they began together, so each has as many tokens of its own
            self.width = lengths[0] - self.lengths[self.prompt_of[0]]
        else:
            self.width = max(lengths)
            self.newest = (torch.arange(len(lengths), device=DEVICE), slice(None), positions)
            self.mask = mask_beyond(lengths, self.own[0].dtype)
        if self.width > self.own[0].shape[2]:
            for i, x in enumerate(self.own):
                self.own[i] = F.pad(x, (0, 0, 0, STRETCH))
        return positions

    def attend(self, layer: int, scale: float | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q is [B, key heads, h, d]: the heads that share keys act as one head's several queries."""
        keys, values = (x[:, :, : self.width] for x in self.own[2 * layer : 2 * layer + 2])
        if not self.shared:
            keys[self.newest], values[self.newest] = k, v
            return F.scaled_dot_product_attention(q, keys, values, self.mask, scale=scale)

        keys[:, :, -1], values[:, :, -1] = k, v
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # also gives the log of its weights' sum
        own, own_total = attention(q, keys, values, scale=scale)
        together = q.new_zeros(len(self.lengths), q.shape[1], self.G, *q.shape[2:])
        together[self.seats] = q
        keys, values = (x[:, :, : self.shared_mask.shape[3]] for x in self.shared[2 * layer : 2 * layer + 2])
        results = attention(together.flatten(2, 3), keys, values, attn_mask=self.shared_mask, scale=scale)
        shared, shared_total = (x.unflatten(2, (self.G, -1))[self.seats] for x in results)
        return own.lerp(shared, (shared_total - own_total).sigmoid()[..., None].to(own.dtype))

    def drop(self, gone: set[Slot]) -> None:
        if gone.isdisjoint(self.slots):
            return
        order = close_ranks(self.own, [slot not in gone for slot in self.slots])
        self.slots, self.prompt_of = [self.slots[b] for b in order], [self.prompt_of[b] for b in order]
        if self.shared and self.slots:
            in_use = set(self.prompt_of)
            order = close_ranks(self.shared, [prompt in in_use for prompt in range(len(self.lengths))])
            self.lengths, self.prompt_of = [self.lengths[p] for p in order], list(map(order.index, self.prompt_of))
            self.seat()
