"""The peers that experiments.bench times: TRL's GRPOTrainer, the same with SLS added, and batched `generate`."""

import math
import time
from collections import Counter
from functools import partial
from typing import Any

import torch
import transformers
from datasets import Dataset
from math_verify import parse, verify
from trl import GRPOConfig, GRPOTrainer
from trl.generation import vllm_generation

from eval import TEMPERATURE
from rewards import BASE_PROMPT
from sls import Settings
from support.chat import Chat
from support.files import Json
from support.ranks import CUDA, DEVICE
from support.rows import Row
from support.workers import Checker


def conversation(row: Row) -> list[dict[str, str]]:
    return [{"role": "system", "content": BASE_PROMPT}, {"role": "user", "content": row.problem}]


class TimedGRPO(GRPOTrainer):
    """Stock TRL, with a clock around sampling."""

    spent: Counter[str] = Counter()

    def _generate(self, prompts: list[Any]) -> Any:
        start = time.perf_counter()
        output = super()._generate(prompts)
        self.spent["sample"] += time.perf_counter() - start  # type: ignore[assignment]
        return output


class SLSTrainer(TimedGRPO):
    """Eq. 4 and 5 on TRL. It runs every rollout, as the library does, unless `tuned`."""

    tuned = False

    def _calculate_rewards(self, *args: Any) -> torch.Tensor:
        self.rewards = super()._calculate_rewards(*args)
        return self.rewards

    def _generate_and_score_completions(self, inputs: list[Json]) -> Json:
        batch, G = super()._generate_and_score_completions(inputs), self.num_generations
        R = self.rewards.view(-1, G)
        M, D = R.mean(1, keepdim=True), R.std(1, correction=0, keepdim=True)
        alpha = (2 * M.expm1() * D / (math.sqrt(math.ceil(G / 2) * (G // 2)) / G)).clamp(max=1)
        sft_weight = torch.zeros_like(R)
        sft_weight[:, :1] = G * (1 - alpha) * (M < 1)  # a prompt's SFT term rides with its first rollout
        self.inputs = inputs
        advantages = (alpha * (R - M) / D.clamp(min=1e-9)).flatten()
        return batch | {"advantages": advantages, "sft_weight": sft_weight.flatten(), "row": torch.arange(len(inputs))}

    def _compute_loss(self, model: Any, inputs: Json) -> torch.Tensor:
        sequences = self.args.per_device_train_batch_size * self.current_gradient_accumulation_steps
        for i in inputs["sft_weight"].nonzero().flatten().tolist():
            prompt = inputs["prompt_ids"][i][inputs["prompt_mask"][i].bool()]
            demo = torch.tensor(self.inputs[inputs["row"][i]]["demo_ids"], device=prompt.device)
            ids = torch.cat([prompt, demo])[None]
            logps = self._get_per_token_logps_and_entropies(model, ids, torch.ones_like(ids), len(demo))[0]
            (-inputs["sft_weight"][i] * logps.mean() / sequences).backward()  # now, to free its activations
        if self.tuned and not inputs["advantages"].any():
            return torch.zeros((), device=DEVICE, requires_grad=True)
        return super()._compute_loss(model, inputs)


def time_trl(side: str, cfg: Settings, rows: list[Row], micro_batch: int) -> Json:
    """One step on these rows, after a short warm-up that also allocates Adam's state."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model)
    chat, checker = Chat(tokenizer, BASE_PROMPT), Checker()
    spent = TimedGRPO.spent

    def reward(completions: list[Any], answer: list[str], completion_ids: list[Any], **_: Any) -> list[float]:
        spent["tokens"] += sum(map(len, completion_ids))
        verdicts = [checker.check(c[0]["content"], gold) for c, gold in zip(completions, answer, strict=True)]
        return [float(bool(verdict.result())) for verdict in verdicts]

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, model: Any, optimizer: Any, **__: Any) -> None:
            ids = torch.tensor([chat.prompt_ids(rows[0].problem)], device=DEVICE)
            (0 * model(ids).logits.sum()).backward()
            optimizer.step()
            optimizer.zero_grad()

        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if CUDA:
                torch.cuda.synchronize()
            spent["seconds"] += time.perf_counter() - self.start  # type: ignore[assignment]

    settings = GRPOConfig(
        output_dir=cfg.out,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=len(rows) * cfg.group_size // micro_batch,
        gradient_checkpointing=CUDA and cfg.max_new_tokens > 2048,
        num_generations=cfg.group_size,
        max_completion_length=cfg.max_new_tokens,
        generation_kwargs={"stop_token_ids" if cfg.engine == "vllm" else "eos_token_id": chat.stop_ids},
        loss_type="grpo",
        learning_rate=cfg.lr,
        max_steps=1,
        seed=cfg.seed,
        model_init_kwargs={"dtype": torch.float32},
        bf16=CUDA,
        use_cpu=not CUDA,
        use_vllm=cfg.engine == "vllm",
        vllm_max_model_length=max(len(chat.prompt_ids(row.problem)) for row in rows) + cfg.max_new_tokens,
        vllm_importance_sampling_correction=side != "tuned",  # it costs a forward pass, and we have none
        report_to="none",
        save_strategy="no",
    )
    if cfg.engine == "vllm" and not CUDA:  # TRL has no settings for these, which are our engine's
        options = dict(dtype="float32", enforce_eager=True, kv_cache_memory_bytes=2**30)
        vllm_generation.LLM = partial(vllm_generation.LLM, **options)
    records = [{"prompt": conversation(r), "answer": r.answer, "demo_ids": chat.demo_ids(r.solution)} for r in rows]
    trainer = (TimedGRPO if side == "stock" else SLSTrainer)(
        cfg.model, reward, args=settings, train_dataset=Dataset.from_list(records), callbacks=[Clock()]
    )
    trainer.tuned = side == "tuned"
    trainer.train()
    return {**spent, "train": spent["seconds"] - spent["sample"]}


def time_generate(cfg: Settings, rows: list[Row]) -> Json:
    """avg@k as people usually write it: one left-padded batch through `generate`, then math-verify."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(cfg.model, padding_side="left")
    dtype = torch.bfloat16 if CUDA else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(cfg.model, dtype=dtype).to(DEVICE)
    torch.manual_seed(cfg.seed)
    start, k = time.perf_counter(), cfg.group_size
    batch = tokenizer.apply_chat_template(
        list(map(conversation, rows)), add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    ).to(DEVICE)
    sampling = dict(do_sample=True, temperature=TEMPERATURE, top_k=0, top_p=1.0, num_return_sequences=k)
    output = model.generate(**batch, max_new_tokens=cfg.max_new_tokens, **sampling)[:, batch.input_ids.shape[1] :]
    sampled = time.perf_counter() - start
    for i, text in enumerate(tokenizer.batch_decode(output, skip_special_tokens=True)):
        verify(parse(rows[i // k].answer), parse(text))
    ends = output == tokenizer.eos_token_id
    tokens = int((ends.cumsum(1) - ends.int() == 0).sum())
    seconds = time.perf_counter() - start
    return {"seconds": seconds, "sample": sampled, "grade": seconds - sampled, "tokens": tokens}
