"""The fast path: a stock model on a row of tokens from many sequences, with no padding.

Each call of the model brings its own attention, so that the trainer and the PyTorch sampler share one forward pass.
Axes: T tokens in a pack, H hidden, d head size.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from support.ranks import CUDA, on_device
from support.stock import Stock

Attend = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]  # from a layer's q, k, v and scale to its output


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

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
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
            output = F.scaled_dot_product_attention(q, k, v, mask, 0.0, mask is None, scale=scale, enable_gqa=grouped)
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self.first)


def attention(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    attend: Attend,
    scaling: float | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    """It is plain and causal, whatever else the model asks for: paths.py lets no model come here that asks."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    return attend(q, k, v, scaling)[None], None


transformers.AttentionInterface.register("sls", attention)


def hidden(stock: Stock, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
    output = stock.base_model(input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend)
    return output.last_hidden_state[0]  # [T, H]
