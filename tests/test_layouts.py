"""Data as people keep it: no part of a row is lost, and nothing wrong is trained on. The cases are model-labelled."""

import datetime
import gzip
import json
import re
import shlex

import openpyxl
import pytest
from helpers import SHARED, needs_shared, read_lines, tiny_tokenizer, train, write_lines

from support.layouts import Columns
from support.rows import all_text

CASES = SHARED / "cases" / "files"
EXPECTED = json.loads((CASES / "expected.json").read_text()) if CASES.exists() else {}


@pytest.fixture
def read(tmp_path, prepared):
    return lambda *records, **options: prepared(write_lines(tmp_path / "a.jsonl", records), **options)


def turns(*contents, roles=("user", "assistant")):
    return [{"role": roles[i % len(roles)], "content": content} for i, content in enumerate(contents)]


def right_option(row):
    return re.search(rf"(?m)\({row.answer}\) (.*)$", row.problem)[1]


@needs_shared
@pytest.mark.parametrize("name", EXPECTED)
def test_every_shared_file(prepared, name):
    case = EXPECTED[name]
    words = shlex.split(case.get("flags", ""))
    flags = {flag[2:]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
    try:
        rows, _ = prepared(CASES / name, flags.pop("reward", "base"), Columns(**flags))
    except SystemExit as stop:
        assert case["or_refuse"] in stop.code.removeprefix(str(CASES / name))
        return
    for row, expected in zip(rows, case["rows"], strict=True):
        assert right_option(row) == expected["option"] if "option" in expected else row.answer == expected["answer"]
        assert all(text in all_text(row) for text in expected.get("in_prompt", ()))
        assert all(text in row.solution for text in expected.get("in_solution", ()))
        assert "solution" not in expected or not row.solution


# ---- The prompt ----


def test_a_rows_system_turn_and_earlier_turns_reach_the_model_with_the_rewards_prompt(tmp_path, coin):
    chat = [{"role": "system", "content": "A crate is 12."}, *turns("1+1?", "2", "A crate less 11?", "\\boxed{1}")]
    rows = write_lines(tmp_path / "a.jsonl", [{"messages": chat}])
    [sample] = read_lines(train(tmp_path / "run", coin, data=rows, log_tokens=True, alpha=0) / "samples.jsonl")
    prompt = tiny_tokenizer().decode(sample["prompt_ids"])
    assert re.fullmatch(r"A crate is 12.\n\nYou are a helpful.*boxed\{\}1\+1\?\?2<\|end\|>A crate less 11\?\?", prompt)


@pytest.mark.parametrize(
    ("record", "asked"),
    [
        ({"Context": "Facts.", "Question": "Q?"}, "Facts.\n\nQ?"),
        ({"context": "Facts. " * 9, "question": "Facts. " * 9 + "Q?"}, "Facts. " * 9 + "Q?"),
        ({"instruction": "Take 15% of it.", "input": "5"}, "Take 15% of it.\n\n5"),
        ({"question": "Q?", "messages": turns("S.", "Q? Think.", roles=("system", "user"))}, "S.\nQ?"),
        ({"question": "Roots?", "a": 1, "b": 2, "c": 3, "d": 4, "output": {"x": 1}}, "Roots?"),
        ({"context": {"rows": [[1, 2]]}, "question": "Q?"}, '{"rows": [[1, 2]]}\n\nQ?'),
        ({"instruction": "Add.", "input": "1, 2", "system": "Be brief."}, "Be brief.\nAdd.\n\n1, 2"),
        ({"instruction": "And now?", "history": [["First?", "Yes."]]}, "First?\nYes.\nAnd now?"),
        ({"input": "Q?"}, "Q?"),
        ({"conversations": [{"from": "system", "value": "S."}, {"from": "human", "value": "Q?"}]}, "S.\nQ?"),
        ({"problem": "Q?", "messages": turns("S.", "Q?", roles=("system", "user"))}, "S.\nQ?"),
        ({"prompt": json.dumps(turns("One.", "Two?", roles=["user"]))}, "One.\n\nTwo?"),
        ({"question": "a+b?", "a": "1", "b": "2"}, "a+b?"),
    ],
)
def test_facts_in_other_columns_reach_the_prompt(read, record, asked):
    [row], _ = read(record | {"answer": "1"})
    assert all_text(row) == asked


def test_flags_take_paths_and_several_columns_and_the_summary_names_the_columns(read):
    record = {"title": "T.", "Task": {"Text": "Q?"}, "gold": [{"value": "4"}], "context": "no", "note": "x"}
    [row], notes = read(record, columns=Columns("title, task.text", "gold.0.value"))
    assert (row.problem, row.answer) == ("T.\n\nQ?", "4")
    assert str(notes).endswith("columns used: title, task.text, gold.0.value; not used: context, note")
    with pytest.raises(SystemExit, match="--problem_column"):
        read(record, columns=Columns("title,tusk", "gold.0.value"))


def test_the_summary_says_when_a_prompt_asks_for_an_answer_that_the_reward_cannot_read(read):
    prompt = turns('2+2? Output the final answer after "####".')
    [row], notes = read({"prompt": prompt, "reward_model": {"ground_truth": '["4"]'}})
    assert row.answer == "4" and "1 of them ask for the answer with ####" in str(notes)


@pytest.mark.parametrize("name", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_kept_apart_reaches_the_demonstration(read, name):
    question, reply = turns("Q?", "\\boxed{4}")
    rows, _ = read(
        {"messages": [question, reply | {name: "Hm."}]}, {"problem": "Q?", name: "Hm.", "response": "\\boxed{4}"}
    )
    assert [row.solution for row in rows] == ["<think>\nHm.\n</think>\n\n\\boxed{4}"] * 2


# ---- Multiple choice ----


@pytest.mark.parametrize(
    "record",
    [
        {"choices": ["tin", "ice", "oak"], "answer": 1},
        {"choices": ["tin", "oak", "ice"], "answer": 3},
        {"choices": ["tin", "ice"], "answer": "ice"},
        {"choices": '["tin", "ice"]', "answer": "(b)"},
        {"choices": {"text": ["tin", "ice"], "label": ["1", "2"]}, "answerKey": "2"},
        {"choices": [{"label": "A", "text": "tin"}, {"label": "B", "text": "ice"}], "answer": "B"},
        {"options": {"A": "tin", "B": "ice", "C": None}, "answer": "B"},
        {"options": ["A)tin", "(B) ice", "c. oak"], "answer": "B) ice"},
        {"option_a": "tin", "option_b": "ice", "option_c": "", "answer": "B"},
        {"Choice 1": "tin", "Choice 2": "ice", "answer": "B"},
        {"A": "tin", "B": "ice", "answer": "B"},
        {
            "question": {"stem": "Which?", "choices": [{"label": "A", "text": "tin"}, {"label": "B", "text": "ice"}]},
            "answerKey": "B",
        },
        {"question": "Which? (A) tin (B) oak (C) ice", "choices": ["tin", "oak", "ice"], "answer": "C"},
        {"options": "['tin', 'ice']", "answer": "B"},
    ],
)
def test_options_as_they_are_published(read, record):
    [row], _ = read({"question": "Which melts?"} | record)
    assert right_option(row) == "ice" and row.problem.count("ice") == 1


@pytest.mark.parametrize(
    ("other", "right"), [({"choices": ["x", "y"], "answer": 0}, "3"), ({"choices": ["9", "8"], "answer": 9}, "2")]
)
def test_the_other_rows_say_whether_a_number_is_an_index(read, other, right):
    rows, _ = read({"question": "q", "choices": ["1", "2", "3"], "answer": 2}, other | {"question": "r"})
    assert right_option(rows[0]) == right


def test_the_other_rows_say_whether_a_letter_is_an_options_text_and_n_a_may_be_right(read):
    rows, _ = read(*({"question": "q", "choices": ["O", "AB", "B", "A"], "answer": answer} for answer in "AO"))
    assert list(map(right_option, rows)) == ["A", "O"]
    rows, _ = read(*({"question": "q", "choices": ["x", "y", "N/A"], "answer": answer} for answer in (1, 2)))
    assert list(map(right_option, rows)) == ["y", "N/A"]


def test_options_keep_their_letters_for_a_solution_that_speaks_of_them(read):
    record = {"question": "q", "options": list("uvwxyz"), "answer": "C"}
    solutions = ["It is w, so C.", "It is w.", "A guess: (D).", "Option D is right, unlike C.", "It is x."]
    rows, _ = read(*(record | {"solution": solution} for solution in solutions))
    assert {(row.answer, right_option(row)) for row in rows} == {("C", "w")}
    assert [bool(row.solution) for row in rows] == [True, True, False, False, False]


# ---- Gold answers and demonstrations ----


@pytest.mark.parametrize(
    ("answer", "solution", "kept"),
    [
        ("12", "Five and seven.\n#### 13", False),
        ("12", "\\boxed{12}\n#### 13", False),
        ("4", "4 + 1 = 5. That is all.", False),
        ("4", "So she has five.", False),
        ("4", "The answer is 5, as 4 is too few.", False),
        ("3", "So it is -3.", False),
        ("1/2", "We get $x = \\frac{1}{3}$.", False),
        ("yes", "2 is even, so no.", False),
        ("Paris", "The answer is Rome.", False),
        ("18", "9 * 2 = 18\nA: 17", False),
        ("12", "The answer is 13.\nThis uses the 12 given.", False),
        ("12", "So we get 13 eggs, not 12.", False),
        ("12", "The total is thirteen.", False),
        ("12", "\\boxed{12}\nWait, that is wrong. The answer is 13.", False),
        ("Paris", "The capital is London.", False),
        ("1200", "In 2 days it costs $1,200.", True),
        ("2", "So 5 - 3 = 2 pears are left.", True),
        ("0.5", "Hence \\(x = \\frac12\\).", True),
        ("4", "The answer is 4, since 2 + 3 is more.", True),
        ("4", "**Answer:** 4 apples", True),
        ("4", "Add the two numbers.", True),
        ("yes", "7 has no divisor, so yes.", True),
        ("Paris", "It has been the capital since 987.", True),
    ],
)
def test_a_box_is_added_only_to_a_solution_that_concludes_rightly_or_not_at_all(read, answer, solution, kept):
    [row], _ = read({"problem": "For 2 days?", "answer": answer, "solution": solution})
    assert row.solution.startswith(solution) if kept else not row.solution


@pytest.mark.parametrize(
    "record", [{"solution": "2"}, {"reasoning": "arithmetic"}, {"prompt": turns("Q?", "Let me think.\n<think>")}]
)
def test_what_shows_no_working_is_no_demonstration(read, record):
    assert not read({"prompt": "Q?", "answer": "2"} | record)[0][0].solution


@pytest.mark.parametrize(
    ("record", "gold"),
    [
        ({"solution": "So $x = \\boxed{2}$ and $x = \\boxed{5}$."}, "2, 5"),
        ({"solution": "It is \\boxed{7}. To repeat, \\boxed{ 7 }."}, "7"),
        ({"solution": "The ship makes \\boxed{10}, and the river \\boxed{4}."}, None),
        ({"response": "3 + 4 = 7.\nThe answer is: 7"}, "7"),
        ({"answer": "She has 4 and gets 3 more. The answer is 7."}, "7"),
        ({"answer": "She has 4 and gets 3 more. That makes 7."}, None),
        ({"answer": "x = 1 or x = 2"}, "x = 1 or x = 2"),
        ({"response": "So $\\boxed{3}$, and X is 5.\nThe answer is: 5"}, "5"),
        ({"answer": None, "answer_number": 18}, "18"),
        ({"output": "5"}, "5"),
        ({"answer": "proof"}, None),
        ({"answer": "5 + 6 = 11. So 11."}, None),
        ({"answer": "A: 5, B: 7"}, "A: 5, B: 7"),
        ({"answer": "[1, 2]"}, "[1, 2]"),
        ({"answer": "#FF0000"}, "#FF0000"),
        *(({"answer": error}, None) for error in ("#DIV/0!", "#NAME?", "#N/A", "#WERT!", "Err:502", "#####")),
    ],
)
def test_a_gold_answer_is_read_whole_or_its_row_is_left_out(read, record, gold):
    rows, notes = read({"problem": "first", "answer": "1"}, record | {"problem": "p"})
    assert [row.answer for row in rows[1:]] == [gold] * bool(gold) and ("left out" in str(notes)) != bool(gold)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (r"$x \to \tau$, $a \ne \nu$, $\rm b$", None),
        (r"as n \to 0 with x \ne 3", None),
        (r"\beta + \bf x + \nabla f + \rho", None),
        (r"\nu + 2\tau + \tan x, f: A\to B, $$x\to 0$$", None),
        (r"Rank:\nmiddle\nmid = 4", "Rank:\nmiddle\nmid = 4"),
        (r"Let\nu = 3\ne) none\tan example", "Let\nu = 3\ne) none\tan example"),
        (r"$$\nu = \\pi\n$$", "$$\nu = \\pi\n$$"),
        (r"It is $5.\nu is $6", "It is $5.\nu is $6"),
    ],
)
def test_a_single_backslash_is_restored_and_a_real_line_break_is_left(tmp_path, prepared, written, meant):
    (tmp_path / "a.jsonl").write_text(f'{{"problem": "{written}", "answer": "1"}}')
    assert prepared(tmp_path / "a.jsonl")[0][0].problem == (meant or written)


# ---- Files ----


def test_a_list_inside_one_object_is_read(tmp_path, prepared):
    for indent in (None, 1):
        content = {"canary": "x", "examples": [{"input": "p", "answer": "1"}] * 2}
        (tmp_path / "a.json").write_text(json.dumps(content, indent=indent))
        assert len(prepared(tmp_path / "a.json")[0]) == 2


@pytest.mark.parametrize("source", ["a.csv", ""])
@pytest.mark.parametrize(("other", "kept"), [("1,5", ["1,5"]), ("1.5", ["2.400", "3,142", "1.5"])])
def test_a_mark_that_may_be_for_decimals_or_thousands_is_not_guessed(tmp_path, prepared, source, other, kept):
    (tmp_path / "a.csv").write_text(f"problem;answer\np;2.400\npi;3,142\nq;{other}\n")
    rows, notes = prepared(tmp_path / source)
    assert [row.answer for row in rows] == kept and ("2400 or 2.4" in str(notes)) == (len(kept) == 1)


def test_a_gzipped_table_reads_like_a_plain_one(tmp_path, prepared):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"problem;answer\np;007\n"))
    assert prepared(tmp_path / "a.csv.gz")[0][0].answer == "007"


def test_a_workbook_gives_its_training_sheets_and_no_date_as_an_answer(tmp_path, prepared):
    book = openpyxl.Workbook()
    book.active.append(["Notes only"])
    answers = {"Easy": ["007", 0.1 + 0.2, datetime.date(2024, 1, 2)], "Hard": [12], "Test": [99]}
    for title, values in answers.items():
        sheet = book.create_sheet(title)
        for cells in (["My problems"], [], ["Question", "Answer"], *(["p", value] for value in values)):
            sheet.append(cells)
    book.save(tmp_path / "a.xlsx")
    rows, notes = prepared(tmp_path / "a.xlsx")
    assert (
        [row.answer for row in rows] == ["007", "0.3", "12"]
        and "date in place" in str(notes)
        and "Easy:6" in str(notes)
    )


@pytest.mark.parametrize(
    ("names", "used"),
    [
        (["mine.jsonl", "mine_test.jsonl", "more/contest.jsonl"], ["mine.jsonl", "more/contest.jsonl"]),
        (["train.jsonl", "dev.jsonl", "old.jsonl"], ["train.jsonl"]),
        (["test.jsonl"], ["test.jsonl"]),
        (["test.jsonl", "valid.jsonl"], None),
    ],
)
def test_a_folder_gives_its_training_files_and_names_the_others(tmp_path, prepared, names, used):
    (tmp_path / "more").mkdir()
    for name in names:
        write_lines(tmp_path / name, [{"problem": name, "answer": "1"}])
    if not used:
        with pytest.raises(SystemExit, match="no train split among test.jsonl, valid.jsonl"):
            prepared(tmp_path)
        return
    rows, notes = prepared(tmp_path)
    assert [row.problem for row in rows] == used
    assert all(name in str(notes).partition("not used")[2] for name in set(names) - set(used))
