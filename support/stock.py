"""Any causal language model as transformers builds it, without its weights, and the names of its parts."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from support.cpu import linear
from support.engine import Weights
from support.ranks import DEVICE

Stock = Any  # a transformers model


@contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' progress bars and warnings. What matters among them, the caller checks for itself."""
    logging = transformers.utils.logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def build(config: PreTrainedConfig, attention: str | None = None, dtype: torch.dtype | None = None) -> Stock:
    """Its parameters are on the meta device. Its buffers are real, and RoPE's frequencies among them stay in fp32."""
    with torch.device("meta"), quiet():  # building a model writes to its config
        stock = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype or config.dtype)
    for module in stock.modules():
        buffers = dict(module.named_buffers(recurse=False))
        for name, buffer in buffers.items():
            setattr(module, name, torch.zeros_like(buffer, device=DEVICE))
        module._is_hf_initialized = not buffers and not any(module.children())  # which saves it some work
        if type(module) is nn.Linear:
            module.forward = partial(linear, module)  # type: ignore[method-assign]
    stock.initialize_weights()  # computes the buffers, as from_pretrained does
    if attention:
        stock.config._attn_implementation = attention
    return stock.eval()  # dropout would add noise to rho


def replace(p: Tensor, value: Tensor, requires_grad: bool) -> None:
    """In every module that has the parameter, so that tied ones stay tied."""
    torch.utils.swap_tensors(p, nn.Parameter(value, requires_grad))


def blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that a model repeats, by name. One that shares a parameter with another does not count."""
    uses = Counter(p for _, p in model.named_parameters(remove_duplicate=False))
    found: dict[str, nn.Module] = {}
    lists: list[str] = []
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList) and not name.startswith(tuple(lists)):
            lists.append(f"{name}.")
            found |= {f"{name}.{i}": block for i, block in module.named_children() if any(block.children())}
    return {name: block for name, block in found.items() if {uses[p] for p in block.parameters()} == {1}}


def tensors(model: nn.Module) -> dict[str, Tensor]:
    """What its files hold: each parameter once, and the buffers that cannot be computed."""
    buffers = dict(model.named_buffers())
    names = buffers.keys() | dict(model.named_parameters()).keys()
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name in names}


def as_stored(stock: Stock, weights: Weights) -> Weights:
    """With the names and shapes of a published checkpoint, which may split what the model fuses. A block at a time."""
    block_of = {f"{name}.{key}": name for name, block in blocks(stock).items() for key in block.state_dict()}
    for _, together in groupby(weights, key=lambda pair: block_of.get(pair[0])):
        for name, tensor in revert_weight_conversion(stock, dict(together)).items():
            yield name, tensor.contiguous()
