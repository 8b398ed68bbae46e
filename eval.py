"""Scores a model on benchmarks by the paper's protocol, or grades saved responses.

python eval.py --model runs/mine/model --bench aime24 math500 mine_test.jsonl --out runs/mine/eval
torchrun --nproc_per_node=4 eval.py --model Qwen/Qwen2.5-Math-1.5B     # the paper's six benchmarks
python eval.py --responses saved.jsonl --out DIR                       # rows of {response, answer}
"""

import json
import math
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, stdev

from tqdm import tqdm

import rewards
from rewards import REWARDS, Reward, format_reward, type_reward
from rollout import Problem, Sampler, open_model
from run_folder import claim, parse_flags, run_command
from support.benchmarks import Benchmark, read_benchmarks
from support.chat import Chat
from support.console import RANK, WORLD, require, say
from support.engine import Weights
from support.files import Json, digest, read_sealed, source_hash, write_sealed
from support.flags import Shared
from support.inputs import Inputs, describe_model
from support.layouts import read_responses
from support.model import model_hash, stored_weights, trained_with
from support.ranks import from_rank_0, gather, gather_lists, require_usable_gpus, start_ranks
from support.results import refuse_foreign, write_results
from support.rows import Row, question_and_answer
from support.solutions import last_box
from support.workers import Checker

IN_DISTRIBUTION = ["math500", "aime24", "aime25", "amc"]  # Table 2's average
OUT_OF_DISTRIBUTION = ["mmlu_pro", "gpqa"]
PAPER = IN_DISTRIBUTION + OUT_OF_DISTRIBUTION
TEMPERATURE = 0.6  # section 4


@dataclass
class Settings(Shared):
    model: str | None = None  # a folder or a Hub id
    bench: list[str] = field(default_factory=list)  # names, files, NAME=FILE or Hub ids; the paper's six if none
    responses: str | None = None  # grade this file's rows of {response, answer} instead, with no model
    out: str = "runs/eval"  # gets results.json and graded.jsonl
    reward: str | None = None  # a name or FILE.py, for its prompt and verifier: the model's own, or base
    k: int | None = None  # responses per problem: 32 for AIME and AMC, 1 for the rest
    temperature: float = TEMPERATURE  # 0 is greedy
    limit: int | None = None  # score only this many problems of each benchmark, drawn at random
    max_new_tokens: int = 0  # a response's limit; 0 is the paper's 8,192, or half of the context if that is less
    context: int = 0  # in tokens; 0 is the model's own, and 16,384 for Qwen2.5-Math (Appendix A)
    rope_theta: float = 0  # 0 is the model's own, and 40,000 for Qwen2.5-Math
    seed: int = 0  # decides every sample, and the order of a question's options
    engine_memory: float = 0.8  # the share of a device's memory that the engine may take


def load_benchmarks(
    specs: list[str], cfg: Shared, chat: Chat, reward: str, kept: Inputs | None = None
) -> list[Benchmark]:
    """Section 4 takes avg@32 on AIME and AMC, and one response to each problem of the rest."""
    benchmarks = read_benchmarks(specs, cfg, chat, REWARDS[reward].reads_boxes, kept)
    return [b._replace(k=max(b.k, 32)) if b.name.lower().startswith(("aime", "amc")) else b for b in benchmarks]


def graded_line(problem: int, row: Row, response: str, r: float | None, reward: Reward) -> Json:
    line: Json = {"problem": problem, "id": row.id, "question": row.problem, "response": response, "answer": row.answer}
    line |= {"correct": r == reward.core_high, "killed": r is None, "core_reward": reward.earned(r)}
    if reward.reads_boxes:
        line["boxed"] = last_box(response)
    line["format"] = format_reward(response) / REWARDS["format"].high
    line["type"] = type_reward(response, row.type) if row.type else None
    return line


def run_benchmark(sampler: Sampler, bench: Benchmark, temperature: float) -> list[Json]:
    """A graded line per response, in the order of the problems. The engine must be awake."""
    chat = sampler.model.chat
    problems = [Problem(chat.prompt_ids(r.problem, r.history), r, f"{i} {r.problem}") for i, r in enumerate(bench.rows)]
    samples = sampler.sample(problems, bench.k, temperature, sampler.cfg.top_p)
    bar = tqdm(samples, bench.name, math.ceil(len(problems) / WORLD), leave=False, disable=RANK > 0, delay=5)
    pending = [  # without the token ids, which would take gigabytes on a large benchmark
        (i, text, r, {"cut_off": not chat.has_ended(sampled.tokens), "tokens": len(sampled.tokens)})
        for i, responses in bar
        for sampled, text, r in responses
    ]
    reward = REWARDS[sampler.reward]
    lines = [graded_line(i, bench.rows[i], text, r.result(), reward) | more for i, text, r, more in pending]
    return sorted(gather_lists(lines), key=lambda line: line["problem"])


def pass_at(k: int, n: int, correct: int) -> float:
    """The chance that k of n responses, drawn without replacement, include a correct one (Chen et al., 2021)."""
    return 1 - math.comb(n - correct, k) / math.comb(n, k)


def standard_error(values: list[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def scores(lines: list[Json]) -> Json:
    """Every score runs from 0 to 1. Standard errors are over problems."""
    problems: dict[int, list[Json]] = {}
    for line in lines:
        problems.setdefault(line["problem"], []).append(line)
    verdicts = [[line["correct"] for line in responses] for responses in problems.values()]
    k = min(map(len, verdicts))
    ks = sorted({k, *(2**i for i in range(k.bit_length()))})
    result = {
        "problems": len(problems),
        "k": k,
        "accuracy": fmean(map(fmean, verdicts)),  # avg@k
        "stderr": standard_error(list(map(fmean, verdicts))),
        "format_stderr": standard_error([fmean(line["format"] for line in own) for own in problems.values()]),
        "pass_at": {str(j): fmean(pass_at(j, len(v), sum(v)) for v in verdicts) for j in ks},
        "core_reward": fmean(line["core_reward"] for line in lines),
        "no_box": fmean(not line["boxed"] for line in lines) if "boxed" in lines[0] else None,
        "checks_killed": sum(line["killed"] for line in lines),
    }
    for key in ("cut_off", "format", "type", "tokens"):
        values = [line[key] for line in lines if line.get(key) is not None]
        result[key] = fmean(values) if values else None
    return result


def quick(sampler: Sampler, weights: Weights, benchmarks: list[Benchmark], limit: int) -> Json:
    """The metrics of an evaluation during training: a few problems of each benchmark, at one response each."""
    sampler.sync(weights)
    subsets = [bench.subset(limit) for bench in benchmarks]
    together = Benchmark("evaluating", [row for bench in subsets for row in bench.rows], 1)  # one long tail, not six
    lines = iter(run_benchmark(sampler, together, TEMPERATURE))
    sampler.engine.sleep()
    table = {bench.name: scores([next(lines) for _ in bench.rows]) for bench in subsets}
    metrics: Json = {f"eval_accuracy/{name}": result["accuracy"] for name, result in table.items()}
    for key in ("accuracy", "core_reward", "no_box", "cut_off", "format", "type"):
        values = [result[key] for result in table.values() if result[key] is not None]
        metrics[f"eval_{key}"] = fmean(values) if values else None
    metrics["eval_trained_on"] = sum(bench.trained_on or 0 for bench in benchmarks)  # above 0, it is not held out
    metrics["eval_key"] = digest([json.dumps(together.rows)])[:8]  # scores compare only on the same problems
    return metrics


def report(out: Path, graded: dict[str, list[Json]], settings: Json, benchmarks: list[Benchmark]) -> Json:
    table = {name: scores(lines) for name, lines in graded.items()}
    for bench in benchmarks:
        table[bench.name]["trained_on"] = bench.trained_on
    results: Json = {"settings": settings, "benchmarks": table}
    if table.keys() >= set(IN_DISTRIBUTION):
        results["in_distribution_average"] = fmean(table[name]["accuracy"] for name in IN_DISTRIBUTION)
    write_results(out, results, graded)
    return table


def evaluate(
    sampler: Sampler,
    weights: Weights,
    version: str,
    benchmarks: list[Benchmark],
    out: Path,
    temperature: float = TEMPERATURE,
) -> Json:
    """Runs the benchmarks that out/scored does not hold for this `version` of the weights, and reports them all."""
    if not benchmarks:
        return {}
    cfg = sampler.cfg
    config, chat = sampler.model
    settings = {
        name: getattr(cfg, name)
        for name in ("engine", "dtype", "rope_theta", "context", "max_new_tokens", "seed", "top_p")
    }
    settings |= dict(temperature=temperature, weights=version, source=source_hash(__file__, sampler.reward))
    settings |= dict(reward=config.sls_reward, system_prompt=chat.system_prompt)
    (out / "scored").mkdir(parents=True, exist_ok=True)
    graded = {}
    awake = False
    for bench in benchmarks:
        key = digest([json.dumps([settings, bench.rows, bench.k]), config.to_json_string(), chat.fingerprint()])
        path = out / "scored" / f"{key}.json"
        stored = None if RANK else read_sealed(path)
        if gather(bool(stored))[0]:
            say(f"{bench.name} was already scored with these settings.")
        else:
            if path.exists():
                say(f"{path} is damaged.")
            say(f"Scoring {bench.name}: {len(bench.rows):,} problems x {bench.k}, up to {cfg.max_new_tokens:,} tokens")
            if not awake:
                sampler.sync(weights)
                awake = True
            stored = {"lines": run_benchmark(sampler, bench, temperature)}
            if RANK == 0:
                write_sealed(path, stored)
        graded[bench.name] = stored["lines"] if stored else []
    return from_rank_0(lambda: report(out, graded, {"model": getattr(cfg, "model", None)} | settings, benchmarks))


def evaluate_stored(name: str, sampler: Sampler, benchmarks: list[Benchmark], temperature: float, out: Path) -> None:
    weights = stored_weights(name, sampler.model.config, sampler.cfg.seed)  # first, to notice a save during the hash
    evaluate(sampler, weights, from_rank_0(lambda: model_hash(name)), benchmarks, out, temperature)


def grade_file(path: str, cfg: Settings, reward: Reward, checker: Checker) -> list[Json]:
    """A list of responses, or rows with the same problem and answer, count as one problem's k responses."""
    problems: dict[object, int] = {}
    pending = []
    for benchmark, row, responses in read_responses(path, cfg, reward.reads_boxes):
        i = problems.setdefault((benchmark, question_and_answer(row) if row.problem else row.id), len(problems))
        pending += [(i, row, response, checker.grade(response, row)) for response in responses]
    if not pending:
        sys.exit(f"{path} has no rows.")
    return [graded_line(i, row, response, r.result(), reward) for i, row, response, r in pending]


def main(argv: list[str] | None = None) -> None:
    cfg = Settings(**parse_flags(Settings, __doc__, argv))
    out = Path(cfg.out)
    overwrites = cfg.responses and Path(cfg.responses).resolve() == (out / "graded.jsonl").resolve()
    require(
        (bool(cfg.model) != bool(cfg.responses), "Give either --model or --responses. See --help."),
        (cfg.k != 0 and cfg.limit != 0, "--k and --limit must be at least 1."),
        (not overwrites, f"--out {out} would overwrite --responses. Choose another folder."),
    )
    refuse_foreign(out)
    reward, prompt = (
        trained_with(cfg.model, cfg.reward, rewards.built_in()) if cfg.model else (cfg.reward or "base", None)
    )
    cfg = replace(cfg, system_prompt=prompt if cfg.system_prompt is None else cfg.system_prompt)
    with rewards.start_checker(reward) as checker:
        if cfg.responses and RANK == 0:
            graded = {Path(cfg.responses).stem: grade_file(cfg.responses, cfg, REWARDS[reward], checker)}
            with claim(out):
                report(out, graded, {"responses": cfg.responses}, [])
        elif name := cfg.model:
            require_usable_gpus()
            start_ranks()
            model, cfg = open_model(name, reward, cfg)
            say(describe_model(name, model, vars(cfg)))
            benchmarks = from_rank_0(lambda: load_benchmarks(cfg.bench or PAPER, cfg, model.chat, reward))
            benchmarks = [bench.subset(cfg.limit)._replace(k=cfg.k or bench.k) for bench in benchmarks]
            sampler = Sampler(model, checker, cfg, reward, [row for bench in benchmarks for row in bench.rows])
            with claim(out):
                evaluate_stored(name, sampler, benchmarks, cfg.temperature, out)


if __name__ == "__main__":
    run_command(main)
