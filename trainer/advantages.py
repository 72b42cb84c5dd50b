"""Advantage estimators, on flat arrays with one entry per action.

Episode i owns the entries from offsets[i] to offsets[i + 1]. Masked tokens have no entry, so they are neither
discounted nor able to cut off a return.
"""

import numpy as np

from workers.batch import Floats, Ints, segment_sums


def gae(rewards: Floats, values: Floats, offsets: Ints, gamma: float, lam: float) -> tuple[Floats, Floats]:
    """Whitened advantages, and returns. The value after an episode's last action is 0, even if it was cut off."""
    lengths, ends = np.diff(offsets), offsets[1:]
    advantages = np.zeros(len(rewards))
    next_value, next_advantage = np.zeros((2, len(lengths)))
    for from_end in range(1, int(lengths.max(initial=0)) + 1):  # All episodes at once.
        live = lengths >= from_end
        actions = ends[live] - from_end
        delta = rewards[actions] + gamma * next_value[live] - values[actions]
        advantages[actions] = next_advantage[live] = delta + gamma * lam * next_advantage[live]
        next_value[live] = values[actions]
    return whiten(advantages), advantages + values


def whiten(values: Floats) -> Floats:
    if len(values) < 2:
        return np.zeros_like(values)
    whitened: Floats = (values - values.mean()) / np.sqrt(values.var(ddof=1) + 1e-8)
    return whitened


def grpo(rewards: Floats, offsets: Ints, groups: Ints, divide_by_std: bool) -> Floats:
    """Episodes without actions stay out of their group's baseline. A group of one has mean 0 and deviation 1."""
    lengths = np.diff(offsets)
    acted = lengths > 0
    totals = segment_sums(rewards, offsets)[acted]
    _, firsts, group, sizes = np.unique(groups[acted], return_index=True, return_inverse=True, return_counts=True)
    # Measured from one member, equal rewards give exactly 0. Their mean need not equal them in floating point.
    shifted = totals - totals[firsts][group]
    centered = shifted - (np.bincount(group, shifted) / sizes)[group]
    deviations = np.sqrt(np.bincount(group, centered**2) / np.maximum(sizes - 1, 1))[group]
    alone = sizes[group] == 1
    advantages = np.where(alone, totals, centered)
    if divide_by_std:
        advantages = advantages / (np.where(alone, 1.0, deviations) + 1e-6)
    return np.repeat(advantages, lengths[acted])


def adapt_kl_coefficient(coefficient: float, measured: float, target: float, rows: int, horizon: int) -> float:
    return coefficient * (1 + min(max(measured / target - 1, -0.2), 0.2) * rows / horizon)
