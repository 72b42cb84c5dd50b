import dataclasses
import math
import statistics
import typing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from configs.errors import LockstepError
from configs.schema import ActorConfig, AlgorithmConfig, KLControlConfig
from configs.schema.algorithm import EstimatorName
from tests.support import plain
from tests.support.sessions import scored
from trainer.learning.advantages import ESTIMATORS, estimator_of
from trainer.learning.experience import Experience
from trainer.learning.learner import adapt_kl_coefficient
from trainer.learning.optimizing import mini_batches
from trainer.learning.session_rewards import SessionRewards
from workers.tokens.arrays import offsets_of


def estimated(sessions, config):
    return estimator_of(config).estimate(sessions, {})


def grpo_of(sessions, divide_by_std=True):
    experience = Experience.of(sessions)
    config = AlgorithmConfig("grpo", norm_adv_by_std_in_grpo=divide_by_std)
    per_action, _ = estimated(experience.session_rewards(experience.rewards_before_kl()), config)
    return [part.tolist() for part in np.split(per_action, experience.action_offsets[1:-1])]


@given(st.integers(0, 10**6), st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_a_plain_loop_that_skips_masked_tokens(seed, gamma, lam):
    rng = np.random.default_rng(seed)
    mask = rng.random((4, 7)) < 0.6
    mask[0, :2], mask[2] = True, False
    rewards, values = np.where(mask, rng.normal(size=(2, 4, 7)), 1000.0)
    sessions = SessionRewards(np.zeros(4), np.arange(4), [], offsets_of(mask.sum(1)), rewards[mask], values[mask])
    theirs = plain.gae(torch.tensor(rewards), torch.tensor(values), torch.tensor(mask), gamma, lam)
    ours = estimated(sessions, AlgorithmConfig("gae", gamma, lam))
    np.testing.assert_allclose(ours, [part[mask] for part in theirs], atol=1e-9)


def test_masked_tokens_neither_discount_nor_cut_off_a_return():
    experience = Experience.of([scored("a", 0, 2.0, [[5, 6, 7, 8, 9, 9]], masks=[[1, 0, 0, 0, 1, 0]])])
    _, returns = estimated(
        experience.session_rewards(experience.rewards_before_kl(), np.zeros(2)), AlgorithmConfig("gae", 0.9)
    )
    assert returns.tolist() == pytest.approx([1.8, 2.0])


def plain_estimate(name, rewards, groups, extras, greedy, by_std):
    """Advantages and returns from the formulas, for lists of token rewards."""
    totals = [sum(own) for own in rewards]

    def peers(values, row):
        own = [value for value, group in zip(values, groups, strict=True) if group == groups[row]]
        return own if len(own) > 1 else values

    def whitened(rows):
        flat = [value for row in rows for value in row]
        mean, variance = (statistics.mean(flat), statistics.variance(flat)) if flat[1:] else (flat[0], 0)
        return [[(value - mean) / math.sqrt(variance + 1e-8) for value in row] for row in rows]

    def of_row(row):
        total, own, size = totals[row], peers(totals, row), groups.count(groups[row])
        if name == "grpo":
            return plain.grpo(totals, groups, by_std)[row]
        if name == "gdpo":
            parts = [plain.grpo([each[key] for each in extras], groups, by_std)[row] for key in "xy"]
            return 2 * parts[0] - 0.5 * parts[1]
        if name == "grpo_passk":
            if size == 1 or total < max(own):
                return 0.0
            return (total - sorted(own)[-2]) / (statistics.stdev(own) + 1e-6 if by_std else 1)
        mean = statistics.mean(own)
        if name == "rloo":
            return total - (sum(own) - total) / (len(own) - 1) if len(own) > 1 else 0.0
        if name == "opo":
            lengths = peers([len(each) for each in rewards], row)
            return total - sum(a * b for a, b in zip(own, lengths, strict=True)) / sum(lengths)
        if name == "gpg":
            return (total - mean) * len(totals) / max(1, sum(each != 0 for each in totals))
        return total - mean

    if name in ("remax", "reinforce_plus_plus"):
        gamma = 1 if name == "remax" else 0.9
        returns = [[sum(gamma**k * r for k, r in enumerate(own[t:])) for t in range(len(own))] for own in rewards]
        less_greedy = [[value - greedy[groups[row]] for value in own] for row, own in enumerate(returns)]
        return (less_greedy if name == "remax" else whitened(returns)), returns
    advantages = [[of_row(row)] * len(own) for row, own in enumerate(rewards)]
    advantages = whitened(advantages) if name in ("gdpo", "reinforce_plus_plus_baseline") else advantages
    return advantages, advantages


@pytest.mark.parametrize("name", [name for name in typing.get_args(EstimatorName) if name != "gae"])
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.lists(st.integers(-2, 3), min_size=1, max_size=4), st.integers(0, 2)),
        min_size=1,
        max_size=8,
    ),
    st.booleans(),
)
def test_an_estimator_equals_a_plain_loop_for_groups_of_any_size_and_order(name, samples, by_std):
    groups, rewards = [each[0] for each in samples], [each[1] for each in samples]
    extras, greedy = [{"x": each[2], "y": len(each[1]) > 2} for each in samples], [0.5, -1.0, 2.0]
    sessions = [
        dataclasses.replace(
            scored(str(group), row, 0, [[5] * len(own)], extras=extras[row]), greedy_score=greedy[group]
        )
        for row, (group, own, _) in enumerate(samples)
    ]
    sessions.insert(1, scored("0", 99, 50.0, [[]]))  # It takes no part.
    config = AlgorithmConfig(name, 0.9, 1.0, by_std, ("x", "y"), (2.0, -0.5))
    ours = estimated(Experience.of(sessions).session_rewards(np.concatenate(rewards).astype(float)), config)
    theirs = plain_estimate(name, rewards, groups, extras, greedy, by_std)
    np.testing.assert_allclose(ours, [np.concatenate(part) for part in theirs], atol=1e-7)


def test_the_schema_names_every_estimator():
    assert set(ESTIMATORS) == set(typing.get_args(EstimatorName))


def test_a_rejected_actions_reward_stays_in_its_session():
    sessions = SessionRewards(
        np.zeros(3), np.arange(3), [], np.array([0, 4, 6, 8]), 2.0 ** np.arange(8), np.arange(8.0)
    )
    kept = sessions.keeping(np.array([0, 1, 1, 0, 0, 0, 1, 0], bool))
    assert (kept.offsets.tolist(), kept.rewards.tolist()) == ([0, 2, 2, 3], [1 + 2, 4 + 8, 64 + 128])
    assert kept.values.tolist() == [1, 2, 6]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sessions.totals", "not one number for each of 4 actions"),
        ("sessions.rewards + float('nan')", "not finite"),
        ("sessions.nothing", r"(?s)line 2.*AttributeError"),
    ],
)
def test_a_faulty_estimator_of_the_users_is_named(body, message, tmp_path):
    (tmp_path / "my-estimator.py").write_text(f"def mine(sessions, config):\n    return {body}")
    experience = Experience.of([scored("a", 0, 1.0), scored("a", 1, 0.0)])
    with pytest.raises(LockstepError, match=message):
        estimated(experience.session_rewards(np.ones(4)), AlgorithmConfig(f"{tmp_path}/my-estimator.py:mine"))


def test_gdpo_names_a_key_that_a_sample_lacks():
    experience = Experience.of([scored("a", 0, 1.0, extras={"x": 1}), scored("a", 1, 0.0, extras={"y": 1})])
    with pytest.raises(LockstepError, match=r"no number called 'x'; it has \['y'\]"):
        estimated(experience.session_rewards(np.ones(4)), AlgorithmConfig("gdpo", gdpo_reward_keys=("x",)))


def test_gdpo_leaves_a_session_out_of_a_reward_that_does_not_apply_to_it():
    extras = [{"x": x, "y": y, "z": None} for x, y in [(1, 4), (0, None), (5, 2), (3, None), (2, None)]]
    sessions = [scored("aaabb"[row], row, 0.0, [[5]], extras=extras[row]) for row in range(5)]
    config = AlgorithmConfig("gdpo", gdpo_reward_keys=("x", "y", "z"))
    ours, _ = estimated(Experience.of(sessions).session_rewards(np.zeros(5)), config)
    high, low = plain.grpo([4, 2], "aa")
    sums = np.add(plain.grpo([1, 0, 5, 3, 2], "aaabb"), [high, 0, low, 0, 0])
    np.testing.assert_allclose(ours, (sums - sums.mean()) / sums.std(ddof=1), atol=1e-6)


def test_a_response_without_peers_is_compared_with_the_batch_whatever_the_rewards_offset():
    for offset in (0, -50):
        sessions = [scored(uid, 0, offset + score, [[5]]) for uid, score in zip("abc", (1.0, 2.0, 3.0), strict=True)]
        assert np.ravel(grpo_of(sessions)) == pytest.approx([-1, 0, 1], abs=1e-5)


def test_equal_rewards_give_exactly_zero():
    assert grpo_of([scored("a", index, 0.1) for index in range(3)]) == [[0.0, 0.0]] * 3


def test_an_empty_responses_score_moves_no_baseline():
    pair = [scored("a", 0, 0.0), scored("a", 2, 1.0)]
    first, second = grpo_of(pair)
    assert grpo_of([pair[0], scored("a", 1, 50.0, [[]]), pair[1]]) == [first, [], second]


def test_a_session_counts_once_however_many_outputs_it_has():
    one, four = grpo_of([scored("a", 0, 0.0), scored("a", 1, 1.0, [[5]] * 4)], divide_by_std=False)
    assert (one, four) == ([-0.5] * 2, [0.5] * 4)


@pytest.mark.parametrize(("measured", "expected"), [(0.11, 2.02), (5.0, 2.04), (0.0, 1.96)])
def test_the_adaptive_kl_coefficient(measured, expected):
    assert adapt_kl_coefficient(2.0, measured, 10, KLControlConfig(target_kl=0.1, horizon=100)) == pytest.approx(
        expected
    )


def test_mini_batches_hold_whole_groups_and_each_epoch_every_row():
    batch = Experience.of([scored(str(group), index, 0) for group in range(5) for index in range(2)]).batch

    def cut(step=1, **settings):
        return [rows.tolist() for rows in mini_batches(batch, 5, ActorConfig(ppo_mini_batch_size=2, **settings), step)]

    assert cut() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    shuffled = cut(shuffle=True, ppo_epochs=2)
    assert shuffled == cut(shuffle=True, ppo_epochs=2) != cut(step=2, shuffle=True, ppo_epochs=2)
    assert shuffled[:3] != shuffled[3:]
    for epoch in (shuffled[:3], shuffled[3:]):
        assert sorted(row for rows in epoch for row in rows) == list(range(10))
        assert all(row ^ 1 in rows for rows in epoch for row in rows)
