"""A round of sampling: each rank's engine gets the trainer's weights, samples its share, and has it graded.

The engine is vLLM, inside the trainer's process. Without vLLM it is support/torch_engine.py.
"""

import importlib.util
import logging
import math
import os
import random
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

import data
from rewards import REWARDS
from support.chat import Chat
from support.console import RANK, WORLD, require
from support.engine import Request, Rollout, Weights, cache_bytes_per_token
from support.files import cache_folder, digest, locked
from support.layouts import Columns
from support.log import Log
from support.model import Model, describe, save_description
from support.ranks import CUDA, gather_lists
from support.rows import Row
from support.torch_engine import TorchEngine
from support.workers import Checker

VLLM = "vllm==0.36.*"

# ---- How a model is run ----------------------------------------------------------------------------------


@dataclass(kw_only=True)
class Shared(Columns):
    """The flags that sls.py and eval.py share. Each gives the first five their defaults, where its reader sees them."""

    max_new_tokens: int
    context: int
    rope_theta: float
    seed: int
    engine_memory: float
    engine: Literal["auto", "vllm", "torch"] = "auto"  # auto: vLLM on a GPU where it is installed
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"  # for compute; auto: bfloat16 on a GPU


Flags = TypeVar("Flags", bound=Shared)


def open_model(name: str, reward: str | None, cfg: Flags) -> tuple[Model, Flags]:
    """The model without its weights, and a copy of the flags in which each 0 and auto has become its value."""
    has_vllm = importlib.util.find_spec("vllm") is not None
    require(
        (not reward or reward in REWARDS, f"--reward {reward} is not one of {', '.join(REWARDS)}."),
        (0 < cfg.engine_memory < 1, "--engine_memory is a share, between 0 and 1."),
        (has_vllm or cfg.engine != "vllm", f"--engine vllm needs `pip install '{VLLM}'`. Or use --engine torch."),
    )
    config, tokenizer, end_ids = describe(name, data.stock_phrases())
    rope_theta, context = config.rope_parameters["rope_theta"], config.max_position_embeddings
    if (config.model_type, rope_theta, context) == ("qwen2", 10_000, 4096):  # Qwen2.5-Math, under any name
        rope_theta, context = 40_000, 16_384  # Appendix A

    cfg = replace(cfg, rope_theta=float(cfg.rope_theta or rope_theta), context=cfg.context or context)
    cfg.max_new_tokens = cfg.max_new_tokens or min(8192, cfg.context // 2)
    if cfg.max_new_tokens >= cfg.context:
        sys.exit(f"--max_new_tokens {cfg.max_new_tokens} leaves no room for a prompt in a context of {cfg.context}.")
    if cfg.engine == "auto":
        cfg.engine = "vllm" if CUDA and has_vllm else "torch"
    if cfg.engine == "vllm" and not (found := version("vllm")).startswith("0.36."):
        sys.exit(f"vLLM {found} has not been tested. Run `pip install '{VLLM}'`, or use --engine torch.")
    if cfg.dtype == "auto":
        cfg.dtype = "bfloat16" if CUDA else "float32"

    config.sls_reward = reward or getattr(config, "sls_reward", "base")  # so that eval.py finds the system prompt
    chat = Chat(tokenizer, REWARDS[config.sls_reward].system_prompt, end_ids)
    config.rope_parameters["rope_theta"] = cfg.rope_theta
    config.max_position_embeddings = cfg.context
    config.dtype = getattr(torch, cfg.dtype)
    config.eos_token_id = chat.stop_ids
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    return Model(config, chat), cfg


# ---- The engine ------------------------------------------------------------------------------------------


class Engine(Protocol):
    """It takes turns with the trainer on each device: sync, generate, sleep."""

    def sync(self, weights: Weights) -> None:
        """Wakes up with these weights, and forgets all that it computed with the last."""

    def weight(self, name: str) -> Tensor:
        """Its own copy of one of them."""

    def generate(self, requests: list[Request], n: int, temperature: float) -> Iterator[tuple[int, list[Rollout]]]:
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

    def generate(self, requests: list[Request], n: int, temperature: float) -> Iterator[tuple[int, list[Rollout]]]:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        engine = self.llm.llm_engine
        for i, request in enumerate(requests):
            params = SamplingParams(
                n=n if temperature else 1,  # vLLM refuses several greedy samples, which would be the same
                temperature=temperature,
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
    answer: str
    seed: str  # with --seed, it decides the rollouts


class Response(NamedTuple):
    rollout: Rollout
    text: str
    verdict: Future[bool | None]  # the checker works on it while sampling goes on


class Graded(NamedTuple):
    problem: int
    rollout: Rollout
    text: str
    verdict: bool | None  # None if the check was killed


class Sampler:
    """An engine, started on first use, with the tokenizer and the checker. Training and evaluation share it."""

    def __init__(self, model: Model, checker: Checker, cfg: Shared, rows: Iterable[Row] = ()) -> None:
        """`rows` are all that it will be asked. Without them, it makes room for the whole context."""
        self.model = model
        self.checker = checker
        self.cfg = cfg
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

    def check_gap(self, gap: float) -> None:
        if not math.isfinite(gap):
            sys.exit(
                "The model's log-probs are not finite: the run has diverged. Try a lower --lr, with another --out."
            )
        self.wide_gaps = self.wide_gaps + 1 if gap > MAX_GAP else 0
        if gap > GROSS_GAP or self.wide_gaps == GAP_ROUNDS:
            sys.exit(
                f"The engine's log-probs are {gap:.2f} from the trainer's: the two are not running the same model."
            )

    def request(self, problem: Problem) -> Request:
        seed = random.Random(f"{self.cfg.seed} {problem.seed}").getrandbits(62)
        return Request(problem.prompt, seed, min(self.cfg.max_new_tokens, self.cfg.context - len(problem.prompt)))

    def sample(self, problems: list[Problem], n: int, temperature: float) -> Iterator[tuple[int, list[Response]]]:
        """Yields (a problem's index, its n responses) for this rank's share of the problems."""
        mine = range(RANK, len(problems), WORLD)
        for place, rollouts in self.engine.generate([self.request(problems[i]) for i in mine], n, temperature):
            responses = []
            for rollout in rollouts:
                text = self.model.chat.decode(rollout.tokens)
                responses.append(Response(rollout, text, self.checker.check(text, problems[mine[place]].answer)))
            yield mine[place], responses

    def round(self, weights: Weights, problems: list[Problem], n: int, temperature: float, log: Log) -> list[Graded]:
        """Syncs, samples and grades. Every rank returns every rank's rollouts."""
        with log.timing("sync"):
            self.sync(weights)
        with log.timing("sample"):
            mine = [(i, each) for i, responses in self.sample(problems, n, temperature) for each in responses]
            self.engine.sleep()
        with log.timing("grade"):  # what is left of it: the checker worked while the engine sampled
            graded = [Graded(i, each.rollout, each.text, each.verdict.result()) for i, each in mine]
        with log.timing("wait"):
            return gather_lists(graded)
