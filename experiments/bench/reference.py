"""SLS's loss the slow way: a stock transformers model, one padded batch, and the paper's formulas in tensors.

It shares no formula with sls.py. The tests and `make gpu-check` compare gradients with it.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from sls import Group
from support.ranks import whole


def padded_logps(
    model: Any, pairs: list[tuple[list[int], list[int]]], temperature: float = 1.0
) -> tuple[Tensor, Tensor]:
    """For (prompt, completion) pairs, [pairs, longest completion] log-probs, and which of them are real."""
    ids = pad_sequence([torch.tensor(prompt + completion) for prompt, completion in pairs], batch_first=True)
    ids = ids.to(model.device)  # the padding is on the right, where causal attention never looks
    logps = (
        (model(ids, use_cache=False).logits[:, :-1].float() / temperature)
        .log_softmax(2)
        .gather(2, ids[:, 1:, None])[..., 0]
    )
    rows = [row[len(p) - 1 : len(p) - 1 + len(c)] for row, (p, c) in zip(logps, pairs, strict=True)]
    return pad_sequence(rows, batch_first=True), pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)


def rollout_ratios(model: Any, groups: list[Group], temperature: float) -> tuple[Tensor, Tensor]:
    """log rho and the mask, each [prompts, G, tokens]."""
    logps, mask = padded_logps(model, [(g.prompt, r) for g in groups for r in g.responses], temperature)
    old = pad_sequence([torch.tensor(row) for g in groups for row in g.logps], batch_first=True).to(model.device)
    return (logps - old).unflatten(0, (len(groups), -1)), mask.unflatten(0, (len(groups), -1))


def sls_loss(
    model: Any, groups: list[Group], R_range: float = 1.0, temperature: float = 1.0, ratio: str = "token"
) -> Tensor:
    R = torch.tensor([g.rewards for g in groups], dtype=torch.float64, device=model.device)
    M = torch.tensor([g.core for g in groups], dtype=torch.float64, device=model.device).mean(1)
    D, G = R.std(1, correction=0), R.shape[1]
    D_max = R_range * math.sqrt(((G + 1) // 2) * (G // 2) / G**2)
    alpha = (2 * (M.exp() - 1) * D / D_max).clamp(max=1)
    alpha[[not g.demo for g in groups]] = 1
    A = torch.where(D[:, None] > 1e-9, (R - R.mean(1, keepdim=True)) / D[:, None], 0)

    logps, mask = padded_logps(model, [(g.prompt, g.demo or [0]) for g in groups])
    sft = -logps.sum(1) / mask.sum(1)
    log_rho, mask = rollout_ratios(model, groups, temperature)
    if ratio == "token":
        rho = log_rho.exp()
        each = torch.minimum(rho * A[..., None], rho.clamp(0.8, 1.2) * A[..., None])
        rl = -((each * mask).sum(2) / mask.sum(2)).mean(1)
    else:
        rho = (log_rho.sum(2) / mask.sum(2)).exp()
        rl = -torch.minimum(rho * A, rho.clamp(1 - 3e-4, 1 + 4e-4) * A).mean(1)
    return ((1 - alpha) * sft + alpha * rl).mean()


def gradient_error(policy: torch.nn.Module, model: Any) -> float:
    """The distance from the sharded policy's gradient to the stock model's, over the latter's norm."""
    ours = {name: whole(p.grad) for name, p in policy.named_parameters() if p.grad is not None}
    theirs = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}  # a vision tower has none
    error = sum((ours[name] - grad).square().sum() for name, grad in theirs.items())
    return math.sqrt(error / sum(grad.square().sum() for grad in theirs.values()))
