"""The rules: episodes with a calculator, both players' rewards, and one exchange between them."""

import copy
import random
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean

import eval as evaluation
import rollout
import sls
from experiments.selfplay.calculator import calculate
from rewards import BASE_PROMPT
from sls import Group, Term
from support.engine import Request, Weights
from support.model import Model, Reader, full_weights
from support.ranks import on_device
from support.solutions import last_box
from support.workers import Checker


@dataclass
class Settings:
    model: str = "tiny"  # both players start from it: a folder, a Hub id, or tiny for the built-in one
    questioner: list[str] = field(default_factory=lambda: ["learning"])  # or frozen, as the warm-up left it
    seeds: list[int] = field(default_factory=lambda: [1])  # each has its own warm-up
    warm_up_steps: int | None = None  # of SFT on the built-in task, in all roles: 1,000 for tiny, otherwise 50
    warm_up_lr: float = 0  # 0 is 2e-3 for tiny, otherwise 5e-5
    rounds: int = 6  # each ends with an evaluation
    steps: int = 40  # in a round. Both players learn from each
    questions: int = 32  # in a step
    unaided: int = 8  # the answerer's rollouts for each question, with no calculator
    group_size: int = 4  # and those in which it may call one
    lr: float = 0  # the answerer's, falling to 0; 0 is 2e-4 for tiny, otherwise 2e-6. The questioner's stays at a tenth
    max_digits: int = 8  # a question with a longer number is invalid, so that bigger numbers alone cannot win
    max_new_tokens: int = 0  # a question's or a response's limit; 0 is 64 for tiny, otherwise 256
    eval_problems: int = 1000  # of each of the built-in task's two test sets
    out: str = "runs/selfplay"  # gets a folder for each run, and results.png


CALL, RETURN = ("<calc>", "</calc>"), ("<result>", "</result>")
TOOL = f"To use a calculator, write {'2*(3+4)'.join(CALL)}, and {'14'.join(RETURN)} will follow."
ROLES = {  # system prompts
    "ask": "Write one short arithmetic question, and nothing else.",
    "alone": BASE_PROMPT,
    "assisted": f"{TOOL} You must use it. Put your final answer within \\boxed{{}}.",
    "free": f"{TOOL} Use it only if you have to. Put your final answer within \\boxed{{}}.",
}
MAX_CALLS, VOTES = 3, 3
QUESTIONER_PACE = 0.1  # its share of --lr. A faster one soon drops whole kinds of question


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
    correct: bool = False  # whether an attempt gives the agreed answer

    def extend(self, tokens: list[int], logps: list[float]) -> None:
        self.own += range(len(self.tokens), len(self.tokens) + len(tokens))
        self.tokens += tokens
        self.logps += logps

    def masked(self, term: Term) -> Term:
        """The model sees the calculator's tokens, but they get no loss."""
        return term._replace(loss=lambda logp: term.loss(logp[on_device(self.own)]), clipped=None)


def answerer_reward(episode: Episode) -> float:
    calls = len(episode.results)
    if not last_box(episode.text):
        return -1.0
    return 1 + 0.6 * max(0, 1 - calls / MAX_CALLS) if episode.correct else 0.05 * bool(calls)


@dataclass
class Question:
    episode: Episode
    answer: str | None = None  # the agreed one; None makes the question invalid
    unaided: list[Episode] = field(default_factory=list)  # the answerer's attempts with no calculator
    free: list[Episode] = field(default_factory=list)  # and those in which it may call

    @property
    def text(self) -> str:
        return self.episode.text.strip()


def questioner_reward(question: Question, batch: list[Question]) -> float:
    """Highest where half of the unaided attempts are right: a group that is all right or all wrong teaches nothing."""
    if question.answer is None:
        return -1.0
    u = fmean(attempt.correct for attempt in question.unaided)
    duplicates = sum(other is not question and other.text == question.text for other in batch) / len(batch)
    return min(u, 1 - u) - duplicates


def grpo_terms(episodes: list[Episode], rewards: list[float], weight: float, cfg: sls.Settings) -> list[Term]:
    """sls.py's RL loss on one group, over the model's own tokens."""
    responses, logps = [each.tokens for each in episodes], [each.logps for each in episodes]
    group = Group("", 0, 0, episodes[0].prompt, [], responses, logps, rewards=rewards, D=sls.dispersion(rewards))
    advantages = [weight * A / len(episodes) for A in sls.advantages(group)]
    weighted = [each for each, A in zip(episodes, advantages, strict=True) if A]
    return list(map(Episode.masked, weighted, sls.rl_terms(group, advantages, cfg)))


def answerer_terms(questions: list[Question], cfg: sls.Settings) -> list[Term]:
    """Two groups for each question, so that an unaided attempt never has to compete with the calculator."""
    terms = []
    for question in questions:
        for attempts in (question.unaided, question.free):
            terms += grpo_terms(attempts, list(map(answerer_reward, attempts)), 1 / len(questions), cfg)
    return terms


# ---- The players and the game ----------------------------------------------------------------------------


class Player:
    """A model with its optimizer."""

    def __init__(self, model: Model, cfg: sls.Settings, read: Reader, lr: float) -> None:
        self.policy = sls.shard(model, read, cfg)
        self.cfg = cfg
        self.state = sls.State(1, lr=lr)
        self.optimizer = sls.adamw(self.policy, cfg)
        self.weights = partial(full_weights, self.policy, model.config.dtype)

    def learn(self, terms: list[Term]) -> None:
        sls.update(self.policy, self.optimizer, terms, self.state, self.cfg)


class Game:
    """One sampler, which takes each player's weights in turn."""

    def __init__(self, settings: Settings, seed: int, checker: Checker) -> None:
        flags = dict(model=settings.model, max_new_tokens=settings.max_new_tokens, seed=seed, engine="torch")
        memory = dict(token_budget=8192) if settings.model == "tiny" else dict(activation_gb=0.0)  # two models to hold
        self.settings = settings
        self.model, self.cfg = rollout.open_model(settings.model, "base", sls.configure(flags | memory))
        config, chat = self.model
        if settings.model == "tiny":  # a token each, as for its other prompts and tags
            chat.tokenizer.add_tokens([*ROLES.values(), *CALL, *RETURN])
            config.vocab_size = len(chat.tokenizer)
        self.chat, self.checker, self.rng = chat, checker, random.Random(seed)
        pause = chat.encode(CALL[1]) if len(chat.encode(CALL[1])) == 1 else []  # where it can, the engine stops there
        pausing = copy.copy(chat)
        pausing.stop_ids = chat.stop_ids + pause
        self.sampler = rollout.Sampler(Model(config, pausing), checker, self.cfg)
        self.held_out = evaluation.load_benchmarks(["builtin:easy", "builtin:hard"], self.cfg, chat, "base")
        self.test_problems = {row.problem for bench in self.held_out for row in bench.rows}

    def begin(self, role: str, message: str) -> Episode:
        chat = copy.copy(self.chat)
        chat.system_prompt = ROLES[role]
        return Episode(chat.prompt_ids(message))

    def run_tool(self, episode: Episode, written: str) -> None:
        result = calculate(written.partition(CALL[1])[0].rpartition(CALL[0])[2])
        episode.results.append(result)
        episode.tokens += self.chat.encode(result.join(RETURN))

    def play(self, weights: Weights, episodes: list[Episode], max_calls: int = MAX_CALLS) -> list[Episode]:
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
                elif self.chat.has_ended(episode.tokens):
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

    def exchange(self, questioner: Player, judge: Weights, answerer: Player) -> list[Question]:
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
                question.unaided = [self.begin("alone", question.text) for _ in range(self.settings.unaided)]
                question.free = [self.begin("free", question.text) for _ in range(self.settings.group_size)]
        self.play(answerer.weights(), [episode for q in questions for episode in q.unaided], max_calls=0)
        self.play(answerer.weights(), [episode for q in questions for episode in q.free])
        for q in questions:
            for attempt in q.unaided + q.free:
                attempt.correct = bool(self.checker.check(attempt.text, str(q.answer)).result())
        return questions

    def held_out_accuracy(self, player: Player) -> float:
        """In percent, under the prompt that offers no tool."""
        scores = evaluation.quick(self.sampler, player.weights(), self.held_out, self.settings.eval_problems)
        return 100 * scores["eval_accuracy"]
