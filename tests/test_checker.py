"""The answer checker. The cases in this file are model-labelled."""

import os
import random
import re
import signal
import threading
from pathlib import Path

import pytest
from helpers import SHARED, needs_shared, read_lines

import rewards
from support.layouts import Columns, read_rows
from support.rows import Notes, Row
from support.solutions import last_box
from support.workers import Checker

SAME = [
    (r"\dfrac12", "0.5"), (r"2\sqrt2", r"\sqrt{8}"), ("25", "025"), ("142", "142.0"), ("x = 5", "5"), ("-3.", "-3"),
    (r"1{,}234{,}567", "1234567"), (r"\$1,250.50", "1250.5"), ("200, 100", "100,200"), ("1,000", "1,000.0"),
    (r"4.5 \times 10^{33}", "4.5e33"), ("0.001", "1e-3"), (r"1.7\cdot10^4", "1.70e4"), ("3000000", "3e6"),
    (r"3.89 \times 10^{-10} \text{ m}", "3.89e-10"), ("0.333333", r"\frac{1}{3}"), (r"2^{-99}", r"\frac{1}{2^{99}}"),
    (r"12.5\%", "12.5"), (r"50\%", "0.5"), ("8", r"$8 \%$"), (r"45^{\circ}", "45"), (r"45\text{ degrees}", r"45^\circ"),
    (r"18 \text{ dollars}", "18"), ("18 apples", "18"), (r"\text{18 dollars}", "18"), (r"9\,\mathrm{m/s}^2", "9"),
    (r"12\text{ cm}^2", "12"), (r"5 \text{ centimeters}", r"5\text{ cm}"), (r"7 \text{ months}", "7"),
    (r"3\text{ million}", "3000000"), (r"12 \text{ square units}", "12"), (r"60 \text{ miles per hour}", "60"),
    (r"\textbf{(B)}\ 12", "B"), (r"\textbf{(B) } 12", "12"), ("B) Paris", "B"), ("(I)", "I"), ("E", r"\text{(E)}"),
    (r"\text{East}", r"\text{east}"), ("yes", "Yes"), ("New York", r"\text{New York}"), ("ba", "ab"), ("cba", "abc"),
    (r"4 \text{ and } 9", "9, 4"), (r"x = 1 \text{ or } x = 2", "1, 2"), ("84, 69", "$69$,$84$"), (r"\{2, 1\}", "1,2"),
    (r"\left[ 1, 2 \right)", "[1,2)"), ("(x+1)^2", "x^2+2x+1"), (r"1\frac{1}{2}", "1.5"), ("i + 1", "1+i"),
    (r"\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}", r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}"), (r"\mathbf{42}", "42"),
    (r"\boxed{7}", "7"), ("52_{8}", "52_8"), (r"\text{no solution}", "No solution"), (r"2 \pi r", r"2r\pi"),
    (r"\text{(B) Vitamin D}", "B"), (r"\text{(B) not enough information}", "B"), (r"4:30 \text{ PM}", "04:30"),
    (r"5\text{ m}", "5 m"), ("5 liters", "5 L"), ("5", "5 ml"),
    ("5", "5 m"), ("20", "20 g"), ("5m", "5 m"), ("12", "£12"), (r"\text{€}12.50", "12.5"),
    ("1.5", "1 1/2"), (r"-2\frac{3}{4}", "-2 3/4"), ("3/2", "1 1/2 cups"), ("1.5", "1½"), ("0.25", "¼"),
    ("4", "\uff14"), (r"1 \text{ or } 5", "1,5"), (r"\pm 2", "-2,2"),
    ("1007", "1 007"), ("1.5", "1,5"), ("5, 1", "1,5"), ("1234.5", "1.234,5"), ("1234.5", "1\xa0234,5"), ("16", "2⁴"),
    ("12", "12,00 €"), ("0.001", "10⁻³"), (r"2\sqrt{3}", "2√3"), ("-3", "\u20133"), ("12", "12 cm²"),
    ("5(2)", "10"), ("(5)(2)", "10"), ("(2)3", "6"), (r"0.1\overline{6}", "1/6"), (r"x \ge 2", r"[2,\infty)"),
    ("٤٢", "42"), ("(1, 2)", "x=1, y=2"), ("y=2, x=1", "x=1, y=2"), (r"a=1 \text{ and } b=2", "(a,b)=(1,2)"),
    ("x_1=5, x_2=2", "2, 5"), (r"x=2 \quad x=5", "5, 2"), ("2 + 3 = 5", "5"), ("f(3) = 5", "5"), ("x_1 = 5", "5"),
    ("2 h 30 min", "2 hours 30 minutes"), ("7 remainder 2", r"7 \text{ R } 2"), ("1 : 2 : 3", "1:2:3"),
    ("2024-1-3", "2024-01-03"), ("1, 2, 3", "1 2 3"), ("Apple,fig", "apple, fig"), ("4 (boxes)", "4"), ("12个", "12"),
    ("6:8", "3:4"), (r"\log_2 8", "3"), (r"2(x+1)", "2x+2"),
    ("m=3, b=2", "(3,2)"), ("(y,x)=(2,1)", "x=1, y=2"),
    (r"\sqrt{2} \approx 1.414", r"\sqrt2"), (r"x \approx 1.5", "1.5"),
    ("P(X=2)=0.5", "0.5"), ("5^0", "1"), (r"\frac{0}{5}", "0"),
    ("10-3-2", "5"), ("xya", "axy"), ("5 mph", "5 miles per hour"),
    (r"5\text{ J}", r"5\text{ joules}"), ("5 red apples", "5 apples"), (r"\frac{M}{2m}", r"\frac{M}{m} / 2"),
]  # fmt: skip
DIFFERENT = [
    ("3", r"3\sqrt{2}"), ("2ab", "2bc"), ("5", "5m"), ("2", "2h"), ("4", "4s"), ("(2,1)", "(1,2)"), ("[1,2]", "[1,2)"),
    (r"2^{-98}", r"2^{-99}"), (r"\frac{1}{2003!}", r"\frac{1}{2004!}"), ("0", "1e-8"), ("4.6e33", "4.5e33"),
    (r"(1, 10^{-20})", r"(1, 10^{-21})"), ("0.33", r"\frac13"), ("3.14", r"\pi"), ("10^{30}+1", "10^{30}"),
    (r"7 \text{ or maybe 8}", "7"), (r"7 \text{ or more}", "7"), (r"0 \text{ is impossible}", "0"), ("7 or 8", "7"),
    (r"\text{not } 7", "7"), (r"\text{at least } 7", "7"), (r"7 \text{ thousand}", "7"), ("7 million", "7"),
    (r"2 \text{ thirds}", "2"), (r"5 \text{ squared}", "5"), (r"5\text{ m}", r"5\text{ cm}"), (r"2\mathrm{i}", "2"),
    ("A, B", "A"), (r"\text{(A) or (D)}", "A"), ("A) 3, B) 4", "A"), ("AB", "A"), (r"\sqrt{-1}", "I"),
    ("seat", r"\text{east}"), ("Matra", "Marta"), ("on", "no"), ("200,100", "100,200"), ("52_9", "52_8"),
    ("1, 2", "1, 2, 3"), ("x > 7", "7"), (r"\pm 3", "3"), (r"x \neq 7", "7"), (r"7 \text{ (or eight)}", "7"),
    (r"3\text{ AM}", r"3\text{ PM}"), ("2", "2 sin x"), ("2:15", "4:30"), ("(A) is wrong", "A"), ("A. or D", "A"),
    (r"3 \text{ Million}", "3"), (r"5\text{ cm}", "5 m"), (r"2\text{ cm}", "2 n"),
    ("2", "2 n"), ("6", "5 m"), ("11/2", "1 1/2"), ("5 oz", "5 lb"),
    ("8", "1 007"), ("1.234", "1,234"), ("1,2,2", "1,1,2"), ("2", "2,0"), ("1", "1,5"), ("1.5", "1, 5"), ("24", "2⁴"),
    ("5(2)", "7"), ("(5)(2)", "7"), ("y=1, x=2", "x=1, y=2"), ("2, 1", "a=1, b=2"), ("2 + 2 = 5", "5"),
    ("x=1=y=5", "5"), ("x_1 = 5", "x_2 = 5"), ("1 h 50 min", "2 h 25 min"), ("3h20m", "2h30m"),
    ("03/01/2024", "01/03/2024"), ("3 2 1", "1 2 3"), ("xof", "fox"), ("b, cat", "cat, b"), ("dog; cat", "cat; dog"),
    ("3万", "3"), ("7 (or more)", "7"), ("5 5", "10"), (r"15\text{ cm}^3", r"15\text{ cm}^2"),
    (r"\frac12 \quad \frac12", "1/4"), ("x=2; x=9", "9"), (r"2 \text{ or } 9", "9"),
    (r"\gamma^2 - 2", r"\gamma^2 - 1"), (r"3 \implies 7", "7"), (r"x=3 \\ x=7", "7"), (r"0.\overline{3}", "0.3"),
    ("m=2, b=3", "(3,2)"), ("(y,x)=(1,2)", "x=1, y=2"), ("3{4}", "7"), ("3[4]", "7"), (r"3\binom{4}{1}", "7"),
    (r"3\frac{8}{2}", "7"), ("1990-1995", "2000-2005"), (r"5\text{ m/s}", r"5\text{ km/h}"), ("3 March", "3 April"),
    (r"5\text{ J}", r"5\text{ kJ}"), ("(A) B C D", "A"), (r"\text{A. Actually C}", "A"), ("3 m 5", "3 million 5"),
    (r"\frac{M}{m}", r"\frac{m}{M}"), ("R+r", "2r"), ("2x=7", "7"), ("x^2=7", "7"), ("f(3)=7", "f(2)=7"),
    (r"\sqrt{2} \approx 9", "9"), (r"7\text{ " + "a" * 1500 + "1}", "7.0"),
]  # fmt: skip


@pytest.mark.parametrize(("answer", "gold", "same"), [(*p, True) for p in SAME] + [(*p, False) for p in DIFFERENT])
def test_verdicts(checker, answer, gold, same):
    assert checker.check(f"So $\\boxed{{{answer}}}$.", gold).result() is same


@pytest.mark.parametrize(
    ("response", "box"),
    [
        (r"\boxed{1} then \boxed {\frac{2}{3}} 4", r"\frac{2}{3}"),
        (r"\boxed{1} then \boxed{2", "1"),
        (r"\boxed{oops \boxed{2}", "2"),
        (r"} \boxed{\left\{1\right.}", r"\left\{1\right."),
        (r"\boxed{1} \boxed{}", ""),
        ("7", None),
        (r"\boxed{1} then $\boxed 8$.", "8"),
        (r"\fbox{12}, as \boxed is for a reason", "12"),
        pytest.param("\\boxed{" * 300_000, None, id="never closed"),
    ],
)
def test_the_answer_is_the_last_complete_box(response, box):
    assert last_box(response) == box


def test_more_hanging_answers_than_workers_are_killed_and_the_pool_lives_on(checker):
    hanging = [checker.check(f"\\boxed{{{answer}}}", "7") for answer in ("1E9999999", "9^{9^{9^9}}", "(10^{10})!")]
    assert [verdict.result() for verdict in hanging] == [None] * 3
    assert checker.check(r"\boxed{\frac{14}{2}}", "7").result() is True


@pytest.mark.parametrize("answer", ["Option A: 5", r"(\text{A}) 5", r"\text{(A) 5}"])
def test_an_options_text_counts_however_its_letter_is_written(checker, answer):
    assert [checker.check(f"\\boxed{{{answer}}}", gold).result() for gold in "56"] == [True, False]


@pytest.mark.skipif(not os.path.exists("/proc/self/task"), reason="finds the process in /proc")
def test_a_worker_killed_while_idle_stops_the_run_and_shifts_no_verdict():
    checker = Checker()
    assert checker._ask("2x", "x+x")
    pid = checker.workers[threading.get_ident()].pid
    os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), signal.SIGKILL)
    with pytest.raises(SystemExit, match="checker"):
        checker._ask("x", "y")


def test_a_broken_checker_stops_the_run(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("raise ImportError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(SystemExit, match="checker"):
        Checker().check(r"\boxed{1}", "1")


@needs_shared
def test_every_shared_case(checker):
    cases = read_lines(SHARED / "cases" / "answers.jsonl")
    verdicts = [checker.check(case["response"], case["answer"]) for case in cases]
    assert [case["why"] for case, v in zip(cases, verdicts, strict=True) if bool(v.result()) != case["correct"]] == []


@needs_shared
def test_agreement_with_published_labels(checker):
    rows = [row for row in read_lines(SHARED / "data" / "graded_responses.jsonl") if "\\boxed" in row["response"]]
    agreed = sum(bool(checker.check(row["response"], row["answer"]).result()) == row["correct"] for row in rows)
    assert len(rows) - agreed <= 1  # that one label is wrong


@needs_shared
@pytest.mark.parametrize(
    "name",
    ["aime24", "aime25", "amc23", "amc83", "math500", "minerva", "olympiadbench", "gsm8k_test", "mmlu_pro_test_sample"],
)
def test_every_gold_answer_is_accepted_without_the_short_cut(checker, name):
    rows = read_rows(str(SHARED / "data" / f"{name}.jsonl"), "test", Columns(), Notes())
    golds = {row.answer for row, _ in rows}
    assert [gold for gold in golds if not checker._ask(last_box(f"\\boxed{{{gold}}}"), gold)] == []


@needs_shared
@pytest.mark.parametrize("name", ["aime24", "amc83", "math500", "minerva", "olympiadbench", "gsm8k_test"])
def test_changing_any_one_number_of_a_gold_answer_makes_it_wrong(checker, name):
    """Under this seed, no change leaves the value as it was."""
    rng, verdicts = random.Random(0), {}
    for gold in sorted(
        {row.answer for row, _ in read_rows(str(SHARED / "data" / f"{name}.jsonl"), "test", Columns(), Notes())}
    ):
        for number in re.finditer(r"\d+", gold):
            first_digit = str(int(number[0][0]) % 9 + 1) + number[0][1:]
            other = first_digit if rng.random() < 0.5 else str(int(number[0]) + rng.randint(1, 3))
            changed = gold[: number.start()] + other + gold[number.end() :]
            verdicts[changed, gold] = checker.check(f"\\boxed{{{changed}}}", gold)
    assert len(verdicts) > 20 and [pair for pair, verdict in verdicts.items() if verdict.result()] == []


@pytest.mark.parametrize(
    ("request_", "response", "reward"),
    [
        ('Give the answer after "####".', "2 + 3\n#### 5\n", 1),
        ('Give the answer after "####".', "5 is near.\n#### 6", 0),
        ('Give the answer after "####".', "\\boxed{6}\n#### 5", 0),
        ("End with Answer: $Answer", "So.\nAnswer: 5", 1),
        ("Use <answer> tags.", "<answer>\n5\n</answer>", 1),
        ("", "#### 5", 0),
    ],
)
def test_a_response_with_no_box_may_answer_in_the_form_that_its_problem_asks_for(checker, request_, response, reward):
    row = Row("", f"What is 2 + 3? {request_}", "5", "", "")
    assert checker.grade(response, row).result() == rewards.core_reward(response, row) == reward
