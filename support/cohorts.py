"""The fast path's cache of keys and values, for a batch of rollouts of like lengths.

Axes: R rows, P distinct prompts, G rows of one prompt, h query heads to a key head, d head size.
"""

from collections import defaultdict
from collections.abc import Iterator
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
Cache = list[Tensor]  # each layer's keys, then its values: [R or P, key heads, tokens, d]


def prefilled(stock: Stock, sequences: list[list[int]]) -> Cache:
    cache: Cache = []
    width = max(map(len, sequences))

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


def settle(cache: Cache, parents: list[int]) -> list[int]:
    """Makes the cache's first rows copies of these, with as few moves as it can. Returns where each went."""
    staying = {parent: i for i, parent in enumerate(parents) if parent < len(parents)}
    free = (row for row in count() if row not in staying)
    places = [parent if staying.get(parent) == i else next(free) for i, parent in enumerate(parents)]
    if moves := [(place, parent) for place, parent in zip(places, parents, strict=True) if place != parent]:
        to, source = on_device(moves).T
        for x in cache:
            x[to] = x[source]
    return places


def ranks_among_equals(values: list[int]) -> list[int]:
    """[7, 3, 7, 7] gives [0, 0, 1, 2]."""
    counters = defaultdict[int, Iterator[int]](count)
    return [next(counters[value]) for value in values]


def mask_beyond(lengths: list[int], dtype: torch.dtype) -> Tensor:
    unseen = torch.arange(max(lengths), device=DEVICE) >= on_device(lengths)[:, None, None, None]
    return torch.where(unseen, -torch.inf, 0.0).to(dtype)  # [rows, 1, 1, longest]


class Cohort:
    """Rollouts share a row of the cache for as long as their tokens are the same.

    On a CPU, a group's prompt is also kept and read once, apart from each row's own tokens.
    """

    def __init__(self, stock: Stock, slots: list[Slot]) -> None:
        prompts: dict[tuple[int, ...], int] = {}  # the first pass will feed each rollout's last token
        self.row_of = {slot: prompts.setdefault(tuple(slot.ids[:-1]), len(prompts)) for slot in slots}
        self.prompt_of = list(range(len(prompts)))  # each row's
        self.lengths = list(map(len, prompts))
        self.shared = prefilled(stock, list(map(list, prompts)))
        self.own: Cache = []
        is_worth_it = len(slots) >= 2 * len(prompts) and max(self.lengths) >= SHARED_FROM
        if not CUDA and is_worth_it and self.shared[0].shape == self.shared[1].shape:  # which the kernel needs
            self.own = [x.new_empty(len(slots), x.shape[1], 0, x.shape[3]) for x in self.shared]
        else:
            while self.shared:
                self.own.append(F.pad(self.shared.pop(0), (0, 0, 0, STRETCH // 2, 0, 0, 0, len(slots) - len(prompts))))

    def begin_pass(self) -> list[Slot]:
        """Parts the rollouts that have just drawn different tokens, and forgets those that have gone.

        Returns a rollout for each row.
        """
        branches = {(row, slot.ids[-1]): slot for slot, row in self.row_of.items()}
        places = dict(zip(branches, settle(self.own, [row for row, _ in branches]), strict=True))
        self.row_of = {slot: places[row, slot.ids[-1]] for slot, row in self.row_of.items()}
        in_order = sorted(branches, key=places.__getitem__)
        self.prompt_of = [self.prompt_of[row] for row, _ in in_order]
        lengths = [len(branches[branch].ids) for branch in in_order]
        if self.shared:
            self.seat()
            self.width = lengths[0] - self.lengths[self.prompt_of[0]]  # they began together, so it is every row's
        else:
            self.width = max(lengths)
            self.newest = (torch.arange(len(lengths), device=DEVICE), slice(None), on_device(lengths) - 1)
            self.mask = mask_beyond(lengths, self.own[0].dtype)
        if self.width > self.own[0].shape[2]:
            for i, x in enumerate(self.own):
                self.own[i] = F.pad(x[: len(self.row_of)], (0, 0, 0, STRETCH))
        return [branches[branch] for branch in in_order]

    def shrink(self) -> None:
        """Gives back the memory of the rollouts that have gone."""
        kept = {row: i for i, row in enumerate(dict.fromkeys(self.row_of.values()))}
        for i, x in enumerate(self.own):
            self.own[i] = F.pad(x[on_device(list(kept))], (0, 0, 0, 0, 0, 0, 0, len(self.row_of) - len(kept)))
        self.row_of = {slot: kept[row] for slot, row in self.row_of.items()}
        self.prompt_of = [self.prompt_of[row] for row in kept]

    def seat(self) -> None:
        """Forgets the prompts that no row has, and gives each row a place among its prompt's queries."""
        in_use = sorted(set(self.prompt_of))
        places = dict(zip(in_use, settle(self.shared, in_use), strict=True))
        self.lengths = [self.lengths[prompt] for prompt in sorted(in_use, key=places.__getitem__)]
        self.prompt_of = [places[prompt] for prompt in self.prompt_of]
        seats = ranks_among_equals(self.prompt_of)
        self.G = max(seats) + 1
        self.seats = (on_device(self.prompt_of), slice(None), on_device(seats))  # into [P, key heads, G]
        self.mask = mask_beyond(self.lengths, self.shared[0].dtype)

    def attend(self, layer: int, scale: float | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """q is [R, key heads, h, d]: the heads that share keys act as one head's several queries."""
        keys, values = (x[: len(q), :, : self.width] for x in self.own[2 * layer : 2 * layer + 2])
        if not self.shared:
            keys[self.newest], values[self.newest] = k, v
            return F.scaled_dot_product_attention(q, keys, values, self.mask, scale=scale)

        keys[:, :, -1], values[:, :, -1] = k, v
        attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # also gives the log of its weights' sum
        own, own_total = attention(q, keys, values, scale=scale)
        P, _, _, longest = self.mask.shape
        together = q.new_zeros(P, q.shape[1], self.G, *q.shape[2:])
        together[self.seats] = q
        keys, values = (x[:P, :, :longest] for x in self.shared[2 * layer : 2 * layer + 2])
        results = attention(together.flatten(2, 3), keys, values, attn_mask=self.mask, scale=scale)
        shared, shared_total = (x.unflatten(2, (self.G, -1))[self.seats] for x in results)
        return own.lerp(shared, (shared_total - own_total).sigmoid()[..., None].to(own.dtype))
