"""A round of sampling: each rank's engine gets the trainer's weights, samples its share, and has it graded.

The engine is vLLM, inside the trainer's process. Without vLLM it is support/torch_engine.py.
Under --slice, a round ends after that many tokens, and the rollouts that are not done go on in the next.
"""

import logging
import math
import os
import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

import data
from rewards import REWARDS
from support.chat import Chat
from support.console import RANK, WORLD, first_line
from support.engine import Request, Rollout, Sampled, Weights
from support.files import cache_folder, digest, locked
from support.flags import Flags, Shared, resolved
from support.log import Log
from support.model import Model, configured, describe, full_weights, save_description
from support.paths import traits
from support.positions import theta_and_context
from support.ranks import CUDA, gather, gather_lists
from support.rows import Row
from support.scoring import Policy, Sequence, rescore
from support.stock import as_stored, build
from support.torch_engine import TorchEngine
from support.workers import Checker


def open_model(name: str, reward: str, cfg: Flags) -> tuple[Model, Flags]:
    """The model without its weights, and a copy of the flags with their blanks filled in."""
    config, tokenizer, end_ids = describe(name, data.stock_phrases())
    rope_theta, context = theta_and_context(config)
    if (config.model_type, rope_theta, context) == ("qwen2", 10_000, 4096):  # Qwen2.5-Math, under any name
        rope_theta, context = 40_000, 16_384  # Appendix A
    cfg = resolved(cfg, rope_theta, context)
    config.sls_reward = Path(reward).name  # a saved model tells eval.py how it was trained
    config.sls_own_verifier = not REWARDS[reward].reads_boxes
    config.sls_system_prompt = REWARDS[reward].system_prompt if cfg.system_prompt is None else cfg.system_prompt
    chat = Chat(tokenizer, config.sls_system_prompt, end_ids)
    return configured(config, chat, cfg.rope_theta, cfg.context, cfg.dtype), cfg


# ---- The engine ------------------------------------------------------------------------------------------


class Engine(Protocol):
    """It takes turns with the trainer on each device: sync, generate, sleep."""

    passes: int  # through the model so far, each for a token of every rollout under way

    def sync(self, weights: Weights) -> None:
        """Wakes up with these weights, and forgets all that it computed with the last."""

    def holds(self, matrix: Tensor) -> bool:
        """Whether this is among its weights, under whatever name."""

    def generate(self, requests: list[Request], n: int, temperature: float, top_p: float = 1.0) -> Sampled:
        """Yields (a request's index, its n rollouts) as each request finishes. One that goes on has just one."""

    def sleep(self) -> None:
        """Gives its memory back."""


class VllmEngine:
    """vLLM inside this process, one engine per rank. All ranks must build it together."""

    ALIVE: list[object] = []  # until the process ends: collecting an engine that sleeps unmaps its memory twice

    def __init__(self, model: Model, memory: float, longest: int) -> None:
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
        os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        from vllm import LLM

        config = model.config
        options: dict[str, object] = dict(gpu_memory_utilization=memory, enable_sleep_mode=CUDA)
        if config.sub_configs:  # it gets no images
            options["language_model_only"] = True
        if not CUDA:
            cache_bytes = 2**28 + 8 * longest * traits(config).cached * config.dtype.itemsize
            options |= dict(enforce_eager=True, kv_cache_memory_bytes=cache_bytes)
        if getattr(
            config, "tie_word_embeddings", False
        ):  # a tied head is loaded as the embeddings, and vLLM warns that it was not
            reloading = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
            reloading.addFilter(lambda record: record.args != ("ParallelLMHead",))
        precision = torch.get_float32_matmul_precision()
        # vLLM reads our config, RoPE included, and sync brings the weights. Its compile cache is keyed by this path.
        folder = cache_folder() / digest([config.to_json_string(), model.chat.fingerprint()])
        with locked(folder.with_suffix(".lock")):
            if not (folder / "config.json").exists():
                save_description(folder, model)
        self.llm = LLM(
            str(folder),
            load_format="dummy",
            distributed_executor_backend="external_launcher",
            dtype=config.dtype,
            max_model_len=longest,  # it wants cache for one such sequence, and a whole context can take 40 GB
            generation_config="vllm",  # not the checkpoint's, which may be greedy
            logprobs_mode="processed_logprobs",  # with the temperature
            enable_extensible_kv_cache=False,  # it would cap the trainer's allocator
            **options,
        )
        self.ALIVE.append(self.llm)
        torch.set_float32_matmul_precision(precision)
        self.module = self.llm.apply_model(lambda module: module)[0]
        self.chat = model.chat
        self.stock = build(config)  # without weights. It knows their names in a checkpoint, which vLLM expects
        self.passes = 0
        self.can_sleep = CUDA
        self.asleep = False

    def sync(self, weights: Weights) -> None:
        if self.asleep:
            self.llm.wake_up(["weights"])
        if not CUDA:  # its CPU kernel for experts puts their weights in its own order only when it is built
            for module in self.module.modules():
                if getattr(getattr(module, "quant_method", None), "moe_kernel", None):
                    module.quant_method.moe_kernel = None
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": as_stored(self.stock, weights)})
        if self.asleep:
            torch.cuda.empty_cache()  # of the gathered weights
            self.llm.wake_up(["kv_cache"])
        self.asleep = False
        if not self.llm.reset_prefix_cache():  # its keys and values came from the old weights
            raise RuntimeError("vLLM did not reset its prefix cache")

    def holds(self, matrix: Tensor) -> bool:
        return any(torch.equal(p, form.to(p.dtype)) for p in self.module.parameters() for form in (matrix, matrix.T))

    def sleep(self) -> None:
        if self.can_sleep:
            self.llm.sleep(level=2)  # discards the weights and the cache
            self.asleep = True

    def generate(self, requests: list[Request], n: int, temperature: float, top_p: float = 1.0) -> Sampled:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self.llm.llm_engine
        for i, request in enumerate(requests):
            params = SamplingParams(
                n=request.rollouts(n)
                if temperature
                else 1,  # vLLM refuses several greedy samples, which would be the same
                temperature=temperature,
                top_p=top_p,
                seed=request.seed + 2**32 * request.drawn,  # a rollout that goes on must not reuse its numbers
                max_tokens=request.max_new_tokens,
                stop_token_ids=self.chat.stop_ids,
                stop=self.chat.stop_texts,
                logprobs=0,  # of the sampled token alone
                detokenize=bool(self.chat.stop_texts),
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            engine.add_request(str(i), {"type": "token", "prompt_token_ids": request.prompt}, params)
        while engine.has_unfinished_requests():
            self.passes += 1
            for result in engine.step():
                rollouts = [
                    Rollout(list(o.token_ids), [at[t].logprob for t, at in zip(o.token_ids, o.logprobs, strict=True)])
                    for o in result.outputs
                ]
                i = int(result.request_id)
                yield i, rollouts * (requests[i].rollouts(n) // len(rollouts))


# ---- Sampling and grading --------------------------------------------------------------------------------


# Nats per token between the engine's log-probs and the trainer's. Rounding in bf16 gives up to 0.05, and one
# reading of a few rollouts is noisy. Stale weights or a stale cache give more than 1.
MAX_GAP = 0.1  # over GAP_ROUNDS rounds in a row
GAP_ROUNDS = 5
GROSS_GAP = 0.5  # even once


class Problem(NamedTuple):
    prompt: list[int]
    row: Row
    seed: str  # with --seed, it decides the rollouts
    begun: tuple[Rollout, ...] = ()  # in earlier rounds


class Response(NamedTuple):
    rollout: Rollout
    text: str
    r: Future[float | None]  # the checker works on it while sampling goes on


class Graded(NamedTuple):
    rollouts: list[Rollout]
    core: list[float]  # r, Eq. 6. Empty until every rollout is done
    rewards: list[float]  # R, Eq. 11


class Sampler:
    """An engine, started on first use, with the tokenizer and the checker. Training and evaluation share it."""

    def __init__(
        self, model: Model, checker: Checker, cfg: Shared, reward: str = "base", rows: Iterable[Row] = ()
    ) -> None:
        """`rows` are all that it will be asked. Without them, it makes room for the whole context."""
        self.model = model
        self.checker = checker
        self.cfg = cfg
        self.reward = reward  # the one that the checker was started for
        self.rows = rows
        self.wide_gaps = 0  # rounds in a row with a gap over MAX_GAP

    @cached_property
    def engine(self) -> Engine:
        if self.cfg.engine == "vllm":
            prompt = self.model.chat.longest_prompt(self.rows) or self.cfg.context
            longest = min(self.cfg.context, prompt + self.cfg.max_new_tokens)
            with self.blaming_vllm():
                return VllmEngine(self.model, self.cfg.engine_memory, longest)
        return TorchEngine(self.model, self.cfg.engine_memory)

    def sync(self, weights: Weights) -> None:
        """Wakes the engine with these weights, and proves on one tensor that they arrived."""
        if CUDA:
            torch.cuda.empty_cache()  # vLLM allocates outside PyTorch's pool
        # Every step changes the last block's projections. An engine may fuse some, but keeps one as it is.
        probes = {f"{name}.weight" for name in traits(self.model.config).projections[-4:]}
        sent = []

        def watched() -> Weights:
            for name, tensor in weights:
                if name in probes:
                    sent.append(tensor.clone())
                yield name, tensor

        with self.blaming_vllm():
            self.engine.sync(watched())
        if probes and not any(map(self.engine.holds, reversed(sent))):
            fault = f"The weight sync failed: the {self.cfg.engine} engine lacks the trainer's {max(probes)}."
            sys.exit(fault + " Use --engine torch." * (self.cfg.engine == "vllm"))

    @contextmanager
    def blaming_vllm(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            has_run = "engine" in vars(self) and self.engine.passes
            if self.cfg.engine != "vllm" or has_run or "memory" in repr(error).lower():  # run_command advises on that
                raise
            kind = self.model.config.model_type
            sys.exit(f"vLLM cannot run this {kind} model. Use --engine torch. ({first_line(error)})")

    def checked_gap(self, gap: float) -> float:
        if not math.isfinite(gap):
            sys.exit(
                "The model's log-probs are not finite: the run has diverged. Try a lower --lr, with another --out."
            )
        self.wide_gaps = self.wide_gaps + 1 if gap > MAX_GAP else 0
        if gap > GROSS_GAP or self.wide_gaps == GAP_ROUNDS:
            fault = f"The engine's log-probs are {gap:.2f} from the trainer's: the two are not running the same model."
            sys.exit(fault + " Use --engine torch." * (self.cfg.engine == "vllm"))
        return gap

    def limit(self, problem: Problem) -> int:
        return min(self.cfg.max_new_tokens, self.cfg.context - len(problem.prompt))

    def is_done(self, problem: Problem, rollout: Rollout) -> bool:
        return self.model.chat.has_ended(rollout.tokens) or len(rollout.tokens) >= self.limit(problem)

    def generate(self, problems: list[Problem], n: int, temperature: float, top_p: float = 1.0, K: int = 0) -> Sampled:
        """Yields (a problem's index, its rollouts) for this rank's share. With K, none gets more new tokens."""
        requests, owners = [], []
        groups = {i: list(problems[i].begun) for i in range(RANK, len(problems), WORLD)}
        for i, rollouts in groups.items():
            problem = problems[i]
            seed = random.Random(f"{self.cfg.seed} {problem.seed}").getrandbits(62)
            for j, rollout in enumerate(rollouts or [Rollout()]):  # one request starts all n
                if not rollouts or not self.is_done(problem, rollout):
                    left = self.limit(problem) - len(rollout.tokens)
                    requests.append(
                        Request(problem.prompt + rollout.tokens, seed + j, min(left, K or left), len(rollout.tokens))
                    )
                    owners.append((i, j))
        awaited = Counter(i for i, _ in owners)
        for place, new in self.engine.generate(requests, n, temperature, top_p):
            i, j = owners[place]
            groups[i][j : j + 1] = [groups[i][j].then(new[0], self.model.chat)] if problems[i].begun else new
            awaited[i] -= 1
            if not awaited[i]:
                yield i, groups.pop(i)

    def responses(self, problem: Problem, rollouts: list[Rollout]) -> list[Response]:
        texts = [self.model.chat.decode(rollout.tokens) for rollout in rollouts]
        return [
            Response(each, text, self.checker.grade(text, problem.row))
            for each, text in zip(rollouts, texts, strict=True)
        ]

    def sample(
        self, problems: list[Problem], n: int, temperature: float, top_p: float = 1.0
    ) -> Iterator[tuple[int, list[Response]]]:
        """Yields (a problem's index, its n whole responses) for this rank's share of the problems."""
        return ((i, self.responses(problems[i], each)) for i, each in self.generate(problems, n, temperature, top_p))

    def round(
        self, policy: Policy, problems: list[Problem], n: int, temperature: float, K: int, log: Log
    ) -> list[Graded]:
        """Syncs, samples, and grades the groups that are whole. Every rank returns every problem's."""
        with log.timing("sync"):
            self.sync(full_weights(policy, self.model.config.dtype))
        with log.timing("sample"):
            mine, passes = [], self.engine.passes
            for i, rollouts in self.generate(problems, n, temperature, K=K):
                is_whole = all(self.is_done(problems[i], rollout) for rollout in rollouts)
                mine.append((i, rollouts, self.responses(problems[i], rollouts) if is_whole else []))
            self.engine.sleep()
        with log.timing("grade"):  # what is left of it: the checker worked while the engine sampled
            checked = [(i, rollouts, [(x.text, x.r.result()) for x in whole]) for i, rollouts, whole in mine]
        with log.timing("wait"):
            checked = sorted(gather_lists(checked), key=itemgetter(0))
            passes = max(gather(self.engine.passes - passes))

        reward, chat = REWARDS[self.reward], self.model.chat
        graded = []
        for i, rollouts, results in checked:
            graded.append(group := Graded(rollouts, [], []))
            for rollout, (text, result) in zip(rollouts, results, strict=False):
                group.core.append(r := reward.earned(result))
                group.rewards.append(R := reward.total(r, text, problems[i].row.type))
                entropy = -fmean(rollout.logps)  # Eq. 19, estimated from the sampled tokens
                earned = dict(reward=R, core_reward=r, auxiliary_reward=R - r, correct=r == reward.core_high)
                log.rollout(
                    result is None, **earned, entropy=entropy, **chat.shape(rollout.tokens, text, reward.reads_boxes)
                )
        lengths = [len(rollout.tokens) for group in graded for rollout in group.rollouts]
        tokens = sum(lengths) - sum(len(rollout.tokens) for problem in problems for rollout in problem.begun)
        log.round(prompts=sum(bool(group.core) for group in graded), tokens_generated=tokens, decode_passes=passes)
        if not K and (K := helpful_slice(lengths)):
            log.advise(
                f"Most of a round's decode passes went on a few long rollouts. A run with --slice {K} would save them."
            )
        return graded


def helpful_slice(lengths: list[int]) -> int:
    """0 unless a long round spent half of its passes on a fifth of its rollouts. A lower K would prefill too much."""
    longest, usual = max(lengths), sorted(lengths)[len(lengths) * 4 // 5]
    K = 2 ** math.ceil(math.log2(max(usual, longest / 4)))
    return K if longest >= max(512, 2 * K) else 0


def engine_gap(
    policy: Policy, problems: list[Problem], graded: list[Graded], temperature: float, budget: int, replaces: bool
) -> float:
    """The mean gap between the engine's log-probs and the trainer's, on the new tokens of a rollout from each rank.

    With `replaces`, the trainer's take the place of the engine's, wherever they may become Eq. 14's denominator.
    """
    chosen = []  # (a prompt, a rollout, how many of its tokens are from earlier rounds)
    for i, (problem, (rollouts, _, rewards)) in enumerate(zip(problems, graded, strict=True)):
        stale = [len(rollout.tokens) for rollout in problem.begun] or [0] * len(rollouts)
        fresh = [
            (problem.prompt, each, old) for each, old in zip(rollouts, stale, strict=True) if len(each.tokens) > old
        ]
        if replaces and len(set(rewards)) != 1:  # equal rewards give no advantage
            chosen += fresh
        elif i >= len(problems) - WORLD:
            chosen.append(max(fresh, key=lambda each: len(each[1].tokens)))
    sequences = [Sequence(prompt + each.tokens[:old], each.tokens[old:], temperature) for prompt, each, old in chosen]
    gaps: list[float] = []
    for (_, rollout, old), logps in zip(chosen, rescore(policy, sequences, budget), strict=True):
        gaps += (abs(ours - theirs) for ours, theirs in zip(logps, rollout.logps[old:], strict=True))
        if replaces:
            rollout.logps[old:] = logps
    return fmean(gaps)
