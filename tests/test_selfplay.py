import shutil
from statistics import fmean
from types import SimpleNamespace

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


def attempt(calls, text=r"\boxed{1}", correct=False):
    return Episode([0], results=["1"] * calls, text=text, correct=correct)


@pytest.mark.parametrize(
    ("episode", "reward"),
    [
        (attempt(0, correct=True), 1.6),
        (attempt(1, correct=True), 1.4),
        (attempt(3, correct=True), 1.0),
        (attempt(1), 0.05),
        (attempt(0), 0.0),
        (attempt(1, "no box"), -1.0),
    ],
)
def test_the_answerers_reward_has_its_worked_values(episode, reward):
    assert rules.answerer_reward(episode) == pytest.approx(reward)


def asked(text, right):
    """Of four unaided attempts, `right` are. Of two free ones, one calls and is right."""
    unaided = [attempt(0, correct=i < right) for i in range(4)]
    return Question(attempt(0, text), "1", unaided, [attempt(1, correct=True), attempt(0)])


def test_the_questioners_reward_peaks_where_half_of_the_unaided_attempts_are_right():
    batch = [*(asked(f"1+{right}", right) for right in range(5)), asked("twin", 2), asked("twin", 2)]
    batch.append(Question(attempt(0, "?")))
    expected = [0, 0.25, 0.5, 0.25, 0, 0.5 - 1 / 8, 0.5 - 1 / 8, -1]
    assert [rules.questioner_reward(question, batch) for question in batch] == pytest.approx(expected)


def test_the_metrics_tell_unaided_attempts_from_free_ones():
    metrics = selfplay.describe([asked("0+1", 0), asked("1+0", 1), asked("1+1", 4), Question(attempt(0, "?"))])
    expected = dict(valid=3 / 4, difficulty=7 / 12, at_the_edge=1 / 3, answered=0.5, tool_calls=0.5)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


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


def test_only_a_free_attempt_gets_the_calculator_and_both_are_marked_by_the_agreed_answer(game, monkeypatch):
    """Everyone calls with the wrong sum, so the agreed answer to 6+7 is 42."""
    prompts = {role: game.begin(role, "" if role == "ask" else "6+7").prompt for role in rules.ROLES}

    class Scripted:
        def generate(self, requests, n, temperature):
            for i, request in enumerate(requests):
                tokens = game.chat.demo_ids("6+7" if request.prompt == prompts["ask"] else r"\boxed{42}")
                if request.prompt in (prompts["assisted"], prompts["free"]) or (request.prompt, i) == (alone, 0):
                    tokens = game.chat.encode("<calc>6*7</calc>")
                yield i, [Rollout(tokens, [-1.0] * len(tokens))]

        def sleep(self):
            pass

    monkeypatch.setattr(game.sampler, "sync", lambda weights: None)
    alone, player = prompts["alone"], SimpleNamespace(weights=list)
    game.sampler.engine, game.settings.questions = Scripted(), 1
    [question] = game.exchange(player, [], player)
    marks = [(each.prompt, each.results, each.correct) for each in question.unaided + question.free]
    assert marks == [(alone, [], False)] + [(alone, [], True)] * 7 + [(prompts["free"], ["42"], True)] * 4


def test_unaided_attempts_are_compared_only_with_each_other(game):
    """In one group, the calculator's success would push down all four failures."""
    question = asked("1+1", right=0)
    question.free = [attempt(1, correct=True)] * 2
    assert rules.answerer_terms([question], game.cfg) == []
    question.unaided[0].correct = True
    assert len(rules.answerer_terms([question], game.cfg)) == 4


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
    """Every step has a valid and an invalid question, and a right and a wrong attempt in each group."""
    start = dict(stored_weights("tiny", game.model.config, 0))
    pairs, rates = {}, []

    def logps(player, episode):
        return rescore(player.policy, [Sequence(episode.prompt, episode.tokens)], 100)[0]

    def episode(player, role, message, text):
        made = game.begin(role, message)
        made.extend(game.chat.demo_ids(text), [])
        made.text, made.logps, made.correct = text, logps(player, made), "{2" in text
        return made

    def exchange(questioner, judge, answerer):
        unaided = [episode(answerer, "alone", "1+1", text) for text in (r"\boxed{2}", r"\boxed{3}")]
        free = [episode(answerer, "free", "1+1", text) for text in (r"\boxed{2.0}", r"\boxed{4}")]
        valid, invalid = (episode(questioner, "ask", "", text) for text in ("1+1", "???"))
        pairs.setdefault("questioner", (questioner, valid, invalid))
        pairs.setdefault("unaided", (answerer, *unaided))
        pairs.setdefault("free", (answerer, *free))
        rates.append(answerer.optimizer.param_groups[0]["lr"])  # the last step's
        return [Question(valid, "2", unaided, free), Question(invalid)]

    monkeypatch.setattr(game, "exchange", exchange)
    game.settings.rounds, game.settings.steps, game.settings.eval_problems = 2, 2, 1
    list(selfplay.train(game, lambda: start, learning, tmp_path))
    for name, (player, better, worse) in pairs.items():
        gain = fmean(logps(player, better)) - fmean(better.logps) - fmean(logps(player, worse)) + fmean(worse.logps)
        assert gain > 0.01 if learning or name != "questioner" else gain == 0
    assert rates[1:] == pytest.approx([2e-4, 1.5e-4, 1e-4])


@pytest.mark.parametrize("flag", ["--questions", "--unaided", "--group_size"])
def test_a_group_of_one_is_refused(flag):
    with pytest.raises(SystemExit, match=flag):
        selfplay.configure([flag, "1"])


@pytest.mark.slow
def test_after_the_warm_up_most_questions_are_valid_and_agreed_answers_are_right(tmp_path):
    selfplay.main(["--rounds", "2", "--steps", "12", "--out", str(tmp_path)])
    [run] = tmp_path.glob("learning-seed1-*")
    first, last = read_lines(run / "metrics.jsonl")[1:]
    assert last["valid"] > 0.7 and last["agreed_is_right"] > 0.5 and 0 < first["tool_calls"] < 1
    assert transformers.AutoModelForCausalLM.from_pretrained(run / "answerer").config.hidden_size == 64
