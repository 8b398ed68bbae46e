"""The PyTorch engine's two ways to the next token's logits: our own cache, and on the plain path the model's.

Axes: B rollouts being decoded.
"""

import inspect
from itertools import count
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.generation.utils import ALL_CACHE_NAMES

from support.cohorts import STRETCH, Cohort
from support.engine import Slot
from support.packs import hidden
from support.positions import theta_and_context
from support.ranks import on_device
from support.stock import Stock


class Decoder(Protocol):
    @property
    def slots(self) -> list[Slot]: ...

    def admit(self, slots: list[Slot]) -> None: ...

    def logits(self) -> tuple[Tensor, list[int]]:
        """(Rows of logits, each slot's row.) Every slot must have one more token before the next call."""

    def drop(self, gone: set[Slot]) -> None: ...


class PackDecoder:
    """The fast path. Every rollout's last token goes through the model in one row, as a pack does."""

    def __init__(self, stock: Stock) -> None:
        self.stock = stock
        self.cohorts: list[Cohort] = []

    @property
    def slots(self) -> list[Slot]:
        return [slot for cohort in self.cohorts for slot in cohort.row_of]

    def admit(self, slots: list[Slot]) -> None:
        for cohort in self.cohorts if slots else ():
            cohort.shrink()
        alike: list[list[Slot]] = []  # attention reads each row of a cohort to the end of its longest
        for slot in sorted(slots, key=lambda slot: len(slot.ids)):
            if not alike or len(slot.ids) > 1.25 * len(alike[-1][0].ids) + 2 * STRETCH:
                alike.append([])
            alike[-1].append(slot)
        self.cohorts += [Cohort(self.stock, each) for each in alike]

    def logits(self) -> tuple[Tensor, list[int]]:
        fed: list[Slot] = []
        sizes, rows = [], []
        for cohort in self.cohorts:
            own = cohort.begin_pass()
            rows += [len(fed) + row for row in cohort.row_of.values()]
            sizes.append(len(own))
            fed += own
        layers = count()

        def attend(q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
            layer, q = next(layers), q.unflatten(1, (k.shape[1], -1))
            if len(sizes) == 1:
                return self.cohorts[0].attend(layer, scale, q, k, v).flatten(1, 2)
            parts = zip(self.cohorts, q.split(sizes), k.split(sizes), v.split(sizes), strict=True)
            return torch.cat([cohort.attend(layer, scale, *own) for cohort, *own in parts]).flatten(1, 2)

        last, positions = on_device([slot.ids[-1] for slot in fed]), on_device([len(slot.ids) - 1 for slot in fed])
        head = self.stock.get_output_embeddings()
        return head(hidden(self.stock, last, positions, attend).to(head.weight.dtype)), rows

    def drop(self, gone: set[Slot]) -> None:
        for cohort in self.cohorts:
            cohort.row_of = {slot: row for slot, row in cohort.row_of.items() if slot not in gone}
        self.cohorts = [cohort for cohort in self.cohorts if cohort.row_of]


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

    def logits(self) -> tuple[Tensor, list[int]]:
        if self.cache and self.mask.shape[1] != self.context:  # which padding alone can reach
            self.mask = F.pad(self.mask, (0, 1), value=1)
            return self.forward(on_device([slot.ids[-1:] for slot in self.slots])), list(range(len(self.slots)))
        places: dict[tuple[int, ...], int] = {}  # a group's prompt is run once
        rows = [places.setdefault(tuple(slot.ids), len(places)) for slot in self.slots]
        width = max(map(len, places))
        self.cache = {}
        self.mask = on_device([[0] * (width - len(ids)) + [1] * len(ids) for ids in places])
        logits = self.forward(on_device([(0,) * (width - len(ids)) + ids for ids in places]))
        self.select(on_device(rows))
        return logits, rows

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
