"""Whole runs, in this process: the run folder, resuming, the guards and bad input."""

import errno
import importlib.util
import json
import math
import re
import shutil
import time
from statistics import fmean, pstdev
from unittest.mock import Mock

import pytest
import torch
import transformers
from helpers import (
    assert_same_run,
    evaluate,
    make_group,
    read_lines,
    same_weights,
    save_random_model,
    steps_done,
    train,
    write_lines,
)
from safetensors.torch import load_file

import eval as evaluation
import run_folder
import sls
from experiments import baselines
from experiments.bench import reference
from support.checkpoint import Checkpoint
from support.torch_engine import TorchEngine


@pytest.fixture(scope="module")
def whole(coin, tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), coin, epochs=3)


def test_the_logs_tell_one_story(whole):
    metrics, samples = read_lines(whole / "metrics.jsonl"), read_lines(whole / "samples.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, len(metrics) + 1)) and metrics[-1]["prompts"] == 66
    assert sorted(sample["id"] for sample in samples) == sorted(f"rows.jsonl:{i + 1}" for i in range(22) for _ in "123")
    demonstrations = 0
    for line in metrics:
        batch = [sample for sample in samples if sample["step"] == line["step"]]
        demonstrations += sum(sample["alpha"] < 1 for sample in batch)
        assert len(batch) == 4 or line is metrics[-1]
        assert line["alpha"] == pytest.approx(fmean(sample["alpha"] for sample in batch))
        assert line["demonstrations"] == demonstrations and line["logprob_gap"] < 1e-4
    assert any(line["logprob_gap"] for line in metrics)
    for s in samples:
        assert (s["M"], s["D"]) == (fmean(s["core"]), pstdev(s["rewards"]))
        assert (s["step"] is None) == (s["M"] == 1)
        assert s["step"] is None or s["alpha"] == pytest.approx(min(1, 4 * math.expm1(s["M"]) * s["D"]))
    assert {s["M"] for s in samples} >= {0, 0.25, 0.5, 0.75}


def test_a_runs_first_gradient_is_the_plain_formulas_on_its_logged_tokens(tmp_path, coin):
    run = train(tmp_path, coin, steps=1, log_tokens=True, temperature=0.8)
    stock, groups = transformers.AutoModelForCausalLM.from_pretrained(coin["model"]), []
    for s in (s for s in read_lines(run / "samples.jsonl") if s["step"]):
        assert s["demo_ids"][-1] == stock.config.eos_token_id
        now = reference.padded_logps(stock, [(s["prompt_ids"], r) for r in s["response_ids"]], 0.8)[0].tolist()
        old = [row[: len(r)] for row, r in zip(now, s["response_ids"], strict=True)]
        tokens = dict(prompt=s["prompt_ids"], demo=s["demo_ids"], responses=s["response_ids"])
        groups.append(make_group(s["core"], s["rewards"], logps=old, **tokens))
    reference.sls_loss(stock, groups, temperature=0.8).backward()
    norm = torch.nn.utils.get_total_norm([p.grad for p in stock.parameters()]).item()
    assert read_lines(run / "metrics.jsonl")[0]["grad_norm"] == pytest.approx(norm, rel=1e-4)


def test_the_saved_model_loads_and_stops_in_plain_transformers(whole):
    model = transformers.AutoModelForCausalLM.from_pretrained(whole / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(whole / "model")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "toss"}], return_tensors="pt")["input_ids"]
    torch.manual_seed(0)
    output = model.generate(ids, do_sample=True)[0].tolist()
    assert output.index(tokenizer.eos_token_id) == len(output) - 1


def test_a_large_model_is_saved_in_shards_that_replace_the_old_ones(tmp_path, coin, whole, monkeypatch):
    monkeypatch.setattr("support.model.SHARD_BYTES", 100_000)
    train(tmp_path, coin, epochs=3, save_every=5)
    index = json.loads((tmp_path / "model" / "model.safetensors.index.json").read_text())
    assert {path.name for path in (tmp_path / "model").glob("*.safetensors")} == set(index["weight_map"].values())
    a, b = (transformers.AutoModelForCausalLM.from_pretrained(run / "model").state_dict() for run in (tmp_path, whole))
    assert all(torch.equal(a[name], b[name]) for name in b)
    assert len(list((tmp_path / "checkpoint").glob("step-*"))) == 1
    train(tmp_path.parent / "from-shards", coin, model=tmp_path / "model", steps=1)


def test_stopping_after_every_step_changes_nothing(tmp_path, coin, whole, capsys):
    for steps in range(1, len(read_lines(whole / "metrics.jsonl")) + 2):
        train(tmp_path, coin, epochs=3, steps=steps)
    assert_same_run(tmp_path, whole)
    capsys.readouterr()
    train(tmp_path, coin, epochs=3)
    assert "is finished" in capsys.readouterr().out
    assert_same_run(tmp_path, whole)


def test_the_timer_saves_early_at_first_and_then_every_20_minutes(tmp_path, coin, monkeypatch):
    clock, saves, save = Mock(wraps=time), [], Checkpoint.save
    clock.monotonic = lambda: 30 * steps_done(tmp_path)  # a step takes half a minute
    monkeypatch.setattr("support.saves.time", clock)
    monkeypatch.setattr(Checkpoint, "save", lambda *args: (saves.append(args[3]), save(*args)))
    train(tmp_path, coin, epochs=9, batch_size=1, steps=125)
    assert saves == [6, 17, 38, 79, 120, 125]  # the first step after 2.5, 5, 10, 20 and 20 minutes, and the last


def test_a_slow_start_saves_nothing_so_settings_can_change_after_a_failed_first_step(tmp_path, coin, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(sls, "update", Mock(side_effect=MemoryError))
        train(tmp_path, coin, save_minutes=0)
    assert steps_done(train(tmp_path, coin, max_new_tokens=4, steps=1)) == 1


def test_a_run_stopped_before_its_first_save_says_that_it_starts_again(tmp_path, coin, whole, monkeypatch, capsys):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("support.saves.save_model", Mock(side_effect=KeyboardInterrupt))
        train(tmp_path, coin, epochs=3, steps=2)
    assert_same_run(train(tmp_path, coin, epochs=3), whole)
    assert "starts again from step 0" in capsys.readouterr().out


def test_evaluating_does_not_change_the_run(tmp_path, coin, whole, capsys):
    train(tmp_path, coin, epochs=3, bench=coin["data"], eval_every=4, save_minutes=0)
    assert_same_run(tmp_path, whole)
    metrics = read_lines(tmp_path / "metrics.jsonl")
    assert [m["step"] for m in metrics if "eval_accuracy" in m] == [*range(4, len(metrics), 4), len(metrics)]
    assert "not held out, as 22 are in the training set" in capsys.readouterr().out


def test_eval_uses_the_system_prompt_that_the_model_was_trained_with(tmp_path, coin):
    run = train(tmp_path / "run", coin, reward="type", steps=1, ratio="sequence", dtype="bfloat16")
    results = evaluate(tmp_path / "eval", model=run / "model", bench=coin["data"], max_new_tokens=4)
    assert results["settings"]["reward"] == "type"
    assert read_lines(run / "metrics.jsonl")[0]["clipped"] == 0  # rho's base came from the trainer
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "model").dtype == torch.bfloat16


def test_a_run_that_ends_with_no_correct_rollout_says_so(tmp_path, coin, capsys):
    for name, model in (("some", coin["model"]), ("none", "tiny")):
        train(tmp_path / name, coin, model=model, steps=1)
        assert ("No rollout" in capsys.readouterr().out) == (name == "none")


def test_a_run_in_which_every_prompt_is_filtered_ends_and_fails(tmp_path, coin, monkeypatch):
    monkeypatch.setattr(sls.REWARDS["base"].__class__, "earned", lambda self, r: 1.0)
    with pytest.raises(SystemExit, match="No step had a gradient.*every rollout was correct"):
        train(tmp_path, coin, bench=coin["data"])
    assert [sample["step"] for sample in read_lines(tmp_path / "samples.jsonl")] == [None] * 22
    assert same_weights(tmp_path, coin["model"].parent)


@pytest.mark.parametrize("failing", ["model.safetensors", "exp_avg-0.safetensors", "state.json.partial"])
def test_a_full_disk_leaves_the_last_save_whole(tmp_path, coin, whole, monkeypatch, failing):
    train(tmp_path, coin, epochs=3, steps=3)

    def flush(path):
        if path.name == failing:
            path.write_bytes(path.read_bytes()[:50])
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr("support.files.flush", flush)
        train(tmp_path, coin, epochs=3, save_every=5)
    transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert_same_run(train(tmp_path, coin, epochs=3), whole)


def test_a_folder_is_never_mixed_or_overwritten(tmp_path, coin, monkeypatch):
    run = train(tmp_path / "run", coin, steps=2)
    files = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    other = write_lines(tmp_path / "rows.jsonl", read_lines(coin["data"])[1:])
    for changes, message in ((dict(lam=3, seed=1), "--lam was 2.0, now 3.0; --seed"), (dict(data=other), "--data")):
        with pytest.raises(SystemExit, match=message):
            train(run, coin, **changes)
    with run_folder.claim(run), pytest.raises(SystemExit, match="Another run"):
        train(run, coin)
    with pytest.raises(SystemExit, match="other files"):
        train(tmp_path, coin)
    monkeypatch.setattr(sls, "source_hash", lambda *files: "edited")
    with pytest.raises(SystemExit, match="source has changed.*--out.*--resume_anyway"):
        train(run, coin)
    assert files == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert len(read_lines(train(run, coin, resume_anyway=True, steps=3, token_budget=9) / "metrics.jsonl")) == 3


def test_a_run_whose_checkpoint_was_deleted_is_not_started_again(tmp_path, coin):
    shutil.rmtree(train(tmp_path, coin, steps=1) / "checkpoint")
    shutil.rmtree(tmp_path / "model")  # the logs alone are worth keeping
    for _ in ("deleted", "emptied"):
        with pytest.raises(SystemExit, match="no checkpoint"):
            train(tmp_path, coin)
        (tmp_path / "checkpoint").mkdir(exist_ok=True)


def test_a_reward_outside_its_stated_range_stops_the_run(tmp_path, coin, monkeypatch):
    monkeypatch.setitem(sls.REWARDS, "base", sls.REWARDS["base"]._replace(auxiliary=lambda response, label: 0.5))
    with pytest.raises(SystemExit, match="gave 0.5, outside"):
        train(tmp_path, coin)


def test_a_loss_that_is_not_finite_never_reaches_the_checkpoint(tmp_path, coin, whole, monkeypatch):
    train(tmp_path, coin, epochs=3, steps=2)
    terms = sls.sft_terms
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="not finite"):
        patch.setattr(sls, "sft_terms", lambda group, weight: terms(group, math.nan))
        train(tmp_path, coin, epochs=3, save_every=1)
    assert_same_run(train(tmp_path, coin, epochs=3), whole)


def test_an_engine_with_stale_weights_stops_the_run(tmp_path, coin, monkeypatch):
    sync, first = TorchEngine.sync, []

    def stale(engine, weights):
        copies = [(name, tensor.clone()) for name, tensor in weights]
        first.extend([] if first else copies)
        sync(engine, first)

    monkeypatch.setattr(TorchEngine, "sync", stale)
    with pytest.raises(SystemExit, match="sync failed"):
        train(tmp_path, coin)


def test_an_engine_that_runs_another_model_stops_the_run(tmp_path, coin, monkeypatch):
    sync = TorchEngine.sync

    def wrong(engine, weights):
        sync(engine, ((name, 3 * tensor if name == "model.norm.weight" else tensor) for name, tensor in weights))

    monkeypatch.setattr(TorchEngine, "sync", wrong)
    with pytest.raises(SystemExit, match="from the trainer's"):
        train(tmp_path / "run", coin, model=save_random_model(tmp_path / "model", "llama-tied"))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (dict(data="missing.jsonl"), "missing.jsonl"),
        (dict(model="nobody/nothing"), "--model"),
        (dict(group_size=1), "--group_size"),
        (dict(alpha=1.5), "--alpha"),
        (dict(alpha="nan"), "--alpha"),
        (dict(lr=-1), "--lr"),
        (dict(batch_size=0), "--batch_size"),
        (dict(steps="many"), "--steps"),
        (dict(reward="style"), "--reward"),
        (dict(rows=[1, 2]), "--rows"),
        (dict(bench="aime42"), "--bench"),
        (dict(bench="aime24"), "aime_2024"),
        (dict(max_new_tokens=40_000), "--max_new_tokens"),
        (dict(engine="vllm"), "--engine vllm"),
        (dict(data="bare", reward="type", alpha=1), "--reward type"),
        (dict(data="bare"), "demonstration"),
        (dict(ranks=2), "--nproc_per_node"),
    ],
)
def test_bad_input_is_refused_in_one_line_before_the_model_loads(tmp_path, coin, monkeypatch, flags, named):
    monkeypatch.setattr(sls, "model_reader", None)
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *a: None if name == "vllm" else find_spec(name, *a))
    if flags.get("data") == "bare":
        flags = flags | {"data": write_lines(tmp_path / "bare.jsonl", [{"problem": "p", "answer": "1"}])}
    if "ranks" in flags:
        flags = {}
        monkeypatch.setattr("support.ranks.CUDA", True)  # with no device visible
    with pytest.raises(SystemExit, match=named) as stop:
        train(tmp_path / "run", coin | flags)
    assert "\n" not in stop.value.code


@pytest.mark.parametrize("module", [sls, evaluation, baselines])
def test_every_setting_is_a_flag_whose_help_is_its_comment(capsys, module):
    with pytest.raises(SystemExit):
        module.main(["--help"])
    entries = {entry.split()[0].strip(","): entry for entry in capsys.readouterr().out.split("\n  --")[1:]}
    assert entries.keys() == vars(module.Settings()).keys()
    assert all(re.search(r"\s\s+[^\s\[]", entry) for entry in entries.values())  # more than a default
    assert "decides" in entries["seed"] and "[auto]" in entries["dtype"]


def freezing(adamw):
    def optimizer(policy, cfg):
        policy.model.embed_tokens.requires_grad_(False)
        return adamw(policy, cfg)

    return optimizer


class Counting(torch.optim.SGD):
    """Keeps a number in its group, and a list of odd tensors for each parameter."""

    def step(self):
        [group] = self.param_groups
        group["count"] = group.get("count", 0) + 1
        for p in group["params"]:
            self.state[p].setdefault("norms", []).append(p.grad.norm().repeat(3))
            p.grad /= group["count"] + sum(self.state[p]["norms"]).sum()
        super().step()


OPTIMIZERS = {
    "frozen": freezing(sls.adamw),
    "sgd": lambda policy, cfg: torch.optim.SGD(policy.parameters()),
    "momentum": lambda policy, cfg: torch.optim.SGD(policy.parameters(), momentum=0.9),
    "adafactor": lambda policy, cfg: torch.optim.Adafactor(policy.parameters()),
    "counting": lambda policy, cfg: Counting(policy.parameters()),
}


@pytest.mark.parametrize(  # bfloat16 is under FSDP, where PyTorch's Adafactor cannot step
    ("name", "dtype"),
    [
        ("sgd", "float32"),
        ("adafactor", "float32"),
        *((name, "bfloat16") for name in ("frozen", "momentum", "counting")),
    ],
)
def test_a_checkpoint_holds_whatever_state_the_optimizer_has(tmp_path, coin, monkeypatch, name, dtype):
    monkeypatch.setattr(sls, "adamw", OPTIMIZERS[name])
    flags = coin | dict(dtype=dtype, lr=0.01)
    train(tmp_path / "run", flags, steps=2)
    assert_same_run(train(tmp_path / "run", flags, steps=4), train(tmp_path / "whole", flags, steps=4))
    ours, theirs = (load_file(*tmp_path.glob(f"{run}/checkpoint/*/weights-0*")) for run in ("run", "whole"))
    assert all(torch.equal(ours[key], theirs[key]) for key in theirs)
