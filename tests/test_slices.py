"""--slice: rollouts that span rounds. test_launches.py kills such runs, and resumes them on other ranks."""

import json

import pytest
import transformers
from helpers import assert_same_run, read_lines, train

import rollout
from experiments import baselines
from experiments.bench import reference
from support.chat import Chat
from support.engine import Rollout


def by_prompt(run):
    return sorted((s["id"], s["response_ids"], s["rewards"]) for s in read_lines(run / "samples.jsonl"))


@pytest.mark.parametrize("name", ["coin", "llama-tied", "qwen3.5"])
def test_with_frozen_weights_slices_give_the_tokens_of_whole_rounds(tmp_path, coin, models, name):
    flags = coin | dict(lr=0, log_tokens=True, epochs=2 if name == "coin" else 1)
    flags |= {} if name == "coin" else dict(model=models(name), max_new_tokens=8)
    whole, sliced = train(tmp_path / "whole", flags), train(tmp_path / "sliced", flags, slice=3)
    assert by_prompt(sliced) == by_prompt(whole) and len(by_prompt(whole)) == 22 * flags["epochs"]
    totals = [
        [sum(line[key] for line in read_lines(run / "metrics.jsonl")) for run in (whole, sliced)]
        for key in ("tokens_generated", "decode_passes")
    ]
    assert totals[0][0] == totals[0][1] and totals[1][0] > totals[1][1] > 0


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_each_token_keeps_the_log_prob_of_the_weights_that_sampled_it(tmp_path, coin, models, ratio):
    flags = coin | dict(model=models("llama-tied"), slice=2, max_new_tokens=6, rollout_batch=4, lr=1e-2, keep_every=1)
    run = train(tmp_path, flags, steps=3, ratio=ratio)
    oldest = json.loads((run / "checkpoint" / "state.json").read_text())["state"]["unfinished"][0]
    pair, (kept, *_) = [(oldest["prompt"], oldest["responses"][0])], oldest["logps"]
    under = [
        reference.padded_logps(transformers.AutoModelForCausalLM.from_pretrained(run / "models" / step), pair)[0][0]
        for step in ("step-1", "step-2")
    ]
    assert kept == pytest.approx([*under[0][:2].tolist(), *under[1][2:].tolist()], abs=1e-4) and len(kept) == 4
    assert (under[0] - under[1]).abs().mean() > 0.1
    assert all(line["logprob_gap"] < 1e-4 for line in read_lines(run / "metrics.jsonl"))


def test_the_gap_is_taken_on_the_new_tokens_alone_while_the_last_groups_drain(tmp_path, coin, models):
    run = train(tmp_path, coin, model=models("llama-tied"), slice=2, max_new_tokens=8, lr=1e-2)
    metrics = read_lines(run / "metrics.jsonl")
    assert metrics[-3]["prompts"] == 22 and all(line["logprob_gap"] < 1e-4 for line in metrics)


@pytest.mark.parametrize("method", ["sls", "luffy", "sft_then_rl"])
def test_a_run_that_is_stopped_with_groups_unfinished_resumes_bit_for_bit(tmp_path, coin, method):
    flags = coin | dict(slice=3, epochs=2, method=method)
    whole, run = train(tmp_path / "whole", flags, baselines.main), tmp_path / "run"
    waiting = []
    for steps in range(1, len(read_lines(whole / "metrics.jsonl")), 2):
        train(run, flags, baselines.main, steps=steps)
        waiting += json.loads((run / "checkpoint" / "state.json").read_text())["state"]["unfinished"]
    assert waiting and not any(group["core"] for group in waiting)
    assert_same_run(train(run, flags, baselines.main), whole)
    assert len(read_lines(run / "samples.jsonl")) == 44


def test_only_the_last_batch_of_a_sliced_run_is_short(tmp_path, coin):
    steps = [s["step"] for s in read_lines(train(tmp_path, coin, slice=2) / "samples.jsonl") if s["step"]]
    assert {steps.count(step) for step in steps if step < max(steps)} == {4}


def test_a_stop_text_across_two_slices_ends_the_rollout(models):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models("llama-tied"))
    tokenizer.chat_template = None
    chat = Chat(tokenizer, "")
    first, second = (Rollout(ids, [-1.0] * len(ids)) for ids in map(chat.encode, ("7\nUs", "er: more")))
    joined = first.then(second, chat)
    assert tokenizer.decode(joined.tokens) == "7\nUser:" and len(joined.logps) == len(joined.tokens)


def test_a_long_tail_gets_advice_once(tmp_path, coin, monkeypatch, capsys):
    assert rollout.helpful_slice([60] * 29 + [1024] * 3) == 256
    assert [rollout.helpful_slice(each) for each in ([1024] * 32, [5] * 31 + [64], [*range(600, 1024)])] == [0, 0, 0]
    monkeypatch.setattr(rollout, "helpful_slice", lambda lengths: 7)
    for steps in (3, 5):
        train(tmp_path / "whole", coin, steps=steps)
    train(tmp_path / "sliced", coin, steps=3, slice=7)
    assert capsys.readouterr().out.count("--slice 7") == 1
