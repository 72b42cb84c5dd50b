"""Packs sequences so that each shared run of tokens appears once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from workers.tokens.arrays import Ints


@dataclass(frozen=True)
class PrefixTree:
    """Tokens in depth-first order. Token q descends from token k, or is k, exactly when k <= q < subtree_ends[k]."""

    tokens: Ints
    positions: Ints
    subtree_ends: Ints
    paths: list[Ints]  # For each sequence, where its tokens are in the tree.
    two_way: tuple[range, ...] = ()  # In order: runs of tokens that also see their later ones. Each lies in one node.

    def nodes(self) -> list[range]:
        """The runs of tokens that have the same descendants."""
        starts = np.flatnonzero(np.diff(self.subtree_ends, prepend=-1)).tolist()
        return [range(start, end) for start, end in pairwise([*starts, len(self.tokens)])]

    def pieces(self, tokens: range, longest: int) -> Iterator[tuple[slice, bool]]:
        """Cuts a run of tokens so that each two-way run is a piece of its own, and says which those are."""
        start = tokens.start
        within = [run for run in self.two_way if run.start in tokens]
        for run in [*within, range(tokens.stop, tokens.stop)]:
            for first in range(start, run.start, longest):
                yield slice(first, min(first + longest, run.start)), False
            if run:
                yield slice(run.start, run.stop), True
            start = run.stop


def depth_first(sequences: Sequence[Ints]) -> Iterator[tuple[int, int]]:
    """Each sequence's index, and the length of the prefix that it shares with the one before it.

    In sorted order no earlier sequence shares more with it than its neighbour does.
    """
    previous: Ints = np.empty(0, np.int32)
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        sequence = sequences[index]
        length = min(len(previous), len(sequence))
        differences = np.flatnonzero(previous[:length] != sequence[:length])
        shared = int(differences[0]) if len(differences) else length
        yield index, shared
        previous = sequence


@dataclass(frozen=True)
class PrefixOrder:
    """Sequences sorted by group, and in each group depth first. A selection of them needs no new sort."""

    lengths: Ints  # Per sequence.
    ranks: Ints  # Per sequence: its place in the order.
    shared: Ints  # Per place: the prefix that is shared with the place before, or 0 where a group starts.

    @classmethod
    def of(cls, sequences: Sequence[Ints], groups: Ints) -> "PrefixOrder":
        members = defaultdict(list)
        for index, group in enumerate(groups.tolist()):
            members[group].append(index)
        ranks = np.empty(len(sequences), np.int64)
        shared: list[int] = []
        for indices in members.values():
            for member, length in depth_first([sequences[index] for index in indices]):
                ranks[indices[member]] = len(shared)
                shared.append(length)
        return cls(np.array([len(each) for each in sequences], np.int64), ranks, np.array(shared, np.int64))

    def select(self, sequences: Ints) -> "PrefixOrder":
        """Two sequences share the least that any neighbours between them do."""
        lengths = self.lengths[sequences]
        by_rank = np.argsort(self.ranks[sequences], kind="stable")
        old_ranks = self.ranks[sequences][by_rank].tolist()
        shared = np.zeros(len(sequences), np.int64)
        for rank, (before, own) in enumerate(pairwise(old_ranks), start=1):
            shared[rank] = self.shared[before + 1 : own + 1].min(initial=lengths[by_rank[rank]])
        return PrefixOrder(lengths, np.argsort(by_rank), shared)


def build_tree(sequences: Sequence[Ints], shares: bool = True) -> PrefixTree:
    tokens, positions, subtree_ends = np.empty((3, sum(map(len, sequences))), np.int64)
    path: Ints = np.empty(0, np.int64)
    paths = [path] * len(sequences)
    size = 0
    for index, common in depth_first(sequences):
        sequence = sequences[index]
        shared = common if shares else 0
        end = size + len(sequence) - shared
        tokens[size:end] = sequence[shared:]
        positions[size:end] = np.arange(shared, len(sequence))
        path = np.concatenate([path[:shared], np.arange(size, end)])
        paths[index] = path
        subtree_ends[path] = end
        size = end
    return PrefixTree(tokens[:size], positions[:size], subtree_ends[:size], paths)
