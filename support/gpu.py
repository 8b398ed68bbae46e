"""Fewer kernel launches on a GPU, where Python takes longer to start a small kernel than the kernel takes to run."""

from collections.abc import Callable
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def suits_flash(q: Tensor) -> bool:
    head_size = q.shape[-1]
    has_kernel = q.is_cuda and torch.cuda.get_device_capability(q.device) >= (8, 0)
    return has_kernel and q.dtype == torch.bfloat16 and head_size % 8 == 0 and head_size <= 256


class Ragged:
    """Causal attention over sequences of any lengths in one call. Each one's queries are its last tokens."""

    def __init__(self, queries: list[int], keys: list[int], device: torch.device) -> None:
        self.starts = torch.tensor([[0, *queries], [0, *keys]]).cumsum(1).to(device, torch.int32, non_blocking=True)
        self.longest = max(queries), max(keys)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The operator under torch.nn.attention.varlen, whose own signature differs between the releases that we run on.
        flash = torch.ops.aten._flash_attention_forward
        return flash(q, k, v, *self.starts, *self.longest, dropout_p=0.0, is_causal=True, return_debug_mask=False)[0]


def rms_norm(module: nn.RMSNorm, eps: float, x: Tensor) -> Tensor:
    """One kernel, where transformers' RMSNorm takes eight."""
    return F.rms_norm(x, x.shape[-1:], module.weight, eps)


@cache
def side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


class Replay:
    """Records a function's kernels as a CUDA graph, and launches them as one. It may be called with fewer rows."""

    def __init__(self, function: Callable[..., Tensor], inputs: list[Tensor], warm_up: bool) -> None:
        self.inputs = inputs
        self.graph = torch.cuda.CUDAGraph()
        if warm_up:  # libraries allocate what they need at their first call on a stream
            side_stream().wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side_stream()):
                function(*inputs)
        with torch.cuda.graph(self.graph, stream=side_stream(), capture_error_mode="thread_local"):  # NCCL has threads
            self.output = function(*inputs)

    def __call__(self, *inputs: Tensor) -> Tensor:
        rows = len(inputs[0])
        for recorded, new in zip(self.inputs, inputs, strict=True):
            recorded[:rows] = new
        self.graph.replay()
        return self.output[:rows]
