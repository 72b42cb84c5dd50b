import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from configs.schema import ActorConfig
from tests.support import plain
from tests.support.sessions import scored
from trainer.learning import advantages
from trainer.learning.experience import Experience
from trainer.learning.learner import mini_batches
from workers.batch import offsets_of


def grpo_of(sessions, divide_by_std=True):
    experience = Experience.of(sessions)
    per_action = advantages.grpo(
        experience.action_scores(), experience.action_offsets, experience.groups, divide_by_std
    )
    return [part.tolist() for part in np.split(per_action, experience.action_offsets[1:-1])]


@given(st.integers(0, 10**6), st.floats(0, 1), st.floats(0, 1))
def test_gae_equals_a_plain_loop_that_skips_masked_tokens(seed, gamma, lam):
    rng = np.random.default_rng(seed)
    mask = rng.random((4, 7)) < 0.6
    mask[0, :2], mask[2] = True, False
    rewards, values = np.where(mask, rng.normal(size=(2, 4, 7)), 1000.0)
    ours = advantages.gae(rewards[mask], values[mask], offsets_of(mask.sum(1)), gamma, lam)
    theirs = plain.gae(torch.tensor(rewards), torch.tensor(values), torch.tensor(mask), gamma, lam)
    np.testing.assert_allclose(ours, [part[mask] for part in theirs], atol=1e-9)


def test_masked_tokens_neither_discount_nor_cut_off_a_return():
    experience = Experience.of([scored("a", 0, 2.0, [[5, 6, 7, 8, 9, 9]], masks=[[1, 0, 0, 0, 1, 0]])])
    _, returns = advantages.gae(experience.action_scores(), np.zeros(2), experience.action_offsets, 0.9, 1.0)
    assert returns.tolist() == pytest.approx([1.8, 2.0])


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(-3, 12)), min_size=1, max_size=10), st.booleans())
def test_grpo_equals_a_plain_loop_for_groups_of_any_size_and_order(samples, divide_by_std):
    ours = grpo_of([scored(uid, index, score) for index, (uid, score) in enumerate(samples)], divide_by_std)
    theirs = plain.grpo([score for _, score in samples], [uid for uid, _ in samples], divide_by_std)
    np.testing.assert_allclose(ours, [[advantage] * 2 for advantage in theirs], atol=1e-9)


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
    assert advantages.adapt_kl_coefficient(2.0, measured, 0.1, rows=10, horizon=100) == pytest.approx(expected)


def test_mini_batches_hold_whole_groups_and_each_epoch_every_row():
    batch = Experience.of([scored(str(group), index, 0) for group in range(5) for index in range(2)]).batch

    def cut(step=1, **settings):
        return [rows.tolist() for rows in mini_batches(batch, ActorConfig(ppo_mini_batch_size=2, **settings), step)]

    assert cut() == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    shuffled = cut(shuffle=True, ppo_epochs=2)
    assert shuffled == cut(shuffle=True, ppo_epochs=2) != cut(step=2, shuffle=True, ppo_epochs=2)
    assert shuffled[:3] != shuffled[3:]
    for epoch in (shuffled[:3], shuffled[3:]):
        assert sorted(row for rows in epoch for row in rows) == list(range(10))
        assert all(row ^ 1 in rows for rows in epoch for row in rows)
