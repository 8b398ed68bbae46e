"""RLGSSL: semi-supervised image classification guided by a mixup reward (Heidari, Zhang and Guo, NeurIPS 2024).

    loss = -R * KL(uniform || P_S(x_u)) + lambda1 * CE(P_S(x_l), y_l) + lambda2 * KL(P_S(x_u) || P_T(x_u))
    R    = -mean over images and classes of (P_S(x_m) - y_m)^2, with no gradient

S is the student and T its moving average. x_m and y_m mix a labelled pair with an unlabelled image and T's guess.

    python -m experiments.rlgssl                                         # handwritten digits, on any machine
    python -m experiments.rlgssl --method rlgssl no_rl --seeds 1 2 3     # lists run every combination
    python -m experiments.rlgssl --dataset cifar10 --labels 1000         # CNN-13; wants a GPU

docs/rlgssl.md says which choices are ours.
"""

import copy
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import nn
from tqdm import tqdm

from experiments import trials
from experiments.rlgssl.images import SOURCES, Images, augment, choose_labelled, load_images, network
from experiments.rlgssl.losses import (
    BASELINES,
    LABELLED_ONLY,
    VARIANTS,
    Batch,
    Variant,
    baseline_loss,
    follow,
    rlgssl_loss,
)
from experiments.tables import cell
from run_folder import parse_flags, run_command
from support.console import require
from support.files import Json, digest
from support.ranks import DEVICE


@dataclass
class Settings:
    dataset: Literal["digits", "cifar10", "cifar100", "svhn"] = "digits"  # digits come with scikit-learn
    data: str = ""  # a local copy of the Hub's data set, in place of downloading it
    labels: int = 0  # how many training images keep their label; 0 is 50, 1,000, 4,000 and 500 for those sets
    network: Literal["auto", "small", "cnn13"] = "auto"  # auto: small for digits
    method: list[str] = field(default_factory=lambda: ["rlgssl"])  # a baseline, RLGSSL or one of its ablations
    lambda1: list[float] = field(default_factory=lambda: [0.1])  # the supervised loss's weight
    lambda2: list[float] = field(default_factory=lambda: [0.1])  # the consistency loss's weight
    seeds: list[int] = field(default_factory=lambda: [1])  # each draws its own labelled images and weights
    pretrain_epochs: int | None = None  # of Mean Teacher: 50, or 20 for digits
    epochs: int | None = None  # of RLGSSL: 400, or 80 for digits. The baselines train for both counts together
    batch_size: int = 128  # labelled images in a step, and as many unlabelled
    lr: float = 0.1  # SGD's, falling to 0 on a cosine
    out: str = "runs/rlgssl"  # gets a folder for each run, and results.png


@torch.no_grad()
def evaluate(model: nn.Module, test: Images) -> tuple[float, float]:
    """The error in percent, and the mean top probability."""
    model.eval()
    logits = torch.cat([model(x) for x in test[0].split(500)])
    model.train()
    return 100 * (logits.argmax(1) != test[1]).float().mean().item(), logits.softmax(1).amax(1).mean().item()


def train(cfg: Any, images: list[Images], method: str, lambda1: float, lambda2: float, seed: int) -> Iterator[Json]:
    """Yields each epoch's metrics. An epoch is a pass over all training images, which count as unlabelled."""
    torch.manual_seed(seed)
    (x, y), test = images
    source, classes, labelled = SOURCES[cfg.dataset], int(y.max()) + 1, choose_labelled(y, cfg.labels)
    student = network(cfg.network, x.shape[1], classes).to(DEVICE)
    teacher, variant = copy.deepcopy(student), VARIANTS.get(method, Variant())
    optimizer = torch.optim.SGD(student.parameters(), cfg.lr, momentum=0.9, weight_decay=1e-4)
    epochs, steps = cfg.pretrain_epochs + cfg.epochs, len(x) // cfg.batch_size
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * steps)

    for epoch in (bar := tqdm(range(epochs), f"{method}, seed {seed}", unit=" epochs", leave=False, mininterval=1)):
        losses, guided = [], method in VARIANTS and epoch >= cfg.pretrain_epochs
        order = torch.randperm(len(x), device=DEVICE)[: steps * cfg.batch_size].view(steps, -1)
        for step, unlabelled in enumerate(order, epoch * steps):
            drawn = labelled[torch.randint(len(labelled), (cfg.batch_size,), device=DEVICE)]
            others = drawn if method in LABELLED_ONLY else unlabelled  # even BatchNorm would learn from an image
            x_l, x_u, x_teacher = (augment(x[rows], source) for rows in (drawn, others, others))
            with torch.no_grad():  # in training mode, so the teacher keeps BatchNorm statistics of its own
                batch = Batch(x_l, F.one_hot(y[drawn], classes).float(), x_u, teacher(x_teacher), torch.rand(()).item())
            if guided:
                loss = rlgssl_loss(student, batch, variant, lambda1, lambda2)
            else:
                ramp = min(1, step / max(1, cfg.pretrain_epochs * steps))
                loss = baseline_loss(student, batch, method if method in BASELINES else "mean_teacher", ramp)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            follow(teacher, student, step, ema=variant.ema or not guided)
            losses.append(loss.detach())

        mean_loss = torch.stack(losses).mean().item()
        test_error, confidence = evaluate(teacher, test)
        line = {"epoch": epoch + 1, "test_error": test_error, "student_error": evaluate(student, test)[0]}
        finite = math.isfinite(mean_loss + confidence)  # the sharpening variants have no lower bound
        yield line | {"loss": mean_loss if finite else None, "confidence": confidence if finite else None}
        bar.set_postfix(test_error=f"{line['test_error']:.1f}%", refresh=False)


def configure(argv: list[str] | None) -> Settings:
    cfg = Settings(**parse_flags(Settings, __doc__, argv, method=[*BASELINES, *VARIANTS]))
    small = cfg.dataset == "digits"
    cfg.labels = cfg.labels or SOURCES[cfg.dataset].labels
    cfg.network = ("small" if small else "cnn13") if cfg.network == "auto" else cfg.network
    cfg.pretrain_epochs = (20 if small else 50) if cfg.pretrain_epochs is None else cfg.pretrain_epochs
    cfg.epochs = (80 if small else 400) if cfg.epochs is None else cfg.epochs
    require(
        *((getattr(cfg, name), f"--{name} needs a value.") for name in ("method", "lambda1", "lambda2", "seeds")),
        (cfg.epochs and cfg.batch_size > 1, "--epochs must be at least 1, and --batch_size at least 2."),
        (not small or cfg.network == "small", "--network cnn13 needs larger images than the 8 x 8 digits."),
        (not small or not cfg.data, "--data needs a --dataset: cifar10, cifar100 or svhn."),
    )
    return cfg


def main(argv: list[str] | None = None) -> None:
    cfg = configure(argv)
    images, runs = load_images(cfg.dataset, cfg.data), dict[str, list[trials.Metrics]]()
    if cfg.batch_size > len(images[0][0]):
        sys.exit(f"--batch_size is above the {len(images[0][0]):,} training images.")
    copy_used = {"data_hash": digest([Path(cfg.data)])} if cfg.data else {}
    for method, seed in product(cfg.method, cfg.seeds):
        weights = list(product(cfg.lambda1, cfg.lambda2)) if method in VARIANTS else [(0.0, 0.0)]
        for lambda1, lambda2 in weights:
            label = method if len(weights) == 1 else f"{method}, lambda1 {lambda1:g}, lambda2 {lambda2:g}"
            own: Json = dict(method=method, lambda1=lambda1, lambda2=lambda2, seed=seed)
            folder = trials.trial_folder(f"{cfg.dataset}-{method}-seed{seed}", cfg, own | copy_used, __file__)
            runs.setdefault(label, []).append(trials.keep(folder, train(cfg, images, **own)))

    title = f"{cfg.dataset} with {cfg.labels:,} labels"
    trials.draw(cfg.out, title, runs, "epoch", ["test_error", "student_error", "confidence"])
    errors = {label: [run[-1]["test_error"] for run in seeds] for label, seeds in runs.items()}
    diverged = {label: sum(run[-1]["loss"] is None for run in seeds) for label, seeds in runs.items()}
    results = [
        f"{label} {cell(errors[label])}%" + (f" ({diverged[label]} diverged)" if diverged[label] else "")
        for label in sorted(errors, key=lambda label: fmean(errors[label]))
    ]
    print(f"Test error on {title}, over {len(cfg.seeds)} seed(s): {'; '.join(results)}.")


if __name__ == "__main__":
    run_command(main)
