"""Thirteen other methods on sls.py's loop. It takes sls.py's flags; docs/baselines.md has the formulas.

    torchrun --nproc_per_node=4 -m experiments.baselines --method luffy

q is the share of a group that is correct, N the step's sequences and L the limit on new tokens.
N and all token counts include the sequences that are never run because their weight is 0.
"""

import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal, NamedTuple, cast

import torch.nn.functional as F
from torch import Tensor

import run_folder
import sls
from rewards import REWARDS
from sls import Group, Method, State, Steps, Term, advantages, batches, centred, log_ratio, rl_terms, sft_terms
from support.scoring import Sequence


@dataclass
class Settings(sls.Settings):
    method: str = "grpo"  # each has its own default --lr and --epochs
    sft_lr: float = 0.0  # for sft_then_rl's first stage; 0 is the default of sft
    keep: Literal["all", "easy", "hard", "low", "medium", "high"] = "all"  # train only on such groups (Appendix D)


def correct(group: Group, cfg: Settings) -> list[bool]:
    return [r == REWARDS[cfg.reward].core_high for r in group.core]


def mixed(group: Group) -> bool:
    """0 < q < 1. Part marks that differ count too, since they give an advantage."""
    return min(group.core) < max(group.core)


def response_tokens(batch: list[Group]) -> int:
    return sum(len(response) for group in batch for response in group.responses)


def token_sum(group: Group, A: list[float], denominator: float, cfg: Settings) -> list[Term]:
    """The PPO loss summed over tokens, where rl_terms takes each rollout's mean."""
    return rl_terms(group, [a * len(r) / denominator for a, r in zip(A, group.responses, strict=True)], cfg)


def unclipped(cfg: Settings) -> Settings:
    """Settings under which the PPO loss is plain -A rho."""
    return replace(cfg, clip_low=math.inf, clip_high=math.inf)


def demo_term(group: Group, weight: float, token_loss: Callable[[Tensor], Tensor]) -> list[Term]:
    if not weight or not group.demo:
        return []
    return [Term("sft", [Sequence(group.prompt, group.demo)], lambda logp: weight * token_loss(logp).sum())]


# ---- One signal ------------------------------------------------------------------------------------------


def sft(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """Eq. 9 alone."""
    state.G = 0
    for batch in batches(groups, state, cfg, last, keep=lambda group: bool(group.demo)):
        yield batch, [term for group in batch for term in sft_terms(group, 1 / len(batch))]


def grpo(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """Eq. 13 alone, with no filter (Shao et al., 2024)."""
    for batch in batches(groups, state, cfg, last):
        N = len(batch) * cfg.group_size
        yield batch, [term for g in batch for term in rl_terms(g, [A / N for A in advantages(g)], cfg, cfg.kl / N)]


def dapo(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """Mixed groups only, a higher upper clip, and a mean over tokens (Yu et al., 2025)."""
    if cfg.clip_high is None and cfg.ratio == "token":
        cfg = replace(cfg, clip_high=0.28)
    for batch in batches(groups, state, cfg, last, keep=mixed):
        tokens = response_tokens(batch)
        yield batch, [term for g in batch for term in token_sum(g, advantages(g), tokens, cfg)]


def dr_grpo(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """GRPO divided by neither the rewards' spread nor the rollout's length (Liu et al., 2025)."""
    for batch in batches(groups, state, cfg, last):
        NL = len(batch) * cfg.group_size * cfg.max_new_tokens
        yield batch, [term for g in batch for term in token_sum(g, centred(g.rewards), NL, cfg)]


def nft(groups: list[Group], state: State, cfg: Settings, last: bool, negatives: bool = True) -> Steps:
    """Likelihood of the correct rollouts, and of the wrong ones under an implicit policy (Chen et al., 2025)."""

    def term(group: Group, j: int, NL: int) -> Term:
        def loss(logp: Tensor) -> Tensor:
            q = fmean(correct(group, cfg))
            log_rho = log_ratio(logp, group.logps[j], cfg)
            if correct(group, cfg)[j]:
                return -(1 - q) * log_rho.sum() / NL
            z = (1 - q * log_rho.exp()) / (1 - q)
            floored = z.detach().clamp(min=1) + (z - z.detach())  # the floor's value with z's gradient
            return -(1 - q) * floored.log().sum() / NL

        return Term("rl", [Sequence(group.prompt, group.responses[j], cfg.temperature)], loss)

    for batch in batches(groups, state, cfg, last, keep=lambda group: len(set(correct(group, cfg))) == 2):
        NL = len(batch) * cfg.group_size * cfg.max_new_tokens
        yield batch, [term(g, j, NL) for g in batch for j, right in enumerate(correct(g, cfg)) if negatives or right]


def rft(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """NFT without the wrong rollouts."""
    return nft(groups, state, cfg, last, negatives=False)


def dpo(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """The best rollout against the worst, with the sampling policy as the reference (Rafailov et al., 2023)."""

    def term(group: Group, weight: float) -> Term:
        best, worst = (group.rewards.index(extreme(group.rewards)) for extreme in (max, min))

        def loss(chosen: Tensor, rejected: Tensor) -> Tensor:
            gain, other_gain = log_ratio(chosen, group.logps[best], cfg), log_ratio(rejected, group.logps[worst], cfg)
            return -weight * F.logsigmoid(0.1 * (gain.sum() - other_gain.sum()))

        return Term("rl", [Sequence(group.prompt, group.responses[j], cfg.temperature) for j in (best, worst)], loss)

    for batch in batches(groups, state, cfg, last, keep=lambda group: group.D > 0):
        yield batch, [term(group, 1 / len(batch)) for group in batch]


# ---- Both signals ----------------------------------------------------------------------------------------


def sft_then_rl(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """SFT for every planned epoch but the last. From then on GRPO, with a new optimizer."""
    if state.prompts and state.G:
        yield from grpo(groups, state, cfg, last)
        return
    state.lr = cfg.sft_lr
    stage_ends = state.prompts >= (state.planned_epochs - 1) * state.epoch_size
    yield from sft(groups, state, cfg, stage_ends or last)
    if stage_ends:
        state.G, state.lr, state.optimizer_from = cfg.group_size, cfg.lr, state.step


def luffy(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """The demonstration takes one rollout's place in the group, with a shaped ratio (Yan et al., 2025)."""
    state.G = cfg.group_size - 1
    for batch in batches(groups, state, cfg, last):
        terms, NL = [], sum(state.G + bool(group.demo) for group in batch) * cfg.max_new_tokens
        for group in batch:
            R_demo = REWARDS[cfg.reward].R_max if group.demo_reward is None else group.demo_reward  # format 1 has none
            A = centred(group.rewards + [R_demo] * bool(group.demo))
            terms += token_sum(group, A[: state.G], NL, unclipped(cfg))
            terms += demo_term(group, A[-1] / NL, lambda logp: -logp.exp() / (logp.exp() + 0.1))
        yield batch, terms


def relift(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """RL steps, and an SFT step whenever a batch of prompts with q = 0 has built up (Ma et al., 2025)."""

    def sft_if_due() -> Steps:
        if len(state.buffer) >= cfg.batch_size:
            hard, state.buffer = state.buffer[: cfg.batch_size], state.buffer[cfg.batch_size :]
            tokens = sum(len(group.demo) for group in hard)
            yield hard, [term for group in hard for term in sft_terms(group, len(group.demo) / tokens)]

    yield from sft_if_due()  # in case the run was saved between the two steps
    for batch, terms in dr_grpo(groups, state, unclipped(cfg), last):
        state.buffer[:0] = [group for group in reversed(batch) if group.demo and not any(correct(group, cfg))]
        yield batch, terms
        yield from sft_if_due()


def chord(groups: list[Group], state: State, cfg: Settings, last: bool, phi: bool = False) -> Steps:
    """One weight mu for the whole batch, which decays with the step (Zhang et al., 2025)."""

    def token_loss(logp: Tensor) -> Tensor:
        p = logp.detach().exp()
        return -logp * p * (1 - p) if phi else -logp

    for batch in batches(groups, state, cfg, last):
        mu = 0.1 if phi else 0.05 + 0.85 * (1 + math.cos(math.pi * min(1, state.step / 200))) / 2
        terms, tokens, demo_tokens = [], response_tokens(batch), sum(len(group.demo) for group in batch)
        for group in batch:
            group.alpha = 1 - mu
            terms += demo_term(group, mu / max(1, demo_tokens), token_loss)
            terms += token_sum(group, advantages(group), tokens / (1 - mu), cfg)
        yield batch, terms


def chord_phi(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """CHORD with a constant mu, and SFT weighted toward the tokens that the model is unsure of."""
    return chord(groups, state, cfg, last, phi=True)


def hpt(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """A hard switch where SLS blends: SFT when q = 0, and RL otherwise (Lv et al., 2025)."""
    for batch in batches(groups, state, cfg, last):
        terms, N = [], len(batch) * cfg.group_size
        for group in batch:
            alpha = group.alpha = float(any(correct(group, cfg)) or not group.demo)
            terms += sft_terms(group, (1 - alpha) / len(batch))
            terms += rl_terms(group, [alpha * A / N for A in centred(group.rewards)], unclipped(cfg))
        yield batch, terms


# ---- Running them ----------------------------------------------------------------------------------------


class Baseline(NamedTuple):
    method: Method[Settings]
    lr: float = 1e-6
    needs_demos: bool = False
    epochs: int | None = None  # None: the preset's


BASELINES = {
    "sft": Baseline(sft, 1e-5, True, epochs=3),
    "grpo": Baseline(grpo),
    "sft_then_rl": Baseline(sft_then_rl, 1e-6, True, epochs=4),
    "dapo": Baseline(dapo),
    "dr_grpo": Baseline(dr_grpo),
    "luffy": Baseline(luffy, 1e-6, True),
    "relift": Baseline(relift, 1e-6, True),
    "chord": Baseline(chord, 5e-6, True),
    "chord_phi": Baseline(chord_phi, 5e-6, True),
    "hpt": Baseline(hpt, 5e-6, True),
    "nft": Baseline(nft),
    "rft": Baseline(rft),
    "dpo": Baseline(dpo),
    "sls": Baseline(sls.sls, sls.Settings.lr, True),
}


def ignored_flags(method: str) -> set[str]:
    """Those that could change nothing under this method."""
    ignored = set() if method == "sls" else {"alpha", "lam"}
    if method not in ("sls", "grpo", "sft_then_rl"):  # the others are defined without it
        ignored |= {"kl"}
    if method != "sft_then_rl":
        ignored |= {"sft_lr"}
    if method in ("sft", "luffy", "relift", "hpt", "nft", "rft", "dpo"):
        ignored |= {"clip_low", "clip_high"}
    if method == "sft":
        ignored |= {"group_size", "temperature", "ratio", "tau_low", "tau_high"}
    return ignored


def chosen_method(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """--method, on the groups that --keep names: by mastery (Figure 1) or by thirds of D_max (Figure 3)."""
    kept: list[Group] = []
    reward = REWARDS[cfg.reward]
    D_max = sls.max_dispersion(cfg.group_size, reward.R_min, reward.R_max)
    for group in groups:
        band = ("low", "medium", "high")[min(2, int(3 * group.D / D_max))]
        difficulty = "easy" if group.M >= 0.75 else "hard" if group.M <= 0.25 else None
        (kept if cfg.keep in ("all", band, difficulty) else state.filtered).append(group)
    return BASELINES[cfg.method].method(kept, state, cfg, last)


def main(argv: list[str] | None = None) -> None:
    flags = run_folder.parse_flags(Settings, __doc__, argv, method=BASELINES)
    cfg = cast(Settings, sls.configure(flags, Settings))
    if ignored := sorted(ignored_flags(cfg.method) & flags.keys()):
        sys.exit(f"--method {cfg.method} has no use for --{ignored[0]}. Leave it out.")
    baseline = BASELINES[cfg.method]
    usual = sls.configure({"preset": cfg.preset, "lora_rank": cfg.lora_rank}, Settings).lr
    scale = usual / Settings.lr  # LoRA and the demo's tiny model need larger rates
    cfg.lr = flags.get("lr", float(f"{baseline.lr * scale:.3g}"))
    cfg.sft_lr = cfg.sft_lr or float(f"{BASELINES['sft'].lr * scale:.3g}")
    cfg.epochs = flags.get("epochs", baseline.epochs or cfg.epochs)
    cfg.out = flags.get("out", f"runs/{cfg.preset}-{cfg.method}")
    if cfg.method == "sft_then_rl" and cfg.epochs < 2:
        sys.exit("--epochs must be at least 2 for sft_then_rl: the last one is GRPO's.")
    if cfg.keep != "all" and cfg.method.startswith("sft"):
        sys.exit(f"--keep needs rollouts, and --method {cfg.method} starts without any.")
    sls.train(cfg, chosen_method, baseline.needs_demos and cfg.alpha != "1.0", sls.FREE | ignored_flags(cfg.method))


if __name__ == "__main__":
    run_folder.run_command(main)
