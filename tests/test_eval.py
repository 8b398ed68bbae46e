import itertools
import json
import shutil
from statistics import fmean

import fake_hub
import pytest
import torch
import transformers
from helpers import evaluate, read_lines, save_random_model, write_lines
from safetensors.torch import load_file, save_file

import eval as evaluation
from rewards import BASE_PROMPT
from support.benchmarks import BENCHMARKS
from support.chat import Chat
from support.layouts import Columns, read_rows
from support.model import stored_weights
from support.rows import Notes


def test_pass_at_k_is_the_mean_over_all_draws():
    verdicts = [True, False, False, True, False, False, False]
    for k in range(1, 8):
        assert evaluation.pass_at(k, 7, 2) == pytest.approx(fmean(map(any, itertools.combinations(verdicts, k))))


def test_saved_responses_are_graded_in_order_with_worked_scores(tmp_path, capsys):
    tagged = "<think>a</think><answer>\\boxed{0.5}</answer>"
    rows = [("a", tagged), ("b", "\\boxed{2}"), ("a", "1/2"), ("b", ""), ("c", "\\boxed{1/2}"), ("c", tagged)]
    file = write_lines(tmp_path / "saved.jsonl", [{"Problem": p, "Response": r, "Answer": 0.5} for p, r in rows])
    scores = evaluate(tmp_path / "out", responses=file)["benchmarks"]["saved"]
    assert [line["correct"] for line in read_lines(tmp_path / "out" / "graded.jsonl")] == [1, 0, 0, 0, 1, 1]
    assert (scores["accuracy"], scores["k"], scores["format"]) == (0.5, 2, pytest.approx(1 / 3))
    assert scores["stderr"] == pytest.approx(0.5 / 3**0.5)
    assert scores["pass_at"] == {"1": 0.5, "2": pytest.approx(2 / 3)}
    headings, row = capsys.readouterr().out.splitlines()[:2]
    assert headings.endswith("avg@k  std err   pass@k   no box  cut off   format     type   killed")
    assert row.split() == ["saved", "3", "2", "50.0%", "28.9%", "66.7%", "33.3%", "-", "33.3%", "-", "0"]


def test_a_list_holds_a_problems_responses(tmp_path):
    file = write_lines(tmp_path / "a.jsonl", [{"response": ["\\boxed{72}", "\\boxed{7}"], "answer": "So.\n#### 72"}])
    assert evaluate(tmp_path / "out", responses=file)["benchmarks"]["a"]["pass_at"] == {"1": 0.5, "2": 1}


def test_every_benchmark_loads_by_the_protocol_and_a_local_copy_scores_the_same(tmp_path, monkeypatch, coin):
    monkeypatch.chdir(tmp_path)
    fake_hub.benchmarks(tmp_path)
    fake_hub.gsm8k(tmp_path, 1)
    flags = dict(model=coin["model"], max_new_tokens=12)
    results = evaluate(tmp_path / "hub", bench=list(BENCHMARKS), **flags)
    scores = results["benchmarks"]
    assert results["settings"]["temperature"] == 0.6 and list(scores) == list(BENCHMARKS)
    assert [name for name in scores if scores[name]["k"] == 32] == ["aime24", "aime25", "amc", "amc23"]
    assert all(0.1 < scores[name]["accuracy"] < 0.7 for name in ("aime24", "aime25", "amc", "amc23"))
    assert results["in_distribution_average"] == fmean(scores[name]["accuracy"] for name in evaluation.IN_DISTRIBUTION)

    copies = {"amc": "AI-MO/aimo-validation-amc", "gpqa": "Idavidrein/gpqa", "aime25": "math-ai/aime25"}
    local = [f"{name}={next((tmp_path / folder / 'data').iterdir())}" for name, folder in copies.items()]
    assert evaluate(tmp_path / "local", bench=local, **flags)["benchmarks"] == {name: scores[name] for name in copies}


def test_options_are_shuffled_by_the_seed_and_the_letter_follows(tmp_path):
    def read(record, seed):
        [(row, _)] = read_rows(str(write_lines(tmp_path / "a.jsonl", [record])), "test", Columns(), Notes(), seed)
        return row

    record = {"question": "q", "options": [*"wxyz", "N/A"], "answer": "C"}
    rows = [read(record, seed) for seed in (*range(20), 0)]
    assert all(f"({row.answer}) y" in row.problem and "N/A" not in row.problem for row in rows)
    assert {row.answer for row in rows} == set("ABCD") and rows[0] == rows[-1]
    pointing = record | {"options": ["w", "x", "None of the above"]}
    assert {read(pointing, seed).answer for seed in range(9)} == {"C"}


def test_a_finished_benchmark_is_skipped_only_under_the_same_settings(tmp_path, coin, capsys):
    flags = dict(model=coin["model"], bench=coin["data"], max_new_tokens=3, k=4)
    first = evaluate(tmp_path, **flags)
    assert 0 < first["benchmarks"]["rows"]["cut_off"] < 1 and "already" not in capsys.readouterr().out
    assert evaluate(tmp_path, **flags) == first and "already" in capsys.readouterr().out
    assert evaluate(tmp_path, **flags, seed=1)["benchmarks"] != first["benchmarks"]


def test_someone_elses_results_are_not_overwritten(tmp_path):
    (tmp_path / "results.json").write_text("mine")
    with pytest.raises(SystemExit, match="not ours"):
        evaluate(tmp_path, responses="any.jsonl")
    assert (tmp_path / "results.json").read_text() == "mine"


@pytest.mark.parametrize(("model", "message"), [("run", "Its model is .*run/model"), ("run/model", "no folder here")])
def test_a_wrong_model_path_is_named_and_leaves_no_folder_behind(tmp_path, model, message):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.jsonl").touch()
    with pytest.raises(SystemExit, match=message):
        evaluate(tmp_path / "out", model=tmp_path / model)
    assert not (tmp_path / "out").exists()


def test_a_model_may_have_a_log_beside_it_and_a_problem_must_leave_room_for_a_token(tmp_path, coin):
    model = shutil.copytree(coin["model"], tmp_path / "model")
    (model / "metrics.jsonl").touch()
    rows = write_lines(tmp_path / "rows.jsonl", [{"problem": "x" * 30, "answer": "1"}])
    length = len(Chat(transformers.AutoTokenizer.from_pretrained(model), BASE_PROMPT).prompt_ids("x" * 30))
    assert evaluate(tmp_path / "out", model=model, bench=rows, context=length + 1)["benchmarks"]["rows"]["tokens"] == 1
    with pytest.raises(SystemExit, match="rows.jsonl:1: .*--context"):
        evaluate(tmp_path / "out", model=model, bench=rows, context=length)


def test_a_mistyped_answer_column_is_not_replaced_by_the_solutions_box(tmp_path):
    rows = write_lines(tmp_path / "rows.jsonl", [{"problem": "a", "gold": "1", "solution": r"\boxed{2}"}])
    with pytest.raises(SystemExit, match="--answer_column"):
        evaluate(tmp_path / "out", model="tiny", bench=rows, answer_column="glod")


def test_a_model_that_is_saved_while_it_is_read_is_not_scored(tmp_path, coin):
    model = shutil.copytree(coin["model"], tmp_path / "model")
    weights = iter(stored_weights(str(model), transformers.AutoConfig.from_pretrained(model), 0))
    next(weights)
    (model / "model.safetensors").touch()
    with pytest.raises(SystemExit, match="saved again"):
        list(weights)


def test_the_format_score_has_a_standard_error_over_problems(tmp_path):
    whole = "<think></think><answer></answer>"
    rows = [{"response": [whole, ""], "answer": 1}, {"response": ["", ""], "answer": 1}]
    scores = evaluate(tmp_path / "out", responses=write_lines(tmp_path / "a.jsonl", rows))["benchmarks"]["a"]
    assert (scores["format"], scores["format_stderr"]) == pytest.approx((0.25, 0.25))


def test_a_problem_counts_once_however_often_a_benchmark_repeats_it(tmp_path, coin):
    rows = write_lines(tmp_path / "rows.jsonl", [{"problem": p, "answer": "1"} for p in ("a", "b") * 8])
    scores = evaluate(tmp_path / "out", model=coin["model"], bench=rows, max_new_tokens=12)["benchmarks"]["rows"]
    graded = read_lines(tmp_path / "out" / "graded.jsonl")
    a, b = (fmean(line["correct"] for line in graded if line["problem"] == i) for i in (0, 1))
    assert (scores["problems"], scores["k"], scores["stderr"]) == (2, 8, pytest.approx(abs(a - b) / 2))


def test_another_answer_is_another_problem_and_a_row_with_no_response_is_wrong(tmp_path):
    rows = [
        ("Pick one.", "1", ["\\boxed{1}"]),
        ("Pick one.", "2", ["\\boxed{2}"]),
        ("Other.", "3", []),
        ("Last.", "4", None),
    ]
    file = write_lines(tmp_path / "a.jsonl", [{"problem": p, "answer": a, "response": r} for p, a, r in rows])
    scores = evaluate(tmp_path / "out", responses=file)["benchmarks"]["a"]
    assert (scores["problems"], scores["k"], scores["accuracy"]) == (4, 1, 0.5)
    others = [{"options": ["x", "y"]}, {"options": ["x", "z"]}, {"body": "One."}, {"body": "Two."}]
    write_lines(file, [other | {"question": "Which?", "answer": "A", "response": ""} for other in others])
    assert evaluate(tmp_path / "out", responses=file)["benchmarks"]["a"]["problems"] == 4


def test_a_model_with_a_nan_is_refused_by_name(tmp_path, coin):
    model = shutil.copytree(coin["model"], tmp_path / "model")
    weights = load_file(coin["model"] / "model.safetensors")
    weights["model.norm.weight"] = weights["model.norm.weight"].index_fill(0, torch.tensor(5), torch.nan)
    save_file(weights, model / "model.safetensors")
    with pytest.raises(SystemExit, match="model is damaged: model.norm.weight"):
        evaluate(tmp_path / "out", model=model, bench=coin["data"])


def test_scores_are_taken_again_after_the_config_is_edited_or_they_are_damaged(tmp_path, coin, capsys):
    model = shutil.copytree(coin["model"], tmp_path / "model")
    flags = dict(model=model, bench=coin["data"], max_new_tokens=3)
    first = evaluate(tmp_path / "out", **flags)
    [stored] = (tmp_path / "out" / "scored").iterdir()
    stored.write_text(stored.read_text().replace('"correct": false', '"correct": true'))
    assert evaluate(tmp_path / "out", **flags) == first and f"{stored} is damaged" in capsys.readouterr().out
    (model / "config.json").write_text((model / "config.json").read_text().replace("1e-06", "100.0"))
    assert evaluate(tmp_path / "out", **flags)["benchmarks"] != first["benchmarks"]


def test_qwen_maths_longer_rope_is_printed(tmp_path, coin, capsys):
    model = save_random_model(tmp_path / "model", "qwen2-tied", max_position_embeddings=4096)
    evaluate(tmp_path / "out", model=model, bench=coin["data"], max_new_tokens=1)
    assert "context 16,384, RoPE theta 40,000" in capsys.readouterr().out


def test_gpqa_alone_without_access_fails_and_keeps_the_last_results(tmp_path, coin):
    first = evaluate(tmp_path, model=coin["model"], bench=coin["data"], max_new_tokens=1)
    with pytest.raises(SystemExit, match="GPQA is gated"):
        evaluate(tmp_path, model=coin["model"], bench="gpqa")
    assert json.loads((tmp_path / "results.json").read_text()) == first
