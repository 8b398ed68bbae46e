"""Faster fp32 matrix products on a CPU. Anywhere else, these functions are F.linear."""

import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Context = Any  # autograd's ctx, which PyTorch leaves untyped
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # huge pages for large CPU tensors: far fewer page faults

# On AVX-512 CPUs from AMD, oneDNN's fp32 products are twice as fast as those of MKL, which F.linear calls. With AVX2
# they are level, except for a few rows against a packed weight.
VECTORS = torch.backends.cpu.get_cpu_capability() if torch.backends.mkldnn.is_available() else ""
for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(cache, "64")  # it keeps a kernel for each shape, and the default 1,024 take 0.45 GB


def suits_onednn(weight: Tensor, vectors: tuple[str, ...] = ("AVX512",)) -> bool:
    return VECTORS in vectors and weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= 2**16


def product(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, outside autograd."""
    if weight.is_mkldnn or suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    return F.linear(x, weight)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight)

    @staticmethod
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors  # [..., in], [out, in]
        if not ctx.needs_input_grad[1]:
            return product(grad, weight.T), None
        return product(grad, weight.T), product(grad.flatten(0, -2).T, x.flatten(0, -2).T)


def linear(module: nn.Linear, x: Tensor) -> Tensor:
    weight, bias = module.weight, module.bias
    if not (weight.is_mkldnn or suits_onednn(weight)):
        return F.linear(x, weight, bias)
    y = Product.apply(x, weight) if torch.is_grad_enabled() else product(x, weight)
    return y if bias is None else y + bias


def packed(weight: Tensor) -> Tensor:
    """For sampling: oneDNN's own layout is faster still for a few rows."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32) if suits_onednn(weight, ("AVX2", "AVX512")) else weight
