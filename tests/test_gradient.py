"""Our gradient against the plain, padded, whole-batch formula. test_launches.py reruns these on 2 and 3 ranks."""

import random

import pytest
import torch
from helpers import ARCHITECTURES, assert_engine_follows_the_trainer, load, stale_groups
from torch.distributed.tensor import DTensor

import sls
from experiments.bench import reference
from experiments.bench.dry_run import Meter
from support.console import WORLD
from support.kl import add_reference
from support.model import full_weights
from support.ranks import gather
from support.scoring import Head, Pack, Sequence, micro_batches, rescore

CORES = [[0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 0], [1, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]]


def compare(policy, stock, groups, cfg, budget, tolerance=1e-5):
    policy.zero_grad()
    stock.zero_grad()
    R_range = {"base": 1, "format": 3}[cfg.reward]
    expected = reference.sls_loss(stock, groups, R_range, cfg.temperature, cfg.ratio)
    expected.backward()
    [(_, terms)] = sls.sls(groups, sls.State(1), cfg, last=True)
    metrics = sls.backward(policy, terms, budget)
    assert reference.gradient_error(policy, stock) < tolerance
    assert metrics["loss"] == pytest.approx(expected.item(), rel=tolerance, abs=tolerance)
    return metrics


@pytest.mark.parametrize("name", [*ARCHITECTURES, "wide"])
def test_the_gradient_is_the_plain_one_at_any_token_budget(models, name, monkeypatch):
    monkeypatch.setattr(Head, "LOGITS", 1000)  # three slices of the vocabulary
    monkeypatch.setattr(Head, "KEPT", 1)
    policy, cfg, _, stock = load(models(name), temperature=0.7)
    groups = stale_groups(stock, CORES, cfg.temperature)
    groups[4].demo = []
    for budget in (1, 150, 10_000):
        assert 0.1 < compare(policy, stock, groups, cfg, budget)["clipped"] < 0.5


@pytest.mark.parametrize(
    ("flags", "drift"),
    [
        (dict(ratio="sequence"), 0.003),
        (dict(reward="format"), 0.4),
        (dict(activation_gb=0.0), 0.4),
        (dict(activation_gb=0.001), 0.4),
    ],
)
def test_the_gradient_is_the_plain_one_under_other_settings(models, flags, drift):
    policy, cfg, _, stock = load(models("qwen3-tied"), **flags)
    groups = stale_groups(stock, CORES, drift=drift, bonus=cfg.reward == "format")
    assert 0 < compare(policy, stock, groups, cfg, 200)["clipped"] < 1


def test_the_gradient_with_a_kl_penalty_is_the_plain_one_also_where_no_rollout_has_an_advantage(models):
    policy, cfg, _, stock = load(models("qwen2-tied"), kl=0.3, temperature=0.8)
    start, _, _, stock_start = load(models("qwen2-untied"))
    groups = stale_groups(stock, CORES, cfg.temperature)
    groups[0].demo = []  # alpha is 1, and every advantage 0
    add_reference(start, list(map(vars, groups)), cfg.temperature, 200)
    pairs = [(group.prompt, response) for group in groups for response in group.responses]
    now, mask = reference.padded_logps(stock, pairs, 0.8)
    ratio = (reference.padded_logps(stock_start, pairs, 0.8)[0].detach() - now).exp()
    kl = (((ratio - ratio.log() - 1) * mask).sum(1) / mask.sum(1)).view(6, 4).mean(1)
    alpha = torch.tensor([1, 0.491946, 1, 1, 0.491946, 0])
    (reference.sls_loss(stock, groups, temperature=0.8) + 0.3 * (alpha * kl).mean()).backward()
    [(_, terms)] = sls.sls(groups, sls.State(1), cfg, last=True)
    sls.backward(policy, terms, 150)
    assert reference.gradient_error(policy, stock) < 1e-5


@pytest.mark.parametrize("has_room", [True, False])
def test_fsdp_gathers_and_reduces_once_a_step_where_there_is_room(models, monkeypatch, has_room):
    if not has_room:
        monkeypatch.setattr("support.scoring.device_bytes", lambda: 1000)
    policy, cfg, _, stock = load(models("qwen2-tied"))
    groups, calls = stale_groups(stock, CORES), []
    compare(policy, stock, groups, cfg, 1)
    for budget in (1, 10_000):
        with Meter() as meter:
            sls.backward(policy, next(sls.sls(groups, sls.State(1), cfg, last=True))[1], budget)
        calls.append(meter.sent)
    assert (calls[0] == calls[1]) == (has_room or WORLD == 1)
    rescore(policy, [Sequence([1], [2])], 10)
    assert WORLD == 1 or all(isinstance(p, DTensor) for p in policy.parameters())  # nothing is left gathered


def test_a_rank_with_nothing_to_do_adds_nothing(models):
    policy, cfg, _, stock = load(models("llama-untied"))
    compare(policy, stock, stale_groups(stock, CORES[:1]), cfg, 10_000)  # one sequence in all


def test_bf16_compute_keeps_fp32_weights_and_nearly_the_gradient(models):
    policy, cfg, _, stock = load(models("qwen2-tied"), dtype="bfloat16")
    compare(policy, stock, stale_groups(stock, CORES, drift=0), cfg, 200, tolerance=0.05)
    assert {t.dtype for p in policy.parameters() for t in (p, p.grad)} == {torch.float32}


def test_updates_equal_stock_adamw_even_when_a_step_has_no_terms(models):
    policy, cfg, _, stock = load(models("llama-tied"), grad_clip=0.05, weight_decay=0.5)
    ours, state = sls.adamw(policy, cfg), sls.State(1, lr=1e-3)
    by_name = [{"params": p, "weight_decay": 0 if "norm" in name else 0.5} for name, p in stock.named_parameters()]
    theirs = torch.optim.AdamW(by_name, 1e-3)
    groups = stale_groups(stock, CORES)
    [(_, terms)] = sls.sls(groups, state, cfg, last=True)
    for weight, step_terms in ((1, terms), (0, [])):
        stock.zero_grad()
        (weight * reference.sls_loss(stock, groups)).backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.05)
        theirs.step()
        assert sls.update(policy, ours, step_terms, state, cfg)["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    for name, p in full_weights(policy, torch.float32):
        assert (p - stock.get_parameter(name)).abs().mean() < 1e-6


def test_after_a_large_update_and_a_sync_the_engine_agrees_with_the_trainer(models):
    policy, _, sampler, _ = load(models("qwen2-untied"))
    assert_engine_follows_the_trainer(policy, sampler, temperature=0.7)


@pytest.mark.parametrize("packed", [True, False])
def test_micro_batches_hold_everything_once_and_keep_to_the_budget(packed):
    rng = random.Random(0)
    for _ in range(30):
        prompts = [[i] * rng.randint(1, 50) for i in range(rng.randint(0, 12))]
        items = [[Sequence(p, [0] * rng.randint(1, 200))] for p in prompts for _ in range(rng.randint(1, 5))]
        budget = rng.choice([1, 100, 400, 5000])
        shares = gather(micro_batches(items, budget, packed))
        assert len({len(share) for share in shares}) == 1
        assert sorted(i for share in shares for batch in share for i in batch) == list(range(len(items)))
        for batch in (batch for share in shares for batch in share if len(batch) > 1):
            sequences = [items[i][0].prompt + items[i][0].completion for i in batch]
            assert (len(Pack(sequences).tokens) if packed else len(batch) * max(map(len, sequences))) <= budget
