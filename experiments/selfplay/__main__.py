"""A questioner and an answerer that train each other, with no answer key.

1. The questioner writes a question. If two of three calculator-assisted solutions agree, that is its answer.
2. The answerer tries it without the calculator, and again with the choice. It earns the most by being right unaided.
3. The questioner earns the most for questions that the answerer solves unaided half of the time.

    python -m experiments.selfplay                                            # tiny models, on any machine
    python -m experiments.selfplay --questioner learning frozen --seeds 1 2 3 # does self-play help?

After Search Self-play (Lu et al., 2025), Absolute Zero (Zhao et al., 2025) and IKEA (Huang et al., 2025).
docs/selfplay.md says which choices are ours.
"""

import random
import re
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from statistics import fmean

import torch
from tqdm import tqdm, trange

import run_folder
from experiments import trials
from experiments.selfplay.calculator import calculate
from experiments.selfplay.game import (
    CALL,
    QUESTIONER_PACE,
    Game,
    Player,
    Question,
    Settings,
    answerer_terms,
    grpo_terms,
    questioner_reward,
)
from experiments.tables import cell
from sls import Term
from support import toy
from support.console import WORLD, require
from support.files import Json, json_lines, write
from support.model import model_hash, model_reader, save_model
from support.ranks import start_ranks
from support.scoring import Sequence
from support.workers import Checker

# ---- The built-in task: for the warm-up and the metrics. No reward sees its answers ----------------------


FORMS = {  # a pattern, and the arithmetic that answers it
    "sum": (r"(\d+)\+(\d+)", r"\1+\2"),
    "equation": (r"x\+(\d+)=(\d+)", r"\2-\1"),
    "remainder": (r"(\d+) mod (\d+)", r"\1%\2"),
}


def read_question(text: str) -> tuple[str, str]:
    """(Its form, the arithmetic that answers it), or ("other", "")."""
    for name, (pattern, expression) in FORMS.items():
        if match := re.fullmatch(pattern, text):
            return name, re.sub(r"\b0+(?=\d)", "", match.expand(expression))
    return "other", ""


def warm_up(game: Game) -> dict[str, torch.Tensor]:
    """Teaches one model all the roles by SFT, and returns its weights. Under `free`, half of the examples call."""
    settings, chat, rng = game.settings, game.chat, random.Random(game.cfg.seed)
    read = model_reader(settings.model, game.model.config, game.cfg.seed)
    player = Player(game.model, game.cfg, read, settings.warm_up_lr)
    easy, hard = ([record for _, record in toy.records(level, "train")] for level in ("easy", "hard"))

    def example(role: str, weight: float) -> Term:
        record = rng.choice(easy if rng.random() < 0.6 else hard)
        episode = game.begin(role, "" if role == "ask" else record["problem"])
        reply = record["problem" if role == "ask" else "solution"]
        if role == "assisted" or (role == "free" and rng.random() < 0.5):
            call = read_question(record["problem"])[1].join(CALL)
            episode.extend(chat.encode(call), [])
            game.run_tool(episode, call)
            reply = f"\\boxed{{{record['answer']}}}"
        episode.extend(chat.demo_ids(reply), [])
        return episode.masked(Term("sft", [Sequence(episode.prompt, episode.tokens)], lambda x: -weight * x.mean()))

    roles, steps = ["ask", "alone", "alone", "assisted", "free", "free", "free"] * 6, settings.warm_up_steps or 0
    for step in trange(steps, desc="Warming up", unit=" steps", leave=False, mininterval=1):
        player.state.lr = settings.warm_up_lr * min(1, 5 * (1 - step / steps))  # settles over the last fifth
        player.learn([example(role, 1 / len(roles)) for role in roles])
    return dict(player.weights())


def describe(questions: list[Question]) -> dict[str, float | None]:
    """A round's metrics, all from 0 to 1. All but the first are over the valid questions."""
    valid = [q for q in questions if q.answer is not None]
    parsed = [(q, read_question(q.text)) for q in valid]
    forms = Counter(form for _, (form, _) in parsed)
    shares = {
        "valid": [q.answer is not None for q in questions],
        "difficulty": [not attempt.correct for q in valid for attempt in q.unaided],
        "at_the_edge": [len({attempt.correct for attempt in q.unaided}) == 2 for q in valid],
        "answered": [attempt.correct for q in valid for attempt in q.free],
        "tool_calls": [bool(attempt.results) for q in valid for attempt in q.free],
        "agreed_is_right": [calculate(maths) == q.answer != "error" for q, (_, maths) in parsed if maths],
    }
    metrics = {name: fmean(values) if values else None for name, values in shares.items()}
    variety = {"distinct": len({q.text for q in valid})} | {f"form_{name}": forms[name] for name in (*FORMS, "other")}
    return metrics | {name: count / len(valid) if valid else None for name, count in variety.items()}


# ---- The loop --------------------------------------------------------------------------------------------


def train(game: Game, warmed: Callable[[], dict[str, torch.Tensor]], learning: bool, out: Path) -> Iterator[Json]:
    """Yields each round's metrics. The judge, which finds the answers, stays as the warm-up left it."""
    settings, judge = game.settings, warmed()
    game.rng.seed(game.cfg.seed)
    rates = QUESTIONER_PACE * settings.lr, settings.lr
    questioner, answerer = (Player(game.model, game.cfg, lambda name, *_: judge[name], lr) for lr in rates)
    yield {"round": 0, "held_out_accuracy": game.held_out_accuracy(answerer)}

    total = settings.steps * settings.rounds
    bar = tqdm(total=total, desc="Playing", unit=" steps", leave=False, mininterval=1)
    examples = []
    for round_number in range(1, settings.rounds + 1):
        seen: list[Question] = []
        for _ in range(settings.steps):
            batch = game.exchange(questioner, judge.items(), answerer)
            if learning:  # its questions share a prompt, and so are one group
                rewards = [questioner_reward(question, batch) for question in batch]
                questioner.learn(grpo_terms([question.episode for question in batch], rewards, 1.0, game.cfg))
            usable = [q for q in batch if q.answer is not None and q.text not in game.test_problems]
            answerer.state.lr = settings.lr * (1 - answerer.state.step / total)
            answerer.learn(answerer_terms(usable, game.cfg))
            seen += batch
            bar.update()
        line = {"round": round_number, "held_out_accuracy": game.held_out_accuracy(answerer)} | describe(seen)
        tqdm.write(", ".join(f"{name} {value:.3g}" for name, value in line.items() if value is not None))
        for q in seen[-4:]:
            attempts = {"unaided": [each.text for each in q.unaided], "free": [each.text for each in q.free]}
            examples.append({"round": round_number, "question": q.text, "answer": q.answer} | attempts)
        yield line
    bar.close()
    write(out / "examples.jsonl", json_lines(examples))
    for name, player in {"questioner": questioner, "answerer": answerer}.items():
        save_model(out / name, game.model, player.weights())


def configure(argv: list[str] | None) -> Settings:
    cfg = Settings(**run_folder.parse_flags(Settings, __doc__, argv, questioner=["learning", "frozen"]))
    tiny = cfg.model == "tiny"
    cfg.warm_up_steps = (1000 if tiny else 50) if cfg.warm_up_steps is None else cfg.warm_up_steps
    cfg.warm_up_lr, cfg.lr = cfg.warm_up_lr or (2e-3 if tiny else 5e-5), cfg.lr or (2e-4 if tiny else 2e-6)
    cfg.max_new_tokens = cfg.max_new_tokens or (64 if tiny else 256)
    require(
        (WORLD == 1, "Self-play runs in one process: start it with python, not torchrun."),
        (cfg.seeds and cfg.questioner, "--seeds and --questioner each need a value."),
        (cfg.rounds and cfg.steps, "--rounds and --steps must be above 0."),
        *((getattr(cfg, name) > 1, f"--{name} must be at least 2.") for name in ("questions", "unaided", "group_size")),
    )
    return cfg


def main(argv: list[str] | None = None) -> None:
    cfg, checker, runs = configure(argv), Checker(), dict[str, list[trials.Metrics]]()
    start_ranks()
    for seed in cfg.seeds:
        game = Game(cfg, seed, checker)
        warmed = cache(partial(warm_up, game))  # at most once for both questioners
        for kind in cfg.questioner:
            folder = trials.trial_folder(
                f"{kind}-seed{seed}", cfg, {"seed": seed, "model_hash": model_hash(cfg.model)}, __file__
            )
            runs.setdefault(kind, []).append(trials.keep(folder, train(game, warmed, kind == "learning", folder)))
    checker.close()

    panels = ["held_out_accuracy", "at_the_edge", "difficulty", "form_remainder", "agreed_is_right", "tool_calls"]
    trials.draw(cfg.out, "Self-play", runs, "round", panels)
    before = cell([run[0]["held_out_accuracy"] for run in runs[cfg.questioner[0]]])
    after = [f"{cell([r[-1]['held_out_accuracy'] for r in runs[kind]])}% with a {kind} questioner" for kind in runs]
    print(f"Held-out accuracy without the tool: {before}% after the warm-up, then {' and '.join(after)}.")


if __name__ == "__main__":
    run_folder.run_command(main)
