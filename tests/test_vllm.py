"""The real vLLM: `make test-vllm`. One engine lives per process, so each check is a launch of this file."""

import os
import sys

import pytest
from helpers import (
    ROOT,
    assert_engine_follows_the_trainer,
    assert_greedy_matches_generate,
    assert_top_p_is_followed,
    launch,
    load,
    read_lines,
)
from test_templates import save_model_with_no_template

from experiments.paper.jobs import as_arguments
from support.engine import Request
from support.rows import Row

pytestmark = pytest.mark.vllm
OTHERS = ["llama-tied", "mistral-window", "gemma3", "smollm3", "olmo2", "qwen3-moe", "gpt2"]


@pytest.fixture(autouse=True)
def devices(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")  # conftest hides the GPUs from the other tests
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    has_gpu = launch("-c", "import torch; print(torch.cuda.device_count())").stdout.strip()
    if has_gpu == "0":
        monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    return 1 if has_gpu == "1" else 2


@pytest.mark.parametrize(
    ("name", "several"), [("qwen2-tied", True), ("qwen3-untied", False), *((name, False) for name in OTHERS)]
)
def test_vllm_follows_the_trainer_through_sleeps_and_syncs(models, devices, name, several):
    assert "agreed" in launch(__file__, models(name), ranks=devices if several else 1).stdout


@pytest.mark.parametrize("more", [{}, dict(lora_rank=4, slice=3)])
def test_training_and_evaluating_with_vllm(coin, devices, tmp_path, more):
    flags = coin | more | dict(engine="vllm", bench=coin["data"], eval_every=2, out=tmp_path / "run", dtype="float32")
    launch("sls.py", *as_arguments(flags), ranks=devices)
    metrics = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert all(line["logprob_gap"] < 1e-3 for line in metrics) and 0 < metrics[-1]["eval_accuracy"] < 1
    assert any(line["rl_share"] for line in metrics) and len(read_lines(tmp_path / "run" / "samples.jsonl")) == 22
    flags = dict(model=tmp_path / "run" / "model", bench=coin["data"], k=4, max_new_tokens=12, out=tmp_path / "eval")
    launch("eval.py", "--engine", "vllm", *as_arguments(flags))
    assert {line["correct"] for line in read_lines(tmp_path / "eval" / "graded.jsonl")} == {True, False}


def test_vllm_stops_where_the_plain_template_starts_a_new_turn(tmp_path):
    check = (
        "import test_templates as t; t.assert_stops_at_a_new_turn(*t.sample(sys.argv[1], engine='vllm', context=512))"
    )
    script = f"import os, sys; {check}; print('stopped', flush=True); os._exit(0)"
    assert (
        "stopped" in launch("-c", script, save_model_with_no_template(tmp_path), path=f"{ROOT}:{ROOT / 'tests'}").stdout
    )


def test_gpu_check_covers_vllm(tmp_path):
    done = launch("-m", "experiments.bench.gpu_check", "--shape", "toy", "--length", 256, "--scratch", tmp_path)
    assert "vllm engine, second sync" in done.stdout


def alarm_is_shown(layer):
    """The CPU build never raises this one by itself, so the test does, through vLLM's own logger."""
    from vllm.model_executor.model_loader.reload.layerwise import logger

    return bool(logger.filter(logger.makeRecord(logger.name, 30, "", 0, "%s: Failed to load weights", (layer,), None)))


if __name__ == "__main__":
    policy, _, sampler, stock = load(sys.argv[1], engine="vllm", dtype="float32", context=512)
    sampler.rows = [Row("", problem, "", "", "") for problem in ("x" * 90, "y" * 100, "z")]
    longest = len(sampler.model.chat.prompt_ids("y" * 100)) + 24
    assert sampler.engine.llm.llm_engine.model_config.max_model_len == longest
    assert alarm_is_shown("ParallelLMHead") != sampler.model.config.tie_word_embeddings and alarm_is_shown("RMSNorm")
    assert_greedy_matches_generate(policy, sampler, stock)
    assert_top_p_is_followed(policy, sampler, stock)
    goes_on = [Request([5, 6, 7], 1, 8, drawn) for drawn in (1, 2, 2)]
    first, second, again = (rollouts for _, rollouts in sorted(sampler.engine.generate(goes_on, 4, 1.0)))
    assert len(first) == 1 and first[0].tokens != second[0].tokens == again[0].tokens  # new random numbers each slice
    if "qwen3" in sys.argv[1]:
        sampler.engine.can_sleep = True  # on a CPU too, where it pauses the scheduler
    assert_engine_follows_the_trainer(policy, sampler, temperature=0.7)
    print("agreed", flush=True)
    os._exit(0)
