"""Real processes: several ranks, signals and kills."""

import contextlib
import json
import os
import pstats
import random
import resource
import signal
import subprocess
import time
from pathlib import Path

import pytest
import transformers
from helpers import (
    ROOT,
    assert_same_run,
    command,
    evaluate,
    free_port,
    launch,
    read_lines,
    steps_done,
    train,
    write_lines,
)

from experiments.paper.jobs import as_arguments

slow = pytest.mark.slow


@pytest.mark.parametrize("ranks", [2, 3])
def test_gradients_and_syncs_on_several_ranks(ranks):
    tests = ["tests/test_gradient.py", "tests/test_baselines.py::test_the_gradient_is_the_formulas"]
    done = launch("-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests[: 4 - ranks], ranks=ranks)
    assert done.stdout.count(" passed") == ranks


@slow
def test_every_family_and_lora_on_two_ranks():
    tests = ["tests/test_models.py", "tests/test_lora.py", "-k", "any_ranks"]
    assert launch("-m", "pytest", "-qx", "-p", "no:cacheprovider", *tests, ranks=2).stdout.count(" passed") == 2


@pytest.mark.parametrize("more", [{}, dict(slice=3, lora_rank=2)])
def test_a_run_resumes_on_other_numbers_of_ranks_and_skips_nothing(tmp_path, coin, more):
    flags = coin | dict(epochs=2, bench=coin["data"], **more)
    whole, run = train(tmp_path / "whole", flags), train(tmp_path / "run", flags, steps=2)
    launch("sls.py", *as_arguments(flags | dict(out=run, steps=5)), ranks=3)
    train(run, flags)
    assert read_lines(run / "samples.jsonl") == read_lines(whole / "samples.jsonl")
    ours, theirs = ([line["grad_norm"] for line in read_lines(each / "metrics.jsonl")] for each in (run, whole))
    assert ours == pytest.approx(theirs, rel=1e-3)


def test_eval_on_two_ranks_gives_the_same_responses(tmp_path, coin):
    flags = dict(model=coin["model"], bench=coin["data"], k=3, max_new_tokens=9)
    launch("eval.py", *as_arguments(flags | dict(out=tmp_path / "two")), ranks=2)
    evaluate(tmp_path / "one", **flags)
    assert read_lines(tmp_path / "one" / "graded.jsonl") == read_lines(tmp_path / "two" / "graded.jsonl")


def test_gpu_check_passes_at_a_toy_size(tmp_path):
    done = launch(
        "-m", "experiments.bench.gpu_check", "--shape", "toy", "--length", 256, "--scratch", tmp_path, ranks=2
    )
    assert "All checks passed" in done.stdout and not list(tmp_path.iterdir())


def dry_run(**flags):
    row = launch("-m", "experiments.bench.dry_run", *as_arguments(flags)).stdout.splitlines()[-1]
    return [float(cell) for cell in row.split("|")[5:9]]


@slow
def test_the_dry_run_at_the_papers_size_counts_what_the_formulas_give():
    P, tokens = 1.5437e9, 2 * 8192
    engine = 2 * P + 8192 * 28 * 2 * 256 * 2
    sampling, peak, tflop, sent = dry_run(sequences=2)
    assert sampling == pytest.approx((12 * P / 4 + engine) / 1e9, abs=0.1) and 25 < peak < 80
    assert sent == pytest.approx((2 + 4) * P * 3 / 4 / 1e9, abs=0.1)  # one gather in bf16, one reduction in fp32
    attention, head_again = 7 * 28 * 1536 * 8192, 2 * 1536 * 151936
    assert tflop == pytest.approx(tokens * (6 * P + attention + head_again) / 1e12, rel=0.02)
    sampling, peak, *_ = dry_run(sequences=1, ranks=1, gigabytes=24, lora_rank=16)
    assert sampling == pytest.approx((2 * P + engine + 12 * 18.5e6) / 1e9, abs=0.1) and peak < 24


def test_a_profiler_gets_its_profile(tmp_path, coin):
    launch("-m", "cProfile", "-o", tmp_path / "profile", "sls.py", *as_arguments(coin | dict(out=tmp_path / "o")))
    assert "sample_round" in pstats.Stats(str(tmp_path / "profile")).get_stats_profile().func_profiles


def test_escape_codes_from_a_file_do_not_reach_the_terminal(tmp_path):
    rows = write_lines(tmp_path / "a.jsonl", [{"problem": "p", "\x1b]0;title\x07\x9b2J": "1"}])
    printed = launch("data.py", rows, check=False).stderr
    assert "\\x1b]0;title" in printed and printed.strip().isprintable()


def test_a_run_outlives_the_reader_of_its_output(tmp_path, coin):
    words = command("sls.py", *as_arguments(coin | dict(out=tmp_path)))
    process = subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    process.stdout.readline()
    process.stdout.close()  # as `| head -1` does
    assert process.wait(100) == 0 and (tmp_path / "checkpoint" / "state.json").exists()


def test_a_mistake_ends_in_one_line_and_no_traceback(tmp_path):
    done = launch("sls.py", "--data", "missing.csv", "--model", "tiny", "--out", tmp_path, check=False)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "missing.csv" in done.stderr


def test_running_out_of_memory_names_the_flags_that_help():
    done = launch("-c", "import torch, run_folder; run_folder.run_command(lambda: torch.empty(2**60))", check=False)
    assert done.returncode == 1 and "--token_budget" in done.stderr and "Traceback" not in done.stderr


def start(flags, ranks):
    """The run is marked in its environment, so that all its processes can be found."""
    words, environment = command("sls.py", *as_arguments(flags), ranks=ranks), os.environ | {"MARK": str(flags["out"])}
    return subprocess.Popen(
        words, cwd=ROOT, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def processes(run, holding=b""):
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            environment = (path / "environ").read_bytes()
            if f"MARK={run}\0".encode() in environment and holding in environment:
                found.append(int(path.name))
    return found


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@slow
@pytest.mark.parametrize(("ranks", "kills", "more"), [(1, 12, {}), (2, 9, {}), (2, 7, dict(slice=3, lora_rank=2))])
def test_sigkill_at_random_moments_changes_nothing(tmp_path, coin, ranks, kills, more):
    flags, run, rng = coin | dict(epochs=14, save_every=2) | more, tmp_path / "run", random.Random(ranks)
    launch("sls.py", *as_arguments(flags | dict(out=tmp_path / "whole")), ranks=ranks)
    epoch_ends = {m["step"] for m in read_lines(tmp_path / "whole" / "metrics.jsonl") if m["prompts"] % 22 == 0}
    saving = {
        "model": lambda: (run / "model.partial").exists(),
        "checkpoint": lambda: len(list(run.glob("checkpoint/step-*"))) > 1,
    }
    mid_save = 0
    for kill in range(kills):
        moment, target = ("anywhere", "model", "checkpoint", "epoch")[kill % 4], steps_done(run) + rng.randint(1, 2)
        if moment == "epoch":  # just after a save that holds an epoch's last round
            target = min(step for step in epoch_ends if step >= target and step % 2 == 0) + 1
        process = start(flags | dict(out=run), ranks)
        wait_for(lambda target=target: steps_done(run) >= target)
        victims = processes(run)
        if moment in saving:
            wait_for(saving[moment])
        time.sleep(rng.uniform(0, 0.05) if moment == "anywhere" else 0)
        for pid in victims:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        process.communicate()
        wait_for(lambda: not processes(run))
        assert process.returncode == -signal.SIGKILL
        mid_save += any(under_way() for under_way in saving.values())
        if (run / "model").exists():
            transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    launch("sls.py", *as_arguments(flags | dict(out=run)), ranks=ranks)
    assert mid_save >= 2
    assert_same_run(run, tmp_path / "whole")


@slow
@pytest.mark.parametrize(
    ("ranks", "number", "victim"),
    [(1, signal.SIGINT, "top"), (2, signal.SIGTERM, "top"), (2, signal.SIGKILL, "top"), (2, signal.SIGKILL, "rank 1")],
)
def test_a_signal_or_a_dead_rank_ends_every_process(tmp_path, coin, ranks, number, victim):
    process = start(coin | dict(out=tmp_path, epochs=10_000, save_every=ranks - 1), ranks)
    wait_for(lambda: steps_done(tmp_path) > 1)
    os.kill(process.pid if victim == "top" else min(processes(tmp_path, b"\0RANK=1\0")), number)
    printed = process.communicate(timeout=25)[1]
    wait_for(lambda: not processes(tmp_path), 10)
    assert process.returncode != 0
    advice = "same command again to resume from " + ("the start" if ranks == 1 else "step ")
    assert number == signal.SIGKILL or advice in printed


@slow
def test_ctrl_c_ends_a_run_whose_tee_has_died_and_leaves_its_profile(tmp_path, coin):
    flags = as_arguments(coin | dict(out=tmp_path / "run", epochs=10_000))
    words = command("-m", "cProfile", "-o", tmp_path / "profile", "sls.py", *flags)
    process = subprocess.Popen(words, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wait_for(lambda: steps_done(tmp_path / "run") > 1)
    process.stdout.close()
    process.send_signal(signal.SIGINT)
    process.wait(10)
    assert "update" in pstats.Stats(str(tmp_path / "profile")).get_stats_profile().func_profiles


@slow
def test_a_real_write_error_ends_in_one_line_and_the_run_resumes(tmp_path, coin):
    run = train(tmp_path / "run", coin, steps=2)

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    done = launch("sls.py", *as_arguments(coin | dict(out=run)), check=False, preexec_fn=limit_files)
    assert "disk is full" in done.stderr and "Traceback" not in done.stderr
    assert_same_run(train(run, coin), train(tmp_path / "whole", coin))


@slow
def test_two_nodes_on_loopback_equal_two_ranks_on_one(tmp_path, coin):
    launch("sls.py", *as_arguments(coin | dict(out=tmp_path / "one")), ranks=2)
    meeting = ["--nnodes=2", "--nproc_per_node=1", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    words = ["sls.py", *as_arguments(coin | dict(out=tmp_path / "two"))]
    nodes = [
        subprocess.Popen(
            command("-m", "torch.distributed.run", *meeting, f"--node_rank={node}", *words),
            cwd=ROOT,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        for node in (0, 1)
    ]
    assert [node.wait(200) for node in nodes] == [0, 0]
    assert_same_run(tmp_path / "one", tmp_path / "two")


@slow
def test_the_metrics_reach_weights_and_biases_offline(tmp_path, coin):
    launch("sls.py", *as_arguments(coin | dict(out=tmp_path, wandb="test", steps=2)))
    [record] = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert json.dumps(read_lines(tmp_path / "metrics.jsonl")[1]["grad_norm"]).encode() in record.read_bytes()


@slow
def test_the_demo_learns_and_alpha_moves_from_sft_to_rl(tmp_path):
    assert launch("sls.py", "--out", tmp_path).stdout.startswith("No GPU, --model or --data: running the demo")
    metrics = read_lines(tmp_path / "metrics.jsonl")
    assert metrics[0]["eval_accuracy_before"] < 0.05 and metrics[-1]["eval_accuracy"] >= 0.8
    assert metrics[0]["alpha"] == 0 and sum(line["alpha"] for line in metrics[-50:]) / 50 > 0.5
