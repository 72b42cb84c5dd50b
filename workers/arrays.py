"""Flat arrays that hold many segments end to end. Segment i is `values[offsets[i]:offsets[i + 1]]`."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer]
Floats = NDArray[np.floating]
Bools = NDArray[np.bool_]


def offsets_of(counts: Sequence[int] | Ints) -> Ints:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def segment_sums(values: Floats, offsets: Ints) -> Floats:
    """In fp64. An empty segment's is 0."""
    sums = np.zeros(len(offsets) - 1)
    filled = np.diff(offsets) > 0
    if filled.any():
        sums[filled] = np.add.reduceat(values[: offsets[-1]], offsets[:-1][filled], dtype=np.float64)
    return sums


def segment_places(offsets: Ints, segments: Ints) -> Ints:
    """Where the entries of these segments are, end to end."""
    counts = offsets[segments + 1] - offsets[segments]
    starts = offsets_of(counts)
    return np.arange(starts[-1]) + np.repeat(offsets[segments] - starts[:-1], counts)
