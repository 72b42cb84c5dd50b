"""How the time of a step's generation was spent."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from trainer.step_log import Metrics

_TAIL = 0.1  # Of the sessions.


class Activity:
    def __init__(self, replicas: int, waiting: Callable[[], int]) -> None:
        """`waiting` counts the sessions that have not started."""
        self._replicas = replicas
        self._waiting = waiting
        self._running: Counter[int] = Counter()  # By replica.
        self._since: float | None = None
        self.reset()

    def reset(self) -> None:
        self._seconds: dict[int, float] = defaultdict(float)  # By the number of unfinished sessions.
        self._busy_seconds = 0.0  # Of all replicas.

    @property
    def seconds(self) -> float:
        return sum(self._seconds.values())

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        self._since = time.perf_counter()
        try:
            yield
        finally:
            self._tick()
            self._since = None

    @contextlib.contextmanager
    def session_on(self, replica: int) -> Iterator[None]:
        self._tick()
        self._running[replica] += 1
        try:
            yield
        finally:
            self._tick()
            self._running -= Counter([replica])

    def metrics(self) -> Metrics:
        if not self.seconds:
            return {}
        few = _TAIL * max(self._seconds)
        in_tail = sum(seconds for unfinished, seconds in self._seconds.items() if 0 < unfinished < few)
        return {
            "perf/replica_idle_ratio": max(0.0, 1 - self._busy_seconds / self._replicas / self.seconds),
            "perf/long_tail_ratio": in_tail / self.seconds,
        }

    def _tick(self) -> None:
        if self._since is not None:
            now = time.perf_counter()
            self._seconds[self._running.total() + self._waiting()] += now - self._since
            self._busy_seconds += len(self._running) * (now - self._since)
            self._since = now
