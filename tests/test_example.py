"""examples/lineup.py, `make example`, and the comparison of methods in experiments/choosing.py."""

import re
import shlex
import shutil
import subprocess
from itertools import islice
from types import SimpleNamespace

import pytest
from helpers import ROOT, launch, read_lines, write_lines

from examples import lineup
from experiments import choosing
from support import toy


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("Ann, Bob, Eve", 1),
        ("So: 1. Ann 2. Eve 3. Bob.", 1),
        ("Bob, Ann, Eve", 0),
        ("Ann, Bob", 0),
        ("Ann, Bob, Eve, Tom", 0),
        ("Ann, Bob, Eve or Bob, Eve, Ann", 0),
        ("", 0),
    ],
)
def test_any_order_that_obeys_the_rules_is_right_and_nothing_else(response, reward):
    assert lineup.verify(response, SimpleNamespace(extra={"rules": [["Ann", "Bob"], ["Ann", "Eve"]]})) == reward


def test_no_puzzle_is_in_two_splits_and_every_solution_is_right(tmp_path):
    lineup.write_puzzles(tmp_path)
    rows = [row for split in lineup.SPLITS for row in read_lines(tmp_path / f"{split}.jsonl")]
    assert len({frozenset(map(tuple, row["rules"])) for row in rows}) == len(rows) == 4900
    assert all(lineup.verify(row["solution"], SimpleNamespace(extra=row)) for row in rows)
    assert min(row["chance"] for row in rows if len(row["rules"]) == 4) == 1 / 120  # a chain


@pytest.mark.slow
def test_make_example_runs_on_a_stand_in_for_the_model(checkout, coin):
    shutil.copytree(coin["model"], checkout / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    recipe = subprocess.check_output(["make", "-sn", "example", "PYTHON=python"], cwd=ROOT, text=True)
    for program, *words in map(shlex.split, recipe.replace("\\\n", " ").splitlines()):
        if program == "python":
            launch(*words, *["--steps", 2] * (words[0] == "sls.py"), cwd=checkout)
    assert read_lines(checkout / "runs/example/metrics.jsonl")[0]["sft_share"] == 1
    assert (checkout / "runs/example/plot.png").exists()


def test_flawed_demonstrations_keep_their_answers_and_pass_the_filters(tmp_path, prepared):
    rows = [row for _, row in islice(toy.records("easy", "train"), 400)]
    flawed = choosing.under("flawed", rows)
    steps = [
        (a, b)
        for row, other in zip(rows, flawed, strict=True)
        for a, b in zip(*(re.findall(r"=\d+,", each["solution"]) for each in (row, other)), strict=True)
    ]
    assert sum(a != b for a, b in steps) / len(steps) == pytest.approx(choosing.FLAWED, abs=0.05)
    for condition, demonstrations in (("flawed", 400), ("scarce", 20)):
        write_lines(tmp_path / "a.jsonl", choosing.under(condition, rows))
        kept, _ = prepared(tmp_path / "a.jsonl")
        assert (len(kept), sum(bool(row.solution) for row in kept)) == (400, demonstrations)


def test_a_timed_run_takes_the_steps_that_begin_before_its_deadline(tmp_path, coin, monkeypatch):
    clock = SimpleNamespace(now=1)
    update = choosing.sls.update

    def slow_update(*arguments):
        clock.now += 10
        return update(*arguments)

    monkeypatch.setattr(choosing.sls, "update", slow_update)
    monkeypatch.setattr(choosing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    for method in ("sls", "sft"):
        result = choosing.run(coin | {"method": method, "bench": [coin["data"]], "out": tmp_path / method}, 25)
        assert (result["steps"], len(result["accuracy"])) == (3, 1)


def test_the_search_climbs_to_the_best_rate_on_seed_0_and_reports_other_seeds():
    study = object.__new__(choosing.Study)
    study.task, study.cfg = choosing.TASKS["arithmetic"], choosing.Settings()
    study.trial = lambda _, rates, seed: {"rates": rates, "seed": seed, "accuracy": [-abs(rates["grpo"] - 1e-5)]}
    results = study.compare("all", "sft_then_rl", {"sft": 1e-3})
    assert {result["rates"]["grpo"] for result in results if not result["seed"]} == {3e-6, 1e-5, 3e-5, 1e-4, 3e-4}
    assert [(result["seed"], result["rates"]) for result in results[-3:]] == [
        (seed, {"sft": 1e-3, "grpo": 1e-5}) for seed in (1, 2, 3)
    ]


@pytest.mark.parametrize("task", choosing.TASKS)
def test_the_results_page_shows_what_the_committed_runs_give(tmp_path, task):
    choosing.write_results(tmp_path / task, read_lines(ROOT / "docs" / "results" / f"choosing-{task}.jsonl"))
    assert (tmp_path / f"{task}.md").read_text() in (ROOT / "docs" / "results.md").read_text()
