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


def ranges(starts: Ints, ends: Ints) -> Ints:
    """The indices from each start to its end, end to end."""
    counts = ends - starts
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
