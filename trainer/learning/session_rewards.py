"""What an advantage estimator is given."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.tokens.arrays import Bools, Floats, Ints, offsets_of


@dataclass(frozen=True)
class SessionRewards:
    """The step's sessions that sampled a token. Session i owns the actions from offsets[i] to offsets[i + 1].

    Masked tokens have no entry, so they are neither discounted nor able to cut off a return.
    """

    totals: Floats  # Per session: its reward, after any KL penalty.
    groups: Ints  # Per session: its prompt, numbered from 0 without gaps.
    extras: Sequence[Mapping[str, Any]]  # Per session: what the reward function returned beside the score.
    offsets: Ints
    rewards: Floats  # Per action.
    values: Floats | None = None  # Per action, if there is a critic.
    greedy_scores: Floats | None = None  # Per session, for remax: of its prompt's greedy response; NaN if that failed.

    @property
    def lengths(self) -> Ints:
        return np.diff(self.offsets)

    @property
    def group_sizes(self) -> Ints:
        return np.bincount(self.groups)[self.groups]

    def group_sum(self, per_session: Floats | Ints) -> Floats:
        """For each session, the sum over its group."""
        return np.bincount(self.groups, per_session).astype(np.float64)[self.groups]

    def group_mean(self, per_session: Floats) -> Floats:
        return self.group_sum(per_session) / self.group_sizes

    def less_group_mean(self, per_session: Floats) -> Floats:
        """Exactly 0 in a group of equal numbers, whose mean need not equal them in floating point."""
        _, first_members = np.unique(self.groups, return_index=True)
        shifted = per_session - per_session[first_members][self.groups]
        centered: Floats = shifted - self.group_mean(shifted)
        return centered

    def per_action(self, per_session: Floats) -> Floats:
        return np.repeat(per_session, self.lengths)

    def keeping(self, keep: Bools) -> "SessionRewards":
        """Without some actions. Each one's reward goes to the last before it that stays, or else to the next."""
        staying_before = offsets_of(keep.astype(np.int64))
        offsets = staying_before[self.offsets]
        firsts = np.repeat(offsets[:-1], self.lengths)
        ends = np.repeat(offsets[1:], self.lengths)
        has_heir = ends > firsts
        heirs = np.maximum(staying_before[1:] - 1, firsts)[has_heir]
        rewards = np.bincount(heirs, self.rewards[has_heir], minlength=offsets[-1]).astype(np.float64)
        values = None if self.values is None else self.values[keep]
        return dataclasses.replace(self, offsets=offsets, rewards=rewards, values=values)
