"""Advantage estimators. Each gives an advantage per action, or a pair of advantages and returns."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from configs.errors import LockstepError
from configs.schema import AlgorithmConfig
from configs.user_code import import_user_function, user_traceback
from trainer.learning.episodes import Episodes
from workers.arrays import Floats, Ints

Estimator = Callable[[Episodes, AlgorithmConfig], Floats | tuple[Floats, Floats]]
_KEY = "algorithm.adv_estimator"


def gae(episodes: Episodes, config: AlgorithmConfig) -> tuple[Floats, Floats]:
    """The value after an episode's last action is 0, even if it was cut off."""
    values = episodes.values
    assert values is not None
    next_values = np.append(values[1:], 0.0)
    next_values[episodes.offsets[1:][episodes.lengths > 0] - 1] = 0
    deltas = episodes.rewards + config.gamma * next_values[: len(values)] - values
    advantages = to_go(deltas, episodes.offsets, config.gamma * config.lam)
    return whiten(advantages), advantages + values


def grpo(episodes: Episodes, config: AlgorithmConfig) -> Floats:
    return episodes.per_action(_scaled(_centered(episodes.totals, episodes), episodes.totals, episodes, config))


def grpo_passk(episodes: Episodes, config: AlgorithmConfig) -> Floats:
    """Only a group's best has an advantage: its lead over the second."""
    order = np.lexsort((-episodes.totals, episodes.groups))
    firsts = np.flatnonzero(np.diff(episodes.groups[order], prepend=-1))
    firsts = firsts[episodes.group_sizes[order[firsts]] > 1]
    leads = np.zeros(len(order))
    leads[order[firsts]] = episodes.totals[order[firsts]] - episodes.totals[order[firsts + 1]]
    return episodes.per_action(_scaled(leads, episodes.totals, episodes, config))


def rloo(episodes: Episodes, config: AlgorithmConfig) -> Floats:
    sizes = np.where(episodes.group_sizes == 1, len(episodes.totals), episodes.group_sizes)
    return episodes.per_action(_centered(episodes.totals, episodes) * sizes / np.maximum(sizes - 1, 1))


def reinforce_plus_plus(episodes: Episodes, config: AlgorithmConfig) -> tuple[Floats, Floats]:
    returns = to_go(episodes.rewards, episodes.offsets, config.gamma)
    return whiten(returns), returns


def reinforce_plus_plus_baseline(episodes: Episodes, config: AlgorithmConfig) -> Floats:
    return whiten(episodes.per_action(_centered(episodes.totals, episodes)))


def remax(episodes: Episodes, config: AlgorithmConfig) -> tuple[Floats, Floats]:
    """A prompt whose greedy response has no score gets no advantage."""
    assert episodes.greedy_scores is not None
    returns = to_go(episodes.rewards, episodes.offsets, 1.0)
    baselines = episodes.per_action(episodes.greedy_scores)
    return np.where(np.isnan(baselines), 0.0, returns - baselines), returns


def opo(episodes: Episodes, config: AlgorithmConfig) -> Floats:
    def less_weighted_mean(peers: Episodes) -> Floats:
        centered = _less_group_mean(peers.totals, peers)
        return centered - peers.group_sum(centered * peers.lengths) / np.maximum(peers.group_sum(peers.lengths), 1)

    return episodes.per_action(_among_peers(less_weighted_mean, episodes))


def gpg(episodes: Episodes, config: AlgorithmConfig) -> Floats:
    totals = episodes.totals
    return episodes.per_action(_centered(totals, episodes) * len(totals) / max(1, int(np.count_nonzero(totals))))


def gdpo(episodes: Episodes, config: AlgorithmConfig) -> Floats:
    keys = config.gdpo_reward_keys
    total = np.zeros(len(episodes.totals))
    for key, weight in zip(keys, config.gdpo_reward_weights or [1.0] * len(keys), strict=True):
        scores = _extra(episodes, key)
        total += weight * _scaled(_centered(scores, episodes), scores, episodes, config)
    return whiten(episodes.per_action(total))


ESTIMATORS: dict[str, Estimator] = {
    each.__name__: each
    for each in (gae, grpo, grpo_passk, rloo, reinforce_plus_plus, reinforce_plus_plus_baseline, remax, opo, gpg, gdpo)
}


def estimator_of(config: AlgorithmConfig) -> Estimator:
    return ESTIMATORS.get(config.adv_estimator) or import_user_function(config.adv_estimator, _KEY)


def estimate(episodes: Episodes, config: AlgorithmConfig) -> tuple[Floats, Floats]:
    """Advantages and returns per action, checked."""
    if not len(episodes.rewards):
        return np.empty(0), np.empty(0)
    try:
        result = estimator_of(config)(episodes, config)
        advantages, returns = result if isinstance(result, tuple) else (result, result)
        return _checked(advantages, episodes), _checked(returns, episodes)
    except LockstepError:
        raise
    except Exception as error:
        raise LockstepError(f"{_KEY}={config.adv_estimator} failed:\n{user_traceback(error)}") from None


def to_go(terms: Floats, offsets: Ints, discount: float) -> Floats:
    """For each action, the discounted sum of its own term and its episode's later ones."""
    lengths = np.diff(offsets)
    ends = offsets[1:]
    sums = np.array(terms, np.float64)
    for from_end in range(2, int(lengths.max(initial=0)) + 1):  # All episodes at once.
        actions = ends[lengths >= from_end] - from_end
        sums[actions] += discount * sums[actions + 1]
    return sums


def whiten(values: Floats) -> Floats:
    if len(values) < 2:
        return np.zeros_like(values)
    whitened: Floats = (values - values.mean()) / np.sqrt(values.var(ddof=1) + 1e-8)
    return whitened


def _among_peers(statistic: Callable[[Episodes], Floats], episodes: Episodes) -> Floats:
    """By group. An episode that is alone in its group is compared with the whole batch."""
    as_one_group = dataclasses.replace(episodes, groups=np.zeros_like(episodes.groups))
    return np.where(episodes.group_sizes == 1, statistic(as_one_group), statistic(episodes))


def _less_group_mean(scores: Floats, episodes: Episodes) -> Floats:
    # Measured from one member, equal rewards give exactly 0. Their mean need not equal them in floating point.
    shifted = scores - scores[np.unique(episodes.groups, return_index=True)[1]][episodes.groups]
    centered: Floats = shifted - episodes.group_mean(shifted)
    return centered


def _centered(scores: Floats, episodes: Episodes) -> Floats:
    return _among_peers(lambda peers: _less_group_mean(scores, peers), episodes)


def _scaled(advantages: Floats, scores: Floats, episodes: Episodes, config: AlgorithmConfig) -> Floats:
    """Over the sample deviation of the peers' scores."""

    def deviations(peers: Episodes) -> Floats:
        return np.sqrt(peers.group_sum(_less_group_mean(scores, peers) ** 2) / np.maximum(peers.group_sizes - 1, 1))

    return advantages / (_among_peers(deviations, episodes) + 1e-6) if config.norm_adv_by_std_in_grpo else advantages


def _extra(episodes: Episodes, key: str) -> Floats:
    for extras in episodes.extras:
        if not isinstance(extras.get(key), int | float):
            raise LockstepError(
                f"algorithm.gdpo_reward_keys: a sample has no number called {key!r}; it has {sorted(extras)}. "
                "Return each key from the reward function. If its scoring failed, set reward.on_error=drop."
            )
    return np.array([extras[key] for extras in episodes.extras], np.float64)


def _checked(values: Any, episodes: Episodes) -> Floats:
    array = np.asarray(values, np.float64)
    actions = len(episodes.rewards)
    if array.shape != (actions,):
        raise ValueError(f"it gave the shape {array.shape}, not one number for each of {actions} actions (per_action)")
    if not np.isfinite(array).all():
        raise ValueError("it gave numbers that are not finite")
    return array
