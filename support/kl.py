"""--kl: GRPO's penalty for leaving the start model (Shao et al., 2024). The SLS paper has none."""

import torch
from torch import Tensor

from support import lora
from support.files import Json
from support.ranks import on_device
from support.scoring import Policy, Sequence, rescore


def divergence(logp: Tensor, at_start: list[float]) -> Tensor:
    """The mean over a rollout's tokens of an estimate of the KL that is never negative."""
    log_ratio = on_device(at_start, torch.float32) - logp
    return (log_ratio.exp() - log_ratio - 1).mean()


def add_reference(reference: Policy, groups: list[Json], temperature: float, budget: int) -> float:
    """Gives each group the start model's log-probs of its rollouts, and returns the sampler's mean KL to it."""
    rollouts = [(group, j) for group in groups for j in range(len(group["responses"]))]
    sequences = [Sequence(group["prompt"], group["responses"][j], temperature) for group, j in rollouts]
    estimates = []
    with lora.switched_off(reference):  # under LoRA, the policy is its own reference
        scored = rescore(reference, sequences, budget)
    for (group, j), at_start in zip(rollouts, scored, strict=True):
        group["reference"].append(at_start)
        estimates.append(divergence(on_device(group["logps"][j], torch.float32), at_start))
    return torch.stack(estimates).mean().item()
