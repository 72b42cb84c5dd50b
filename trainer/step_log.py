"""The metrics of one step, as they are gathered."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from workers.cluster.waiting import reporting
from workers.tokens.arrays import Floats

Metrics = dict[str, float]
VALIDATION = ("val-", "val/")  # How the names of its metrics begin.


def spread(name: str, values: ArrayLike) -> Metrics:
    """A statistic of nothing is left out."""
    array = np.asarray(values, np.float64)
    if not array.size:
        return {}
    return {f"{name}/mean": array.mean(), f"{name}/max": array.max(), f"{name}/min": array.min()}


@dataclass
class StepLog:
    step: int
    metrics: Metrics = field(default_factory=dict)
    work: dict[str, tuple[float, float]] = field(default_factory=dict)  # By phase: its FLOPs, and its pool's FLOP/s.
    # For the dump, by output key: one for each sampled token, which is NaN if that token was rejected.
    advantages: dict[str, Floats] = field(default_factory=dict)

    def add(self, metrics: Mapping[str, float], prefix: str = "") -> None:
        for name, value in metrics.items():
            self.metrics[prefix + name] = value if type(value) is int else float(value)

    def merge(self, part: "StepLog") -> None:
        """Takes in the figures that one part of the step has returned."""
        self.metrics |= part.metrics
        self.work |= part.work
        self.advantages |= part.advantages

    def add_seconds(self, phase: str, seconds: float) -> None:
        name = f"timing_s/{phase}"
        self.metrics[name] = self.metrics.get(name, 0.0) + seconds

    @contextlib.contextmanager
    def timed(self, phase: str, reports: bool = True) -> Iterator[None]:
        """Adds to `timing_s/<phase>`. If it takes long, the log says so, unless its parts do that themselves."""
        started = time.perf_counter()
        with reporting(f"{phase} of step {self.step}") if reports else contextlib.nullcontext():
            yield
        self.add_seconds(phase, time.perf_counter() - started)
