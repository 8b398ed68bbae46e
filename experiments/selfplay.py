"""A questioner and an answerer that train each other in turn, with no answer key.

1. The questioner writes a question. If two of three calculator-assisted solutions agree, that is its answer.
2. The answerer, which may use the calculator, earns the most by being right without it.
3. The questioner earns the most for questions that the answerer can solve, but only just.

    python -m experiments.selfplay                                            # tiny models, on any machine
    python -m experiments.selfplay --questioner learning frozen --seeds 1 2 3 # does self-play help?

After Search Self-play (Lu et al., 2025), Absolute Zero (Zhao et al., 2025) and IKEA (Huang et al., 2025).
docs/selfplay.md says which choices are ours.
"""

import copy
import random
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm, trange

import data
import eval as evaluation
import rollout
import run_folder
import sls
from experiments import calculator, trials
from experiments.calculator import calculate
from experiments.tables import cell
from rewards import BASE_PROMPT, Checker, last_box
from rollout import Request, Sequence, on_device
from sls import Group, Term


@dataclass
class Settings:
    model: str = "tiny"  # both players start from it: a folder, a Hub id, or tiny for the built-in one
    questioner: list[str] = field(default_factory=lambda: ["learning"])  # or frozen, whose steps go to the answerer
    seeds: list[int] = field(default_factory=lambda: [1])  # each has its own warm-up
    warm_up_steps: int | None = None  # of SFT on the built-in task, in all roles: 1,000 for tiny, otherwise 50
    warm_up_lr: float = 0  # 0 is 2e-3 for tiny, otherwise 5e-5
    rounds: int = 6  # in each, the questioner trains and then the answerer
    steps: int = 12  # each player's in a round
    questions: int = 32  # in a step
    group_size: int = 4  # the answerer's rollouts for each question
    lr: float = 0  # of both players; 0 is 2e-4 for tiny, otherwise 2e-6
    max_digits: int = 8  # a question with a longer number is invalid, so that bigger numbers alone cannot win
    max_new_tokens: int = 0  # a question's or a response's limit; 0 is 64 for tiny, otherwise 256
    eval_problems: int = 500  # of each of the built-in task's two test sets
    out: str = "runs/selfplay"  # gets a folder for each run, and results.png


CALL, RETURN = ("<calc>", "</calc>"), ("<result>", "</result>")
TOOL = f"To use a calculator, write {'2*(3+4)'.join(CALL)}, and {'14'.join(RETURN)} will follow."
ROLES = {  # system prompts
    "ask": "Write one short arithmetic question, and nothing else.",
    "alone": BASE_PROMPT,
    "assisted": f"{TOOL} You must use it. Put your final answer within \\boxed{{}}.",
    "free": f"{TOOL} Use it only if you have to. Put your final answer within \\boxed{{}}.",
}
MAX_CALLS, VOTES, BEST_REWARD = 3, 3, 1.6


# ---- Episodes, and their rewards -------------------------------------------------------------------------


@dataclass
class Episode:
    """A response, with the calculator's output spliced in."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    own: list[int] = field(default_factory=list)  # the places of the tokens that the model wrote
    logps: list[float] = field(default_factory=list)  # of those tokens
    results: list[str] = field(default_factory=list)  # of its calls
    text: str = ""  # the whole response, once the model has ended it; empty if it was cut off

    def extend(self, tokens: list[int], logps: list[float]) -> None:
        self.own += range(len(self.tokens), len(self.tokens) + len(tokens))
        self.tokens += tokens
        self.logps += logps

    def masked(self, term: Term) -> Term:
        """The model sees the calculator's tokens, but they get no loss."""
        return term._replace(loss=lambda logp: term.loss(logp[on_device(self.own)]))


def answerer_reward(episode: Episode, correct: bool) -> float:
    calls = len(episode.results)
    if not last_box(episode.text):
        return -1.0
    return 1 + 0.6 * max(0, 1 - calls / MAX_CALLS) if correct else 0.05 * bool(calls)


@dataclass
class Question:
    episode: Episode
    answer: str | None = None  # the agreed one; None makes the question invalid
    attempts: list[Episode] = field(default_factory=list)  # the answerer's
    correct: list[bool] = field(default_factory=list)

    @property
    def text(self) -> str:
        return self.episode.text.strip()

    @property
    def rewards(self) -> list[float]:
        return list(map(answerer_reward, self.attempts, self.correct))


def questioner_reward(question: Question, batch: list[Question]) -> float:
    if question.answer is None:
        return -1.0
    if not any(question.correct):
        return 0.0
    duplicates = sum(other is not question and other.text == question.text for other in batch) / len(batch)
    return 1 - fmean(max(0, R) for R in question.rewards) / BEST_REWARD - duplicates


def grpo_terms(episodes: list[Episode], rewards: list[float], weight: float, cfg: sls.Settings) -> list[Term]:
    """sls.py's RL loss on one group, over the model's own tokens."""
    responses, logps = [each.tokens for each in episodes], [each.logps for each in episodes]
    group = Group("", 0, 0, episodes[0].prompt, [], responses, logps, rewards=rewards, D=sls.dispersion(rewards))
    advantages = [weight * A / len(episodes) for A in sls.advantages(group)]
    weighted = [each for each, A in zip(episodes, advantages, strict=True) if A]
    return list(map(Episode.masked, weighted, sls.rl_terms(group, advantages, cfg)))


# ---- The players and the game ----------------------------------------------------------------------------


class Player:
    """A model with its optimizer."""

    def __init__(self, config: Any, cfg: sls.Settings, read: Callable[..., torch.Tensor], lr: float) -> None:
        self.policy, self.cfg, self.state = sls.shard(config, cfg), cfg, sls.State(0, lr=lr)
        run_folder.fill(self.policy.named_parameters(), read)
        self.optimizer = sls.adamw(self.policy)
        self.weights = partial(sls.full_weights, self.policy, config.dtype)

    def learn(self, terms: list[Term]) -> None:
        sls.update(self.policy, self.optimizer, terms, self.state, self.cfg)


class Game:
    """One sampler, which takes each player's weights in turn."""

    def __init__(self, settings: Settings, seed: int, checker: Checker) -> None:
        flags = dict(model=settings.model, max_new_tokens=settings.max_new_tokens, seed=seed, engine="torch")
        memory = dict(token_budget=8192) if settings.model == "tiny" else dict(activation_gb=0.0)  # two models to hold
        self.settings, self.cfg = settings, sls.configure(flags | memory)
        self.config, chat = rollout.open_model(settings.model, "base", self.cfg)
        if settings.model == "tiny":  # a token each, as for its other prompts and tags
            chat.tokenizer.add_tokens([*ROLES.values(), *CALL, *RETURN])
            self.config.vocab_size = len(chat.tokenizer)
        self.chat, self.checker, self.rng = chat, checker, random.Random(seed)
        pause = chat.encode(CALL[1]) if len(chat.encode(CALL[1])) == 1 else []  # where it can, the engine stops there
        engine_config = copy.copy(self.config)
        engine_config.eos_token_id = chat.stop_ids + pause
        self.sampler = rollout.Sampler(engine_config, chat, checker, self.cfg)
        self.held_out = evaluation.load_benchmarks(["builtin:easy", "builtin:hard"], self.cfg, chat)
        self.test_problems = {row.problem for bench in self.held_out for row in bench.rows}

    def begin(self, role: str, message: str) -> Episode:
        chat = copy.copy(self.chat)
        chat.system_prompt = ROLES[role]
        return Episode(chat.prompt_ids(message))

    def run_tool(self, episode: Episode, written: str) -> None:
        result = calculate(written.partition(CALL[1])[0].rpartition(CALL[0])[2])
        episode.results.append(result)
        episode.tokens += self.chat.encode(result.join(RETURN))

    def play(self, weights: rollout.Weights, episodes: list[Episode], max_calls: int = MAX_CALLS) -> list[Episode]:
        """Samples up to each call, splices in its result and goes on. What was sampled past a call is thrown away."""
        self.sampler.sync(weights)
        live, limit, decode = episodes, self.cfg.max_new_tokens, self.chat.tokenizer.decode
        while live:
            requests = [Request(e.prompt + e.tokens, self.rng.getrandbits(62), limit - len(e.tokens)) for e in live]
            paused = []
            for i, (sampled,) in self.sampler.engine.generate(requests, 1, self.cfg.temperature):
                episode, tokens, written = live[i], sampled.tokens, decode(sampled.tokens)
                end = len(tokens)
                if CALL[1] in written:
                    end = bisect_left(range(end), True, key=lambda n: CALL[1] in decode(tokens[:n]))  # noqa: B023
                episode.extend(tokens[:end], sampled.logps[:end])
                if CALL[1] in written and len(episode.results) < max_calls:
                    self.run_tool(episode, written)
                    if len(episode.tokens) < limit:
                        paused.append(episode)
                elif episode.tokens[-1] in self.chat.stop_ids:
                    episode.text = self.chat.decode(episode.tokens)
            live = paused
        self.sampler.engine.sleep()
        return episodes

    def agreed_answer(self, solutions: list[Episode]) -> str | None:
        """An answer that two solutions share. One that got no result from the calculator has no vote."""
        texts = [each.text for each in solutions if set(each.results) - {"error"}]
        for i, answer in enumerate(map(last_box, texts)):
            if answer and any(self.checker.check(other, answer).result() for other in texts[i + 1 :]):
                return answer
        return None

    def exchange(self, questioner: Player, judge: rollout.Weights, answerer: Player) -> list[Question]:
        """A step's questions, with their agreed answers and the answerer's attempts."""
        asked = [self.begin("ask", "") for _ in range(self.settings.questions)]
        questions = [Question(episode) for episode in self.play(questioner.weights(), asked, max_calls=0)]
        too_long = re.compile(rf"\d{{{self.settings.max_digits + 1}}}")
        allowed = [q for q in questions if q.text and not too_long.search(q.text)]
        votes = [[self.begin("assisted", q.text) for _ in range(VOTES)] for q in allowed]
        self.play(judge, [episode for solutions in votes for episode in solutions])
        for question, solutions in zip(allowed, votes, strict=True):
            if (answer := self.agreed_answer(solutions)) is not None:
                question.answer = answer
                question.attempts = [self.begin("free", question.text) for _ in range(self.settings.group_size)]
        self.play(answerer.weights(), [episode for q in questions for episode in q.attempts])
        for q in questions:
            q.correct = [bool(self.checker.check(each.text, str(q.answer)).result()) for each in q.attempts]
        return questions

    def held_out_accuracy(self, player: Player) -> float:
        """In percent, under the prompt that offers no tool."""
        scores = evaluation.quick(self.sampler, player.weights(), self.held_out, self.settings.eval_problems)
        return 100 * scores["eval_accuracy"]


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
    read = run_folder.model_reader(settings.model, game.config, game.cfg.seed)
    player = Player(game.config, game.cfg, read, settings.warm_up_lr)
    easy, hard = ([record for _, record in data.builtin_records(level, "train")] for level in ("easy", "hard"))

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
    attempts = [(episode, correct) for q in valid for episode, correct in zip(q.attempts, q.correct, strict=True)]
    parsed = [(q, read_question(q.text)) for q in valid]
    forms = Counter(form for _, (form, _) in parsed)
    shares = {
        "valid": [q.answer is not None for q in questions],
        "difficulty": [bool(episode.results) or not correct for episode, correct in attempts],  # not solved unaided
        "answered": [correct for _, correct in attempts],
        "tool_calls": [bool(episode.results) for episode, _ in attempts],
        "agreed_is_right": [calculate(maths) == q.answer != "error" for q, (_, maths) in parsed if maths],
    }
    metrics = {name: fmean(values) if values else None for name, values in shares.items()}
    variety = {"distinct": len({q.text for q in valid})} | {f"form_{name}": forms[name] for name in (*FORMS, "other")}
    return metrics | {name: count / len(valid) if valid else None for name, count in variety.items()}


# ---- The loop --------------------------------------------------------------------------------------------


def train(game: Game, warmed: Callable[[], dict[str, Any]], learning: bool, out: Path) -> Iterator[dict[str, Any]]:
    """Yields each round's metrics. The judge, which finds the answers, stays as the warm-up left it."""
    settings, judge = game.settings, warmed()
    game.rng.seed(game.cfg.seed)
    questioner, answerer = (Player(game.config, game.cfg, lambda name, *_: judge[name], settings.lr) for _ in "qa")
    yield {"round": 0, "held_out_accuracy": game.held_out_accuracy(answerer)}

    bar = tqdm(total=2 * settings.steps * settings.rounds, desc="Playing", unit=" steps", leave=False, mininterval=1)
    examples = []
    for round_number in range(1, settings.rounds + 1):
        seen: list[Question] = []  # by the answerer in its own turn
        for step in range(2 * settings.steps):
            batch = game.exchange(questioner, judge.items(), answerer)
            if learning and step < settings.steps:  # its questions share a prompt, and so are one group
                rewards = [questioner_reward(question, batch) for question in batch]
                questioner.learn(grpo_terms([question.episode for question in batch], rewards, 1.0, game.cfg))
            else:
                usable = [q for q in batch if q.attempts and q.text not in game.test_problems]
                groups = [grpo_terms(q.attempts, q.rewards, 1 / len(usable), game.cfg) for q in usable]
                answerer.learn([term for terms in groups for term in terms])
            if step >= settings.steps:
                seen += batch
            bar.update()
        line = {"round": round_number, "held_out_accuracy": game.held_out_accuracy(answerer)} | describe(seen)
        tqdm.write(", ".join(f"{name} {value:.3g}" for name, value in line.items() if value is not None))
        for q in seen[-4:]:
            attempts = [each.text for each in q.attempts]
            examples.append({"round": round_number, "question": q.text, "answer": q.answer, "attempts": attempts})
        yield line
    bar.close()
    run_folder.write(out / "examples.jsonl", run_folder.json_lines(examples))
    for name, player in {"questioner": questioner, "answerer": answerer}.items():
        run_folder.save_model(out / name, player.weights(), game.config, game.chat.tokenizer)


def configure(argv: list[str] | None) -> Settings:
    cfg = Settings(**run_folder.parse_flags(Settings, __doc__, argv, questioner=["learning", "frozen"]))
    tiny = cfg.model == "tiny"
    cfg.warm_up_steps = (1000 if tiny else 50) if cfg.warm_up_steps is None else cfg.warm_up_steps
    cfg.warm_up_lr, cfg.lr = cfg.warm_up_lr or (2e-3 if tiny else 5e-5), cfg.lr or (2e-4 if tiny else 2e-6)
    cfg.max_new_tokens = cfg.max_new_tokens or (64 if tiny else 256)
    run_folder.require(
        (rollout.WORLD == 1, "Self-play runs in one process: start it with python, not torchrun."),
        (cfg.seeds and cfg.questioner, "--seeds and --questioner each need a value."),
        (cfg.rounds and cfg.steps, "--rounds and --steps must be above 0."),
        (cfg.questions > 1 and cfg.group_size > 1, "--questions and --group_size must be at least 2."),
    )
    return cfg


def main(argv: list[str] | None = None) -> None:
    cfg, checker, runs = configure(argv), Checker(), dict[str, list[trials.Metrics]]()
    sources = (__file__, calculator.__file__, sls.__file__, rollout.__file__, data.__file__)
    rollout.start_ranks()
    for seed in cfg.seeds:
        game = Game(cfg, seed, checker)
        warmed = cache(partial(warm_up, game))  # at most once for both questioners
        for kind in cfg.questioner:
            folder = trials.trial_folder(f"{kind}-seed{seed}", cfg, {"seed": seed}, *sources)
            runs.setdefault(kind, []).append(trials.keep(folder, train(game, warmed, kind == "learning", folder)))
    checker.close()

    panels = ["held_out_accuracy", "valid", "difficulty", "distinct", "agreed_is_right", "tool_calls"]
    trials.draw(cfg.out, "Self-play", runs, "round", panels)
    before = cell([run[0]["held_out_accuracy"] for run in runs[cfg.questioner[0]]])
    after = [f"{cell([r[-1]['held_out_accuracy'] for r in runs[kind]])}% with a {kind} questioner" for kind in runs]
    print(f"Held-out accuracy without the tool: {before}% after the warm-up, then {' and '.join(after)}.")


if __name__ == "__main__":
    run_folder.run_command(main)
