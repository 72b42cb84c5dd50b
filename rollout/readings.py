"""What an engine recorded for the tokens that it read, such as their routes.

Such an entry holds only while its token and all those before it stay as they were, and an agent may edit any of them.
"""

import dataclasses
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workers.tokens.arrays import Ints
from workers.tokens.columns import Column, Entries


@dataclass(frozen=True)
class Reading:
    """One generation's entries of a column of input tokens."""

    column: Column[Any]
    start: int
    checksum: int  # Of the tokens before the start.
    tokens: Ints
    entries: Entries

    @classmethod
    def of(cls, column: Column[Any], entries: Entries, read: Sequence[int]) -> "Reading":
        """The entries end with the last of the tokens that were read."""
        ids = np.array(read, np.int32)
        start = max(len(ids) - len(entries), 0)
        tokens = ids[start:].copy()
        return cls(column, start, zlib.crc32(ids[:start].tobytes()), tokens, entries[len(entries) - len(tokens) :])

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


def holding_for(readings: Sequence[Reading], ids: Sequence[int]) -> list[Reading]:
    """The part of each that holds for these tokens."""
    array = np.array(ids, np.int32)
    holding = []
    for reading in readings:
        own = array[reading.start : reading.end]
        differences = np.flatnonzero(own != reading.tokens[: len(own)])
        count = int(differences[0]) if len(differences) else len(own)
        if count and zlib.crc32(array[: reading.start].tobytes()) == reading.checksum:
            holding.append(dataclasses.replace(reading, tokens=reading.tokens[:count], entries=reading.entries[:count]))
    return holding


def tokens_covered(readings: Sequence[Reading], column: Column[Any], ids: Sequence[int]) -> int:
    """How many of these tokens, from the first on, have an entry already."""
    covered = 0
    for reading in sorted(holding_for(readings, ids), key=lambda reading: reading.start):
        if reading.column == column and reading.start <= covered:
            covered = max(covered, reading.end)
    return covered
