"""Families of models and their paths. test_launches.py reruns the tests named any_ranks on two."""

import json

import pytest
import torch
import transformers
from helpers import (
    FAMILIES,
    FAST,
    assert_engine_follows_the_trainer,
    assert_greedy_matches_generate,
    assert_same_run,
    evaluate,
    load,
    read_lines,
    save_random_model,
    stale_groups,
    train,
)
from safetensors.torch import load_file, save_file
from test_gradient import CORES, compare

import rollout
import sls
from experiments.bench import reference
from support import paths
from support.engine import Request
from support.model import full_weights, save_model
from support.ranks import barrier, gather
from support.scoring import Head, Sequence, rescore

TOKENS = [(list(range(3, 30)), list(range(40, 60)))]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_trains_samples_and_saves_as_the_stock_model_on_any_ranks(models, name, tmp_path):
    policy, cfg, sampler, stock = load(models(name), temperature=0.7, activation_gb=0.0005)
    assert policy.traits.fast == (name in FAST) and policy.traits.caches and policy.traits.pads
    compare(policy, stock, stale_groups(stock, CORES[:3], 0.7), cfg, 300, tolerance=5e-5)
    compare(policy, stock, stale_groups(stock, CORES[:1], 0.7), cfg, 300, tolerance=5e-5)  # a rank may be idle
    assert_greedy_matches_generate(policy, sampler, stock)
    assert_engine_follows_the_trainer(policy, sampler, 0.7)

    folder = gather(tmp_path)[0] / "model"
    save_model(folder, sampler.model, full_weights(policy, torch.float32))
    barrier()
    saved = load(folder)[3]
    [ours] = rescore(policy, [Sequence(*TOKENS[0])], 100)
    assert reference.padded_logps(saved, TOKENS)[0][0].tolist() == pytest.approx(ours, abs=1e-4)
    if name != "qwen3.5-vision":  # which is saved without its tower
        assert load_file(folder / "model.safetensors").keys() == load_file(f"{models(name)}/model.safetensors").keys()


@pytest.mark.parametrize("name", ["gemma3-vision", "gemma2", "qwen3-moe", "qwen3.5"])
def test_in_bf16_several_micro_batches_give_nearly_the_gradient_on_any_ranks(models, name, monkeypatch):
    monkeypatch.setattr(Head, "LOGITS", 4000)
    policy, cfg, _, stock = load(models(name), dtype="bfloat16")
    compare(policy, stock, stale_groups(stock, CORES[:3], drift=0), cfg, 1, tolerance=0.2)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_resumes_and_is_evaluated(models, coin, name, tmp_path, capsys):
    flags = coin | dict(model=models(name), max_new_tokens=4, rollout_batch=4)
    flags |= dict(dtype="bfloat16") if name in ("gemma3", "qwen3-moe", "qwen3.5") else {}
    whole, run = train(tmp_path / "whole", flags, steps=2), train(tmp_path / "run", flags, steps=1)
    assert_same_run(train(run, flags, steps=2), whole)
    assert ("fast path" if name in FAST else "plain path (") in capsys.readouterr().out
    assert all(line["grad_norm"] and line["logprob_gap"] < 0.05 for line in read_lines(run / "metrics.jsonl"))
    results = evaluate(tmp_path / "eval", model=run / "model", bench=coin["data"], max_new_tokens=4)
    assert results["benchmarks"]["rows"]["problems"] == 22


LONG = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 16, long_factor=[4.0] * 16)


@pytest.mark.parametrize(
    ("changes", "flags", "why"),
    [
        (dict(model_type="mistral", sliding_window=8000), {}, "a window"),
        (dict(model_type="mistral", sliding_window=8000), dict(context=8000), ""),
        (dict(model_type="llama4_text", num_local_experts=2, intermediate_size_mlp=64), {}, "a mask"),  # in chunks
        (dict(model_type="gemma2", sliding_window=10**6, attn_logit_softcapping=None), {}, "head"),
        (dict(model_type="gemma2", sliding_window=10**6, final_logit_softcapping=None), {}, "softcap"),
        (dict(model_type="granite", logits_scaling=1.001), {}, "head"),
        (dict(model_type="granite", attention_multiplier=0.7, embedding_multiplier=3.0), {}, ""),
        (dict(model_type="phi"), {}, "head"),  # which has a bias
        (dict(model_type="lfm2", layer_types=["conv", "full_attention"]), {}, "a pack"),
        (dict(model_type="mamba"), {}, "a pack"),  # and padding changes its cache
        (dict(model_type="bloom"), {}, "a pack"),
        (dict(model_type="glm4_moe", n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=8), {}, ""),
        (dict(rope_parameters=dict(rope_type="dynamic", rope_theta=1e4, factor=2.0)), dict(context=100), ""),
        (dict(rope_parameters=LONG | dict(original_max_position_embeddings=200)), {}, ""),
    ],
)  # fmt: skip
def test_what_a_model_does_decides_its_path_and_either_is_exact(tmp_path, changes, flags, why):
    policy, cfg, sampler, stock = load(save_random_model(tmp_path, "llama-tied", **changes), **flags)
    assert why in policy.traits.why_plain and policy.traits.fast == (not why)
    compare(policy, stock, stale_groups(stock, CORES[1:2]), cfg, 300, tolerance=5e-5)
    assert_engine_follows_the_trainer(policy, sampler, 1.0)


def test_a_family_that_scales_by_a_tokens_place_in_the_row_leaves_the_fast_path(models, monkeypatch):
    mlp = transformers.models.llama.modeling_llama.LlamaMLP
    forward = mlp.forward
    monkeypatch.setattr(mlp, "forward", lambda self, x: forward(self, x) * (1 + torch.arange(x.shape[1])[:, None] / 99))
    monkeypatch.setattr(paths, "KNOWN", {})
    policy, _, sampler, _ = load(models("llama-tied"))
    assert not policy.traits.fast and not policy.traits.caches
    assert_engine_follows_the_trainer(policy, sampler, 1.0)


def test_a_buffer_that_is_a_weight_is_loaded_resumed_and_saved(tmp_path, coin):
    experts = dict(model_type="glm4_moe", n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    model, name = (
        save_random_model(tmp_path / "start", "llama-tied", **experts),
        "model.layers.1.mlp.gate.e_score_correction_bias",
    )
    weights = load_file(f"{model}/model.safetensors")
    save_file(weights | {name: torch.arange(4.0)}, f"{model}/model.safetensors")
    for steps in (1, 2):
        train(tmp_path / "run", coin, model=model, steps=steps, max_new_tokens=2)
    assert load_file(tmp_path / "run" / "model" / "model.safetensors")[name].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_on_the_plain_path_a_small_cache_changes_no_rollout(models, name):
    policy, _, sampler, _ = load(models(name))
    sampler.model.chat.stop_ids = list(range(12))
    sampler.sync(full_weights(policy, torch.float32))
    requests = [Request(list(range(12, 15 + 7 * i)), 10 * i, 100) for i in range(4)]

    def tokens():
        return {i: [r.tokens for r in group] for i, group in sampler.engine.generate(requests, 3, 1.0)}

    roomy = tokens()
    sampler.engine.cache_tokens = 450
    assert tokens() == roomy


@pytest.mark.parametrize(
    ("config", "flags", "named"),
    [
        (dict(model_type="t5"), {}, "encoder-decoder"),
        (dict(model_type="bart"), {}, "encoder-decoder"),
        (dict(model_type="distilbert"), {}, "distilbert"),
        (dict(model_type="llama", quantization_config={"quant_method": "awq"}), {}, "quantised"),
        (dict(model_type="gpt2"), dict(context=2000), "1,024 tokens"),
        (dict(model_type="gpt2"), dict(rope_theta=5.0), "--rope_theta"),
        (dict(model_type="bert", num_hidden_layers=1), {}, "not causal"),
        (dict(model_type="rwkv", hidden_size=16, num_hidden_layers=8), {}, "rewrites its own weights"),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name_with_no_weights_at_hand(tmp_path, coin, config, flags, named):
    transformers.AutoTokenizer.from_pretrained(coin["model"]).save_pretrained(tmp_path / "model")
    (tmp_path / "model" / "config.json").write_text(json.dumps(config))
    with pytest.raises(SystemExit, match=named) as stop:
        train(tmp_path / "run", coin | flags, model=tmp_path / "model")
    assert "\n" not in stop.value.code


@pytest.mark.parametrize("harm", ["missing", "misshapen", "untied"])
def test_weights_that_do_not_match_the_config_are_refused(tmp_path, harm):
    path = f"{save_random_model(tmp_path, 'llama-tied')}/model.safetensors"
    weights, name = load_file(path), "model.layers.0.mlp.up_proj.weight"
    lost = weights.pop(name)
    head = {name: lost, "lm_head.weight": 2 * weights["model.embed_tokens.weight"]}
    save_file(weights | {"missing": {}, "misshapen": {name: lost[1:]}, "untied": head}[harm], path)
    with pytest.raises(SystemExit, match="tie_word_embeddings" if harm == "untied" else f"has no {name}"):
        load(tmp_path)


def test_a_model_that_vllm_cannot_take_is_sent_to_the_other_engine(models, monkeypatch):
    def refuse(*_):
        raise ValueError("Model architectures are not supported")

    monkeypatch.setattr(rollout, "VllmEngine", refuse)
    sampler = rollout.Sampler(load(models("gpt2"))[2].model, None, sls.Settings(engine="vllm"))
    with pytest.raises(SystemExit, match="gpt2 model. Use --engine torch"):
        sampler.sync([])
