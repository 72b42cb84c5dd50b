"""How long an engine's replicas have had sessions to serve."""

import contextlib
import time
from collections.abc import Iterator


class Occupancy:
    def __init__(self, replicas: int) -> None:
        self._holders = [0] * replicas
        self._since = [0.0] * replicas
        self._busy = 0.0

    @property
    def seconds(self) -> float:
        """So far, for the average replica."""
        return self._busy / len(self._holders)

    @contextlib.contextmanager
    def holding(self, replica: int) -> Iterator[None]:
        if not self._holders[replica]:
            self._since[replica] = time.perf_counter()
        self._holders[replica] += 1
        try:
            yield
        finally:
            self._holders[replica] -= 1
            if not self._holders[replica]:
                self._busy += time.perf_counter() - self._since[replica]
