"""Sequences of tokens, with their columns."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from workers.media.refs import Media, keyed
from workers.tokens.arrays import Bools, Floats, Ints, offsets_of, ranges, segment_sums
from workers.tokens.columns import MEDIA, Column, Columns
from workers.tokens.prefix_tree import PrefixOrder


@dataclass(frozen=True)
class TokenBatch:
    """Sequences of prompt and response, end to end, without padding.

    An *action* is a token that the policy sampled and that carries loss. Log-probs, values and advantages are columns
    with one entry per action, so no number exists for a masked token and none can leak into a loss.
    """

    tokens: Ints
    is_action: Bools
    offsets: Ints  # Sequence i is tokens[offsets[i]:offsets[i + 1]].
    action_offsets: Ints  # The same, in a column per action.
    groups: Ints  # Sequences of one prompt have the same number.
    order: PrefixOrder  # Of the sequences' inputs.
    columns: Columns

    @classmethod
    def of(
        cls,
        prompts: Sequence[Sequence[int]],
        responses: Sequence[Sequence[int]],
        masks: Sequence[Sequence[int]],
        groups: Sequence[int],
        media: Sequence[Media] = (),
    ) -> "TokenBatch":
        offsets = offsets_of([len(prompt) + len(response) for prompt, response in zip(prompts, responses, strict=True)])
        tokens = np.empty(offsets[-1], np.int32)
        is_action = np.zeros(offsets[-1], np.bool_)
        for (start, end), prompt, response, mask in zip(pairwise(offsets), prompts, responses, masks, strict=True):
            if not len(prompt):
                raise ValueError("a sequence needs a prompt: its first action is predicted from the token before it")
            middle = start + len(prompt)
            tokens[start:middle] = prompt
            tokens[middle:end] = response
            is_action[middle:end] = mask
        columns = Columns({MEDIA: np.fromiter(media, object, len(prompts))} if any(media) else {})
        return cls._indexed(tokens, is_action, offsets, np.asarray(groups, np.int64), columns)

    @classmethod
    def _indexed(cls, tokens: Ints, is_action: Bools, offsets: Ints, groups: Ints, columns: Columns) -> "TokenBatch":
        """Works out what follows from the mask."""
        action_counts = []
        inputs = []
        for sequence, (start, end) in enumerate(pairwise(offsets)):
            positions = np.flatnonzero(is_action[start:end])
            last_action = positions[-1] if len(positions) else 0
            action_counts.append(len(positions))
            inputs.append(_keyed(tokens[start : start + last_action], columns, sequence))
        order = PrefixOrder.of(inputs, groups)
        return cls(tokens, is_action, offsets, offsets_of(action_counts), groups, order, columns)

    def __len__(self) -> int:
        return len(self.groups)

    @cached_property
    def action_counts(self) -> Ints:
        return np.diff(self.action_offsets)

    @property
    def num_actions(self) -> int:
        return int(self.action_offsets[-1])

    def action_positions(self, sequence: int) -> Ints:
        return np.flatnonzero(self.is_action[self.offsets[sequence] : self.offsets[sequence + 1]])

    def inputs(self, sequence: int) -> Ints:
        """What the model must read for a sequence: every token before its last action, keyed by its pictures."""
        start = self.offsets[sequence]
        return _keyed(self.tokens[start : start + self.order.lengths[sequence]], self.columns, sequence)

    def media_of(self, sequence: int) -> Media:
        media: Media = self.columns[MEDIA][sequence] if MEDIA in self.columns else ()
        return media

    def actions_of(self, sequences: Ints) -> Ints:
        """Where these sequences' entries are in a column per action."""
        return ranges(self.action_offsets[sequences], self.action_offsets[sequences + 1])

    def tokens_of(self, sequences: Ints) -> Ints:
        """Likewise in a column per token."""
        return ranges(self.offsets[sequences], self.offsets[sequences + 1])

    def input_tokens(self) -> Ints:
        """Where the tokens are that the model must read."""
        return ranges(self.offsets[:-1], self.offsets[:-1] + self.order.lengths)

    def places_in(self, paths: Mapping[int, Ints]) -> Ints:
        """For each token, its place in a tree, or -1 if it is not read. `paths` are the tree's, by sequence."""
        places = np.full(len(self.tokens), -1)
        for sequence, path in paths.items():
            start = self.offsets[sequence]
            length = self.order.lengths[sequence]
            places[start : start + length] = path[:length]
        return places

    def sum_per_sequence(self, per_action: Floats) -> Floats:
        return segment_sums(per_action, self.action_offsets)

    def with_columns(self, added: Mapping[Column[Any], Any]) -> "TokenBatch":
        """No array is copied."""
        for column, entries in added.items():
            expected = self._entries_in(column)
            if len(entries) != expected:
                raise ValueError(f"the column {column.name} has {len(entries)} entries, but needs {expected}")
        return dataclasses.replace(self, columns=Columns({**self.columns, **added}))

    def _entries_in(self, column: Column[Any]) -> int:
        if column.per_sequence:
            return len(self)
        return len(self.tokens) if column.per_token else self.num_actions

    def only(self, wanted: Collection[Column[Any]] = ()) -> "TokenBatch":
        """Without the columns that are neither wanted nor read by the model."""
        left = {column: entries for column, entries in self.columns.items() if column in wanted or column.read_by_model}
        return dataclasses.replace(self, columns=Columns(left))

    def without(self, unwanted: Column[Any]) -> "TokenBatch":
        left = {column: entries for column, entries in self.columns.items() if column != unwanted}
        return dataclasses.replace(self, columns=Columns(left))

    def select(self, sequences: Ints) -> "TokenBatch":
        starts = self.offsets[sequences]
        ends = self.offsets[sequences + 1]
        tokens = ranges(starts, ends)
        columns = self.columns.select(self.actions_of(sequences), tokens, sequences) if self.columns else self.columns
        return TokenBatch(
            tokens=self.tokens[tokens],
            is_action=self.is_action[tokens],
            offsets=offsets_of(ends - starts),
            action_offsets=offsets_of(self.action_counts[sequences]),
            groups=self.groups[sequences],
            order=self.order.select(sequences),
            columns=columns,
        )

    def keeping(self, keep: Bools) -> "TokenBatch":
        """The same sequences, in which only these actions carry loss."""
        is_action = self.is_action.copy()
        is_action[self.is_action] = keep
        columns = self.columns.select(actions=keep, tokens=slice(None), sequences=slice(None))
        return self._indexed(self.tokens, is_action, self.offsets, self.groups, columns)


def _keyed(ids: Ints, columns: Columns, sequence: int) -> Ints:
    return keyed(ids, columns[MEDIA][sequence]) if MEDIA in columns else ids
