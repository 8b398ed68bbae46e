import shutil
from statistics import fmean

import pytest
import torch
import transformers
from helpers import load, read_lines, save_random_model

import sls
from experiments.bench import reference
from experiments.selfplay import __main__ as selfplay
from experiments.selfplay import game as rules
from experiments.selfplay.calculator import calculate
from experiments.selfplay.game import Episode, Question
from support.engine import Rollout
from support.model import stored_weights
from support.ranks import start_ranks
from support.scoring import Sequence, rescore


@pytest.mark.parametrize(
    ("expression", "result"),
    [("2*(3+4)", "14"), (" 4738 % 9", "4"), ("0.1+0.2", "3/10"), ("-2^10", "-1024"), ("7//2", "3"), ("2**-2", "1/4")],
)
def test_the_calculator_is_exact(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    "expression",
    ["", "1/0", "0^-1", "9^9^9", "2^0.5", "10^15+1", "1/10^15/2", "1e9", "()", "2(3)", "...", "1+" * 200 + "1", "f(1)"],
)
def test_the_calculator_refuses_all_but_arithmetic_on_bounded_numbers(expression):
    assert calculate(expression) == "error"


def attempt(calls, text=r"\boxed{1}"):
    return Episode([0], results=["1"] * calls, text=text)


@pytest.mark.parametrize(
    ("episode", "correct", "reward"),
    [
        (attempt(0), True, 1.6),
        (attempt(1), True, 1.4),
        (attempt(3), True, 1.0),
        (attempt(1), False, 0.05),
        (attempt(0), False, 0.0),
        (attempt(1, "no box"), False, -1.0),
    ],
)
def test_the_answerers_reward_has_its_worked_values(episode, correct, reward):
    assert rules.answerer_reward(episode, correct) == pytest.approx(reward)


def test_the_questioners_reward_has_its_worked_values():
    attempts = [attempt(0), attempt(1), attempt(0, ""), attempt(0)]
    hard, twin = (Question(attempt(0, "1+1"), "1", attempts, [True, True, False, False]) for _ in "ab")
    batch = [hard, twin, Question(attempt(0, "2+2"), "1", attempts, [False] * 4), Question(attempt(0, "?"))]
    expected = [1 - (3.0 / 4) / 1.6 - 1 / 4] * 2 + [0, -1]
    assert [rules.questioner_reward(question, batch) for question in batch] == pytest.approx(expected)


@pytest.fixture
def game(checker):
    start_ranks()
    return selfplay.Game(selfplay.configure([]), 0, checker)


def test_the_answer_is_what_two_assisted_solutions_agree_on_even_if_it_is_wrong(game):
    half, seven = attempt(1, r"\boxed{0.5}"), attempt(1, r"\boxed{7}")
    assert game.agreed_answer([seven, half, attempt(2, r"\boxed{\frac12}")]) == "0.5"
    assert game.agreed_answer([seven, half, attempt(0, r"\boxed{7}")]) is None
    assert game.agreed_answer([seven, half, Episode([0], results=["error"], text=seven.text)]) is None


def test_a_call_is_answered_in_mid_response_and_what_was_sampled_past_it_is_dropped(game, monkeypatch):
    encode, seen = game.chat.encode, []
    replies = iter([encode("so <calc>6*7</calc>made up"), game.chat.demo_ids(r"\boxed{42}")])

    class Scripted:
        def generate(self, requests, n, temperature):
            seen.append(requests[0].prompt)
            yield 0, [Rollout(tokens := next(replies), [-1.0] * len(tokens))]

        def sleep(self):
            pass

    monkeypatch.setattr(game.sampler, "sync", lambda weights: None)
    game.sampler.engine = Scripted()
    [episode] = game.play([], [game.begin("free", "6*7")])
    assert episode.text == r"so <calc>6*7</calc><result>42</result>\boxed{42}" and episode.results == ["42"]
    assert seen[1] == seen[0] + encode("so <calc>6*7</calc><result>42</result>")
    assert game.chat.decode([episode.tokens[i] for i in episode.own]) == r"so <calc>6*7</calc>\boxed{42}"
    assert len(episode.logps) == len(episode.own)


def test_the_calculators_tokens_get_no_loss(models):
    policy, cfg, _, stock = load(models("llama-tied"))
    episodes = [Episode([1, 2], [3, 4, 5, 6, 7], own=[0, 1, 4]), Episode([1, 2], [8, 9], own=[0, 1])]
    logps = reference.padded_logps(stock, [(each.prompt, each.tokens) for each in episodes])[0]
    for episode, row in zip(episodes, logps, strict=True):
        episode.logps = row[episode.own].tolist()
    terms = rules.grpo_terms(episodes, [1.4, 0.0], 1.0, cfg)
    (-(logps[0, [0, 1, 4]].mean() - logps[1, :2].mean()) / 2).backward()
    sls.backward(policy, terms, 100)
    assert reference.gradient_error(policy, stock) < 1e-5
    scored = torch.tensor([*episodes[0].logps[:2], -1.0, -1.0, episodes[0].logps[2]], requires_grad=True)
    terms[0].loss(scored).backward()
    assert (scored.grad != 0).tolist() == [True, True, False, False, True]


def test_another_model_goes_through_a_round(tmp_path, coin, capsys):
    flags = "--warm_up_steps 1 --rounds 1 --steps 1 --questions 3 --eval_problems 2 --max_new_tokens 9"
    model = shutil.copytree(coin["model"], tmp_path / "model")
    selfplay.main([*flags.split(), "--model", str(model), "--out", str(tmp_path)])
    assert read_lines(*tmp_path.glob("*/metrics.jsonl"))[1]["valid"] == 0  # it never calls the calculator
    assert capsys.readouterr().out.splitlines()[-1].startswith("Held-out accuracy without the tool: ")
    save_random_model(model, "llama-tied")  # the same name, another model
    selfplay.main([*flags.split(), "--model", str(model), "--out", str(tmp_path)])
    assert len(list(tmp_path.glob("*/finished"))) == 2


@pytest.mark.parametrize("learning", [True, False])
def test_each_player_moves_toward_what_earned_it_more_unless_it_is_frozen(game, monkeypatch, tmp_path, learning):
    """Every step has a valid and an invalid question, and a right and a wrong attempt."""
    start = dict(stored_weights("tiny", game.model.config, 0))
    players = {}

    def logps(player, episode):
        return rescore(player.policy, [Sequence(episode.prompt, episode.tokens)], 100)[0]

    def episode(player, role, message, text):
        made = game.begin(role, message)
        made.extend(game.chat.demo_ids(text), [])
        made.text, made.logps = text, logps(player, made)
        return made

    def exchange(questioner, judge, answerer):
        attempts = [episode(answerer, "free", "1+1", text) for text in (r"\boxed{2}", r"\boxed{3}")]
        valid, invalid = (episode(questioner, "ask", "", text) for text in ("1+1", "???"))
        players.setdefault("questioner", (questioner, valid, invalid))
        players.setdefault("answerer", (answerer, *attempts))
        return [Question(valid, "2", attempts, [True, False]), Question(invalid)]

    monkeypatch.setattr(game, "exchange", exchange)
    game.settings.rounds, game.settings.steps, game.settings.eval_problems = 1, 2, 1
    list(selfplay.train(game, lambda: start, learning, tmp_path))
    for name, (player, better, worse) in players.items():
        gain = fmean(logps(player, better)) - fmean(better.logps) - fmean(logps(player, worse)) + fmean(worse.logps)
        assert gain > 0.01 if learning or name == "answerer" else gain == 0


@pytest.mark.slow
def test_after_the_warm_up_most_questions_are_valid_and_agreed_answers_are_right(tmp_path):
    selfplay.main(["--rounds", "2", "--out", str(tmp_path)])
    [run] = tmp_path.glob("learning-seed1-*")
    first, last = read_lines(run / "metrics.jsonl")[1:]
    assert last["valid"] > 0.7 and last["agreed_is_right"] > 0.5 and 0 < first["tool_calls"] < 1
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "answerer").config.hidden_size == 64
