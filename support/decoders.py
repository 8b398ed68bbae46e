"""The PyTorch engine's two ways to the next token's logits: our own cache, and on the plain path the model's.

Axes: B rollouts being decoded, V vocabulary, d head size.
"""

import inspect
import random
from dataclasses import dataclass
from itertools import count
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from support.engine import Rollout
from support.packs import Pack, hidden
from support.positions import theta_and_context
from support.ranks import CUDA, DEVICE, on_device
from support.stock import Stock

STRETCH = 64  # tokens that a cache grows by


@dataclass(eq=False)
class Slot:
    """A rollout being decoded. Its random stream is its own, so its batch-mates do not change it."""

    request: int
    ids: list[int]  # the prompt and the tokens so far
    rollout: Rollout
    rng: random.Random


class Decoder(Protocol):
    @property
    def slots(self) -> list[Slot]: ...

    def admit(self, slots: list[Slot]) -> None: ...

    def logits(self) -> Tensor:
        """[B, V], in the order of the slots. Each of them must have one more token before the next call."""

    def drop(self, gone: set[Slot]) -> None: ...


class Cohort:
    """Rollouts of like lengths, with a cache to themselves: attention reads each row to the end of the longest."""

    PREFILL = 8192 if CUDA else 4096  # tokens in one pass

    def __init__(self, stock: Stock, slots: list[Slot]) -> None:
        self.slots = slots  # slots[b] owns row b of the cache
        self.width = max(len(slot.ids) for slot in slots) + STRETCH
        self.cache: list[Tensor] = []  # for each layer, its keys beside its values: [B, kv heads, width, 2 d]
        step = max(1, self.PREFILL // self.width)
        for start in range(0, len(slots), step):  # the next pass will feed each rollout's last token
            self.prefill(stock, Pack([slot.ids[:-1] for slot in slots[start : start + step]]), start)

    def prefill(self, stock: Stock, pack: Pack, start: int) -> None:
        nodes = on_device(np.concatenate(pack.paths))
        row = on_device(start + np.repeat(np.arange(len(pack.paths)), [len(path) for path in pack.paths]))
        layers = count()

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            both = torch.cat([k, v], dim=2)
            if (layer := next(layers)) == len(self.cache):
                self.cache.append(both.new_zeros(len(self.slots), both.shape[1], self.width, both.shape[2]))
            self.cache[layer][row, :, pack.positions[nodes]] = both[nodes]
            return pack.attend(q, k, v, scale)

        hidden(stock, pack.tokens, pack.positions, attend)

    def begin_pass(self) -> None:
        lengths = [len(slot.ids) for slot in self.slots]
        if (longest := max(lengths)) > self.width:
            self.width += STRETCH
            for layer, old in enumerate(self.cache):
                self.cache[layer] = F.pad(old[: len(lengths)], (0, 0, 0, STRETCH))
        self.rows = torch.arange(len(lengths), device=DEVICE)
        self.positions = on_device(lengths) - 1
        unseen = torch.arange(longest, device=DEVICE) > self.positions[:, None, None, None]  # [B, 1, 1, longest]
        self.mask = torch.where(unseen, -torch.inf, 0.0).to(self.cache[0].dtype)

    def attend(self, layer: int, scale: float | None, queries: Tensor, both: Tensor) -> Tensor:
        cache, d = self.cache[layer], queries.shape[-1]
        cache[self.rows, :, self.positions] = both
        seen = cache[: len(both), :, : self.mask.shape[-1]]
        return F.scaled_dot_product_attention(queries, seen[..., :d], seen[..., d:], self.mask, scale=scale)

    def drop(self, gone: set[Slot]) -> None:
        """Moves the last rows into the places of those that go."""
        size = sum(slot not in gone for slot in self.slots)
        holes = [b for b in range(size) if self.slots[b] in gone]
        movers = [b for b in range(size, len(self.slots)) if self.slots[b] not in gone]
        if holes:
            to, source = on_device(holes), on_device(movers)
            for cache in self.cache:
                cache[to] = cache[source]
        for hole, mover in zip(holes, movers, strict=True):
            self.slots[hole] = self.slots[mover]
        del self.slots[size:]


class PackDecoder:
    """The fast path. Every rollout's last token goes through the model in one row, as a pack does."""

    def __init__(self, stock: Stock) -> None:
        self.stock = stock
        self.cohorts: list[Cohort] = []

    @property
    def slots(self) -> list[Slot]:
        return [slot for cohort in self.cohorts for slot in cohort.slots]

    def admit(self, slots: list[Slot]) -> None:
        alike: list[list[Slot]] = []
        for slot in sorted(slots, key=lambda slot: len(slot.ids)):
            if not alike or len(slot.ids) > 1.25 * len(alike[-1][0].ids) + 2 * STRETCH:
                alike.append([])
            alike[-1].append(slot)
        self.cohorts += [Cohort(self.stock, each) for each in alike]

    def logits(self) -> Tensor:
        for cohort in self.cohorts:
            cohort.begin_pass()
        sizes, layers = [len(cohort.slots) for cohort in self.cohorts], count()

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            queries = q.unflatten(1, (k.shape[1], -1))  # heads that share keys act as one head's several queries
            layer, both = next(layers), torch.cat([k, v], dim=2)
            if len(sizes) == 1:
                return self.cohorts[0].attend(layer, scale, queries, both).flatten(1, 2)
            parts = zip(self.cohorts, queries.split(sizes), both.split(sizes), strict=True)
            return torch.cat([cohort.attend(layer, scale, *own) for cohort, *own in parts]).flatten(1, 2)

        last = on_device([slot.ids[-1] for slot in self.slots])
        positions = torch.cat([cohort.positions for cohort in self.cohorts])
        head = self.stock.get_output_embeddings()
        return head(hidden(self.stock, last, positions, attend).to(head.weight.dtype))

    def drop(self, gone: set[Slot]) -> None:
        for cohort in self.cohorts:
            cohort.drop(gone)
        self.cohorts = [cohort for cohort in self.cohorts if cohort.slots]


class StockDecoder:
    """The plain path: the model's own cache if it `caches`, and prompts padded on the left if it `pads`."""

    def __init__(self, stock: Stock, caches: bool, pads: bool) -> None:
        self.stock = stock
        self.caches = caches
        self.takes = set(inspect.signature(stock.forward).parameters)
        self.takes -= set() if pads else {"attention_mask", "position_ids"}
        self.context = theta_and_context(stock.config)[1]
        self.slots: list[Slot] = []
        self.cache: dict[str, Any] = {}  # under the name that this model gives it
        self.mask = torch.empty(0)  # [B, tokens in the cache], 0 for padding

    def admit(self, slots: list[Slot]) -> None:
        if slots:
            self.slots += slots
            self.cache = {}  # two of them cannot be joined, so all start again

    def logits(self) -> Tensor:
        if self.cache and self.mask.shape[1] != self.context:  # which padding alone can reach
            self.mask = F.pad(self.mask, (0, 1), value=1)
            return self.forward(on_device([slot.ids[-1:] for slot in self.slots]))
        places: dict[tuple[int, ...], int] = {}  # a group's prompt is run once
        rows = on_device([places.setdefault(tuple(slot.ids), len(places)) for slot in self.slots])
        width = max(map(len, places))
        self.cache = {}
        self.mask = on_device([[0] * (width - len(ids)) + [1] * len(ids) for ids in places])
        logits = self.forward(on_device([(0,) * (width - len(ids)) + ids for ids in places]))
        self.select(rows)
        return logits[rows]

    def forward(self, ids: Tensor) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        offered = dict(attention_mask=self.mask, position_ids=positions, logits_to_keep=1, use_cache=self.caches)
        output = self.stock(
            input_ids=ids, **self.cache, **{name: offered[name] for name in offered.keys() & self.takes}
        )
        if self.caches:
            self.cache = {name: output[name] for name in ALL_CACHE_NAMES if name in output.keys()}  # noqa: SIM118
        return output.logits[:, -1]

    def select(self, rows: Tensor) -> None:
        self.mask = self.mask[rows]
        for cache in self.cache.values():
            cache.reorder_cache(rows)

    def drop(self, gone: set[Slot]) -> None:
        kept = [b for b, slot in enumerate(self.slots) if slot not in gone]
        if len(kept) < len(self.slots):
            self.slots = [self.slots[b] for b in kept]
            self.cache = self.cache if kept else {}
            if self.cache:
                self.select(on_device(kept))
