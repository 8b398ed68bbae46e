"""RLGSSL: semi-supervised image classification guided by a mixup reward (Heidari, Zhang and Guo, NeurIPS 2024).

    loss = -R * KL(uniform || P_S(x_u)) + lambda1 * CE(P_S(x_l), y_l) + lambda2 * KL(P_S(x_u) || P_T(x_u))
    R    = -mean over images and classes of (P_S(x_m) - y_m)^2, with no gradient

S is the student and T its moving average. x_m and y_m mix a labelled pair with an unlabelled image and T's guess.

    python -m experiments.rlgssl                                         # handwritten digits, on any machine
    python -m experiments.rlgssl --method rlgssl no_rl --seeds 1 2 3     # lists run every combination
    python -m experiments.rlgssl --dataset cifar10 --labels 1000         # CNN-13; wants a GPU

docs/rlgssl.md says which choices are ours. Axes: N images, C classes.
"""

import copy
import importlib.util
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import product
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm
from tqdm import tqdm

from data import or_exit
from experiments import trials
from experiments.tables import cell
from rollout import DEVICE
from run_folder import parse_flags, require, run_command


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


class Variant(NamedTuple):
    """RLGSSL, or one of the ablations in the paper's Table 4."""

    rl: float = 1.0  # a factor on each loss
    supervised: float = 1.0
    consistency: float = 1.0
    ema: bool = True  # otherwise the teacher is the student
    mu: float | None = None  # the unlabelled image's share of a mix; None draws it from Beta(1, 1)
    distance: Literal["squared", "kl", "js", "none"] = "squared"  # in the reward; none makes R = 1
    stop_gradient: bool = True


BASELINES = ("supervised", "mixup", "mean_teacher")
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


# ---- Networks and images ---------------------------------------------------------------------------------


def network(name: str, channels: int, classes: int) -> nn.Sequential:
    def convolution(width: int, size: int = 3, padding: int = 1) -> list[nn.Module]:
        nonlocal channels
        layer, channels = nn.Conv2d(channels, width, size, padding=padding), width
        return [weight_norm(layer), nn.BatchNorm2d(width), nn.LeakyReLU(0.1)]

    def stage(width: int, depth: int) -> list[nn.Module]:
        return [*(layer for _ in range(depth) for layer in convolution(width)), nn.MaxPool2d(2)]

    if name == "cnn13":
        body = stage(128, 3) + stage(256, 3) + convolution(512, 3, 0) + convolution(256, 1, 0) + convolution(128, 1, 0)
    else:
        body = stage(16, 1) + stage(32, 1) + convolution(64)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), weight_norm(nn.Linear(channels, classes)))


class Source(NamedTuple):
    labels: int  # the paper's smallest count
    hub: tuple[str, ...] = ()  # the id and config
    columns: tuple[str, str] = ("img", "label")
    shift: int = 2  # augmentation: pixels, and whether a mirror image has the same class
    flips: bool = False


SOURCES = {
    "digits": Source(50, shift=1),
    "cifar10": Source(1000, ("uoft-cs/cifar10",), flips=True),
    "cifar100": Source(4000, ("uoft-cs/cifar100",), ("img", "fine_label"), flips=True),
    "svhn": Source(500, ("ufldl-stanford/svhn", "cropped_digits"), ("image", "label")),
}
Images = tuple[Tensor, Tensor]  # [N, channels, height, width] and [N] classes


def load_images(cfg: Settings) -> list[Images]:
    """The training set and the test set, standardised by the training set's channels."""
    source = SOURCES[cfg.dataset]
    if not importlib.util.find_spec("sklearn" if cfg.dataset == "digits" else "PIL"):
        sys.exit(f"--dataset {cfg.dataset} needs `pip install scikit-learn pillow`.")
    with or_exit(f"{cfg.data or cfg.dataset} cannot be loaded as {cfg.dataset}"):
        if cfg.dataset == "digits":
            from sklearn.datasets import load_digits

            digits = load_digits()
            parts = np.split(np.random.RandomState(0).permutation(len(digits.target)), [-500])
            splits = [(digits.images[part, :, :, None], digits.target[part]) for part in parts]
        else:
            from datasets import load_dataset

            name, (image, label) = cfg.data or source.hub[0], source.columns
            tables = load_dataset(name, *source.hub[1:], split=["train", "test"])
            splits = [(np.stack([row[image] for row in table]), np.array(table[label])) for table in tables]
    tensors = [(torch.tensor(x).permute(0, 3, 1, 2).float(), torch.tensor(y)) for x, y in splits]
    spread, mean = torch.std_mean(tensors[0][0], (0, 2, 3), keepdim=True)
    return [(x.sub_(mean).div_(spread).to(DEVICE), y.to(DEVICE)) for x, y in tensors]


def choose_labelled(y: Tensor, labels: int) -> Tensor:
    """As many images of each class."""
    members = [(y == c).nonzero().flatten() for c in y.unique()]
    each, left = divmod(labels, len(members))
    if left or each > min(map(len, members)):
        sys.exit(f"--labels must be a multiple of {len(members)}, up to {len(members) * min(map(len, members)):,}.")
    return torch.cat([own[torch.randperm(len(own))[:each]] for own in members])


def augment(x: Tensor, source: Source) -> Tensor:
    """Shifts each image at random, and may mirror it."""
    N, side = len(x), torch.arange(x.shape[-1], device=x.device)
    rows, columns = torch.randint(2 * source.shift + 1, (2, N, 1), device=x.device) + side
    if source.flips:
        columns = torch.where(torch.rand(N, 1, device=x.device) < 0.5, columns.flip(1), columns)
    padded, each = F.pad(x, [source.shift] * 4, mode="reflect"), torch.arange(N, device=x.device)[:, None, None]
    return padded[each, :, rows[:, :, None], columns[:, None, :]].permute(0, 3, 1, 2)


# ---- The loop --------------------------------------------------------------------------------------------


@torch.no_grad()
def error_rate(model: nn.Module, test: Images) -> float:
    """In percent."""
    model.eval()
    predicted = torch.cat([model(x).argmax(1) for x in test[0].split(500)])
    model.train()
    return 100 * (predicted != test[1]).float().mean().item()


def train(
    cfg: Any, images: list[Images], method: str, lambda1: float, lambda2: float, seed: int
) -> Iterator[dict[str, Any]]:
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
            x_l, x_u, x_teacher = (augment(x[rows], source) for rows in (drawn, unlabelled, unlabelled))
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

        mean_loss, confidence = torch.stack(losses).mean().item(), batch.teacher_logits.softmax(1).amax(1).mean().item()
        line = {"epoch": epoch + 1, "test_error": error_rate(teacher, test), "student_error": error_rate(student, test)}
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
    images, runs = load_images(cfg), dict[str, list[trials.Metrics]]()
    if cfg.batch_size > len(images[0][0]):
        sys.exit(f"--batch_size is above the {len(images[0][0]):,} training images.")
    for method, seed in product(cfg.method, cfg.seeds):
        weights = list(product(cfg.lambda1, cfg.lambda2)) if method in VARIANTS else [(0.0, 0.0)]
        for lambda1, lambda2 in weights:
            label = method if len(weights) == 1 else f"{method}, lambda1 {lambda1:g}, lambda2 {lambda2:g}"
            own: dict[str, Any] = dict(method=method, lambda1=lambda1, lambda2=lambda2, seed=seed)
            folder = trials.trial_folder(f"{cfg.dataset}-{method}-seed{seed}", cfg, own, __file__)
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
