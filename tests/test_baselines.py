"""Each baseline against its formula, stated here on padded whole-batch tensors."""

import json
import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_same_run, load, make_group, read_lines, stale_groups, train
from safetensors.torch import load_file

import rollout
import sls
from experiments import baselines
from experiments.baselines import BASELINES
from experiments.bench import reference
from rewards import REWARDS

NAMES = [name for name in BASELINES if name != "sls"]
CORES = [[0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 0, 0], [1, 0, 1, 1], [1, 1, 1, 1], [0, 0, 0, 0]]
L, STEP = 24, 50


def formula(name, model, groups):
    if name in ("dapo", "nft", "rft"):
        groups = [g for g in groups if 0 < sum(g.core) < 4]
    if name == "dpo":
        groups = [g for g in groups if len(set(g.rewards)) > 1]
    R, right = torch.tensor([g.rewards for g in groups]), torch.tensor([g.core for g in groups])
    B, q = len(groups), right.mean(1)[:, None, None]
    centred = (R - R.mean(1, keepdim=True))[..., None]
    A = (centred / R.std(1, correction=0)[:, None, None]).nan_to_num()
    log_rho, mask = reference.rollout_ratios(model, groups, 0.9)
    rho = log_rho.exp()
    demo, demo_mask = reference.padded_logps(model, [(g.prompt, g.demo) for g in groups])
    sft, p = -demo.sum(1) / demo_mask.sum(1), demo.exp()

    def ppo(A, high=1.2):
        return -torch.minimum(rho * A, rho.clamp(0.8, high) * A) * mask

    match name:
        case "sft" | "sft_then_rl":
            return sft.mean()
        case "grpo":
            return (ppo(A).sum(2) / mask.sum(2)).mean()
        case "dapo":
            return ppo(A, 1.28).sum() / mask.sum()
        case "dr_grpo":
            return ppo(centred).sum() / (4 * B * L)
        case "luffy":
            R_demo = torch.tensor([[g.demo_reward] for g in groups])
            mean = (R.sum(1, keepdim=True) + R_demo) / 4
            shaped = (R_demo - mean) * p / (p + 0.1) * demo_mask
            return -(((R - mean)[..., None] * rho * mask).sum() + shaped.sum()) / (4 * B * L)
        case "relift":
            return -(centred * rho * mask).sum() / (4 * B * L)
        case "chord":
            mu = 0.05 + (0.9 - 0.05) * math.cos(math.pi / 2 * STEP / 200) ** 2
            return (1 - mu) * ppo(A).sum() / mask.sum() - mu * demo.sum() / demo_mask.sum()
        case "chord_phi":
            return 0.9 * ppo(A).sum() / mask.sum() - 0.1 * (demo * (p * (1 - p)).detach()).sum() / demo_mask.sum()
        case "hpt":
            return torch.where(q.flatten() == 0, sft, -((centred * rho * mask).sum(2) / mask.sum(2)).mean(1)).mean()
        case "nft" | "rft":
            z = (1 - q * rho) / (1 - q)
            wrong = -z / z.detach().clamp(min=1) * (name == "nft")  # has the gradient of -log z at the floored z
            return ((1 - q) * torch.where(right[..., None] == 1, -log_rho, wrong) * mask).sum() / (4 * B * L)
        case "dpo":
            d = log_rho.sum(2)
            return -F.logsigmoid(0.1 * (d[range(B), R.argmax(1)] - d[range(B), R.argmin(1)])).mean()


def setup(models, **flags):
    policy, cfg, _, stock = load(models("qwen2-tied"), temperature=0.9, epochs=2, **flags)
    return policy, baselines.Settings(**vars(cfg)), stock


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_is_the_formulas(models, name):
    policy, cfg, stock = setup(models, reward="format", batch_size=6)
    groups = stale_groups(stock, [core[: 3 if name == "luffy" else 4] for core in CORES], 0.9, bonus=1)
    groups = [replace(group, demo_reward=3 - group.position / 4) for group in groups]
    formula(name, stock, groups).backward()
    [(_, terms)] = BASELINES[name].method(groups, sls.State(6, planned_epochs=2, step=STEP), cfg, True)
    sls.backward(policy, terms, 120)
    assert reference.gradient_error(policy, stock) < 1e-5


def test_nft_equals_dr_grpo_when_rho_is_1(models):
    policy, cfg, stock = setup(models)
    groups = stale_groups(stock, CORES[1:4], 0.9, drift=0)
    formula("dr_grpo", stock, groups).backward()
    [(_, terms)] = baselines.nft(groups, sls.State(3), cfg, True)
    sls.backward(policy, terms, 500)
    assert reference.gradient_error(policy, stock) < 1e-5


def test_relift_fine_tunes_on_the_newest_unsolved_prompts(models):
    policy, cfg, stock = setup(models, batch_size=2)
    groups, state = stale_groups(stock, [CORES[0], CORES[1], CORES[0], CORES[0]]), sls.State(4)
    steps = list(baselines.relift(groups, state, cfg, False))
    assert [[g.position for g in batch] for batch, _ in steps] == [[0, 1], [2, 3], [3, 2]]
    assert state.buffer == groups[:1]
    logps, mask = reference.padded_logps(stock, [(g.prompt, g.demo) for g in groups[2:]])
    (-logps.sum() / mask.sum()).backward()
    sls.backward(policy, steps[2][1], 500)
    assert reference.gradient_error(policy, stock) < 1e-5


def test_sft_then_rl_is_sft_and_then_grpo_from_its_result(tmp_path, coin):
    both = train(tmp_path / "both", coin, baselines.main, method="sft_then_rl", epochs=2, sft_lr=3e-3)
    first = train(tmp_path / "first", coin, baselines.main, method="sft", epochs=1, lr=3e-3)
    metrics, alone = read_lines(both / "metrics.jsonl"), read_lines(first / "metrics.jsonl")
    assert [m["loss"] for m in metrics[:6]] == [m["loss"] for m in alone]
    assert len(metrics) == 12 and not any(m["sft_share"] for m in metrics[6:]) and metrics[6]["tokens_generated"]
    saved = json.loads((both / "checkpoint" / "state.json").read_text())
    assert saved["state"]["lr"] == 1e-3
    assert {step.item() for step in load_file(*both.glob("checkpoint/*/others.safetensors")).values()} == {6}


@pytest.mark.parametrize("name", NAMES)
def test_each_method_resumes_exactly(tmp_path, coin, name):
    flags = coin | dict(method=name, epochs=2, batch_size=2 if name == "relift" else 4, lr=1e-4)
    whole = train(tmp_path / "whole", flags, baselines.main)
    metrics = read_lines(whole / "metrics.jsonl")
    before_sft = [m["step"] - 1 for m in metrics if m["sft_share"]]
    for steps in {"relift": before_sft[:2], "sft_then_rl": [5, 6, 7]}.get(name, [2]):
        train(tmp_path / "run", flags, baselines.main, steps=steps)
    assert name != "relift" or before_sft
    assert_same_run(train(tmp_path / "run", flags, baselines.main), whole)
    with pytest.raises(SystemExit, match="--method"):
        train(whole, flags, baselines.main, method="sls")


def test_raising_epochs_gives_sft_then_rl_more_rl_and_moves_no_stage(tmp_path, coin):
    for epochs in (2, 3):
        train(tmp_path, coin, baselines.main, method="sft_then_rl", epochs=epochs)
    assert [line["sft_share"] for line in read_lines(tmp_path / "metrics.jsonl")] == [1] * 6 + [0] * 12


def test_luffy_gives_a_demonstration_the_reward_that_it_earns(tmp_path, coin, monkeypatch):
    penalty = REWARDS["base"]._replace(auxiliary=lambda text, label: -0.5 * ("The answer is" in text), low=-0.5)
    monkeypatch.setitem(REWARDS, "base", penalty)
    train(tmp_path, coin, baselines.main, method="luffy", steps=1)
    queue = json.loads((tmp_path / "checkpoint" / "state.json").read_text())["state"]["queue"]
    assert {group["demo_reward"] for group in queue} == {0.5}


@pytest.mark.parametrize("name", BASELINES)
def test_a_method_refuses_just_the_flags_that_would_not_change_its_gradient(tmp_path, coin, models, name):
    policy, cfg, stock = setup(models, batch_size=6)
    groups = stale_groups(stock, [core[: 3 if name == "luffy" else 4] for core in CORES], 0.9)

    groups = [replace(group, reference=group.logps) for group in groups]

    def loss(**changes):
        state = sls.State(6, prompts=6, G=4)
        [(_, terms)] = BASELINES[name].method(groups, state, replace(cfg, **changes), True)
        return sls.backward(policy, terms, 500)["loss"]

    for flag, value in dict(
        alpha="0.3", lam=0.5, clip_low=0.01, clip_high=0.01, ratio="sequence", temperature=2, kl=0.5
    ).items():
        if flag == "ratio" and name != "sft":  # it also changes rho's denominator, which is set before the method
            continue
        if loss(**{flag: value}) == loss():
            with pytest.raises(SystemExit, match=f"no use for --{flag}"):
                train(tmp_path, coin, baselines.main, method=name, **{flag: value})
        else:
            assert flag not in baselines.ignored_flags(name)


@pytest.mark.parametrize(("name", "kinds"), [("hpt", ["sft"]), ("nft", []), ("dapo", ["rl"] * 4)])
def test_part_marks_are_not_correct_answers(name, kinds):
    steps = BASELINES[name].method([make_group([0.1, 0, 0, 0])], sls.State(1), baselines.Settings(), True)
    assert [term.kind for _, terms in steps for term in terms] == kinds


def test_sft_starts_no_engine_and_takes_its_own_defaults(tmp_path, coin, monkeypatch):
    monkeypatch.setattr(rollout, "TorchEngine", None)
    train(tmp_path, coin, baselines.main, method="sft", lr=None)
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["lr"], config["epochs"]) == (1e-5, 3)


@pytest.mark.parametrize(
    ("keep", "kept"), [("easy", [3, 4]), ("hard", [0, 1]), ("low", [0, 4]), ("medium", [1, 3]), ("high", [2])]
)
def test_keep_selects_appendix_ds_groups(keep, kept):
    rewards = [[0, 0, 0, 0.9], [1.5, 0, 0, 0], [3, 3, 0, 0], [2, 2, 2, 0], [3, 3, 3, 3]]
    groups = [make_group([1] * k + [0] * (4 - k), R, position=k) for k, R in enumerate(rewards)]
    cfg = replace(baselines.Settings(reward="format"), keep=keep)
    [(batch, _)] = baselines.chosen_method(groups, sls.State(5), cfg, True)
    assert [group.position for group in batch] == kept


def accuracies(run):
    metrics = read_lines(run / "metrics.jsonl")
    return metrics[0]["eval_accuracy_before"], metrics[-1]["eval_accuracy"]


@pytest.fixture(scope="module")
def fine_tuned(tmp_path_factory):
    flags = dict(preset="demo", method="sft", lr=2e-3, steps=270, eval_every=10_000)
    return train(tmp_path_factory.mktemp("start"), flags, baselines.main) / "model"


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_each_method_learns_the_builtin_task(tmp_path, fine_tuned, name):
    """Those that begin as plain SFT start from scratch. From there, the others take too long for a test."""
    flags = dict(preset="demo", method=name, eval_every=10_000, eval_problems=1000)
    scratch = dict(lr=2e-3, steps=350)
    start = {"sft": scratch, "hpt": scratch, "sft_then_rl": dict(sft_lr=2e-3, rows=4800, epochs=3, steps=350)}
    flags |= start.get(name, dict(model=fine_tuned, steps=60, lr=4e-4))
    before, after = accuracies(train(tmp_path, flags, baselines.main))
    print(f"{name} learns: {before:.1%} to {after:.1%}")
    assert after > before + (0.2 if name in start else 0.03)
