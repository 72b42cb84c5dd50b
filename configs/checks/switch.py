"""A feature that may be off, and the keys that only it reads."""

from collections.abc import Sequence
from typing import NamedTuple


class Switch(NamedTuple):
    is_off: bool
    reason: str  # It continues "No effect, because".
    prefixes: Sequence[str]  # How its keys begin.

    def idles(self, path: str) -> bool:
        return self.is_off and path.startswith(tuple(self.prefixes))
