"""What passes between the sampler and an engine: weights and requests in, token ids out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedConfig

Weights = Iterable[tuple[str, Tensor]]  # whole tensors in the compute dtype, one at a time


class Request(NamedTuple):
    prompt: list[int]
    seed: int
    max_new_tokens: int


@dataclass
class Rollout:
    tokens: list[int] = field(default_factory=list)  # with the end token, unless cut off
    logps: list[float] = field(default_factory=list)  # as the engine sampled them


Sampled = Iterator[tuple[int, list[Rollout]]]  # a request's index and its rollouts, as each request finishes


def cache_bytes_per_token(config: PreTrainedConfig) -> int:
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * config.num_hidden_layers * config.num_key_value_heads * head_size * config.dtype.itemsize
