import csv
import importlib
import json
import re
import shlex
import shutil
import sys

import fake_hub
import pytest
from helpers import ROOT, read_lines, save_random_model, write_lines

from experiments.bench import __main__ as bench
from experiments.paper import __main__ as paper
from experiments.paper import claims, jobs
from experiments.paper.runs import EXHIBITS


def test_printed_commands_share_runs_and_put_what_they_need_first(tmp_path, capsys):
    paper.main(["--scale", "paper", "--print", "--out", str(tmp_path)])
    commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    folders = [words[words.index("--out") + 1] for words in commands]
    assert len(set(folders)) == len(folders) and not list(tmp_path.iterdir())
    assert sum(folder.endswith("1.5B-method_sls-seed1") for folder in folders) == 1
    for i, words in enumerate(commands):
        inputs = [word.rpartition("/")[0] for word in words[:-1] if word.startswith(str(tmp_path))]
        assert "--nproc_per_node=4" in words and set(inputs) <= set(folders[:i])


@pytest.fixture
def in_process(monkeypatch):
    """Runs each job's own arguments through its own main, without the seconds that a new process takes."""
    ran = []

    def execute(job, cfg):
        ran.append(job)
        try:
            importlib.import_module(job.module).main(
                job.arguments + ["--max_new_tokens", "12"] * (job.module == "eval")
            )
        except SystemExit:
            if not jobs.learned_nothing(job):
                raise

    monkeypatch.setattr(jobs, "execute", execute)
    return ran


@pytest.mark.slow
def test_every_paper_scale_command_runs_on_stand_ins_for_its_models_and_data(tmp_path, monkeypatch, coin, in_process):
    monkeypatch.chdir(tmp_path)
    for name in {entry.flags["model"] for exhibit in EXHIBITS.values() for entry in exhibit.entries}:
        shutil.copytree(coin["model"], tmp_path / "Qwen" / name)
    fake_hub.openr1(tmp_path, [fake_hub.openr1_row(f"toss {i}", "1", [fake_hub.trace(1)]) for i in range(400)])
    fake_hub.gsm8k(tmp_path, 40, answer=1)
    fake_hub.benchmarks(tmp_path)
    arguments = ["--scale", "paper", "--extra", "--max_new_tokens 12 --steps 2 --batch_size 4"]
    paper.main(arguments)

    results = tmp_path / "runs" / "paper" / "results"
    for name, exhibit in EXHIBITS.items():
        assert (results / f"{name}.png").exists() != ("table" in name)
        page = (results / f"{name}.md").read_text()
        assert all(entry.label in page for entry in exhibit.entries if entry.flags["model"] != "small only")
    with open(results / "table2.csv") as file:
        rows = {(row["row"], row["column"]): row for row in csv.DictReader(file)}
    scores = tmp_path / "runs/paper/Qwen2.5-Math-7B-method_sls-seed1/eval-main/results.json"
    row = rows["SLS, Qwen2.5-Math-7B", "average"]
    assert row["published"] == "51.8"
    assert float(row["mean"]) == pytest.approx(100 * json.loads(scores.read_text())["in_distribution_average"], 1e-3)
    levels = tmp_path / "runs" / "paper" / "levels"

    def problems_in(pattern):
        return [row["problem"] for path in levels.glob(pattern) for row in read_lines(path)]

    problems, held_out, rest = problems_in("t*-?.jsonl"), set(problems_in("test-*")), set(problems_in("rest-*"))
    assert len(set(problems)) == len(problems) == 440
    assert held_out and rest == set(problems) - held_out

    in_process.clear()
    paper.main(arguments)
    assert in_process == []
    paper.main([*arguments[:2], "--only", "figure5", "--extra", "--max_new_tokens 12 --steps 3 --batch_size 4"])
    assert sum(job.module == "eval" for job in in_process) == 4  # the models have changed, so their scores must


@pytest.mark.slow
def test_small_runs_take_the_best_rate_on_validation_and_tables_average_their_seeds(tmp_path, in_process):
    arguments = ["--only", "figure4", "--seeds", "1", "2", "--parallel", "1", "--extra", "--steps 3 --max_new_tokens 2"]
    paper.main([*arguments, "--out", str(tmp_path)])
    root = tmp_path / "small"
    with open(root / "results" / "figure4.csv") as file:
        row = next(row for row in csv.DictReader(file) if row["curve"] == "SLS")
    runs = [root / f"start2-method_sls-seed{seed}" for seed in (1, 2)]
    a, b = (read_lines(run / "metrics.jsonl")[0]["entropy"] for run in runs)
    assert (float(row["mean"]), float(row["stderr"])) == pytest.approx(((a + b) / 2, abs(a - b) / 2), abs=1e-3)
    for config in (json.loads(path.read_text()) for path in root.glob("search-*/config.json")):
        assert config["seed"] == 0 and all(name.endswith(":validation") for name in config["bench"])

    in_process.clear()  # on another machine, with the summaries alone, and as if the largest rate had won
    path = root / "results" / "runs" / "search-sls-lr_0.0016.json"
    summary = json.loads(path.read_text())
    summary["benchmarks"]["builtin:easy:validation"]["accuracy"] = 1.0
    path.write_text(json.dumps(summary))
    paper.main([*arguments, "--out", str(tmp_path / "other"), "--results", str(root / "results")])
    assert [job.folder.name for job in in_process] == ["start2", *(run.name for run in runs)]
    assert json.loads((in_process[-1].folder / "config.json").read_text())["lr"] == 1.6e-3


@pytest.mark.slow
def test_stored_results_are_not_returned_after_the_code_or_the_model_has_changed(
    tmp_path, monkeypatch, coin, in_process
):
    monkeypatch.chdir(tmp_path)
    model = shutil.copytree(coin["model"], tmp_path / "Qwen" / "Qwen2.5-Math-1.5B")
    fake_hub.benchmarks(tmp_path)
    extra = f"--data {coin['data']} --max_new_tokens 12 --steps 1 --batch_size 4 --lam 3"  # GRPO has no use for --lam
    arguments = ["--scale", "paper", "--only", "figure4", "--extra", extra]
    for _ in range(2):
        paper.main(arguments)
    assert len(in_process) == 2
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="other code"):
        patch.setattr(jobs, "source_hash", lambda file: "edited")
        paper.main(arguments)
    shutil.copy(*tmp_path.glob("runs/paper/*grpo*/model/model.safetensors"), model)
    with pytest.raises(SystemExit, match="another model"):
        paper.main(arguments)


def test_a_benchmarks_timing_is_kept_for_one_code_one_model_and_one_data_file(tmp_path, coin, monkeypatch):
    model, rows = shutil.copytree(coin["model"], tmp_path / "model"), shutil.copy(coin["data"], tmp_path)
    settings = bench.Settings(model=str(model), data=rows, out=str(tmp_path))
    changes = (
        lambda: None,
        lambda: save_random_model(model, "llama-tied"),
        lambda: write_lines(tmp_path / "rows.jsonl", read_lines(rows)[1:]),
        lambda: monkeypatch.setattr(bench, "source_hash", lambda file: "edited"),
    )
    files = [bench.timing_file(settings, "A", "ours", "0")]
    for change in changes:
        change()
        files.append(bench.timing_file(settings, "A", "ours", "0"))
    assert files[0] == files[1] and len(set(files)) == 4


def test_the_results_page_shows_what_the_committed_summaries_give(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "execute", lambda job, cfg: sys.exit(f"There is no summary of {job.folder}"))
    shutil.copytree(ROOT / "docs" / "results" / "runs", tmp_path / "runs")
    names = [*(f"{kind}{i}" for kind in ("table", "figure") for i in range(1, 7)), "cost"]
    paper.main(["--only", *names, "--results", str(tmp_path), "--out", str(tmp_path), "--parallel", "1"])
    page = (ROOT / "docs" / "results.md").read_text()
    for name in ("search", "claims", *names[:6]):
        rows = [line for line in (tmp_path / f"{name}.md").read_text().splitlines() if re.match(r"\| \w", line)]
        assert rows and [row for row in rows if row not in page] == []


@pytest.mark.parametrize(
    ("ours", "equal", "verdict"),
    [
        ([13, 14, 15], False, "held"),  # the noise is 2.78 * sqrt(2 / 3) = 2.27
        ([12, 13, 14], False, "within noise"),
        ([7, 8, 9], False, "not held"),
        ([13, 14, 15], True, "not held"),
        ([10, 11, 12], True, "within noise"),
        ([11, 11, 11], True, "held"),
    ],
)
def test_a_claim_is_judged_by_its_95_percent_interval(ours, equal, verdict):
    comparison = claims.Comparison("", ours, [10, 11, 12], equal)
    assert comparison.verdict == verdict == claims.verdict([comparison, claims.Comparison("", [9, 9], [1, 1])])
