"""RLGSSL's loss, its ablations and its baselines. Axes: N images, C classes."""

import math
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Variant(NamedTuple):
    """RLGSSL, or one of the ablations in the paper's Table 4."""

    rl: float = 1.0  # a factor on each loss
    supervised: float = 1.0
    consistency: float = 1.0
    ema: bool = True  # otherwise the teacher is the student
    mu: float | None = None  # the unlabelled image's share of a mix; None draws it from Beta(1, 1)
    distance: Literal["squared", "kl", "js", "none"] = "squared"  # in the reward; none makes R = 1
    stop_gradient: bool = True


LABELLED_ONLY = ("supervised", "mixup")
BASELINES = (*LABELLED_ONLY, "mean_teacher")
VARIANTS = {
    "rlgssl": Variant(),
    "flipped": Variant(rl=-1.0),  # ours: R <= 0, so the printed term flattens predictions, and this sharpens them
    "no_rl": Variant(rl=0.0),
    "no_sup": Variant(supervised=0.0),
    "no_cons": Variant(consistency=0.0),
    "no_ema": Variant(ema=False),
    "no_mixup": Variant(mu=1.0),
    "reward_1": Variant(distance="none"),
    "mu_0": Variant(mu=0.0),
    "reward_kl": Variant(distance="kl"),
    "reward_js": Variant(distance="js"),
    "no_sg": Variant(stop_gradient=False),
}


# ---- The losses ------------------------------------------------------------------------------------------


def kl(p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p || q), averaged over the [N, C] rows."""
    return (p * (p.clamp(min=1e-30).log() - log_q)).sum(1).mean()  # the clamp keeps 0 log 0, and its gradient, finite


def mix(mu: float, unlabelled: Tensor, labelled: Tensor) -> Tensor:
    return mu * unlabelled + (1 - mu) * labelled


def reward(logits: Tensor, y_m: Tensor, distance: str) -> Tensor:
    """R: minus the distance between the student's predictions on the mixed images and the mixed labels."""
    p = logits.softmax(1)
    match distance:
        case "squared":
            return -F.mse_loss(p, y_m)
        case "kl":
            return -kl(y_m, logits.log_softmax(1))
        case "js":
            log_middle = ((p + y_m) / 2).clamp(min=1e-30).log()
            return -(kl(p, log_middle) + kl(y_m, log_middle)) / 2
    return logits.new_ones(())


def rl_loss(logits: Tensor, R: Tensor) -> Tensor:
    return -R * kl(torch.full_like(logits, 1 / logits.shape[1]), logits.log_softmax(1))


def consistency_loss(logits: Tensor, teacher_logits: Tensor) -> Tensor:
    return kl(logits.softmax(1), teacher_logits.log_softmax(1))


class Batch(NamedTuple):
    x_l: Tensor  # [N, channels, height, width]
    y_l: Tensor  # [N, C], one-hot
    x_u: Tensor
    teacher_logits: Tensor  # [N, C], on another augmentation of x_u, with no gradient
    mu: float


def rlgssl_loss(student: nn.Module, batch: Batch, variant: Variant, lambda1: float, lambda2: float) -> Tensor:
    logits, mu = student(batch.x_u), batch.mu if variant.mu is None else variant.mu
    with torch.set_grad_enabled(not variant.stop_gradient):
        x_m, y_m = mix(mu, batch.x_u, batch.x_l), mix(mu, batch.teacher_logits.softmax(1), batch.y_l)
        R = reward(student(x_m), y_m, variant.distance)
    return (
        variant.rl * rl_loss(logits, R)
        + variant.supervised * lambda1 * F.cross_entropy(student(batch.x_l), batch.y_l)
        + variant.consistency * lambda2 * consistency_loss(logits, batch.teacher_logits)
    )


def baseline_loss(student: nn.Module, batch: Batch, method: str, ramp: float) -> Tensor:
    """`ramp` goes from 0 to 1 over the pre-training epochs."""
    x, y = batch.x_l, batch.y_l
    if method == "mixup":  # Zhang et al., 2018, among the labelled images
        x, y = mix(batch.mu, x.roll(1, 0), x), mix(batch.mu, y.roll(1, 0), y)
    loss = F.cross_entropy(student(x), y)
    if method == "mean_teacher":  # Tarvainen and Valpola, 2017
        weight = 100 * math.exp(-5 * (1 - ramp) ** 2)
        loss = loss + weight * F.mse_loss(student(batch.x_u).softmax(1), batch.teacher_logits.softmax(1))
    return loss


@torch.no_grad()
def follow(teacher: nn.Module, student: nn.Module, step: int, ema: bool) -> None:
    """The moving average. It is a plain mean of the first 1,000 steps."""
    decay = min(1 - 1 / (step + 1), 0.999) if ema else 0.0
    for average, p in zip(teacher.parameters(), student.parameters(), strict=True):
        average.lerp_(p, 1 - decay)
