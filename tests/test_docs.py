"""The manual's edits and commands, taken from its pages and run on a copy of the source."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT, launch, read_lines, write_lines

from support.files import imported_files
from support.rows import Row


def blocks(page, language=""):
    found = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", page)
    return [text for kind, text in found if kind == language]


def follow_section(heading, checkout, *flags):
    """Makes the section's edits, runs its command, and returns the run's samples and metrics."""
    section = (ROOT / "docs" / "hacking.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    for hunk in "".join(blocks(section, "diff")).split("--- ")[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != other) for other in "+-")
        source = (path := checkout / name.strip()).read_text()
        assert source.count(old) == 1
        path.write_text(source.replace(old, new))
    for script in blocks(section, "python"):
        (checkout / script.split()[1]).write_text(script)
    words = shlex.split(blocks(section)[0])
    launch(*words[1:], "--steps", 2, "--bench", *flags, cwd=checkout)
    return (read_lines(checkout / words[-1] / log) for log in ("samples.jsonl", "metrics.jsonl"))


@pytest.fixture
def tosses(coin):
    return ["--model", coin["model"], "--data", coin["data"], "--batch_size", 8, "--max_new_tokens", 30]


def task_in(heading, folder):
    section = (ROOT / "docs" / "hacking.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    for script in blocks(section, "python"):
        name, _, content = script.partition("\n")
        (folder / name.split()[1]).write_text(content)
    return section


def test_the_countdown_task_grades_and_trains(checkout, prepared):
    section = task_in("Your own task", checkout)
    for name in ("countdown.jsonl", "countdown_test.jsonl"):
        (checkout / name).write_text(blocks(section, "json")[0])
    verify = runpy.run_path(str(checkout / "countdown.py"))["verify"]
    row = Row("", "", "", "", "", extra={"numbers": [3, 5, 7], "target": 22})
    for text, marks in {
        "3*5+7": 1,
        "7+(5*3)": 1,
        "3+5+7": 0.1,
        "3/(5-5)": 0,
        "22": 0,
        "3**5**7": 0,
        "f(3,5,7)": 0,
    }.items():
        assert verify(f"<answer>{text}</answer>", row) == marks
    for line in blocks(section)[0].splitlines():
        words = shlex.split(line, comments=True)[1:]
        small = ["--model", "tiny", "--steps", 1] if words[0] == "sls.py" else []
        launch(*words, *small, *["--max_new_tokens", 8] * (words[0] != "data.py"), cwd=checkout)
    assert read_lines(checkout / "runs" / "countdown" / "metrics.jsonl")[0]["sft_share"] == 1


def test_the_reasoning_gym_task_gives_full_marks_only_for_the_answer(checkout):
    pytest.importorskip("reasoning_gym")
    task_in("A reasoning-gym task", checkout)
    launch("gym_task.py", cwd=checkout)
    train, test = (read_lines(checkout / f"gym_{name}.jsonl") for name in ("train", "test"))
    assert len(test) == 200 and not {row["question"] for row in train} & {row["question"] for row in test}
    for i, row in enumerate(test):
        row["response"] = f"<answer>{row['answer']}{'0' * (i % 2)}</answer>"
    write_lines(checkout / "saved.jsonl", test)
    launch("eval.py", "--reward", "gym_task.py", "--responses", "saved.jsonl", cwd=checkout)
    assert [line["core_reward"] for line in read_lines(checkout / "runs/eval/graded.jsonl")] == [1, 0] * 100


@pytest.mark.slow
def test_the_script_trains_and_returns_its_scores(checkout):
    section = (ROOT / "docs" / "hacking.md").read_text().split("## From a script")[1]
    script = blocks(section, "python")[0] + "print(scores['builtin:easy']['problems'])"
    assert launch("-c", script, cwd=checkout).stdout.split()[-1] == "1000"


def test_a_new_reward_sets_the_filter_and_d_max(checkout, tosses):
    samples, _ = follow_section("A new reward", checkout, *tosses, "--alpha", "dispersion", "--lam", 1)
    assert {R - r for line in samples for R, r in zip(line["rewards"], line["core"], strict=True)} == {0, 0.5}
    assert all(line["alpha"] == pytest.approx(line["D"] / 0.75) for line in samples if line["step"])


def test_a_new_alpha_rule_weighs_the_prompts(checkout, tosses):
    samples, _ = follow_section("A new rule for alpha", checkout, *tosses)
    alphas = [line["alpha"] for line in samples if line["M"] == 0.25]
    assert alphas and alphas == pytest.approx([3**0.5 / 4] * len(alphas))


def test_a_new_method_trains_every_prompt_by_sft(checkout, tosses):
    _, metrics = follow_section("A new method", checkout, *tosses)
    assert [(line["demonstrations"], line["rl_share"]) for line in metrics] == [(8, 0), (16, 0)]
    assert metrics[0]["grad_norm"] > 0


@pytest.mark.slow
def test_the_readmes_commands_run(checkout, coin):
    """As written, but for two steps, with a stand-in for the model. The wheel and `make` have tests of their own."""
    readme = (ROOT / "README.md").read_text()
    commands = [shlex.split(line, comments=True) for block in blocks(readme) for line in block.splitlines()]
    shutil.copytree(coin["model"], checkout / "HuggingFaceTB" / "SmolLM2-135M-Instruct")
    for name in ("mine.csv", "mine_test.csv"):
        (checkout / name).write_text("Problem,Answer,Solution\n" + "".join(f"{name} {i},1,So.\n" for i in range(80)))
    for program, *words in filter(None, commands):
        if program == "make":
            assert subprocess.run(["make", "--dry-run", *words], cwd=ROOT, capture_output=True).returncode == 0
        elif program in ("python", "torchrun"):
            ranks = int(words.pop(0).removeprefix("--nproc_per_node=")) if program == "torchrun" else 1
            launch(*words, *["--steps", "2"] * (words[0] == "sls.py"), ranks=ranks, cwd=checkout)
    for made in ("demo/benchmarks/results.json", "mine/model/config.json", "mine/eval/results.json", "mine/plot.png"):
        assert (checkout / "runs" / made).exists()
    for script in blocks((ROOT / "docs" / "questions.md").read_text(), "python"):
        assert launch("-c", script, cwd=checkout).stdout.strip()


def test_every_link_leads_to_a_file_and_the_readme_lists_every_page():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    for page in pages:
        for target in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text())):
            assert (page.parent / target).exists(), (page.name, target)
    assert all(f"(docs/{page.name})" in pages[0].read_text() for page in pages[1:])


def test_the_methods_table_names_functions_that_exist():
    named = re.findall(r"`(sls|rewards|rollout)\.(?:\w+\.)?(\w+)`", (ROOT / "docs" / "method.md").read_text())
    assert len(named) > 10
    assert [name for module, name in named if f"def {name}(" not in (ROOT / f"{module}.py").read_text()] == []


def test_imports_run_down_and_the_command_line_needs_no_torch():
    top = {ROOT / f"{name}.py" for name in ("sls", "rollout", "rewards", "data", "eval")}
    for path in (*top, ROOT / "run_folder.py", *ROOT.glob("support/*.py")):
        allowed = {ROOT / "run_folder.py", *ROOT.glob("support/*.py"), *(top if path in top else ())}
        assert set(imported_files(path)) <= allowed, path
    assert ROOT / "support" / "scoring.py" in imported_files(ROOT / "sls.py")
    launch("-c", "import sys, data, run_folder; assert not {'torch', 'transformers'} & set(sys.modules)")


def test_the_wheel_asks_for_what_requirements_txt_does():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["vllm"]
    assert sorted(wanted) == sorted((ROOT / "requirements.txt").read_text().split())


@pytest.mark.slow
def test_the_installed_commands_run_beside_a_users_own_data_and_eval(tmp_path, coin):
    site, folder = tmp_path / "site", tmp_path / "work"
    offline = ["--no-deps", "--no-build-isolation", "--no-index"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, ROOT], check=True)
    assert {path.name for path in site.glob("*") if path.suffix != ".dist-info"} == {"bin", "sls_commands"}
    (folder / "data").mkdir(parents=True)
    shutil.copy(coin["data"], folder / "data" / "rows.jsonl")
    for name in ("data/__init__.py", "eval.py", "rewards.py", "support.py"):
        (folder / name).write_text("raise SystemExit('the wrong module')")

    options = dict(cwd=folder, path=f"{folder}:{site}")
    (folder / "task.py").write_text(
        "from rewards import Reward\nREWARD = Reward('Go.', core=lambda text, row: len(text) % 2)"
    )
    flags = [
        "--reward",
        "task.py",
        "--alpha",
        1,
        "--model",
        coin["model"],
        "--data",
        "data/rows.jsonl",
        "--steps",
        1,
        "--out",
        "run",
    ]
    launch("--no-python", site / "bin" / "sls-train", *flags, "--max_new_tokens", 9, ranks=2, **options)
    done = launch(
        site / "bin" / "sls-eval",
        "--reward",
        "task.py",
        "--model",
        "run/model",
        "--bench",
        "data/rows.jsonl",
        **options,
    )
    assert "avg@k" in done.stdout and len(read_lines(folder / "runs" / "eval" / "graded.jsonl")) == 22
