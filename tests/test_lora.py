"""--lora_rank. PEFT is the independent reference. test_launches.py reruns the tests named any_ranks on two."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import assert_engine_follows_the_trainer, assert_same_run, load, read_lines, shake, stale_groups, train
from peft import PeftModel
from safetensors.torch import load_file
from test_gradient import CORES
from test_models import TOKENS

import sls
from experiments import baselines
from experiments.bench import reference
from support import lora
from support.kl import add_reference
from support.ranks import barrier, gather, whole


def logps(model):
    with torch.no_grad():
        return reference.padded_logps(model, TOKENS)[0][0]


def stored(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("name", ["qwen2-tied", "wide", "gpt2", "qwen3-moe", "gemma3-vision", "qwen3.5-vision"])
def test_the_gradient_is_pefts_and_the_engine_follows_on_any_ranks(models, name, tmp_path):
    policy, cfg, sampler, stock = load(models(name), lora_rank=32, activation_gb=0.0005)
    groups = stale_groups(stock, CORES[:3])
    at_start = reference.padded_logps(stock, [(groups[0].prompt, groups[0].responses[0])])[0][0].tolist()
    shake(policy, 0.02)
    add_reference(policy, list(map(vars, groups)), 1.0, 300)
    assert groups[0].reference[0] == pytest.approx(at_start, abs=1e-4)

    folder = gather(tmp_path)[0] / "adapter"
    lora.save_adapter(folder, policy, 32, "")
    barrier()
    adapted = PeftModel.from_pretrained(stock, folder, is_trainable=True).eval()
    reference.sls_loss(adapted, groups).backward()
    sls.backward(policy, next(sls.sls(groups, sls.State(1), cfg, last=True))[1], 300)
    trained = {key: p for key, p in policy.named_parameters() if p.requires_grad}
    assert len(trained) == sum(p.requires_grad for p in adapted.parameters()) >= 16
    for key, p in trained.items():
        theirs = adapted.get_parameter(f"base_model.model.{key.replace('adapter.', 'lora_')}.default.weight").grad
        assert "vis" not in key and (whole(p.grad) - theirs).norm() < 1e-3 * theirs.norm()
    assert_engine_follows_the_trainer(policy, sampler, 1.0)


def test_in_bf16_only_the_adapters_are_fp32_and_have_optimizer_state_on_any_ranks(models):
    policy, cfg, _, stock = load(models("llama-untied"), lora_rank=4, dtype="bfloat16")
    optimizer, state = sls.adamw(policy, cfg), sls.State(1, lr=1e-3)
    sls.update(policy, optimizer, next(sls.sls(stale_groups(stock, CORES), state, cfg, True))[1], state, cfg)
    for name, p in policy.named_parameters():
        assert (p.dtype, p in optimizer.state) == (
            (torch.float32, True) if "adapter" in name else (torch.bfloat16, False)
        )


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_resumes_bit_for_bit_and_its_model_is_its_adapter_merged(models, coin, tmp_path, dtype):
    start = shutil.copytree(models("qwen2-tied"), tmp_path / "start")
    flags = coin | dict(model=start, lora_rank=4, dtype=dtype, kl=0.1, max_new_tokens=4, rope_theta=500.0, lr=3e-3)
    whole_run, run = train(tmp_path / "whole", flags, steps=4), train(tmp_path / "run", flags, steps=2)
    frozen = (run / "inputs" / "model" / "model.safetensors").stat().st_mtime_ns
    shutil.rmtree(start)
    assert_same_run(train(run, flags, steps=4), whole_run)
    assert (run / "inputs" / "model" / "model.safetensors").stat().st_mtime_ns == frozen
    assert all("adapter" in name for path in run.glob("checkpoint/step-*/[we]*") for name in load_file(path))
    metrics = read_lines(run / "metrics.jsonl")
    assert max(line["logprob_gap"] for line in metrics) < (1e-5 if dtype == "float32" else 0.02)
    assert metrics[-1]["kl"] > 10 * metrics[0]["kl"]

    base = stored(json.loads((run / "adapter" / "adapter_config.json").read_text())["base_model_name_or_path"])
    before = logps(base)
    adapted = logps(PeftModel.from_pretrained(base, run / "adapter"))
    assert (adapted - before).abs().mean() > 0.1
    assert (logps(stored(run / "model")) - adapted).abs().mean() < (1e-5 if dtype == "float32" else 0.02)

    kept = (run / "adapter" / "adapter_model.safetensors").read_bytes()
    shutil.rmtree(run / "adapter")
    assert (train(run, flags, steps=4) / "adapter" / "adapter_model.safetensors").read_bytes() == kept


def test_an_update_far_below_a_step_of_bf16_survives_the_merge_on_average():
    weight = torch.randn(500, 500, generator=torch.Generator().manual_seed(0)).clamp(-1.9, 1.9).bfloat16()
    assert torch.equal(lora.rounded_fairly(weight.float()), weight)
    merged = lora.rounded_fairly(weight.float() + 1e-4)
    assert (merged.float() - weight.float()).mean() == pytest.approx(1e-4, rel=0.05)
    assert (merged.float() - weight.float()).abs().max() <= 2**-7
    assert ((weight.float() + 1e-4).bfloat16() == weight).float().mean() > 0.95  # the nearest value loses it


def test_the_default_learning_rate_is_ten_times_the_full_one_and_a_given_one_stays(coin, tmp_path):
    assert sls.configure({"model": "m", "lora_rank": 8}).lr == 5e-5
    assert sls.configure({"model": "m", "lora_rank": 8, "lr": 5e-6}).lr == sls.configure({"model": "m"}).lr == 5e-6
    flags = {name: value for name, value in coin.items() if name != "lr"} | dict(lora_rank=2, steps=1)
    for main, lr in ((sls.main, 5e-5), (baselines.main, 1e-5)):
        assert read_lines(train(tmp_path / str(lr), flags, main) / "metrics.jsonl")[0]["lr"] == pytest.approx(lr)
