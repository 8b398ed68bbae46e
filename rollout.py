"""A round of sampling: each rank's engine gets the trainer's weights, samples its share, and has it graded.

The engine is vLLM, inside the trainer's process. Without vLLM it is support/torch_engine.py.
"""

import logging
import math
import os
import random
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

import data
from rewards import REWARDS
from support.chat import Chat
from support.console import RANK, WORLD
from support.engine import Request, Rollout, Sampled, Weights, cache_bytes_per_token
from support.files import cache_folder, digest, locked
from support.flags import Flags, Shared, resolved
from support.log import Log
from support.model import Model, configured, describe, save_description
from support.ranks import CUDA, gather_lists
from support.rows import Row
from support.torch_engine import TorchEngine
from support.workers import Checker


def open_model(name: str, reward: str, cfg: Flags) -> tuple[Model, Flags]:
    """The model without its weights, and a copy of the flags with their blanks filled in."""
    config, tokenizer, end_ids = describe(name, data.stock_phrases())
    rope_theta, context = config.rope_parameters["rope_theta"], config.max_position_embeddings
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

    def sync(self, weights: Weights) -> None:
        """Wakes up with these weights, and forgets all that it computed with the last."""

    def weight(self, name: str) -> Tensor:
        """Its own copy of one of them."""

    def generate(self, requests: list[Request], n: int, temperature: float, top_p: float = 1.0) -> Sampled:
        """Yields (a request's index, its n rollouts) as each request finishes."""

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
        if not CUDA:
            cache_bytes = 2**28 + 8 * longest * cache_bytes_per_token(config)
            options |= dict(enforce_eager=True, kv_cache_memory_bytes=cache_bytes)
        if config.tie_word_embeddings:  # a tied head is loaded as the embeddings, and vLLM warns that it was not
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
        self.chat = model.chat
        self.can_sleep = CUDA
        self.asleep = False

    def sync(self, weights: Weights) -> None:
        if self.asleep:
            self.llm.wake_up(["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if self.asleep:
            torch.cuda.empty_cache()  # of the gathered weights
            self.llm.wake_up(["kv_cache"])
        self.asleep = False
        if not self.llm.reset_prefix_cache():  # its keys and values came from the old weights
            raise RuntimeError("vLLM did not reset its prefix cache")

    def weight(self, name: str) -> Tensor:
        return self.llm.apply_model(lambda model: model.get_parameter(name).detach())[0]

    def sleep(self) -> None:
        if self.can_sleep:
            self.llm.sleep(level=2)  # discards the weights and the cache
            self.asleep = True

    def generate(self, requests: list[Request], n: int, temperature: float, top_p: float = 1.0) -> Sampled:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self.llm.llm_engine
        for i, request in enumerate(requests):
            params = SamplingParams(
                n=n if temperature else 1,  # vLLM refuses several greedy samples, which would be the same
                temperature=temperature,
                top_p=top_p,
                seed=request.seed,
                max_tokens=request.max_new_tokens,
                stop_token_ids=self.chat.stop_ids,
                stop=self.chat.stop_texts,
                logprobs=0,  # of the sampled token alone
                detokenize=bool(self.chat.stop_texts),
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            engine.add_request(str(i), {"type": "token", "prompt_token_ids": request.prompt}, params)
        while engine.has_unfinished_requests():
            for result in engine.step():
                rollouts = [
                    Rollout(list(o.token_ids), [at[t].logprob for t, at in zip(o.token_ids, o.logprobs, strict=True)])
                    for o in result.outputs
                ]
                yield int(result.request_id), rollouts * (n // len(rollouts))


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


class Response(NamedTuple):
    rollout: Rollout
    text: str
    r: Future[float | None]  # the checker works on it while sampling goes on


class Graded(NamedTuple):
    problem: int
    rollout: Rollout
    r: float  # Eq. 6
    R: float  # Eq. 11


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
            return VllmEngine(self.model, self.cfg.engine_memory, longest)
        return TorchEngine(self.model, self.cfg.engine_memory)

    def sync(self, weights: Weights) -> None:
        """Wakes the engine with these weights, and proves on one tensor that they arrived."""
        if CUDA:
            torch.cuda.empty_cache()  # vLLM allocates outside PyTorch's pool
        # Every step changes this matrix, and vLLM keeps its name and layout.
        probe = f"model.layers.{self.model.config.num_hidden_layers - 1}.mlp.down_proj.weight"
        sent = []

        def watched() -> Weights:
            for name, tensor in weights:
                if name == probe:
                    sent.append(tensor.clone())
                yield name, tensor

        self.engine.sync(watched())
        if not sent or not torch.equal(self.engine.weight(probe), sent[0]):
            sys.exit(f"The weight sync failed: the {self.cfg.engine} engine's {probe} is not the trainer's.")

    def checked_gap(self, gap: float) -> float:
        if not math.isfinite(gap):
            sys.exit(
                "The model's log-probs are not finite: the run has diverged. Try a lower --lr, with another --out."
            )
        self.wide_gaps = self.wide_gaps + 1 if gap > MAX_GAP else 0
        if gap > GROSS_GAP or self.wide_gaps == GAP_ROUNDS:
            sys.exit(
                f"The engine's log-probs are {gap:.2f} from the trainer's: the two are not running the same model."
            )
        return gap

    def request(self, problem: Problem) -> Request:
        seed = random.Random(f"{self.cfg.seed} {problem.seed}").getrandbits(62)
        return Request(problem.prompt, seed, min(self.cfg.max_new_tokens, self.cfg.context - len(problem.prompt)))

    def sample(
        self, problems: list[Problem], n: int, temperature: float, top_p: float = 1.0
    ) -> Iterator[tuple[int, list[Response]]]:
        """Yields (a problem's index, its n responses) for this rank's share of the problems."""
        mine = range(RANK, len(problems), WORLD)
        requests = [self.request(problems[i]) for i in mine]
        for place, rollouts in self.engine.generate(requests, n, temperature, top_p):
            responses = []
            for rollout in rollouts:
                text = self.model.chat.decode(rollout.tokens)
                responses.append(Response(rollout, text, self.checker.grade(text, problems[mine[place]].row)))
            yield mine[place], responses

    def round(self, weights: Weights, problems: list[Problem], n: int, temperature: float, log: Log) -> list[Graded]:
        """Syncs, samples and grades. Every rank returns every rank's rollouts."""
        with log.timing("sync"):
            self.sync(weights)
        with log.timing("sample"):
            mine = [(i, each) for i, responses in self.sample(problems, n, temperature) for each in responses]
            self.engine.sleep()
        with log.timing("grade"):  # what is left of it: the checker worked while the engine sampled
            checked = [(i, each.rollout, each.text, each.r.result()) for i, each in mine]
        with log.timing("wait"):
            checked = gather_lists(checked)

        reward = REWARDS[self.reward]
        graded = []
        for i, rollout, text, result in checked:
            r = reward.earned(result)
            R = reward.total(r, text, problems[i].row.type)
            graded.append(Graded(i, rollout, r, R))
            entropy = -fmean(rollout.logps)  # Eq. 19, estimated from the sampled tokens
            earned = dict(reward=R, core_reward=r, auxiliary_reward=R - r, correct=r == reward.core_high)
            log.rollout(**earned, entropy=entropy, **self.model.chat.shape(rollout.tokens, text, reward.reads_boxes))
        log.round(len(problems), killed=sum(result is None for *_, result in checked))
        return graded
