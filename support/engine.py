"""What passes between the sampler and an engine: weights and requests in, token ids out."""

import random
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from support.chat import STOP_TOKENS, Chat

Weights = Iterable[tuple[str, Tensor]]  # whole tensors in the compute dtype, one at a time


class Request(NamedTuple):
    prompt: list[int]
    seed: int
    max_new_tokens: int
    drawn: int = 0  # for a rollout that goes on: how many of the prompt's last tokens it has sampled itself

    def rollouts(self, n: int) -> int:
        return 1 if self.drawn else n


@dataclass
class Rollout:
    tokens: list[int] = field(default_factory=list)  # with the end token, unless cut off
    logps: list[float] = field(default_factory=list)  # as the engine sampled them

    def then(self, more: "Rollout", chat: Chat) -> "Rollout":
        """The two as one. No engine sees a stop text that lies across the seam, so this looks for it."""
        tokens, seam = self.tokens + more.tokens, len(self.tokens)
        ends = (end for end in range(seam + 1, min(len(tokens), seam + STOP_TOKENS)) if chat.has_ended(tokens[:end]))
        end = next(ends, len(tokens))
        return Rollout(tokens[:end], (self.logps + more.logps)[:end])


@dataclass(eq=False)
class Slot:
    """A rollout being decoded. Its random stream is its own, so its batch-mates do not change it."""

    request: int
    ids: list[int]  # the prompt and the tokens so far
    rollout: Rollout
    rng: random.Random


Sampled = Iterator[tuple[int, list[Rollout]]]  # a request's index and its rollouts, as each request finishes
