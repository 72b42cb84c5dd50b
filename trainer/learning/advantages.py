"""Advantage estimators. Each gives an advantage per action, or a pair of advantages and returns."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from configs.errors import LockstepError
from configs.schema import AlgorithmConfig
from configs.user_code import code_in_use
from trainer.learning.session_rewards import SessionRewards
from workers.tokens.arrays import Floats, Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import OLD_ENTROPY, Column
from workers.training.users.parameters import OFFERED, Parameters, blaming, check_all_are_taken, on_the_host

# It takes the sessions and the config, and then whatever it names.
Estimator = Callable[..., Floats | tuple[Floats, Floats]]
_KEY = "algorithm.adv_estimator"
_KWARGS_KEY = "algorithm.estimator_kwargs"
_OFFERED = {**OFFERED, "entropy": OLD_ENTROPY}  # No weight has changed yet.


def gae(sessions: SessionRewards, config: AlgorithmConfig) -> tuple[Floats, Floats]:
    """The value after a session's last action is 0, even if it was cut off."""
    values = sessions.values
    assert values is not None
    next_values = np.append(values[1:], 0.0)
    last_actions = sessions.offsets[1:][sessions.lengths > 0] - 1
    next_values[last_actions] = 0
    deltas = sessions.rewards + config.gamma * next_values[: len(values)] - values
    advantages = to_go(deltas, sessions.offsets, config.gamma * config.lam)
    return whiten(advantages), advantages + values


def grpo(sessions: SessionRewards, config: AlgorithmConfig) -> Floats:
    centered = _centered(sessions.totals, sessions)
    return sessions.per_action(_scaled(centered, sessions.totals, sessions, config))


def grpo_passk(sessions: SessionRewards, config: AlgorithmConfig) -> Floats:
    """Only a group's best has an advantage: its lead over the second."""
    order = np.lexsort((-sessions.totals, sessions.groups))
    firsts = np.flatnonzero(np.diff(sessions.groups[order], prepend=-1))
    firsts = firsts[sessions.group_sizes[order[firsts]] > 1]
    leads = np.zeros(len(order))
    best = order[firsts]
    second = order[firsts + 1]
    leads[best] = sessions.totals[best] - sessions.totals[second]
    return sessions.per_action(_scaled(leads, sessions.totals, sessions, config))


def rloo(sessions: SessionRewards, config: AlgorithmConfig) -> Floats:
    sizes = np.where(sessions.group_sizes == 1, len(sessions.totals), sessions.group_sizes)
    return sessions.per_action(_centered(sessions.totals, sessions) * sizes / np.maximum(sizes - 1, 1))


def reinforce_plus_plus(sessions: SessionRewards, config: AlgorithmConfig) -> tuple[Floats, Floats]:
    returns = to_go(sessions.rewards, sessions.offsets, config.gamma)
    return whiten(returns), returns


def reinforce_plus_plus_baseline(sessions: SessionRewards, config: AlgorithmConfig) -> Floats:
    return whiten(sessions.per_action(_centered(sessions.totals, sessions)))


def remax(sessions: SessionRewards, config: AlgorithmConfig) -> tuple[Floats, Floats]:
    """A prompt whose greedy response has no score gets no advantage."""
    assert sessions.greedy_scores is not None
    returns = to_go(sessions.rewards, sessions.offsets, 1.0)
    baselines = sessions.per_action(sessions.greedy_scores)
    return np.where(np.isnan(baselines), 0.0, returns - baselines), returns


def opo(sessions: SessionRewards, config: AlgorithmConfig) -> Floats:
    def less_weighted_mean(peers: SessionRewards) -> Floats:
        centered = peers.less_group_mean(peers.totals)
        return centered - peers.group_sum(centered * peers.lengths) / np.maximum(peers.group_sum(peers.lengths), 1)

    return sessions.per_action(_among_peers(less_weighted_mean, sessions))


def gpg(sessions: SessionRewards, config: AlgorithmConfig) -> Floats:
    totals = sessions.totals
    return sessions.per_action(_centered(totals, sessions) * len(totals) / max(1, int(np.count_nonzero(totals))))


def gdpo(sessions: SessionRewards, config: AlgorithmConfig) -> Floats:
    """A reward that does not apply to a session adds nothing to it, and leaves it out of its group."""
    keys = config.gdpo_reward_keys
    total = np.zeros(len(sessions.totals))
    for key, weight in zip(keys, config.gdpo_reward_weights or [1.0] * len(keys), strict=True):
        scores = _extra(sessions, key)
        applies = ~np.isnan(scores)
        groups = np.unique(sessions.groups[applies], return_inverse=True)[1]
        peers = dataclasses.replace(sessions, totals=scores[applies], groups=groups)
        total[applies] += weight * _scaled(_centered(peers.totals, peers), peers.totals, peers, config)
    return whiten(sessions.per_action(total))


ESTIMATORS: dict[str, Estimator] = {
    each.__name__: each
    for each in (gae, grpo, grpo_passk, rloo, reinforce_plus_plus, reinforce_plus_plus_baseline, remax, opo, gpg, gdpo)
}


@dataclass(frozen=True)
class ChosenEstimator:
    """The function that the config names, with what it asks for."""

    function: Estimator
    config: AlgorithmConfig
    parameters: Parameters

    @property
    def columns(self) -> list[Column[Any]]:
        return [_OFFERED[name] for name in self.parameters.asked]

    def arguments(self, batch: TokenBatch, first_sequences: Ints) -> dict[str, Any]:
        """`batch` has `columns`. A session's first sequence speaks for the session."""
        if not batch.num_actions:
            return {}
        return {name: on_the_host(_OFFERED[name], batch, first_sequences) for name in self.parameters.asked}

    def estimate(self, sessions: SessionRewards, arguments: Mapping[str, Any]) -> tuple[Floats, Floats]:
        """Advantages and returns per action, checked."""
        if not len(sessions.rewards):
            return np.empty(0), np.empty(0)
        with blaming(self.parameters.title):
            result = self.function(sessions, self.config, **arguments, **self.parameters.values)
            advantages, returns = result if isinstance(result, tuple) else (result, result)
            return _checked(advantages, sessions), _checked(returns, sessions)


def estimator_of(config: AlgorithmConfig) -> ChosenEstimator:
    name = config.adv_estimator
    function = ESTIMATORS.get(name) or code_in_use().function(name, _KEY)
    settings = config.estimator_kwargs if config.is_users else {}
    parameters = Parameters.of(function, f"{_KEY}={name}", ("sessions", "config"), _OFFERED, settings, _KWARGS_KEY)
    check_all_are_taken(settings, _KWARGS_KEY, [parameters])
    return ChosenEstimator(function, config, parameters)


def to_go(terms: Floats, offsets: Ints, discount: float) -> Floats:
    """For each action, the discounted sum of its own term and its session's later ones."""
    lengths = np.diff(offsets)
    ends = offsets[1:]
    sums = np.array(terms, np.float64)
    for from_end in range(2, int(lengths.max(initial=0)) + 1):  # All sessions at once.
        actions = ends[lengths >= from_end] - from_end
        sums[actions] += discount * sums[actions + 1]
    return sums


def whiten(values: Floats) -> Floats:
    if len(values) < 2:
        return np.zeros_like(values)
    whitened: Floats = (values - values.mean()) / np.sqrt(values.var(ddof=1) + 1e-8)
    return whitened


def _among_peers(statistic: Callable[[SessionRewards], Floats], sessions: SessionRewards) -> Floats:
    """By group. A session that is alone in its group is compared with the whole batch."""
    as_one_group = dataclasses.replace(sessions, groups=np.zeros_like(sessions.groups))
    return np.where(sessions.group_sizes == 1, statistic(as_one_group), statistic(sessions))


def _centered(scores: Floats, sessions: SessionRewards) -> Floats:
    return _among_peers(lambda peers: peers.less_group_mean(scores), sessions)


def _scaled(advantages: Floats, scores: Floats, sessions: SessionRewards, config: AlgorithmConfig) -> Floats:
    """Over the sample deviation of the peers' scores."""

    def deviations(peers: SessionRewards) -> Floats:
        squares = peers.less_group_mean(scores) ** 2
        return np.sqrt(peers.group_sum(squares) / np.maximum(peers.group_sizes - 1, 1))

    if not config.norm_adv_by_std_in_grpo:
        return advantages
    return advantages / (_among_peers(deviations, sessions) + 1e-6)


def _extra(sessions: SessionRewards, key: str) -> Floats:
    """NaN where it is None."""
    for extras in sessions.extras:
        if key not in extras or not isinstance(extras[key], int | float | None):
            raise LockstepError(
                f"algorithm.gdpo_reward_keys: a sample has no number called {key!r}; it has {sorted(extras)}. "
                "Return each key from the reward function. If its scoring failed, set reward.on_error=drop."
            )
    return np.array([extras[key] for extras in sessions.extras], np.float64)


def _checked(values: Any, sessions: SessionRewards) -> Floats:
    array = np.asarray(values, np.float64)
    actions = len(sessions.rewards)
    if array.shape != (actions,):
        raise ValueError(f"it gave the shape {array.shape}, not one number for each of {actions} actions (per_action)")
    if not np.isfinite(array).all():
        raise ValueError("it gave numbers that are not finite")
    return array
