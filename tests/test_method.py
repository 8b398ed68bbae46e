"""The formulas against worked values, and the filter and its queue."""

import itertools
import math
import random

import pytest
from helpers import make_group

import rewards
import sls
from rewards import REWARDS, format_reward, type_reward


def correct(k, G=4):
    return [1] * k + [0] * (G - k)


@pytest.mark.parametrize(("k", "alpha"), [(0, 0), (1, 0.491946), (2, 1), (3, 1)])
def test_alpha_has_its_known_values(k, alpha):
    assert sls.fusion_weight(make_group(correct(k)), sls.Settings()) == pytest.approx(alpha, abs=1e-6)


@pytest.mark.parametrize(
    ("reward", "G", "bound"), [("base", 4, 0.5), ("format", 4, 1.5), ("type", 4, 1.0), ("base", 5, 0.489898)]
)
def test_d_max_has_its_known_values(reward, G, bound):
    assert sls.max_dispersion(G, REWARDS[reward].R_min, REWARDS[reward].R_max) == pytest.approx(bound, abs=1e-6)


def test_alpha_and_d_stay_within_their_bounds_and_d_max_is_reached():
    rng = random.Random(0)
    for _ in range(500):
        G, name = rng.randint(2, 17), rng.choice(list(REWARDS))
        reward, rule = REWARDS[name], rng.choice(sls.ALPHA_RULES)
        core = [rng.randint(0, 1) for _ in range(G)]
        group = make_group(core, [r + rng.choice([0, rng.random(), 1]) * reward.high for r in core])
        D_max = sls.max_dispersion(G, reward.R_min, reward.R_max)
        assert D_max + 1e-12 >= group.D
        assert sls.dispersion([reward.R_max * r for r in correct(G // 2, G)]) == pytest.approx(D_max)
        cfg = sls.Settings(reward=name, alpha=rule, group_size=G, lam=rng.uniform(0, 5))
        assert 0 <= sls.fusion_weight(group, cfg) <= 1


def test_each_ablation_of_alpha():
    def alpha(rule, position=0, **flags):
        return sls.fusion_weight(make_group(correct(1), position=position), sls.Settings(alpha=rule, **flags))

    assert alpha("mastery") == pytest.approx(2 * (math.exp(0.25) - 1))
    assert alpha("dispersion", lam=1) == pytest.approx(math.sqrt(3) / 2)
    assert (alpha("dispersion"), alpha("0.1")) == (1, 0.1)
    draws = [alpha("random", i) for i in range(1000)]
    assert sum(draws) / 1000 == pytest.approx(0.5, abs=0.03) and len(set(draws)) == 1000
    assert alpha("random", 5) == draws[5] != alpha("random", 5, seed=1)


def test_a_row_without_a_demonstration_trains_by_rl_alone():
    assert sls.fusion_weight(make_group(correct(1), demo=()), sls.Settings(alpha="0.1")) == 1


def test_advantages_use_the_population_deviation():
    assert sls.advantages(make_group(correct(1))) == pytest.approx([3**0.5, *[-(3**-0.5)] * 3])


def test_rewards_that_are_equal_on_paper_give_no_advantage():
    totals = [sum(order) for order in itertools.permutations([0.075, 0.1, 0.1, 0.075, 1.0])]
    assert len(set(totals)) > 1
    group = make_group([1] * len(totals), [rewards.exact(total) for total in totals])
    assert group.D == 0 and set(sls.advantages(group)) == {0}


def test_eq_17_maps_only_a_core_reward_that_leaves_the_unit_range(monkeypatch):
    cfg = sls.Settings(tau_low=0.4, tau_high=2.4)
    assert sls.mastery([0.2, 1.0], cfg) == 0.6
    monkeypatch.setitem(REWARDS, "base", REWARDS["format"]._replace(core_low=-1.0, core_high=5.0))
    assert sls.mastery([0.2, 0.9, 2.4, 5.0], cfg) == pytest.approx((0 + 0.25 + 1 + 1) / 4)
    assert sls.mastery([-1, 2], sls.Settings()) == 0.25  # by default, the range's own ends
    assert (REWARDS["base"].R_min, REWARDS["base"].R_max) == (-1, 7)


def test_the_filter_shrinks_the_steps_and_the_queue_keeps_its_order():
    cfg, state = sls.Settings(batch_size=3), sls.State(10)
    groups = [make_group(correct(4 if i in (1, 5, 6) else 1), position=i) for i in range(10)]

    def positions(groups, last):
        return [[group.position for group in batch] for batch, _ in sls.sls(groups, state, cfg, last)]

    assert positions(groups[:5], False) == [[0, 2, 3]]
    assert positions(groups[5:7], False) == []
    assert positions(groups[7:], True) == [[4, 7, 8], [9]]
    assert [group.position for group in state.filtered] == [1, 5, 6]


def test_all_correct_with_the_same_flawed_format_is_kept_as_pure_sft():
    groups = [make_group(correct(4), [1.7] * 4), make_group(correct(4), [3.0] * 4)]
    [(batch, terms)] = sls.sls(groups, sls.State(2), sls.Settings(reward="format"), last=True)
    assert batch == groups[:1] and batch[0].alpha == 0 and [term.kind for term in terms] == ["sft"]


@pytest.mark.parametrize(("k", "sft", "rl"), [(0, 1, 0), (1, 1, 4), (2, 0, 4), (3, 0, 4)])
def test_a_sequence_with_no_weight_makes_no_term(k, sft, rl):
    [(_, terms)] = sls.sls([make_group(correct(k))], sls.State(1), sls.Settings(), last=True)
    assert [term.kind for term in terms] == ["sft"] * sft + ["rl"] * rl


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        (" <think>a</think>\n<answer>b</answer>\n", 2.0),
        ("<think>a</think><answer>b</answer> and more", 1.0),
        ("<think>a</think> between <answer>b</answer>", 1.0),
        ("<think>a</think>", 0.45),
        ("<answer>b</answer><think>a</think>", 0.9),
        ("<think><think>a</think><answer>b</answer>", 0.9),
        ("</think>", 0.175),
        ("", 0.0),
    ],
)
def test_the_format_reward_follows_eq_7(response, reward):
    assert format_reward(response) == reward


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("7. This is a Number Theory question.", 1),
        ("7. This is a [number theory] question\n", 1),
        ("7. This is an Algebra question.", 0),
        ("This is a Number Theory question. Or not.", 0),
        ("This is a Algebra or Number Theory question.", 0),
    ],
)
def test_the_type_reward_wants_the_label_at_the_end(response, reward):
    assert type_reward(response, "Number Theory") == reward
