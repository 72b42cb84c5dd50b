"""Packs sequences so that each shared run of tokens appears once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from workers.arrays import Ints


@dataclass(frozen=True)
class PrefixTree:
    """Tokens in depth-first order. Token q descends from token k, or is k, exactly when k <= q < subtree_ends[k]."""

    tokens: Ints
    positions: Ints
    subtree_ends: Ints
    paths: list[Ints]  # For each sequence, where its tokens are in the tree.

    def nodes(self) -> list[range]:
        """The runs of tokens that have the same descendants."""
        starts = np.flatnonzero(np.diff(self.subtree_ends, prepend=-1)).tolist()
        return [range(start, end) for start, end in pairwise([*starts, len(self.tokens)])]


def depth_first(sequences: Sequence[Ints]) -> Iterator[tuple[int, int]]:
    """Each sequence's index, and the length of the prefix that it shares with the one before it.

    In sorted order no earlier sequence shares more with it than its neighbour does.
    """
    previous: Ints = np.empty(0, np.int32)
    for index in sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes()):
        sequence = sequences[index]
        length = min(len(previous), len(sequence))
        differences = np.flatnonzero(previous[:length] != sequence[:length])
        yield index, int(differences[0]) if len(differences) else length
        previous = sequence


def build_tree(sequences: Sequence[Ints], shares: bool = True) -> PrefixTree:
    tokens, positions, subtree_ends = np.empty((3, sum(map(len, sequences))), np.int64)
    path: Ints = np.empty(0, np.int64)
    paths, size = [path] * len(sequences), 0
    for index, shared in depth_first(sequences):
        sequence = sequences[index]
        shared = shared if shares else 0
        end = size + len(sequence) - shared
        tokens[size:end] = sequence[shared:]
        positions[size:end] = np.arange(shared, len(sequence))
        paths[index] = path = np.concatenate([path[:shared], np.arange(size, end)])
        subtree_ends[path] = size = end
    return PrefixTree(tokens[:size], positions[:size], subtree_ends[:size], paths)
