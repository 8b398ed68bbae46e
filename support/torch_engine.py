"""The engine for machines without vLLM: batched sampling in plain PyTorch.

Axes: B rollouts being decoded, V vocabulary.
"""

import random
from collections import Counter, defaultdict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.cohorts import STRETCH
from support.cpu import packed
from support.decoders import Decoder, PackDecoder, StockDecoder
from support.engine import Request, Rollout, Sampled, Slot, Weights
from support.model import Model
from support.paths import traits
from support.ranks import device_bytes, on_device
from support.stock import build, tensors

BLOCK = 128  # tokens. Most vocabularies are a multiple of it


class TorchEngine:
    """It runs an unsharded copy of the model."""

    MAX_ROWS = 256  # rollouts decoded together

    def __init__(self, model: Model, memory: float) -> None:
        self.chat = model.chat
        self.traits = traits(model.config)
        self.stock = build(model.config, self.traits.attention)
        self.passes = 0
        names = {tensor: name for name, tensor in tensors(self.stock).items()}
        self.places = defaultdict(list)  # where each tensor goes: a tied one has two
        for place, tensor in self.stock.state_dict(keep_vars=True).items():
            self.places[names[tensor]].append(place)
        itemsize = model.config.dtype.itemsize
        weight_bytes = sum(p.numel() for p in self.stock.parameters()) * itemsize
        room = memory * device_bytes() - weight_bytes
        if room <= 0:  # the weights alone pass the engine's share, and one rollout at a time would take days
            room = (device_bytes() - weight_bytes) / 2
        # On the plain path, a whole batch is prefilled at once: one block's activations count too.
        prefill = 0 if self.traits.fast else self.traits.activations // max(1, len(self.traits.blocks))
        self.per_token = self.traits.cached + prefill
        self.cache_tokens = int(room) // (self.per_token * itemsize)

    def sync(self, weights: Weights) -> None:
        called = {*map(self.stock.get_submodule, self.traits.projections), self.stock.get_output_embeddings()}
        for name, tensor in weights:
            for place in self.places[name]:
                path, _, kind = place.rpartition(".")
                module = self.stock.get_submodule(path)
                own = packed(tensor) if module in called and type(module) is nn.Linear and kind == "weight" else tensor
                setattr(module, kind, nn.Parameter(own, False) if kind in module._parameters else own)

    def holds(self, matrix: Tensor) -> bool:
        alike = [p for p in self.stock.parameters() if p.shape == matrix.shape]
        return any(torch.equal(p.to_dense(), matrix) for p in reversed(alike))

    def sleep(self) -> None:
        """Gives all memory back to the trainer. The next sync wakes the engine."""
        self.sync([(name, torch.empty(0)) for name in self.places])

    @torch.inference_mode()
    def generate(self, requests: list[Request], n: int, temperature: float, top_p: float = 1.0) -> Sampled:
        """Yields (a request's index, its n rollouts) as each request finishes."""
        groups = {i: [Rollout() for _ in range(request.rollouts(n))] for i, request in enumerate(requests)}
        waiting = [
            Slot(i, list(request.prompt), rollout, stream(request.seed + j, request.drawn))
            for i, request in enumerate(requests)
            for j, rollout in enumerate(groups[i])
        ]
        decoder: Decoder = PackDecoder(self.stock)
        if not self.traits.fast:
            decoder = StockDecoder(self.stock, self.traits.caches, self.traits.pads)
        finished = Counter[int]()  # for each request, its rollouts that have ended

        def has_ended(tokens: list[int], request: Request) -> bool:
            return self.chat.has_ended(tokens) or len(tokens) == request.max_new_tokens

        most = 0  # rollouts in the batch when it last took some in
        while decoder.slots or waiting:
            admits = len(decoder.slots) <= most // 2  # each time costs a cohort, or on the plain path a prefill
            waiting = self.refill(decoder, waiting, admits)
            most = len(decoder.slots) if admits else most
            for _ in range(STRETCH):
                slots = decoder.slots
                draw(slots, *decoder.logits(), temperature, top_p)
                self.passes += 1
                ended = [slot for slot in slots if has_ended(slot.rollout.tokens, requests[slot.request])]
                for slot in ended:
                    finished[slot.request] += 1
                    if finished[slot.request] == len(groups[slot.request]):
                        yield slot.request, groups.pop(slot.request)
                if ended:
                    decoder.drop(set(ended))
                if len(slots) - len(ended) <= (most // 2 if waiting else 0):
                    break

    def refill(self, decoder: Decoder, waiting: list[Slot], admits: bool) -> list[Slot]:
        """Keeps as many rollouts as the cache can hold for one more stretch. Any that are put back lose no tokens."""
        live = decoder.slots
        slots = live + waiting * admits
        if not self.traits.pads:
            slots = [slot for slot in slots if len(slot.ids) == len(slots[0].ids)]
        rows = width = 0
        for slot in slots[: self.MAX_ROWS]:
            needed = max(width, len(slot.ids) + STRETCH)
            masks = 0 if self.traits.fast else 2 * needed**2 / self.per_token  # of that prefill, in tokens' worth
            if rows and (rows + 1) * (needed + masks) > self.cache_tokens:
                break
            rows, width = rows + 1, needed
        decoder.drop(set(live[rows:]))
        decoder.admit(slots[len(live) : rows])
        taken = set(slots[:rows])
        return [slot for slot in live + waiting if slot not in taken]


def stream(seed: int, used: int) -> random.Random:
    """A rollout's random numbers, one for each token, without those that it has used."""
    rng = random.Random(seed)
    for _ in range(used):
        rng.random()
    return rng


def quantiles(probs: Tensor, rows: Tensor, shares: Tensor) -> Tensor:
    """For each share, the token at which its row's cumulative distribution passes it: one random number, not V.

    It finds a block of tokens first, since a running sum of all V in fp64 would be a tenth of a pass.
    """

    def search(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
        """(Which mass each share falls in, and how far into it.) A mass of 0 is never chosen."""
        edges = F.pad(masses.cumsum(1, dtype=torch.float64), (1, 0))
        points = shares.clamp(max=1 - 2**-50) * edges[:, -1:]
        found = torch.searchsorted(edges, points, right=True).clamp(1, masses.shape[1]) - 1  # in range even for NaN
        low, high = edges.gather(1, found), edges.gather(1, found + 1)
        return found[:, 0], (points - low) / (high - low)

    V = probs.shape[1]
    blocks = (F.pad(probs, (0, -V % BLOCK)) if V % BLOCK else probs).unflatten(1, (-1, BLOCK))
    block, rest = search(blocks.sum(2)[rows], shares[:, None])
    return (block * BLOCK + search(blocks[rows, block], rest)[0]).clamp(max=V - 1)


def draw(slots: list[Slot], logits: Tensor, rows: list[int], temperature: float, top_p: float) -> None:
    """Adds a token to each rollout, from its row of the logits."""
    logits, own = logits.float(), on_device(rows)  # [rows, V], [B]
    probs = logits.div_(temperature or 1.0).softmax(1)
    if top_p < 1:  # a token stays if those likelier than it add up to less
        for k in (256, 4096, probs.shape[1]):  # sorting them all would cost about as much as the pass
            descending, order = probs.topk(min(k, probs.shape[1]))
            if descending.sum(1).min() >= top_p:
                break
        kept = descending * (descending.cumsum(1) - descending < top_p)
        probs.zero_().scatter_(1, order, kept / kept.sum(1, keepdim=True))
    if temperature:
        tokens = quantiles(probs, own, on_device([slot.rng.random() for slot in slots], torch.float64))
    else:
        tokens = logits.argmax(1)[own]
    logps = probs[own, tokens].log_()
    for slot, token, logp in zip(slots, tokens.tolist(), logps.tolist(), strict=True):
        slot.ids.append(token)
        slot.rollout.tokens.append(token)
        slot.rollout.logps.append(logp)
