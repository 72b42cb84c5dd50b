"""The arrays that go with tokens: one entry per action, per input token or per sequence.

To carry something new, name a `Column` and put its array into a generation's or a batch's columns. Whatever joins,
selects or masks tokens does the same to every column.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from workers.tokens.arrays import Bools, Floats, Ints, offsets_of, ranges


@dataclass(frozen=True)
class TokenSets:
    """A ragged array: each entry is a set of token ids."""

    ids: Ints
    offsets: Ints

    @classmethod
    def of(cls, sets: Sequence[Sequence[int] | Ints]) -> "TokenSets":
        arrays = [np.asarray(each, np.int32) for each in sets]
        return cls(np.concatenate([np.empty(0, np.int32), *arrays]), offsets_of([len(each) for each in sets]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Ints]:
        return (self.ids[start:end] for start, end in pairwise(self.offsets.tolist()))

    def __getitem__(self, entries: Ints | Bools | slice) -> "TokenSets":
        starts = self.offsets[:-1][entries]
        ends = self.offsets[1:][entries]
        return TokenSets(self.ids[ranges(starts, ends)], offsets_of(ends - starts))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TokenSets):
            return NotImplemented
        return np.array_equal(self.ids, other.ids) and np.array_equal(self.offsets, other.offsets)


# Entries lie along the first axis. An entry may be wider than one number.
Entries = NDArray[Any] | TokenSets
E = TypeVar("E", bound=Entries)


@dataclass(frozen=True)
class Column(Generic[E]):
    name: str
    per_token: bool = False  # An entry for each token that the model may read, and not for each action.
    read_by_model: bool = False  # It changes the forward pass, so every pass gets it.
    per_sequence: bool = False  # An entry for each sequence. Only a batch has such columns.


# What a network gives.
LOG_PROBS: Column[Floats] = Column("log_probs")
ENTROPY: Column[Floats] = Column("entropy")
VALUES: Column[Floats] = Column("values")
# Given k candidates for each action, a policy also gives their log-probs, and its own k likeliest tokens with theirs.
CANDIDATES: Column[Ints] = Column("candidates", read_by_model=True)
CANDIDATE_LOG_PROBS: Column[Floats] = Column("candidate_log_probs")
TOP_IDS: Column[Ints] = Column("top_ids")
TOP_LOG_PROBS: Column[Floats] = Column("top_log_probs")  # They have no gradient.

# What an engine records.
ROLLOUT_LOG_PROBS: Column[Floats] = Column("rollout_log_probs")
# The tokens that top-k and top-p left, over which the policy is normalised. An empty set is the whole vocabulary.
KEPT_SETS: Column[TokenSets] = Column("kept_sets", read_by_model=True)
# The steps that had been trained when a token was sampled.
WEIGHT_VERSIONS: Column[Ints] = Column("weight_versions")

# Each sequence's tuple of `MediaRef`. A batch without pictures lacks it.
MEDIA: Column[NDArray[np.object_]] = Column("media", read_by_model=True, per_sequence=True)

# What a step reads off its sessions, if an estimator or a loss asks for it.
TOKEN_IDS: Column[Ints] = Column("token_ids")
TURNS: Column[Ints] = Column("turns")  # Which of its session's runs of sampled tokens an action is in, from 0.
STOP_REASONS: Column[NDArray[np.object_]] = Column("stop_reasons", per_sequence=True)
DATA_SOURCES: Column[NDArray[np.object_]] = Column("data_sources", per_sequence=True)
STEP: Column[Ints] = Column("step", per_sequence=True)

# What a step computes for its updates.
OLD_LOG_PROBS: Column[Floats] = Column("old_log_probs")
OLD_ENTROPY: Column[Floats] = Column("old_entropy")
REF_LOG_PROBS: Column[Floats] = Column("ref_log_probs")
TEACHER_LOG_PROBS: Column[Floats] = Column("teacher_log_probs")
TEACHER_TOP_IDS: Column[Ints] = Column("teacher_top_ids")
TEACHER_TOP_LOG_PROBS: Column[Floats] = Column("teacher_top_log_probs")
OLD_VALUES: Column[Floats] = Column("old_values")
ADVANTAGES: Column[Floats] = Column("advantages")
RETURNS: Column[Floats] = Column("returns")
IMPORTANCE_WEIGHTS: Column[Floats] = Column("importance_weights")


class Columns(Mapping[Column[Any], Any]):
    def __init__(self, arrays: Mapping[Column[Any], Any] | None = None) -> None:
        self._arrays = dict(arrays or {})

    @classmethod
    def joined(cls, parts: Sequence["Columns"]) -> "Columns":
        """End to end. All parts have the same columns."""
        columns = parts[0] if parts else ()
        return cls({column: concatenated([part[column] for part in parts]) for column in columns})

    def __getitem__(self, column: Column[E]) -> E:
        return cast(E, self._arrays[column])

    def __iter__(self) -> Iterator[Column[Any]]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Columns):
            return NotImplemented
        return self.keys() == other.keys() and all(_are_equal(self[column], other[column]) for column in self)

    def __repr__(self) -> str:
        return f"Columns({self._arrays})"

    def select(self, actions: Ints | Bools | slice, tokens: Ints | slice, sequences: Ints | slice) -> "Columns":
        selected = {}
        for column, entries in self.items():
            if column.per_sequence:
                selected[column] = entries[sequences]
            else:
                selected[column] = entries[tokens if column.per_token else actions]
        return Columns(selected)

    def last(self, count: int) -> "Columns":
        return Columns({column: entries[len(entries) - count :] for column, entries in self.items()})

    def without_last(self, count: int) -> "Columns":
        return Columns({column: entries[: len(entries) - count] for column, entries in self.items()})


def concatenated(parts: Sequence[Any]) -> Entries:
    if not isinstance(parts[0], TokenSets):
        return np.concatenate(parts)
    sizes = np.concatenate([np.diff(part.offsets) for part in parts])
    return TokenSets(np.concatenate([part.ids for part in parts]), offsets_of(sizes))


def blank(like: Entries, count: int) -> Entries:
    """Entries that stand for nothing recorded: NaN, -1 or the empty set."""
    if isinstance(like, TokenSets):
        return TokenSets(like.ids[:0], np.zeros(count + 1, np.int64))
    filler = np.nan if like.dtype.kind == "f" else np.array(-1).astype(like.dtype)
    return np.full((count, *like.shape[1:]), filler, like.dtype)


def laid_out(pieces: Sequence[tuple[int, Entries]], length: int) -> Entries:
    """`length` entries, from pieces that each end before a place. A later piece covers an earlier one.

    What lies outside is left out, and what no piece covers is blank.
    """
    arrays = [entries for _, entries in pieces]
    offsets = offsets_of([len(entries) for entries in arrays])
    sources = np.full(length, offsets[-1])
    for (end, entries), offset in zip(pieces, offsets, strict=False):
        start = end - len(entries)
        places = np.arange(max(start, 0), min(end, length))
        sources[places] = offset + places - start
    return concatenated([*arrays, blank(arrays[0], 1)])[sources]


def _are_equal(one: Any, other: Any) -> bool:
    return one == other if isinstance(one, TokenSets) else np.array_equal(one, other)
