"""Sequences of tokens, stored in columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from workers.arrays import Floats, Ints, offsets_of, segment_places, segment_sums


@dataclass(frozen=True)
class TokenSets:
    """For each action, the tokens that top-k and top-p left to sample from. An empty set is the whole vocabulary."""

    ids: Ints
    offsets: Ints

    @classmethod
    def of(cls, sets: Sequence[Sequence[int] | Ints]) -> "TokenSets":
        ids = np.concatenate([np.empty(0, np.int32), *(np.asarray(each, np.int32) for each in sets)])
        return cls(ids, offsets_of([len(each) for each in sets]))

    def select(self, actions: Ints) -> "TokenSets":
        return TokenSets(self.ids[segment_places(self.offsets, actions)], offsets_of(np.diff(self.offsets)[actions]))


@dataclass(frozen=True)
class TokenBatch:
    """Rows of prompt and response, end to end, without padding.

    An *action* is a token that the policy sampled and that carries loss. Log-probs, values, rewards and advantages
    are flat arrays with one entry per action, so no number exists for a masked token and none can leak into a loss.
    """

    tokens: Ints
    is_action: NDArray[np.bool_]
    offsets: Ints  # Row i is tokens[offsets[i]:offsets[i + 1]].
    groups: Ints  # Rows of one prompt have the same number.
    kept: TokenSets | None = None  # The policy is normalised over these.

    @classmethod
    def from_rows(
        cls,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[int]],
        masks: Sequence[Sequence[int]],
        groups: Sequence[int],
        kept: TokenSets | None = None,
    ) -> "TokenBatch":
        offsets = offsets_of([len(prompt) + len(response) for prompt, response in zip(prompts, responses, strict=True)])
        tokens = np.empty(offsets[-1], np.int32)
        is_action = np.zeros(offsets[-1], np.bool_)
        for row, (prompt, response, mask) in enumerate(zip(prompts, responses, masks, strict=True)):
            if not len(prompt):
                raise ValueError("a row needs a prompt: its first action is predicted from the token before it")
            start = offsets[row]
            middle = offsets[row] + len(prompt)
            end = offsets[row + 1]
            tokens[start:middle], tokens[middle:end], is_action[middle:end] = prompt, response, mask
        return cls(tokens, is_action, offsets, np.asarray(groups, np.int64), kept)

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def action_offsets(self) -> Ints:
        return offsets_of([int(self.is_action[start:end].sum()) for start, end in pairwise(self.offsets)])

    @cached_property
    def action_counts(self) -> Ints:
        return np.diff(self.action_offsets)

    @property
    def num_actions(self) -> int:
        return int(self.action_offsets[-1])

    def action_positions(self, row: int) -> Ints:
        return np.flatnonzero(self.is_action[self.offsets[row] : self.offsets[row + 1]])

    def inputs(self, row: int) -> Ints:
        """What the model must read for a row: every token before its last action."""
        positions = self.action_positions(row)
        start = self.offsets[row]
        return self.tokens[start : start + (positions[-1] if len(positions) else 0)]

    def actions_of(self, rows: Ints) -> Ints:
        """Where these rows' entries are in a per-action array."""
        return segment_places(self.action_offsets, rows)

    def sum_per_row(self, per_action: Floats) -> Floats:
        return segment_sums(per_action, self.action_offsets)

    def select(self, rows: Ints) -> "TokenBatch":
        index = segment_places(self.offsets, rows)
        offsets = offsets_of(np.diff(self.offsets)[rows])
        kept = self.kept and self.kept.select(self.actions_of(rows))
        return TokenBatch(self.tokens[index], self.is_action[index], offsets, self.groups[rows], kept)

    def keeping(self, keep: NDArray[np.bool_]) -> "TokenBatch":
        """The same rows, in which only these actions carry loss."""
        is_action = self.is_action.copy()
        is_action[self.is_action] = keep
        kept = self.kept and self.kept.select(np.flatnonzero(keep))
        return TokenBatch(self.tokens, is_action, self.offsets, self.groups, kept)
