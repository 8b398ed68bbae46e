"""SLS: post-training that mixes SFT and GRPO for each prompt, by the model's learning state on it.

    loss  = mean over prompts of (1 - alpha) * SFT + alpha * RL             Eq. 4
    alpha = min(1, lam * (e^M - 1) * D / D_max)                             Eq. 5

M is the share of a prompt's G rollouts that are correct, and D the standard deviation of their rewards.

    torchrun --nproc_per_node=4 sls.py                       # the paper's run; without a GPU, the demo
    python sls.py --model M --data mine.jsonl --out runs/mine

Where we depart from the paper (Yang et al., 2026; docs/method.md has the reasons):
- rho is taken per token, as in GRPO, where Eq. 14 prints a ratio of whole sequences.
- The format reward's maximum is 2.0, as Eq. 7 adds up, where section 3.1 says 2.1.
- Where a problem asks for its answer after `####` or the like, Eq. 6 takes that if there is no box.
- Prompts that pass the filter queue up, so that every step has a full batch.
- The gradient's norm is clipped at 1.
"""

import inspect
import math
import random
import statistics
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from statistics import fmean
from typing import Literal, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

import data
import eval as evaluation
import rollout
from rewards import REWARDS, exact, normalised_core, start_checker
from rollout import Problem, Sampler, engine_gap
from run_folder import RunFolder, claim_run, parse_flags, run_command
from support.benchmarks import Benchmark, count_trained_on, questions
from support.checkpoint import Checkpoint
from support.console import WORLD, say
from support.engine import Rollout
from support.files import Json, source_hash
from support.flags import FullRate, Shared, completed
from support.inputs import Inputs, announce, model_folder, row_files, start_model
from support.kl import add_reference, divergence
from support.log import Log
from support.model import Model, Reader, fill, full_weights, model_reader
from support.ranks import CUDA, DEVICE, barrier, from_rank_0, on_device, require_usable_gpus, start_ranks, whole
from support.saves import Saves
from support.schedule import rate_factor
from support.scoring import FILLER, Policy, Sequence, micro_batches, score
from support.stock import tensors
from support.workers import Checker

# ---- Settings: every field is a flag, as are those of Shared ---------------------------------------------


@dataclass
class Settings(Shared):
    preset: Literal["paper", "demo"] = "paper"  # demo if there is no GPU, --model or --data
    model: str = "Qwen/Qwen2.5-Math-1.5B"  # a folder, a Hub id, or tiny for the built-in one
    data: list[str] = field(default_factory=list)  # files, folders, Hub ids or builtin:easy|hard, easiest first
    rows: list[int] = field(default_factory=list)  # how many to draw from each source; all if not given
    paper_filters: bool = False  # keep only the rows with a trace that passes Appendix A's four filters
    mix: Literal["uniform", "random", "curriculum"] = "uniform"  # how the sources share an epoch (Table 6)
    out: str = ""  # the run's folder: runs/PRESET. Running the same command again resumes
    reward: str = "base"  # Appendix C's base, format or type, another key of rewards.REWARDS, or FILE.py
    alpha: str = "sls"  # sls (Eq. 5), or Table 4's mastery, dispersion, random or a constant from 0 to 1
    lam: float = 2.0  # lambda in Eq. 5
    tau_low: float | None = None  # Eq. 17, for a core reward that leaves [0, 1]: below this is not mastered
    tau_high: float | None = None  # and from this up is mastered. By default, they are its range's ends
    ratio: Literal["token", "sequence"] = "token"  # rho for each token, or its geometric mean (GSPO)
    clip_low: float | None = None  # rho is clipped at 1 - clip_low: 0.2, or 3e-4 for the sequence ratio
    clip_high: float | None = None  # and at 1 + clip_high: 0.2, or 4e-4
    group_size: int = 4  # G, the rollouts per prompt
    temperature: float = 1.0  # of the rollouts
    max_new_tokens: int = 0  # a rollout's limit; 0 is the paper's 8,192, or half of the context if that is less
    context: int = 0  # in tokens; 0 is the model's own, and 16,384 for Qwen2.5-Math (Appendix A)
    rope_theta: float = 0  # 0 is the model's own, and 40,000 for Qwen2.5-Math
    batch_size: int = 32  # prompts per step, over all ranks
    rollout_batch: int = 0  # prompts per round of sampling, over all ranks; 0 is twice the batch size
    slice: int = 0  # a rollout gets at most this many tokens a round, and goes on in the next; 0 for whole rounds
    lr: float = FullRate(5e-6)  # AdamW's, and ten times this under LoRA. The paper has none of the next five
    lora_rank: int = 0  # train adapters of this rank on frozen weights; 0 trains every weight
    warmup_steps: int = 0  # over which the learning rate rises from 0
    lr_decay: Literal["none", "linear", "cosine"] = "none"  # to a tenth, over the first launch's --steps or prompts
    weight_decay: float = 0.0  # of the matrices
    kl: float = 0.0  # the weight of GRPO's KL penalty to the start model, inside the RL loss
    grad_clip: float = 1.0  # the largest norm of a step's gradient
    epochs: int = 1  # passes over the data; raise it later to go on
    steps: int | None = None  # end early, after this many; raise it later to go on
    seed: int = 0  # decides the order of the data and every sample
    engine_memory: float = 0.5  # the share of a device's memory that the engine may take while it samples
    token_budget: int = 0  # tokens per micro-batch; 0 is 8,192 on a GPU, 512 on a CPU, 1,024 on several
    activation_gb: float | None = None  # more activations are recomputed: half of a GPU's room, 0.6 on a CPU
    bench: list[str] = field(default_factory=list)  # scored in full at the end, as by eval.py --bench
    eval_every: int = 100  # steps between quick evaluations of those benchmarks; 0 for none
    eval_problems: int = 100  # how many problems of each a quick evaluation takes, at one response each
    save_every: int = 0  # in steps, besides the timer
    save_minutes: float = 20.0  # the timer. A launch's first three saves come sooner
    keep_every: int = 0  # in steps: also keep the model in models/step-N/
    resume_anyway: bool = False  # resume although the source code has changed
    log_tokens: bool = False  # write token ids into samples.jsonl
    wandb: str | None = None  # also send the metrics to this Weights & Biases project


PRESETS: dict[str, Json] = {
    "paper": dict(data=[data.GSM8K, data.OPENR1], rows=[2_000, 30_000], paper_filters=True, bench=evaluation.PAPER),
    "demo": dict(
        model="tiny", data=["builtin:easy"], bench=["builtin:easy"], max_new_tokens=64, lr=2e-3, epochs=4,
        engine="torch", token_budget=8192, eval_problems=300,
    ),
}  # fmt: skip
FREE = {  # the settings that may differ when a run resumes. The model and the data are compared by their content
    "out", "model", "data", "steps", "epochs", "engine", "engine_memory", "token_budget", "activation_gb", "bench",
    "eval_every", "eval_problems", "save_every", "save_minutes", "keep_every", "resume_anyway", "log_tokens", "wandb",
    "top_p",
}  # fmt: skip


# ---- Plain data ------------------------------------------------------------------------------------------


@dataclass
class Group:
    """A prompt, its demonstration and its G rollouts."""

    id: str
    position: int  # in the run's stream of prompts
    sampled_at: int  # the steps that were done by then
    prompt: list[int]
    demo: list[int]  # empty if the row has none
    responses: list[list[int]] = field(default_factory=list)
    logps: list[list[float]] = field(default_factory=list)  # under the policy that sampled them
    core: list[float] = field(default_factory=list)  # r, Eq. 6
    rewards: list[float] = field(default_factory=list)  # R, Eq. 11
    M: float = 0.0  # its learning state, Eq. 1
    D: float = 0.0
    alpha: float | None = None  # the weight that it was trained with
    demo_reward: float | None = None  # the R that the demonstration would earn
    reference: list[list[float]] = field(default_factory=list)  # under --kl, the start model's log-probs


class Term(NamedTuple):
    """A summand of one step's loss."""

    kind: Literal["sft", "rl"]
    sequences: list[Sequence]
    loss: Callable[..., Tensor]  # from each sequence's token log-probs to an already weighted scalar
    clipped: Callable[[Tensor], Tensor] | None = None  # from the same to how many tokens Eq. 13's clip silences


@dataclass
class State:
    """All that a run needs to resume, besides its tensors. A method may change any field from `queue` on."""

    epoch_size: int
    planned_epochs: int = 1  # --epochs and --steps at the first launch. Raising them later moves no schedule
    planned_steps: int | None = None
    step: int = 0
    prompts: int = 0  # sampled so far
    demonstrations: int = 0  # trained on so far
    closed_at: list[int] = field(default_factory=list)  # [step, prompts] at its last end, until it samples again
    unfinished: list[Group] = field(default_factory=list)  # under --slice, waiting for the next round
    queue: list[Group] = field(default_factory=list)  # waiting for a step
    filtered: list[Group] = field(default_factory=list)  # dropped, and not yet logged
    buffer: list[Group] = field(default_factory=list)  # for a method to keep groups in; SLS keeps none
    G: int = 0  # the rollouts to sample for each prompt from now on
    lr: float = 0.0
    optimizer_from: int = 0  # Adam starts afresh after this step


Steps = Iterator[tuple[list[Group], list[Term]]]  # for each optimizer step, its prompts and its loss
Cfg = TypeVar("Cfg", bound=Settings)  # a method may bring settings of its own
Method = Callable[[list[Group], State, Cfg, bool], Steps]  # (a round's groups, state, cfg, no data is left)


# ---- The sample learning state (section 3.1) -------------------------------------------------------------


def mastery(core: list[float], cfg: Settings) -> float:
    """M, Eq. 2 and 16."""
    return fmean(normalised_core(r, REWARDS[cfg.reward], cfg.tau_low, cfg.tau_high) for r in core)


def dispersion(rewards: list[float]) -> float:
    """D, Eq. 3, 10 and 12: divided by G, not G - 1, and exactly 0 when the rewards are equal."""
    return statistics.pstdev(rewards)


def max_dispersion(G: int, R_min: float, R_max: float) -> float:
    """D_max, Eq. 18: half of the rollouts at each end of the range."""
    return (R_max - R_min) * math.sqrt(math.ceil(G / 2) * math.floor(G / 2)) / G


# ---- SFT and RL, fused by it (section 3.2 and Appendix E) ------------------------------------------------


ALPHA_RULES = ("sls", "mastery", "dispersion", "random")
EPSILON = {"token": (0.2, 0.2), "sequence": (3e-4, 4e-4)}  # Eq. 13's clip, below and above. The second is GSPO's


def fusion_weight(group: Group, cfg: Settings) -> float:
    """alpha: Eq. 5, or one of Table 4's ablations."""
    if not group.demo:
        return 1.0  # with no demonstration, RL alone
    M, D = group.M, group.D
    reward = REWARDS[cfg.reward]
    D_max = max_dispersion(cfg.group_size, reward.R_min, reward.R_max)
    match cfg.alpha:
        case "sls":
            return min(1.0, cfg.lam * (math.exp(M) - 1) * D / D_max)  # Eq. 5
        case "mastery":
            return min(1.0, cfg.lam * (math.exp(M) - 1))
        case "dispersion":
            return min(1.0, cfg.lam * D / D_max)
        case "random":
            return random.Random(f"alpha {cfg.seed} {group.position}").random()
    return float(cfg.alpha)


def centred(rewards: list[float]) -> list[float]:
    """R - mean R, and exactly 0 where that is so on paper."""
    mean = fmean(rewards)
    return [R - mean if exact(R - mean) else 0.0 for R in rewards]


def advantages(group: Group) -> list[float]:
    """A, Eq. 15."""
    return [difference / group.D if difference else 0.0 for difference in centred(group.rewards)]


def sft_terms(group: Group, weight: float) -> list[Term]:
    """weight * Eq. 9. A sequence with no weight makes no term, so it is never run."""
    if not weight or not group.demo:
        return []
    return [Term("sft", [Sequence(group.prompt, group.demo)], lambda logp: -weight * logp.mean())]


def log_ratio(logp: Tensor, old_logp: list[float], cfg: Settings) -> Tensor:
    """log rho for each token, Eq. 14."""
    log_rho = logp - on_device(old_logp, torch.float32)
    return log_rho.mean().expand_as(logp) if cfg.ratio == "sequence" else log_rho


def rl_terms(group: Group, weighted_advantages: list[float], cfg: Settings, weighted_kl: float = 0.0) -> list[Term]:
    """The summands of Eq. 13, one per rollout. Each A comes multiplied by its positive weight, 1 / G included."""
    low = EPSILON[cfg.ratio][0] if cfg.clip_low is None else cfg.clip_low
    high = EPSILON[cfg.ratio][1] if cfg.clip_high is None else cfg.clip_high

    def term(j: int, A: float) -> Term:
        def loss(logp: Tensor) -> Tensor:
            rho = log_ratio(logp, group.logps[j], cfg).exp()
            penalty = weighted_kl and weighted_kl * divergence(logp, group.reference[j])
            return -torch.minimum(rho * A, rho.clamp(1 - low, 1 + high) * A).mean() + penalty  # Eq. 13

        def clipped(logp: Tensor) -> Tensor:
            rho = log_ratio(logp, group.logps[j], cfg).exp()
            return ((A > 0) & (rho > 1 + high) | (A < 0) & (rho < 1 - low)).sum()

        return Term("rl", [Sequence(group.prompt, group.responses[j], cfg.temperature)], loss, clipped)

    return [term(j, A) for j, A in enumerate(weighted_advantages) if A or weighted_kl]


def batches(
    groups: list[Group], state: State, cfg: Settings, last: bool, keep: Callable[[Group], bool] = lambda _: True
) -> Iterator[list[Group]]:
    """Queues the groups that pass `keep`, and takes full batches. Only the data's last batch may be short."""
    for group in groups:
        (state.queue if keep(group) else state.filtered).append(group)
    while len(state.queue) >= cfg.batch_size or (last and state.queue):
        batch, state.queue = state.queue[: cfg.batch_size], state.queue[cfg.batch_size :]
        yield batch


def sls(groups: list[Group], state: State, cfg: Settings, last: bool) -> Steps:
    """Eq. 4, a mean over B prompts. Section 3.2's filter drops those whose rollouts all earn R_max."""
    R_max = REWARDS[cfg.reward].R_max
    for batch in batches(groups, state, cfg, last, keep=lambda group: min(group.rewards) < R_max):
        B, G = len(batch), cfg.group_size
        terms = []
        for group in batch:
            alpha = group.alpha = fusion_weight(group, cfg)
            weight = alpha / (B * G)  # with Eq. 13's 1 / G
            terms += sft_terms(group, (1 - alpha) / B)  # Eq. 4
            terms += rl_terms(group, [weight * A for A in advantages(group)], cfg, weight * cfg.kl)
        yield batch, terms


# ---- The trainer: FSDP2 ----------------------------------------------------------------------------------


def shard(model: Model, read: Reader, cfg: Settings) -> Policy:
    """The policy, with fp32 parameters split by rows over the ranks: updates of 5e-6 would vanish in bf16."""
    policy = Policy(model.config, cfg.lora_rank)
    dtype = model.config.dtype
    if WORLD > 1 or dtype != torch.float32:  # with nothing to split or to cast, FSDP would only make copies
        mesh = init_device_mesh(DEVICE.type, (WORLD,))
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for module in (*policy.blocks, policy):  # the root takes the embeddings and the head, tied or not
            fully_shard(module, mesh=mesh, mp_policy=precision)
    policy.allocate()
    policy.plan_memory(cfg.activation_gb, dtype)
    fill(tensors(policy).items(), read)
    return policy


def adamw(policy: Policy, cfg: Settings) -> Optimizer:
    """update() sets its learning rate. Any other optimizer may take its place, and is saved as well."""
    matrices: Json = {"params": [p for p in policy.parameters() if p.dim() > 1], "weight_decay": cfg.weight_decay}
    others = {"params": [p for p in policy.parameters() if p.dim() <= 1]}
    return torch.optim.AdamW([matrices, others], weight_decay=0.0, fused=True)


def backward(policy: Policy, terms: list[Term], budget: int) -> dict[str, float]:
    """Adds the gradient of the sum of the terms. How they are split over ranks and micro-batches cannot change it."""
    sums = {name: torch.zeros((), device=DEVICE) for name in ("sft", "rl", "clipped")}
    for indices in policy.accumulating(micro_batches([term.sequences for term in terms], budget, policy.traits.fast)):
        mine = [terms[i] for i in indices] or [Term("sft", [FILLER], lambda logp: 0 * logp.sum())]
        logps = iter(score(policy, [sequence for term in mine for sequence in term.sequences]))
        losses = []
        for term in mine:
            own = [next(logps) for _ in term.sequences]
            losses.append(term.loss(*own))
            sums[term.kind] += losses[-1].detach()
            if term.clipped:
                sums["clipped"] += term.clipped(own[0].detach())
        (torch.stack(losses).sum() * WORLD).backward()  # FSDP averages over ranks, and we want the sum
    totals = torch.stack(list(sums.values()))
    dist.all_reduce(totals)
    sft, rl, clipped = totals.tolist()
    rl_tokens = sum(len(s.completion) for term in terms if term.kind == "rl" for s in term.sequences)
    return {"loss": sft + rl, "sft_loss": sft, "rl_loss": rl, "clipped": clipped / max(1, rl_tokens)}


def update(policy: Policy, optimizer: Optimizer, terms: list[Term], state: State, cfg: Settings) -> dict[str, float]:
    """One optimizer step."""
    metrics = backward(policy, terms, cfg.token_budget)
    metrics["grad_norm"] = whole(clip_grad_norm_(policy.parameters(), cfg.grad_clip, foreach=True)).item()
    if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
        sys.exit(f"Step {state.step + 1}'s loss or gradient is not finite. Try a lower --lr, with another --out.")
    if state.step == state.optimizer_from:
        optimizer.state.clear()
    used = (state.prompts - len(state.unfinished + state.queue) - cfg.batch_size) / (
        state.planned_epochs * state.epoch_size
    )
    done = max(used, state.step / (state.planned_steps or math.inf))
    metrics["lr"] = state.lr * rate_factor(state.step - state.optimizer_from, cfg.warmup_steps, cfg.lr_decay, done)
    for parameters in optimizer.param_groups:
        parameters["lr"] = metrics["lr"]
    optimizer.step()
    optimizer.zero_grad()
    state.step += 1
    state.demonstrations += sum(term.kind == "sft" for term in terms)
    return metrics


# ---- A round of sampling ---------------------------------------------------------------------------------


def sample_round(
    policy: Policy, sampler: Sampler, rows: data.TrainingSet, state: State, cfg: Settings, log: Log
) -> list[Group]:
    """Each rank samples and grades its share of the next rows. Every rank returns all the groups that are whole."""
    chat, reward = sampler.model.chat, REWARDS[cfg.reward]
    new = rows.round(state.prompts, cfg.rollout_batch) if state.prompts < cfg.epochs * len(rows) else []
    groups = [
        Group(row.id, position, state.step, chat.prompt_ids(row.problem, row.history), chat.demo_ids(row.solution))
        for position, row in enumerate(new, state.prompts)
    ]
    state.prompts += len(new)
    state.closed_at = []
    if new and not state.G:
        return groups

    groups = state.unfinished + groups
    problems = [
        Problem(g.prompt, rows[g.position], str(g.position), (*map(Rollout, g.responses, g.logps),)) for g in groups
    ]
    graded = sampler.round(policy, problems, state.G, cfg.temperature, cfg.slice, log)
    with log.timing(
        "check"
    ):  # the sequence ratio's clip is narrower than this gap, so it takes the trainer's log-probs
        gap = engine_gap(policy, problems, graded, cfg.temperature, cfg.token_budget, replaces=cfg.ratio == "sequence")
        log.latest["logprob_gap"] = sampler.checked_gap(gap)
    ready, state.unfinished = [], []
    for group, problem, (rollouts, core, rewards) in zip(groups, problems, graded, strict=True):
        group.responses, group.logps = [each.tokens for each in rollouts], [each.logps for each in rollouts]
        group.core, group.rewards, row = core, rewards, problem.row
        if not group.core:
            state.unfinished.append(group)
            continue
        group.M, group.D = mastery(group.core, cfg), dispersion(group.rewards)  # Eq. 1
        group.demo_reward = exact(reward.core_high + reward.auxiliary(row.solution, row.type)) if row.solution else None
        ready.append(group)
        if len(ready) <= 2:
            log.example(vars(group), row.problem, row.answer, list(map(chat.decode, group.responses)))
    return ready


# ---- The loop --------------------------------------------------------------------------------------------


def train(cfg: Cfg, method: Method[Cfg] = sls, needs_demos: bool = False, free: set[str] = FREE) -> Json:
    """Sample a round, grade it, let the method weigh it, update. Returns each benchmark's final scores."""
    cfg = completed(cfg, ALPHA_RULES)
    start_ranks()
    out = Path(cfg.out)
    with claim_run(out), start_checker(cfg.reward) as checker, ExitStack() as held:
        source = source_hash(__file__, inspect.getfile(method), cfg.reward)
        config, benchmarks = from_rank_0(lambda: set_up(cfg, free, source, checker, needs_demos))
        model, cfg = rollout.open_model(model_folder(out), cfg.reward, cfg)
        rows = data.TrainingSet(row_files(out, len(cfg.data)), cfg.mix, cfg.seed)
        checkpoint = Checkpoint(out / "checkpoint")
        start = partial(model_reader, start_model(vars(cfg)), model.config, cfg.seed)
        policy = shard(model, checkpoint.weights(start), cfg)
        reference = shard(model, start(), cfg).requires_grad_(False) if cfg.kl and not cfg.lora_rank else policy
        optimizer = adamw(policy, cfg)
        weights = partial(full_weights, policy, model.config.dtype)
        sampler = Sampler(model, checker, cfg, cfg.reward, chain(rows, *(bench.rows for bench in benchmarks)))
        saves = Saves(checkpoint, model, policy, optimizer, config)
        log = held.enter_context(closing(Log(out, config, checkpoint.saved)))
        state = State(len(rows), **config["first_launch"], G=cfg.group_size, lr=cfg.lr)
        vars(state).update(checkpoint.state(len(rows), Group))
        total = cfg.epochs * len(rows)
        watching = bool(benchmarks and cfg.eval_every)

        def all_sampled() -> bool:
            return state.prompts >= total and not state.unfinished

        def evaluate() -> Json:
            with log.timing("eval"):
                return evaluation.quick(sampler, weights(), benchmarks, cfg.eval_problems)

        if watching and not state.step:
            log.baseline(evaluate())
        log.start(vars(state), total)
        steps: Steps | None = method([], state, cfg, all_sampled())  # a resumed run's queue comes first
        while state.step < (cfg.steps or math.inf) and (steps or not all_sampled()):
            if state.prompts and saves.are_due(state.step):
                saves.save(vars(state), log)
            if steps is None:
                groups = sample_round(policy, sampler, rows, state, cfg, log)
                if cfg.kl and any(group.core for group in groups):
                    log.latest["kl"] = add_reference(
                        reference, list(map(vars, groups)), cfg.temperature, cfg.token_budget
                    )
                steps = method(groups, state, cfg, all_sampled())
            step = next(steps, None)
            log.filtered(list(map(vars, state.filtered)))
            state.filtered.clear()
            if step is None:  # the round is used up
                steps = None
                continue
            batch, terms = step
            with log.timing("train"):
                metrics = update(policy, optimizer, terms, state, cfg)
            if watching and state.step % cfg.eval_every == 0:
                metrics |= evaluate()
            trained = {(term.kind, tuple(term.sequences[0].prompt)) for term in terms}
            log.step(vars(state), list(map(vars, batch)), trained, metrics)
            saves.keep(state.step, metrics, log)

        if state.closed_at != [state.step, state.prompts] or not saves.model_is_intact():  # or it had finished before
            if watching and state.step % cfg.eval_every:
                log.amend(metrics := evaluate())
                saves.keep(state.step, metrics, log)
            state.closed_at = [state.step, state.prompts]
            saves.save(vars(state), log)
        log.close()
        version = f"{config['run_id']} step {state.step}"
        scores = evaluation.evaluate(sampler, weights(), version, benchmarks, out / "benchmarks")
        barrier()  # no rank leaves while another still needs it
    log.sum_up(state.step, data_is_left=not all_sampled() or bool(state.queue))
    return scores


# ---- Start-up --------------------------------------------------------------------------------------------


def set_up(
    cfg: Settings, free: set[str], source: str, checker: Checker, needs_demos: bool
) -> tuple[Json, list[Benchmark]]:
    """Copies all that the run needs into its folder, or checks the flags against what is there. Prints a summary."""
    folder = RunFolder(Path(cfg.out))
    inputs = Inputs(folder.path, folder.old)
    model, cfg = rollout.open_model(inputs.model(cfg.model), cfg.reward, cfg)
    folder.compare(vars(cfg), free, source)
    announce(model, vars(cfg))
    benchmarks = evaluation.load_benchmarks(cfg.bench, cfg, model.chat, cfg.reward, inputs)
    recipe = data.Recipe(cfg.reward, cfg.context, cfg.max_new_tokens, cfg.paper_filters)
    prepared = inputs.prepared(cfg.data, model.chat, lambda name: data.cached(name, cfg, recipe, model.chat, checker))
    held_out = [] if folder.old else questions(benchmarks)  # a run that has begun keeps its rows
    for name, path, limit in zip(cfg.data, prepared, cfg.rows or repeat(None), strict=False):
        inputs.keep_rows(name, path, *data.draw(path, limit, held_out))
    rows = data.TrainingSet(row_files(folder.path, len(cfg.data)), cfg.mix, cfg.seed)
    benchmarks = count_trained_on(benchmarks, rows)
    inputs.summarise(cfg.data, list(map(len, rows.sources)), [(b.name, len(b.rows), b.trained_on) for b in benchmarks])
    if needs_demos and not any(row.solution for row in rows):
        sys.exit("No row has a usable demonstration. See --solution_column, or train by RL alone: sls.py --alpha 1.")
    start = inputs.finish(model, vars(cfg), folder.was_saved)
    return folder.begin(vars(cfg) | {"source_hash": source, "model_hash": start}), benchmarks


def configure(flags: Json, kind: type[Settings] = Settings) -> Settings:
    """The flags over their preset, checked."""
    if "preset" not in flags and not CUDA and not flags.keys() & {"model", "data"}:
        require_usable_gpus()
        say("No GPU, --model or --data: running the demo preset.")
        flags = flags | {"preset": "demo"}
    preset = PRESETS[flags.get("preset", "paper")]
    if "data" in flags:  # the user's own data brings no benchmark with it
        preset = {key: value for key, value in preset.items() if key not in ("rows", "paper_filters", "bench")}
    return completed(kind(**preset | flags), ALPHA_RULES)


def main(argv: list[str] | None = None) -> None:
    cfg = configure(parse_flags(Settings, __doc__, argv))
    train(cfg, sls, needs_demos=cfg.alpha != "1.0")


if __name__ == "__main__":
    run_command(main)
