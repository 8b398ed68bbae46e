"""The PyTorch engine, and the guards around both engines."""

import contextlib
from collections import Counter
from unittest.mock import ANY, Mock, call

import pytest
import torch
import transformers
from helpers import (
    ARCHITECTURES,
    assert_engine_follows_the_trainer,
    assert_greedy_matches_generate,
    assert_top_p_is_followed,
    load,
    save_random_model,
    train,
)

import rollout
import sls
from experiments.bench import reference
from support.engine import Request, Rollout, Slot
from support.model import full_weights, weight_files
from support.scoring import Sequence, rescore
from support.torch_engine import TorchEngine, draw, quantiles


@pytest.mark.parametrize("name", [*ARCHITECTURES, "wide"])
def test_greedy_tokens_are_those_of_generate(models, name):
    policy, _, sampler, stock = load(models(name))
    assert_greedy_matches_generate(policy, sampler, stock)


@pytest.mark.parametrize(("name", "temperature"), [("llama-tied", 1.0), ("qwen3-untied", 0.6), ("wide", 1.5)])
def test_log_probs_are_the_trainers(models, name, temperature):
    policy, _, sampler, _ = load(models(name))
    assert_engine_follows_the_trainer(policy, sampler, temperature)


def test_tokens_are_drawn_from_the_models_distribution(models):
    policy, _, sampler, stock = load(models("llama-tied"))
    sampler.sync(full_weights(policy, torch.float32))
    [(_, rollouts)] = sampler.engine.generate([Request([5, 6, 7], 0, 1)], 5000, 0.3)
    counts = Counter(r.tokens[0] for r in rollouts)
    probs = (stock(torch.tensor([[5, 6, 7]])).logits[0, -1] / 0.3).softmax(0).tolist()
    for token, p in enumerate(probs):
        assert abs(counts[token] - 5000 * p) < 4.5 * (5000 * p) ** 0.5 + 3


def test_top_p_draws_from_the_likeliest_tokens_alone(models):
    policy, _, sampler, stock = load(models("llama-tied"))
    assert_top_p_is_followed(policy, sampler, stock)


def test_a_small_cache_changes_no_rollout(models):
    policy, _, sampler, _ = load(models("qwen2-tied"))
    sampler.model.chat.stop_ids = list(range(8))  # so that lengths are uneven
    sampler.sync(full_weights(policy, torch.float32))
    requests = [Request(list(range(9, 12 + 7 * i * i)), 10 * i, 200) for i in range(6)]

    def tokens():
        return {i: [r.tokens for r in group] for i, group in sampler.engine.generate(requests, 3, 1.0)}

    roomy = tokens()
    lengths = [len(each) for group in roomy.values() for each in group]
    assert min(lengths) < 30 and max(lengths) > 130
    sampler.engine.cache_tokens = 700  # rollouts must wait, and be put back as others grow
    assert tokens() == roomy
    sampler.engine.cache_tokens, sampler.engine.MAX_ROWS = 10**6, 7  # new ones join those under way
    assert tokens() == roomy


@pytest.mark.parametrize("length", [3, 60])  # the longer is read once for its group
def test_rollouts_that_share_rows_and_part_late_are_those_sampled_alone(models, length):
    policy, _, sampler, _ = load(models("qwen2-tied"))
    sampler.model.chat.stop_ids = list(range(30))
    sampler.sync(full_weights(policy, torch.float32))
    requests = [Request(list(range(40, 40 + length + i // 2)), 10 * i, 40) for i in range(4)]
    groups = dict(sampler.engine.generate(requests, 5, 0.05))
    assert any(a.tokens[:3] == b.tokens[:3] and a.tokens != b.tokens for g in groups.values() for a in g for b in g)
    for i, group in groups.items():
        for j, sampled in enumerate(group):
            [(_, [alone])] = sampler.engine.generate([requests[i]._replace(seed=10 * i + j)], 1, 0.05)
            assert sampled.tokens == alone.tokens and sampled.logps == pytest.approx(alone.logps, abs=2e-3)


def test_rope_stays_exact_at_position_8000_in_bf16(models):
    policy, _, sampler, stock = load(models("qwen2-tied"), dtype="bfloat16")
    prompt = torch.randint(256, (8000,), generator=torch.Generator().manual_seed(0)).tolist()
    sampler.sync(full_weights(policy, torch.bfloat16))
    [(_, [sampled])] = sampler.engine.generate([Request(prompt, 0, 20)], 1, 1.0)
    with torch.no_grad():
        exact = reference.padded_logps(stock, [(prompt, sampled.tokens)])[0][0]
    for logps in (sampled.logps, *rescore(policy, [Sequence(prompt, sampled.tokens)], 1024)):
        assert (torch.tensor(logps) - exact).abs().mean() < 0.02
    for model in (policy, sampler.engine.stock):
        assert torch.equal(model.model.rotary_emb.inv_freq, stock.model.rotary_emb.inv_freq)


def test_qwen_math_gets_its_longer_rope_in_the_trainer_and_the_saved_model(tmp_path, coin):
    model = save_random_model(tmp_path / "renamed", "qwen2-tied", max_position_embeddings=4096)
    policy, cfg, sampler, _ = load(model)
    assert (cfg.rope_theta, cfg.context) == (40_000, 16_384)
    assert_engine_follows_the_trainer(policy, sampler, 1.0)
    run = train(tmp_path / "run", coin, model=model, steps=1)
    saved = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    assert saved.config.max_position_embeddings == 16_384
    for each in (saved, policy):
        assert each.model.rotary_emb.inv_freq[1] == pytest.approx(40_000 ** (-2 / 32))
    assert load(model, rope_theta=5e4, context=999)[1].rope_theta == 5e4


def test_pickled_weights_are_not_read(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(SystemExit, match="safetensors"):
        weight_files(str(tmp_path))


def test_rollouts_are_still_batched_when_the_weights_pass_the_engines_share(models):
    _, _, sampler, _ = load(models("qwen2-tied"))
    assert TorchEngine(sampler.model, memory=1e-9).cache_tokens > 10_000


def test_a_vllm_sync_wakes_loads_and_then_resets_the_prefix_cache():
    """On a stand-in, so that it runs everywhere. test_vllm.py shows the effect on the real one."""
    engine = object.__new__(rollout.VllmEngine)
    engine.llm, engine.asleep, engine.stock, engine.module = Mock(), True, None, torch.nn.ReLU()
    engine.sync([])
    loading = call.collective_rpc("reload_weights", kwargs={"weights_iterator": ANY})
    waking = [call.wake_up([tag]) for tag in ("weights", "kv_cache")]
    assert engine.llm.mock_calls == [waking[0], loading, waking[1], call.reset_prefix_cache()]
    engine.llm.reset_prefix_cache.return_value = False
    with pytest.raises(RuntimeError, match="prefix cache"):
        engine.sync([])


@pytest.mark.parametrize(
    ("gaps", "stops"),
    [([0.3, 0.04] * 9, False), ([0.11] * 4 + [0.05] + [0.11] * 4, False), ([0.11] * 5, True), ([0.04, 0.6], True)],
)
def test_a_gross_gap_stops_the_run_at_once_and_a_small_one_only_if_it_lasts(gaps, stops):
    sampler = rollout.Sampler(None, None, sls.Settings())
    for gap in gaps[:-1]:
        sampler.checked_gap(gap)
    with pytest.raises(SystemExit, match="not running the same model") if stops else contextlib.nullcontext():
        sampler.checked_gap(gaps[-1])


@pytest.mark.parametrize("V", [3, 128, 1000])
def test_a_token_is_drawn_where_the_whole_cumulative_distribution_passes_its_number(V):
    rng = torch.Generator().manual_seed(V)
    probs = (4 * torch.randn(5, V, generator=rng)).softmax(1) * (torch.rand(5, V, generator=rng) < 0.3)
    probs[:, V // 2] += 0.01
    rows, shares = torch.randint(5, (500,), generator=rng), torch.rand(500, generator=rng, dtype=torch.float64)
    shares[:20] = torch.tensor([0, 1 - 2**-53], dtype=torch.float64).repeat(10)
    tokens = quantiles(probs, rows, shares)
    cumulative = probs[rows].double().cumsum(1)
    assert (probs[rows, tokens] > 0).all()
    assert torch.equal(tokens[20:], (cumulative <= shares[:, None] * cumulative[:, -1:]).sum(1)[20:])


@pytest.mark.parametrize("kept", [3, 1000, 5000])
def test_top_p_keeps_as_many_tokens_as_it_takes_in_a_large_vocabulary(kept):
    logits = -1e-5 * torch.arange(6000.0)[None]
    probs = logits.double().softmax(1)[0]
    slot = Slot(0, [], Rollout(), Mock(random=lambda: 1 - 1e-9))
    draw([slot], logits, [0], 1.0, float(probs[:kept].sum() - probs[kept - 1] / 2))
    assert slot.ids == [kept - 1]
    assert slot.rollout.logps == pytest.approx([float((probs[kept - 1] / probs[:kept].sum()).log())], abs=1e-4)
