"""A run's folder is enough to go on, nothing in it is lost, damage is noticed, and its scores are held out."""

import json
import os
import shutil

import pytest
from helpers import ROOT, assert_same_run, launch, read_lines, same_weights, steps_done, train, write_lines

import data
import eval as evaluation
import sls
from experiments import baselines
from experiments.paper.jobs import as_arguments
from support import model as models
from support.rows import Row, question


@pytest.fixture(scope="module")
def whole(coin, tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), coin)


@pytest.fixture
def own(tmp_path, coin, monkeypatch):
    """The coin's flags, on a model, a data folder and a cache that a test may move or damage."""
    monkeypatch.setenv("SLS_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    rows = shutil.copy(coin["data"], tmp_path / "data")
    return coin | dict(model=shutil.copytree(coin["model"], tmp_path / "start"), data=tmp_path / "data" / rows)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    path.write_bytes(content)


# ---- Going on ----


def test_a_run_goes_on_without_its_model_its_data_its_benchmark_or_the_cache(tmp_path, own, whole):
    flags = own | dict(bench=write_lines(tmp_path / "data" / "test.jsonl", [{"problem": "other", "answer": "1"}]))
    train(tmp_path / "run", flags, steps=2)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/inputs/**/*") if path.stem != "inputs"}
    for name in ("start", "data", "cache"):
        shutil.rmtree(tmp_path / name)
    run = train((tmp_path / "run").rename(tmp_path / "moved"), flags).rename(tmp_path / "run")
    assert_same_run(run, whole)
    [line] = read_lines(run / "benchmarks" / "graded.jsonl")
    assert (line["benchmark"], line["id"]) == ("test", "test.jsonl:1")
    assert written == {path: path.stat().st_mtime_ns for path in written}


def test_a_model_and_data_are_known_under_new_names_and_others_are_refused(tmp_path, own, whole):
    run = train(tmp_path / "run", own, steps=2)
    moved = dict(model=own["model"].rename(tmp_path / "elsewhere"), data=own["data"].rename(tmp_path / "renamed.jsonl"))
    for name, value in (("model", whole / "model"), ("data", "typo.jsonl"), ("data", [moved["data"]] * 2)):
        with pytest.raises(SystemExit, match=f"holds another run: --{name}"):
            train(run, own | moved | {name: value})
    assert_same_run(train(run, own | moved), whole)
    write_lines(moved["data"], read_lines(moved["data"])[1:])
    with pytest.raises(SystemExit, match="holds another run: --data"):
        train(run, own | moved, resume_anyway=True)


def test_runs_may_lie_inside_their_data_folder(tmp_path, own, whole):
    for name, steps in (("first", 2), ("second", None), ("first", None)):
        run = train(tmp_path / "data" / name, own, data=tmp_path / "data", steps=steps)
    assert same_weights(run, whole) and same_weights(tmp_path / "data" / "second", whole)
    own["data"].rename(tmp_path / "data" / "other_test.jsonl").write_text("{}")  # only another split is left
    train(run, own, data=tmp_path / "data", epochs=2)


def test_a_run_keeps_its_rows_and_its_stages_after_an_edit_that_drops_a_row(tmp_path, coin, checkout):
    flags = coin | dict(method="sft_then_rl", epochs=2)
    run = train(tmp_path / "run", flags, baselines.main, steps=2)
    source = (checkout / "data.py").read_text()
    assert source.count("if not has_room[i]:") == 1
    (checkout / "data.py").write_text(source.replace("if not has_room[i]:", "if not has_room[i] or i == 3:"))
    assert "21 usable" in launch("data.py", coin["data"], cwd=checkout).stderr
    words = ["-m", "experiments.baselines", *as_arguments(flags | dict(out=run))]
    assert "source has changed" in launch(*words, cwd=checkout, check=False).stderr
    launch(*words, "--resume_anyway", cwd=checkout)
    assert_same_run(run, train(tmp_path / "whole", flags, baselines.main))


def test_raising_epochs_goes_on_and_the_last_line_says_what_ended_the_run(tmp_path, coin, capsys):
    for limits, prompts, advice in (
        (dict(steps=1), 6, "--steps"),
        (dict(steps=99), 22, "--epochs"),
        (dict(epochs=2), 44, "--epochs"),
    ):
        assert read_lines(train(tmp_path, coin, **limits) / "metrics.jsonl")[-1]["prompts"] == prompts
        assert capsys.readouterr().out.endswith(f"Raise {advice} to go on.\n")


# ---- Format version 1 ----


@pytest.fixture
def version1(tmp_path, monkeypatch):
    """Resumes a copy of the fixture, whose files are older than its run. Its cache is empty."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "version1", tmp_path, dirs_exist_ok=True)
    os.utime(tmp_path / "rows.jsonl", (0, 0))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLS_CACHE", str(tmp_path / "empty"))
    flags = dict(model="start", data="rows.jsonl", batch_size=2, rollout_batch=6, max_new_tokens=6, lr=0.01)
    return lambda **more: read_lines(train(tmp_path / "run", flags, resume_anyway=True, **more) / "metrics.jsonl")


@pytest.mark.parametrize("cached", [True, False])
def test_a_version_1_folder_is_migrated_once_and_resumes(tmp_path, version1, monkeypatch, capsys, cached):
    saved = json.loads((tmp_path / "run" / "checkpoint" / "state.json").read_text())
    before = read_lines(tmp_path / "run" / "metrics.jsonl")
    assert saved["format_version"] == 1 and saved["ranks"] == 2 and saved["state"]["queue"]
    shutil.rmtree(tmp_path / "start")
    if cached:
        monkeypatch.setenv("SLS_CACHE", str(tmp_path / "cache"))
        (tmp_path / "moved").mkdir()
        (tmp_path / "rows.jsonl").rename(tmp_path / "moved" / "rows.jsonl")
    version1(steps=2, data="moved/rows.jsonl" if cached else "rows.jsonl")
    assert ("prepared again" in capsys.readouterr().out) != cached
    shutil.rmtree(tmp_path / "cache")
    next(tmp_path.rglob("rows.jsonl")).unlink()
    metrics = version1(data="moved/rows.jsonl" if cached else "rows.jsonl")
    assert metrics[:1] == before and metrics[-1]["prompts"] == 8
    # Steps 2 and 3 train on the saved queue, so their losses follow from the saved weights and moments alone.
    assert [line["loss"] for line in metrics[1:3]] == pytest.approx(json.loads((tmp_path / "losses.json").read_text()))


@pytest.mark.parametrize(
    ("name", "more"), [("version2", {}), ("version2_lora_slices", dict(lora_rank=2, slice=2, rollout_batch=2))]
)
def test_a_version_2_folder_resumes(tmp_path, name, more):
    """Release 0.4.0 wrote the second, with groups unfinished."""
    shutil.copytree(ROOT / "tests" / "fixtures" / name, tmp_path, dirs_exist_ok=True)
    flags = dict(model="start", data="rows.jsonl", batch_size=2, rollout_batch=6, max_new_tokens=6, lr=0.01, kl=0.1)
    metrics = read_lines(train(tmp_path / "run", flags | more, resume_anyway=True) / "metrics.jsonl")
    assert [line["loss"] for line in metrics] == pytest.approx(json.loads((tmp_path / "losses.json").read_text()))


def test_a_version_1_run_ends_when_fewer_rows_are_prepared_than_it_has_used(version1, monkeypatch, capsys):
    prepare = data.prepare
    monkeypatch.setattr(data, "prepare", lambda *arguments: list(prepare(*arguments))[:5])
    assert version1(epochs=2)[-1]["prompts"] == 10
    assert "rows that differ" in capsys.readouterr().out


def test_a_version_1_run_refuses_edited_data(tmp_path, version1, monkeypatch):
    monkeypatch.setenv("SLS_CACHE", str(tmp_path / "cache"))
    write_lines(tmp_path / "rows.jsonl", read_lines(tmp_path / "rows.jsonl")[1:])
    with pytest.raises(SystemExit, match="--data has been written since"):
        version1()


# ---- Loss and damage ----


@pytest.mark.parametrize("harm", [os.unlink, flip_a_bit])
def test_a_run_goes_on_from_the_copy_of_a_lost_state_file(tmp_path, coin, whole, capsys, harm):
    harm(train(tmp_path, coin, steps=2) / "checkpoint" / "state.json")
    assert_same_run(train(tmp_path, coin), whole)
    assert "Resuming after step 2" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("pattern", "harm"),
    [
        ("checkpoint/*/weights-0.safetensors", flip_a_bit),
        ("checkpoint/*/exp_avg_sq-0.safetensors", flip_a_bit),
        ("checkpoint/*/others.safetensors", os.unlink),
        ("checkpoint/**/state.json", os.unlink),
        ("inputs/rows-0.jsonl", flip_a_bit),
        ("inputs/model/tokenizer.json", flip_a_bit),
        ("inputs/inputs.json", flip_a_bit),
        ("config.json", os.unlink),
    ],
)
def test_a_damaged_file_is_named_and_nothing_is_changed(tmp_path, coin, pattern, harm):
    harmed = sorted(train(tmp_path, coin, steps=2).glob(pattern))
    for path in harmed:
        harm(path)
    before = contents(tmp_path)
    with pytest.raises(SystemExit, match=f"^{harmed[0]} is damaged[^\n]*$"):
        train(tmp_path, coin, steps=2)
    assert contents(tmp_path) == before


def test_a_cache_file_that_was_cut_short_is_prepared_again(tmp_path, own, whole, capsys):
    train(tmp_path / "first", own, steps=1)
    [path] = tmp_path.glob("cache/*.jsonl")
    write_lines(path, read_lines(path)[:5])
    assert_same_run(train(tmp_path / "second", own), whole)
    assert f"{path} is damaged" in capsys.readouterr().out


def test_a_finished_runs_missing_or_stale_model_is_written_again(tmp_path, coin, whole):
    run = train(tmp_path / "run", coin, steps=1)
    early = shutil.copy(run / "model" / "model.safetensors", tmp_path)
    saved_at = (train(run, coin) / "model" / "model.safetensors").stat().st_mtime_ns
    assert (train(run, coin) / "model" / "model.safetensors").stat().st_mtime_ns == saved_at
    for harm in (lambda: shutil.rmtree(run / "model"), lambda: shutil.copy(early, run / "model")):
        harm()
        assert_same_run(train(run, coin), whole)


def test_a_start_model_that_is_saved_again_while_it_is_read_is_refused(tmp_path, own, monkeypatch):
    load_tensors = models.load_tensors

    def read_during_a_save(files, config):
        files[0].touch()
        return load_tensors(files, config)

    monkeypatch.setattr(models, "load_tensors", read_during_a_save)
    with pytest.raises(SystemExit, match="saved again"):
        train(tmp_path / "run", own)


def test_the_best_model_outlives_a_collapse_a_resume_and_new_benchmarks(tmp_path, coin, monkeypatch):
    quick, accuracies = evaluation.quick, iter([0.0, 0.5, 1.0, 0.2, 0.9, 0.1, 0.0])
    monkeypatch.setattr(evaluation, "quick", lambda *args: quick(*args) | {"eval_accuracy": next(accuracies)})
    flags = coin | dict(bench=coin["data"], eval_every=1, keep_every=2, epochs=2)
    run = train(train(tmp_path / "run", flags, steps=3), flags, steps=4)
    assert sorted(path.name for path in (run / "models").iterdir()) == ["step-2", "step-4"]
    assert json.loads((run / "best" / "evaluation.json").read_text())["step"] == 2
    weights = [(run / name / "model.safetensors").read_bytes() for name in ("best", "models/step-2", "model")]
    assert weights[0] == weights[1] != weights[2] == (run / "models/step-4/model.safetensors").read_bytes()
    assert json.loads((run / "benchmarks" / "results.json").read_text())["settings"]["weights"].endswith("step 4")

    train(run, flags, steps=5, eval_problems=3)
    assert json.loads((run / "best" / "evaluation.json").read_text())["step"] == 5
    assert [path.read_bytes() for path in run.glob("best-*/model.safetensors")] == weights[:1]
    flip_a_bit(run / "best" / "model.safetensors")
    train(run, flags, steps=6, eval_problems=3)
    assert json.loads((run / "best" / "evaluation.json").read_text())["step"] == 6


# ---- Scores ----


def test_rows_of_a_benchmark_are_left_out_of_training_at_the_first_launch_alone(tmp_path, coin, capsys):
    rows = read_lines(coin["data"])
    first = write_lines(tmp_path / "first.jsonl", [row | {"problem": row["problem"].upper()} for row in rows[:5]])
    run = train(tmp_path / "run", coin, bench=first, steps=1)
    printed = capsys.readouterr().out
    assert "17 rows" in printed and "5 left out: they are in a --bench" in printed and "held-out accuracy" in printed

    train(run, coin, bench=[first, write_lines(tmp_path / "added.jsonl", rows[3:8])])
    printed = capsys.readouterr().out
    assert "added is not held out: 3 of its" in printed and "held-out" not in printed
    assert {line["id"] for line in read_lines(run / "samples.jsonl")} == {f"rows.jsonl:{i}" for i in range(6, 23)}
    scores = json.loads((run / "benchmarks" / "results.json").read_text())["benchmarks"]
    assert (scores["first"]["trained_on"], scores["added"]["trained_on"]) == (0, 3)


def test_a_benchmark_that_is_the_training_source_is_trained_on_and_never_called_held_out(tmp_path, coin, capsys):
    train(tmp_path, coin, bench=coin["data"], steps=1)
    printed = capsys.readouterr().out
    assert "22 rows" in printed and "not held out" in printed and "held-out" not in printed


@pytest.mark.parametrize(
    ("a", "b", "same"),
    [
        ("What is 2 + 2?", " what is  2+2 ?", True),
        ("Caf\u00e9\u00a02?", "Cafe\u0301 2?", True),
        ("Add 1 2", "Add 12", False),
        ("Which?\n\n(A) x\n(B) y\n\nBox it.", "Which?\n\n(A) y\n(B) x\n\nBox it.", True),
        ("Which?\n\n(A) x\n(B) y\n\nBox it.", "Which?\n\n(A) x\n(B) z\n\nBox it.", False),
    ],
)
def test_two_rows_are_one_problem_when_all_that_is_asked_is_the_same(a, b, same):
    assert (question(Row("", a, "", "", "")) == question(Row("", b, "", "", ""))) is same


def test_a_repeated_flag_adds_to_its_list(tmp_path, coin):
    other = write_lines(tmp_path / "other.jsonl", [{"problem": "other", "answer": "1"}])
    tests = [write_lines(tmp_path / f"{name}.jsonl", [{"problem": name, "answer": "1"}]) for name in "ab"]
    more = ["--data", other, "--bench", tests[0], "--bench", tests[1]]
    sls.main([*as_arguments(coin | dict(out=tmp_path / "run")), *map(str, more)])
    assert len(read_lines(tmp_path / "run" / "samples.jsonl")) == 23
    assert [line["benchmark"] for line in read_lines(tmp_path / "run" / "benchmarks" / "graded.jsonl")] == ["a", "b"]


@pytest.mark.parametrize(
    ("flags", "answer", "reason"),
    [
        (dict(model="tiny", max_new_tokens=1), "1", "cut off"),
        (dict(model="tiny", max_new_tokens=40), "1", "no rollout has a .boxed"),
        ({}, "2", "no rollout was correct"),
    ],
)
def test_a_run_with_no_gradient_says_why_at_once_and_fails(tmp_path, coin, capsys, flags, answer, reason):
    rows = write_lines(tmp_path / "rows.jsonl", [{"problem": f"{i}", "answer": answer} for i in range(4)])
    for _ in ("the first launch", "a later one"):
        with pytest.raises(SystemExit, match=f"No step had a gradient.*({reason})"):
            train(tmp_path / "run", coin | flags, data=rows, alpha=1, rollout_batch=4)
    assert "No step has had a gradient so far" in capsys.readouterr().out and steps_done(tmp_path / "run") == 1


def test_a_gpu_that_cannot_be_used_stops_all_but_the_demo_unless_it_is_hidden(tmp_path, monkeypatch):
    (tmp_path / "nvidia0").touch()
    monkeypatch.setattr("support.ranks.NVIDIA_DEVICES", str(tmp_path / "nvidia[0-9]*"))
    assert sls.configure({}).preset == "demo"  # conftest hides the devices
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    monkeypatch.setattr("torch.cuda.init", lambda: (_ for _ in ()).throw(RuntimeError("The driver is too old")))
    for main, words in ((sls.main, []), (sls.main, ["--model", "tiny"]), (evaluation.main, ["--model", "tiny"])):
        with pytest.raises(SystemExit, match="NVIDIA GPU.*CUDA_VISIBLE_DEVICES=.*driver is too old"):
            main([*words, "--out", str(tmp_path / "out")])
    assert sls.configure({"preset": "demo"}).model == "tiny"
