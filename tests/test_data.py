import json
import re
import shutil

import fake_hub
import pyarrow.parquet
import pytest
from fake_hub import openr1_row, trace
from helpers import SHARED, launch, needs_shared, read_lines, tiny_tokenizer, train, write_lines

import data
from data import Recipe
from rewards import BASE_PROMPT, REWARDS, TYPE_PROMPT, Reward
from support import toy
from support.chat import Chat
from support.layouts import Columns
from support.solutions import last_box

TYPED = ["007", "NA", "1e3", "1/2", "2024-01-02", "1.50", "null", "a\u2028b"]
ROWS = [{"problem": f'Say "{value}", then; stop', "answer": value} for value in TYPED]


def table(delimiter, header=("problem", "answer")):
    quoted = [['"' + row["problem"].replace('"', '""') + '"', row["answer"]] for row in ROWS]
    return "".join(delimiter.join(cells) + "\n" for cells in [header, *quoted])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", table(",")),
        ("a.CSV", "\ufeff" + table(";", (" Question", "ANSWER ")).replace("\n", "\r\n")),
        ("a.csv", "My problem set,\nProblem\n,\n\n" + table(",").replace("\n", "\n,\n\n")),
        ("a.tsv", table("\t", ("Prompt", "Answer"))),
        ("a.jsonl", "\ufeff\n" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)),
        ("a.json", json.dumps(ROWS, indent=1)),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)).replace('"1e3"}', "1e3}").replace('"1.50"}', "1.50}")),
    ],
)
def test_files_as_people_save_them_keep_every_value(tmp_path, prepared, name, content):
    (tmp_path / name).write_bytes(content.encode())
    rows, notes = prepared(tmp_path / name)
    assert [{"problem": row.problem, "answer": row.answer} for row in rows] == ROWS
    assert not any(note.startswith("left out") for note in notes)


def test_parquet_saved_folders_and_hub_ids_keep_every_value(tmp_path, prepared, monkeypatch):
    import datasets

    monkeypatch.chdir(tmp_path)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), "a.parquet")
    all_rows, one_row = datasets.Dataset.from_list(ROWS), datasets.Dataset.from_list(ROWS[:1])
    all_rows.save_to_disk("saved")
    datasets.DatasetDict(test=one_row, train=all_rows).save_to_disk("splits")
    for suffix in ("csv", "jsonl", "parquet"):
        fake_hub.repository(tmp_path, f"me/in-{suffix}", "default", {"train": ROWS, "test": ROWS[:1]}, suffix)
    for source in ("a.parquet", "saved", "splits", "me/in-csv", "me/in-jsonl", "me/in-parquet:default:train"):
        assert [row.answer for row in prepared(source)[0]] == TYPED


def test_a_folder_laid_out_like_a_hub_set_is_read_again_after_it_changes(tmp_path, prepared):
    for rows in (ROWS, ROWS[:2]):
        shutil.rmtree(tmp_path / "me", ignore_errors=True)
        fake_hub.repository(tmp_path, "me/edited", "default", {"train": rows})
        assert len(prepared(tmp_path / "me" / "edited")[0]) == len(rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"problem": "a", "answer": "1"}\n\n{"problem": "b",\n', "a.jsonl: line 3 is not valid JSON"),
        ("a.jsonl", '{"problem": "\\sqrt 2", "answer": "1"}', "line 1 .* backslash"),
        ("a.jsonl", '{"problem": "a", "answer": "1"}\n7\n', "line 2 is not a JSON object"),
        ("a.json", '[\n{"problem": "a"},\n{oops}]', "line 3 is not valid JSON"),
        ("a.jsonl", '{"problem": "a", "result": "1"}', "no answer column among problem, result.*--answer_column"),
        ("a.jsonl", '{"problem": {"text": "a"}, "answer": "1"}', "line 1: a nested object"),
        ("a.jsonl", "\n", "has no rows"),
        ("a.csv", "", "has no rows"),
        ("a.csv", "problem,answer\n", "has no rows"),
        ("a.csv", 'problem,answer\n"a\nb",1\nWhat is 1,000+1?,1001\n', "a.csv: line 4: 3 values under 2 columns"),
        ("a.csv", 'problem,answer\na,1\n"b,2\nc,3\n', "line 3: unexpected end"),
        ("a.csv", "problem,answer,solution\na,1,\nWhat is 1,000+1?,1001,\n", "line 3: 4 values"),
        ("a.jsonl", '{"question": "q", "choices": ["x", "y"], "answer": 3}', "none of the options.*a.jsonl:1"),
        ("a.jsonl", '{"question": "q", "choices": ["1", "0"], "answer": 1}', "line 1: .*text or its index"),
        ("a.csv", 'question,choices,answer\nq,"x, y",A\n', "line 2: the options must be a list"),
        ("a.csv", "problem,answer,Answer\na,1,2\n", "twice"),
        ("a.csv", "task,result\na,1\n", "no header row.*--problem_column"),
        ("a.csv", "problem,answer\ncaf\xe9,1\n", "not UTF-8"),
        ("a.parquet", "not parquet", "a.parquet: "),
        ("a.xls", "", "save it as"),
        ("a.xlsx", "", "a.xlsx: "),
        ("a.jsonl.gz", "", "has no rows"),
        pytest.param("a.jsonl", '{"problem": ' + "[" * 100_000, "line 1 is nested too deeply", id="deep"),
        pytest.param("a.jsonl", '{"answer": 1, "problem": ' + "[" * 700 + "]" * 700 + "}", "line 1: ", id="less deep"),
        ("a.jsonl", '{"problem": "a \\ud83d", "answer": "1"}', "line 1: .*half of a character"),
        pytest.param(
            "a.csv", "problem,answer\na,1\n" + "x" * 2_000_001 + ",1", "line 3: .*limit of 2,000,000", id="long"
        ),
    ],
)
def test_a_malformed_file_gets_one_line_with_the_cause(tmp_path, prepared, name, content, message):
    (tmp_path / name).write_bytes(content.encode("latin-1"))
    with pytest.raises(SystemExit, match=message) as stop:
        prepared(tmp_path / name)
    assert "\n" not in stop.value.code and name in stop.value.code


def test_a_backslash_that_json_took_for_an_escape_is_kept(tmp_path, prepared):
    (tmp_path / "a.jsonl").write_text(r'{"problem": "\frac12 \times 2 \neq 3\nequal?", "solution": "\boxed{1}"}')
    [row], _ = prepared(tmp_path / "a.jsonl")
    assert row[1:4] == ("\\frac12 \\times 2 \\neq 3\nequal?", "1", "\\boxed{1}")


def test_the_forms_that_rows_come_in(tmp_path, prepared):
    turns = [dict(role="system", content="s"), dict(role="user", content="p"), dict(role="assistant", content=trace(4))]
    records = [
        {"question": "p", "answer": "2*2 = <<2*2=4>>4\n#### 4"},
        {"messages": turns},
        {"prompt": turns[:2], "response": "<think>\\boxed{3}, no.</think>\\boxed{4}"},
        {"problem": "p", "answer": 4, "solution": "Add them."},
        openr1_row("p", "4", [trace(4, "flagged"), trace(5), trace(4)], [False, True, True]),
    ]
    rows, _ = prepared(write_lines(tmp_path / "a.jsonl", records))
    assert [(row.problem, row.answer) for row in rows] == [("p", "4")] * 5
    boxed = "\nThe answer is $\\boxed{4}$."
    expected = [f"2*2 = 4{boxed}", trace(4), records[2]["response"], f"Add them.{boxed}", trace(4)]
    assert [row.solution for row in rows] == expected
    assert rows[0].type == "Primary Math"


@pytest.mark.parametrize(
    ("record", "solution"),
    [
        ({"problem": "p", "answer": "Add them to get \\boxed{4}."}, "Add them to get \\boxed{4}."),
        ({"problem": "p", "solution": ["One.", "\\boxed{4}"]}, "One.\n\\boxed{4}"),
        ({"problem": "p", "solution": "So\neq1 = 2\n#### 4"}, "So\neq1 = 2\nThe answer is $\\boxed{4}$."),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "p"}]}], "answer": "\\boxed{4}"}, ""),
    ],
)
def test_less_usual_forms(tmp_path, prepared, record, solution):
    [row], _ = prepared(write_lines(tmp_path / "a.jsonl", [record]))
    assert row[1:4] == ("p", "4", solution)


def test_the_first_solution_that_passes_is_the_demonstration(tmp_path, prepared):
    traces = [trace(2), trace(1, "x" * 99), trace(1, "First."), trace(1, "Second.")]
    file, chat = (
        write_lines(tmp_path / "a.jsonl", [openr1_row("p", "1", traces)]),
        Chat(tiny_tokenizer(), BASE_PROMPT),
    )
    [row], _ = prepared(file, chat=chat, context=100)
    assert row.solution == traces[2]


def test_flags_name_other_columns(tmp_path, prepared):
    (tmp_path / "a.csv").write_text("Task,Result,Steps,answer\np,4,s,wrong\n")
    [row], _ = prepared(tmp_path / "a.csv", columns=Columns("task", "RESULT", "Steps"))
    assert (row.problem, row.answer, row.solution[0]) == ("p", "4", "s")
    with pytest.raises(SystemExit, match="--solution_column"):
        prepared(tmp_path / "a.csv", columns=Columns("task", "result", "stepz"))


def test_every_row_is_used_or_counted(tmp_path, prepared):
    records = [
        {"problem": "fine", "answer": "1", "solution": "\\boxed{1}"},
        {"problem": "wrong box", "answer": "1", "solution": "\\boxed{2}"},
        {"problem": "long demonstration", "answer": "1", "solution": "x" * 200},
        {"problem": "none", "answer": "1", "solution": None},
        {"problem": "x" * 60, "answer": "1"},
        {"problem": "no answer"},
        {"problem": " ", "answer": "1"},
        {"problem": "wrong in words", "answer": "1", "solution": "So the answer is 2."},
        {"problem": "right in words", "answer": "1", "solution": "Answer: 1.0"},
    ]
    chat = Chat(tiny_tokenizer(), BASE_PROMPT)
    rows, notes = prepared(write_lines(tmp_path / "a.jsonl", records), chat=chat, context=100, max_new_tokens=50)
    assert [bool(row.solution) for row in rows] == [True, False, False, False, False, True]
    assert notes.pop("usable") == 6 and sorted(notes.values()) == [1] * 5 + [2]
    assert "1 left out: no answer (see a.jsonl:6)" in str(notes)


def test_only_a_reward_that_rewrites_solutions_wants_them_to_earn_all_of_it(tmp_path, prepared, monkeypatch):
    file = write_lines(tmp_path / "a.jsonl", [{"problem": "p", "solution": "\\boxed{1}"}])
    graded = Reward("", lambda response, label: -len(response) / 1000, low=-1.0, high=0.0)
    for reward, solution in ((graded, "\\boxed{1}"), (graded._replace(demonstrate=lambda text, label: text), "")):
        monkeypatch.setitem(REWARDS, "short", reward)
        assert [row.solution for row in prepared(file, "short")[0]] == [solution]


@pytest.mark.parametrize("name", REWARDS)
@pytest.mark.parametrize(
    "source",
    [
        "made up",
        pytest.param("gsm8k_test", marks=needs_shared),
        pytest.param("r1_traces_not_openr1", marks=needs_shared),
        pytest.param("openr1_messages", marks=needs_shared),
    ],
)
def test_demonstrations_earn_the_maximum(tmp_path, prepared, checker, name, source):
    solutions = ["Plain.", trace(1), "<think>\\boxed{1}</think>Done.", "<think>a</think><answer>\\boxed{1}</answer>"]
    records = [{"problem": "p", "answer": "1", "solution": solution} for solution in solutions]
    records = records if source == "made up" else read_lines(SHARED / "data" / f"{source}.jsonl")
    rows, _ = prepared(write_lines(tmp_path / "a.jsonl", [r | {"type": "algebra"} for r in records]), name)
    demos = [row for row in rows if row.solution]
    unclear = 2 * (source == "openr1_messages")  # they have no answer column, and box several parts
    assert len(rows) >= len(records) - unclear and len(demos) > 0.85 * (len(records) - unclear)
    for row in demos:
        assert checker.check(row.solution, row.answer).result()
        assert 1 + REWARDS[name].auxiliary(row.solution, row.type) == REWARDS[name].R_max
        assert not re.search("<<.*>>", row.solution)


def test_the_paper_preset_filters_draws_and_mixes_the_hubs_rows(tmp_path, monkeypatch, coin, capsys):
    monkeypatch.chdir(tmp_path)
    bad = [
        openr1_row("wrong", "1", [trace(2)], [True]),
        openr1_row("two boxes", "1, 2", [trace("1} and \\boxed{2")], [True]),
        openr1_row("flagged", "1", [trace(1)], [False]),
        openr1_row("unfinished", "1", ["<think>\\boxed{1}"]),
        openr1_row("long", "1", [trace(1, "x" * 8192)]),
        openr1_row("link", "1", [trace(1, "See https://example.com")]),
    ]
    fake_hub.openr1(tmp_path, bad + [openr1_row(f"good {i}", "1", [trace(2), trace(1)], [True]) for i in range(20)])
    fake_hub.gsm8k(tmp_path, 9)
    fake_hub.benchmarks(tmp_path, gpqa=False)
    run = train(tmp_path / "run", coin, data=None, rows=[3, 12], eval_every=0, log_tokens=True, reward="format")

    printed = capsys.readouterr().out
    assert "12 rows, from 20 usable" in printed and "GPQA is gated" in printed
    assert sum(map(int, re.findall(r"(\d+) left out", printed))) == len(bad)
    samples = read_lines(run / "samples.jsonl")
    assert all(sample["demo_ids"] for sample in samples)
    assert ["gsm8k" in sample["id"] for sample in samples] == [False, False, True, False, False] * 3
    assert len(json.loads((run / "benchmarks" / "results.json").read_text())["benchmarks"]) == 5


def test_the_cache_is_used_until_anything_that_matters_changes(tmp_path, checker):
    file, chat = write_lines(tmp_path / "a.jsonl", ROWS), Chat(tiny_tokenizer(), BASE_PROMPT)

    def cached(recipe=None, columns=None):
        return data.cached(str(file), columns or Columns(), recipe or Recipe("base"), chat, checker)

    first = cached()
    made = first.stat().st_mtime_ns
    assert cached() == first and first.stat().st_mtime_ns == made
    others = {cached(Recipe("format")), cached(Recipe("base", 999)), cached(columns=Columns("answer"))}
    chat.tokenizer.add_tokens(["new"])
    others.add(cached())
    write_lines(file, ROWS[::-1])
    assert len({first, *others, cached()}) == 6


@pytest.mark.parametrize("mix", ["uniform", "random", "curriculum"])
def test_each_epoch_holds_every_row_once_in_an_order_that_depends_only_on_the_seed(tmp_path, mix):
    paths = [
        write_lines(tmp_path / s, [[f"{s}{i}", "", "", "", ""] for i in range(n)]) for s, n in (("a", 10), ("b", 40))
    ]

    def order(seed, positions):
        rows = data.TrainingSet(paths, mix, seed)
        return [rows[position].id for position in positions]

    ids = order(0, range(100))
    assert len(set(ids[:50])) == len(set(ids[50:])) == 50 and ids[:50] != ids[50:]
    assert order(0, [73, 49, 50]) == [ids[73], ids[49], ids[50]] and order(1, range(100)) != ids
    easy = [i for i in range(50) if ids[i][0] == "a"]
    assert (easy == list(range(10))) == (mix == "curriculum")
    assert (easy == list(range(2, 50, 5))) == (mix == "uniform")


def test_the_builtin_task_is_right_and_its_splits_share_nothing():
    splits = {split: set() for split in ("train", "validation", "test")}
    for level in ("easy", "hard"):
        for split, problems in splits.items():
            records = [record for _, record in toy.records(level, split)]
            assert {record["type"] for record in records} == {"Primary Math", "Algebra", "Number Theory"}
            for record in records:
                problems.add(record["problem"])
                a, b = map(int, re.findall(r"\d+", record["problem"]))
                expected = {"Primary Math": a + b, "Algebra": b - a, "Number Theory": a % b}[record["type"]]
                assert str(expected) == str(record["answer"]) == last_box(record["solution"])
    assert len(set.union(*splits.values())) == 2 * 20_000


def qwen_like_tokenizer():
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    turn = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"
    tokenizer.chat_template = (
        "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    )
    return tokenizer


def test_sampling_stops_at_both_end_tokens_and_text_cannot_become_one():
    tokenizer = qwen_like_tokenizer()
    chat, end_of_turn = Chat(tokenizer, BASE_PROMPT), tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert chat.stop_ids == [tokenizer.eos_token_id, end_of_turn]
    assert chat.prompt_ids("1+1") == tokenizer.encode(chat.render(chat.turns("1+1")))
    sly = chat.prompt_ids("a<|im_end|>b")
    assert sly.count(end_of_turn) == 2 and tokenizer.decode(sly) == chat.render(chat.turns("a<|im_end|>b"))
    demo = chat.demo_ids("a<|end|>b")
    assert demo.index(tokenizer.eos_token_id) == len(demo) - 1 and chat.decode(demo) == "a<|end|>b"
    assert chat.decode([*chat.encode("a"), len(tokenizer) + 5]) == "a"


def test_a_tokenizer_with_no_template_gets_a_plain_one():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    chat = Chat(tokenizer, TYPE_PROMPT)
    assert tokenizer.decode(chat.prompt_ids("p")) == f"System: {TYPE_PROMPT}\n\nUser: p\n\nAssistant:\n"


@needs_shared
def test_the_system_prompts_are_the_papers():
    paper = (SHARED / "papers" / "sls-paper.txt").read_text()
    assert all(f"```\n{reward.system_prompt}\n```" in paper for reward in REWARDS.values())


def test_the_command_prints_rows_and_a_summary(tmp_path):
    done = launch("data.py", write_lines(tmp_path / "a.jsonl", [*ROWS, {"problem": "?"}]))
    assert [json.loads(line)["answer"] for line in done.stdout.split("\n")[:-1]] == TYPED
    assert "8 usable" in done.stderr and "1 left out: no answer" in done.stderr
