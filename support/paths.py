"""Which path a model takes, decided by what it does.

The trials run on a twin of the model: its code and shapes in fp32, with random weights that take no memory to speak
of. So a result is the same for every checkpoint, and no rounding in bf16 can hide a difference.
"""

import random
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import getitem
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.masking_utils import causal_mask_function
from transformers.pytorch_utils import Conv1D

from support.console import or_exit
from support.decoders import StockDecoder
from support.engine import Rollout, Slot
from support.packs import Pack, hidden
from support.positions import theta_and_context
from support.ranks import DEVICE, on_device
from support.stock import Stock, blocks, build, quiet, replace

SEQUENCES = [[5, 9, 7, 3, 8, 4, 6], [5, 9, 7, 6, 4, 9, 3]]  # they part after three tokens
HARMLESS = {"dropout", "scaling", "position_ids", "cache_position", "is_causal", "return_dict"}  # to attention


class Traits(NamedTuple):
    why_plain: str  # empty on the fast path
    attention: str | None  # its implementation; None is transformers' choice
    bare_head: bool  # the logits are the last hidden state times a matrix, and no more
    caches: bool  # on the plain path: its cache gives the logits that a whole pass does
    pads: bool  # and so does a prompt that is padded on the left
    blocks: list[str]  # those that text goes through
    projections: list[str]  # the linear layers that they call
    cached: int  # about how many numbers a token takes in a cache
    activations: int  # and saves for the backward pass

    @property
    def fast(self) -> bool:
        return not self.why_plain

    def __str__(self) -> str:
        slow = "" if self.caches else ", sampling with no cache"
        return f"plain path ({self.why_plain}){slow}" if self.why_plain else "fast path"


KNOWN: dict[str, Traits] = {}


def traits(config: PreTrainedConfig) -> Traits:
    if (key := config.to_json_string(use_diff=False)) not in KNOWN:
        with or_exit(f"transformers cannot run this {config.model_type} model on text"), torch.no_grad(), quiet():
            KNOWN[key] = examine(twin(config))
    return KNOWN[key]


def twin(config: PreTrainedConfig) -> Stock:
    """Every matrix is a view of the same random numbers."""
    stock = build(config, dtype=torch.float32)
    tables = {each.weight for each in stock.modules() if isinstance(each, nn.Embedding)}
    tables.add(getattr(stock.get_output_embeddings(), "weight", None))  # type: ignore[arg-type]
    parameters = list(stock.parameters())
    size = max(sum(p.shape) if p in tables else p.numel() for p in parameters) + 64 * len(parameters)
    noise = torch.randn(2**17 - 1, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    noise = (noise * stock.get_input_embeddings().weight.shape[1] ** -0.5).repeat(size // len(noise) + 1)
    for i, (name, p) in enumerate(stock.named_parameters()):
        own = noise[64 * i :]  # CUDA's kernels want aligned addresses
        value = own.as_strided(p.shape, (1, 1)) if p in tables else own[: p.numel()].view(p.shape)
        is_gain = p.dim() < 2 and not name.endswith("bias")
        replace(p, value + 1 if is_gain else value, requires_grad=False)
    return stock


def agree(trial: Callable[[], Tensor], expected: Tensor) -> bool:
    """Rounding leaves a hundredth of this margin. A model may fail a trial by raising whatever it likes."""
    with suppress(Exception):
        return bool((trial() - expected).norm() < 2e-4 * expected.norm())
    return False


def examine(stock: Stock) -> Traits:
    head, text = stock.get_output_embeddings(), stock.config.get_text_config()
    states: list[Tensor] = []  # what the head was given
    called: dict[str, None] = {}

    def echo(x: Tensor) -> Tensor:
        """In the head's place, at no cost: logits that show its input, and are large enough to meet a cap."""
        states.append(x)
        return F.pad(10 * x, (0, head.out_features - x.shape[-1]))

    def note(name: str, module: nn.Module, inputs: tuple[Tensor, ...], output: object) -> None:
        if len(inputs) == 1 and isinstance(output, Tensor):  # some subclasses do more
            ends = sorted([inputs[0].shape[-1], output.shape[-1]])
            called.update({name: None} if ends == sorted(module.get_parameter("weight").shape) else {})

    if type(head) is nn.Linear:  # a subclass may scale its logits
        head.forward = echo  # type: ignore[method-assign, assignment]
    for name, module in stock.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and any(part.isdigit() for part in name.split(".")):
            module.register_forward_hook(partial(note, name))

    run: dict[str, None] = {}
    for name, block in blocks(stock).items():
        block.register_forward_hook(lambda *_, name=name: run.setdefault(name))

    ids = on_device(SEQUENCES)
    versions = [p._version for p in stock.parameters()]
    logits = stock(input_ids=ids, use_cache=False).logits
    if versions != [p._version for p in stock.parameters()]:
        sys.exit(
            f"This {stock.config.model_type} model rewrites its own weights as it runs, so it cannot be trained here."
        )
    if not agree(lambda: logits[1, :3], logits[0, :3]):
        sys.exit(f"This {stock.config.model_type} model is not causal: a token's logits depend on those after it.")
    projections = list(called)
    bare_head = bool(states) and head.bias is None and torch.equal(logits, echo(states[0]))
    bare_head = bare_head and agree(lambda: stock.base_model(input_ids=ids, use_cache=False)[0], states[0])

    context = theta_and_context(stock.config)[1]
    asked, cached = watch_attention(stock, context)
    why_plain = f"its attention has {' and '.join(asked)}" if asked else ""
    if not why_plain and not bare_head:
        why_plain = "its head is more than a matrix"
    if not why_plain and not (cached and agree(partial(as_a_pack, stock, context), states[0])):
        why_plain = "a pack changes its results"

    ways = [(True, True), (True, False), (False, True)] if why_plain else []  # (caches, pads), the fastest first
    works = (way for way in ways if decodes(stock, logits, *way))
    caches, pads = next(works, (not why_plain, not why_plain))
    attention = "eager" if "softcap" in asked else None if why_plain else "sls"  # SDPA leaves a soft cap out

    depth, H = len(run) or 1, stock.get_input_embeddings().weight.shape[1]
    width = getattr(text, "intermediate_size", None)
    activations = depth * (12 * H + 4 * (width if isinstance(width, int) else 4 * H))
    per_token = max(depth, len(cached)) * max(cached, default=2 * H)  # a recurrent layer's state counts as a cache
    return Traits(why_plain, attention, bare_head, caches, pads, list(run), projections, per_token, activations)


def watch_attention(stock: Stock, context: int) -> tuple[list[str], list[int]]:
    """(What its layers ask for beyond causal attention, how many numbers each would cache for a token.)

    No short trial would show a long window, but the layers say so when they have one.
    """
    asked: dict[str, None] = {}
    cached = []

    def mask(mask_function: object, batch_size: int, q_length: int, kv_length: int, **_: object) -> Tensor | None:
        blank = torch.zeros(batch_size, 1, q_length, kv_length, device=DEVICE)
        return None if mask_function is causal_mask_function else blank

    def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: object, **more: Any) -> tuple[Tensor, None]:
        window = more.pop("sliding_window", None)
        if window and window < context:
            asked["a window"] = None
        elif mask is not None and not window:
            asked["a mask"] = None
        for name, value in more.items():
            if name not in HARMLESS and value is not None and value is not False:
                asked[name] = None
        cached.append(k[0, :, 0].numel() + v[0, :, 0].numel())
        return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3]), None

    transformers.AttentionInterface.register("sls_watch", attend)
    transformers.AttentionMaskInterface.register("sls_watch", mask)
    try:
        with_attention(stock, "sls_watch", lambda: stock(input_ids=on_device(SEQUENCES[:1]), use_cache=False))
    except Exception:
        asked["code of its own"] = None
    return list(asked), cached


def with_attention(stock: Stock, name: str, work: Callable[[], Tensor]) -> Tensor:
    own = stock.config._attn_implementation
    stock.config._attn_implementation = name
    try:
        return work()
    finally:
        stock.config._attn_implementation = own


def as_a_pack(stock: Stock, context: int) -> Tensor:
    """The last hidden states of SEQUENCES. They follow a stranger that lies at the far end of the context."""
    pack = Pack([[8, 3], *SEQUENCES])
    pack.positions[:2] += context - 2
    states = with_attention(stock, "sls", lambda: hidden(stock, pack.tokens, pack.positions, pack.attend))
    return states[on_device(pack.paths[1:])]


def decodes(stock: Stock, logits: Tensor, caches: bool, pads: bool) -> bool:
    """Whether SEQUENCES get these logits when they are fed a token at a time, in a batch that loses rows."""
    starts = [(0, 3), (1, 6 if pads else 3), (0, 3), (0, 3)]
    slots = [Slot(i, SEQUENCES[i][:length], Rollout(), random.Random()) for i, length in starts]
    decoder = StockDecoder(stock, caches, pads)
    decoder.admit(slots)
    while live := decoder.slots:
        expected = torch.stack([logits[slot.request, len(slot.ids) - 1] for slot in live])
        if not agree(lambda: getitem(*decoder.logits()), expected):
            return False
        decoder.drop({slots[0], *(slot for slot in live if slot.ids == SEQUENCES[slot.request])})
        for slot in decoder.slots:
            slot.ids.append(SEQUENCES[slot.request][len(slot.ids)])
    return True
