"""The metrics of one step, as they are gathered."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

Metrics = dict[str, float]


@dataclass
class StepLog:
    step: int
    metrics: Metrics = field(default_factory=dict)

    def add(self, metrics: Mapping[str, float], prefix: str = "") -> None:
        for name, value in metrics.items():
            self.metrics[prefix + name] = value if type(value) is int else float(value)

    @contextlib.contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Adds to `timing_s/<phase>`."""
        name, started = f"timing_s/{phase}", time.perf_counter()
        yield
        self.metrics[name] = self.metrics.get(name, 0.0) + time.perf_counter() - started
