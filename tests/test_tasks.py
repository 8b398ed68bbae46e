"""A user's own task, from one file; the optional settings; and training from a script."""

import json
import math
import shutil
from pathlib import Path
from statistics import fmean, pstdev

import pyarrow.parquet
import pytest
from helpers import assert_same_run, evaluate, launch, read_lines, train, write_lines

import rewards
import sls
from support.rows import Row

GRADED = """
from rewards import Reward

def verify(response, row):
    print("a verifier may print")
    return row.extra["Top"] if response == "perfect" else len(response) % 4 - 1

REWARD = Reward("Be perfect.", core=verify, core_low=-1, core_high=2)
"""
ROW = Row("rows.jsonl:7", "p", "", "", "")


@pytest.fixture
def task(tmp_path):
    def write(source, name="task.py"):
        (tmp_path / name).write_text(source)
        return str(tmp_path / name)

    return write


def returning(expression):
    return f"import time\nfrom rewards import Reward\nREWARD = Reward('', core=lambda response, row: {expression})"


@pytest.fixture
def graded(tmp_path, coin, task):
    rows = [{"problem": f"{i}", "solution": "perfect" if i % 2 else "poor", "Top": 2} for i in range(22)]
    return coin | dict(reward=task(GRADED), data=write_lines(tmp_path / "rows.jsonl", rows))


def test_a_graded_verifier_sets_mastery_d_max_the_filter_and_the_demonstrations(tmp_path, graded, capsys):
    run = train(tmp_path / "run", graded, bench=graded["data"], log_tokens=True, epochs=2)
    assert "box" not in capsys.readouterr().out.replace(str(tmp_path), "")
    samples = read_lines(run / "samples.jsonl")
    assert {r for s in samples for r in s["core"]} == {-1, 0, 1, 2}
    for s in samples:
        M = fmean((r + 1) / 3 for r in s["core"])
        assert s["M"] == pytest.approx(M) and (s["step"] is None) == (min(s["core"]) == 2)
        assert len(s["demo_ids"] or ()) == (len("perfect") + 1) * (int(s["id"].split(":")[1]) % 2 == 0)
        if s["demo_ids"] and s["step"]:
            assert s["alpha"] == pytest.approx(min(1, 2 * math.expm1(M) * pstdev(s["core"]) / 1.5))
    lines = read_lines(run / "benchmarks" / "graded.jsonl")
    [score] = json.loads((run / "benchmarks" / "results.json").read_text())["benchmarks"].values()
    marks = [len(line["response"]) % 4 - 1 for line in lines]
    assert (score["core_reward"], score["accuracy"]) == pytest.approx((fmean(marks), marks.count(2) / 22))
    assert [line["question"] for line in lines] == [f"{i}" for i in range(22)]


def test_the_tasks_file_and_what_it_imports_are_part_of_the_source(tmp_path, graded, task):
    task("SCALE = 1", "beside.py")
    flags = graded | dict(reward=task("import beside\n" + GRADED))
    train(tmp_path / "run", flags, steps=1)
    task("SCALE = 2", "beside.py")
    with pytest.raises(SystemExit, match="source has changed"):
        train(tmp_path / "run", flags)


def test_eval_asks_for_a_models_verifier_and_never_runs_a_file_that_the_model_names(tmp_path, graded, monkeypatch):
    model = train(tmp_path / "run", graded, steps=1, system_prompt="Mine.") / "model"
    monkeypatch.chdir(tmp_path)
    flags = dict(model=model, bench=graded["data"], max_new_tokens=4)
    with pytest.raises(SystemExit, match="^[^\n]*trained with the reward task.py[^\n]*--reward.$"):
        evaluate(tmp_path / "eval", **flags)
    assert evaluate(tmp_path / "eval", **flags, reward="task.py")["settings"]["system_prompt"] == "Mine."


def test_a_model_carries_its_system_prompt_to_a_checkout_without_its_reward(tmp_path, coin, task):
    reward = task("from rewards import Reward\nREWARD = Reward('Box it.', lambda text, label: 0.0, 0.0, 1.0)")
    flags = dict(model=train(tmp_path / "run", coin, reward=reward, steps=1) / "model", bench=coin["data"])
    for more, prompt in (
        ({}, "Box it."),
        ({"system_prompt": "Or not."}, "Or not."),
        ({"reward": "base"}, rewards.BASE_PROMPT),
    ):
        assert evaluate(tmp_path / "eval", **flags, **more, max_new_tokens=2)["settings"]["system_prompt"] == prompt


def test_other_columns_keep_their_names_and_types(tmp_path, task):
    extra = {"Target": 7, "numbers": [1.0, 2.5], "id": "007", "meta": {"ok": True, "none": None}, "answer": 7}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"problem": "p"} | extra]), tmp_path / "a.parquet")
    sources = tmp_path / "a.parquet", write_lines(tmp_path / "a.jsonl", [{"problem": "p"} | extra])
    printed = launch("data.py", *sources, "--reward", task(returning("1"))).stdout
    assert printed == (json.dumps({"problem": "p", "answer": "7", "solution": None, "extra": extra}) + "\n") * 2


def test_a_verifier_that_raises_stops_the_run_with_its_traceback_and_the_row(tmp_path, coin, task):
    reward = task(returning("row.extra['target']"))
    with pytest.raises(SystemExit, match=r'(?s)task.py", line 3.*KeyError.*rows.jsonl:1.*toss 0') as stop:
        train(tmp_path / "run", coin, reward=reward)
    assert "workers.py" not in stop.value.code


@pytest.mark.parametrize(
    ("value", "message"), [("1.5", "gave 1.5"), ("float('nan')", "gave nan"), ("None", "not a number")]
)
def test_a_value_outside_the_range_stops_the_run(task, value, message):
    with rewards.start_checker(task(returning(value))) as checker, pytest.raises(SystemExit, match=message):
        checker.grade("", ROW).result()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "defines a REWARD"),
        ("1 / 0", r'(?s)task.py", line 1.*ZeroDivision'),
        (GRADED.replace("high=2", "high=-1"), "below"),
    ],
)
def test_a_bad_task_file_is_named(task, source, message):
    with pytest.raises(SystemExit, match=message):
        rewards.load(task(source))


def test_a_verifier_that_spins_or_sleeps_is_killed_and_counted(tmp_path, task):
    limits = "if sys.flags.safe_path:  # in a worker alone\n    workers.CHECK_SECONDS, workers.WAIT_SECONDS = 0.3, 2"
    slow = "sum(range(10**12)) if response == 'spin' else time.sleep(99) if response == 'sleep' else 1"
    file = write_lines(tmp_path / "saved.jsonl", [{"response": ["spin", "sleep", "fine", "fine"]}])
    reward = task(f"import sys\nfrom support import workers\n{limits}\n{returning(slow)}")
    score = evaluate(tmp_path / "out", responses=file, reward=reward)["benchmarks"]["saved"]
    assert (score["checks_killed"], score["accuracy"]) == (2, 0.5)


# ---- Optional settings ----


def test_the_learning_rate_warms_up_and_decays_as_the_first_launch_planned(tmp_path, coin):
    for steps in (4, 6):
        train(tmp_path, coin, epochs=9, steps=steps, warmup_steps=2, lr_decay="linear")
    factors = [line["lr"] / coin["lr"] for line in read_lines(tmp_path / "metrics.jsonl")]
    assert factors == pytest.approx([0.5, 0.775, 0.55, 0.325, 0.1, 0.1])


def test_without_steps_decay_follows_the_prompts_used(tmp_path, coin):
    metrics = read_lines(
        train(tmp_path, coin, lr_decay="cosine", rollout_batch=4, alpha=0.5, group_size=12) / "metrics.jsonl"
    )
    expected = [0.1 + 0.9 * math.cos(math.pi / 2 * used / 22) ** 2 for used in (0, 4, 8, 12, 16)]
    assert [line["lr"] / coin["lr"] for line in metrics[:5]] == pytest.approx(expected)
    assert all(line["kl"] is None for line in metrics) and not list(tmp_path.glob("inputs/model/*.safetensors"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_with_kl_resumes_bit_for_bit_without_its_start_model(tmp_path, coin, dtype):
    flags = coin | dict(kl=0.1, lr=0.01, dtype=dtype, model=shutil.copytree(coin["model"], tmp_path / "start"))
    whole, run = train(tmp_path / "whole", flags), train(tmp_path / "run", flags, steps=2)
    shutil.rmtree(tmp_path / "start")
    assert_same_run(train(run, flags), whole)
    kl = [line["kl"] for line in read_lines(run / "metrics.jsonl")]
    assert kl[0] < 1e-5 < kl[-1]


# ---- From a script ----


def test_train_takes_plain_settings_and_returns_the_final_scores(tmp_path, coin, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scores = sls.train(sls.Settings(model=coin["model"], data=[coin["data"]], bench=[coin["data"]], max_new_tokens=12))
    assert scores == json.loads(Path("runs/paper/benchmarks/results.json").read_text())["benchmarks"]
    assert scores["rows"]["problems"] == 22


def test_an_interrupted_script_lets_go_of_its_folder_and_its_workers(tmp_path, graded, monkeypatch):
    cfg, checkers, start = sls.Settings(**graded, out=tmp_path / "run"), [], sls.start_checker
    monkeypatch.setattr(sls, "start_checker", lambda name: checkers.append(start(name)) or checkers[-1])

    def interrupted(groups, state, cfg, last):
        if groups:
            raise KeyboardInterrupt
        return sls.sls(groups, state, cfg, last)

    with pytest.raises(KeyboardInterrupt) as kept_by_a_notebook:
        sls.train(cfg, interrupted)
    assert checkers[0].workers and all(worker.poll() is not None for worker in checkers[0].workers.values())
    assert kept_by_a_notebook.traceback and sls.train(cfg) == {}
