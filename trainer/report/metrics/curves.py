"""A run's metrics as curves, and how they are shortened to what a page can hold."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from trainer.tracking.metrics_file import read_steps

MetricsByStep = dict[int, dict[str, Any]]
MAX_POINTS = 500  # Per curve.
_MIN_POINTS = 16
_POINTS_PER_RUN = 150_000  # For the curves that only a search draws.
_INTERVAL = re.compile(r"val-interval/(.*)/low", re.DOTALL)


@dataclass
class Curve:
    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    intervals: dict[int, tuple[float, float]] = field(default_factory=dict, compare=False)  # By step.

    def add(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)

    def add_interval(self, step: int, low: float | None, high: float | None) -> None:
        if low is not None and high is not None:  # A bound that is not finite is logged as null.
            self.intervals[step] = (low, high)

    def by_step(self) -> dict[int, float]:
        return dict(zip(self.steps, self.values, strict=True))


Curves = Mapping[str, Curve]  # By metric. None is empty.


@dataclass(frozen=True)
class RunCurves:
    name: str
    curves: Curves


def metrics_by_step(folder: Path) -> MetricsByStep:
    by_step: MetricsByStep = {}
    for line in read_steps(folder):
        by_step.setdefault(line["step"], {}).update(line["data"])
    return dict(sorted(by_step.items()))


def curves_of(by_step: MetricsByStep) -> dict[str, Curve]:
    curves: dict[str, Curve] = defaultdict(Curve)
    for step, metrics in by_step.items():
        for name, value in metrics.items():
            if isinstance(value, int | float) and math.isfinite(value):
                curves[name].add(step, value)
    for match in filter(None, map(_INTERVAL.fullmatch, curves)):
        curve = curves.get(f"val-core/{match[1]}") or curves.get(f"val-aux/{match[1]}") or Curve()
        for step, low in curves[match.string].by_step().items():
            curve.add_interval(step, low, by_step[step].get(f"val-interval/{match[1]}/high"))
    return dict(sorted(curves.items()))


def curve_data(curve: Curve, metric: str, limit: int = MAX_POINTS) -> dict[str, Any]:
    """As plots.js reads it. Past the limit, neighbouring steps are joined into one point, at the last of them."""
    size = math.ceil(len(curve.steps) / limit)
    data: dict[str, Any] = {"x": _lasts(curve.steps, size), "y": _joined(curve.values, size, metric)}
    if curve.intervals:  # It has its own steps: a run of an older release has none before it was resumed.
        lows, highs = zip(*curve.intervals.values(), strict=True)
        steps = _lasts(list(curve.intervals), size)
        data["band"] = {"x": steps, "low": _joined(lows, size, metric), "high": _joined(highs, size, metric)}
    return data


def every_curve_data(curves: Curves) -> dict[str, dict[str, Any]]:
    """The more metrics a run logs, the coarser its long curves."""
    limit = MAX_POINTS
    while limit > _MIN_POINTS and sum(min(len(curve.steps), limit) for curve in curves.values()) > _POINTS_PER_RUN:
        limit //= 2
    return {metric: curve_data(curve, metric, limit) for metric, curve in curves.items()}


def _lasts(steps: Sequence[int], size: int) -> list[float]:
    return [chunk[-1] for chunk in _chunks(steps, size)]


def _joined(values: Sequence[float], size: int, metric: str) -> list[float]:
    """A mean would hide the spikes that people look for in extremes and gradient norms."""
    joined: Iterable[float]
    if size == 1:
        joined = values
    elif metric.endswith(("/max", "_max", "/grad_norm")):
        joined = map(max, _chunks(values, size))
    elif metric.endswith(("/min", "_min")):
        joined = map(min, _chunks(values, size))
    else:
        joined = map(fmean, _chunks(values, size))
    return [float(f"{value:.5g}") for value in joined]


def _chunks(values: Sequence[float], size: int) -> list[Sequence[float]]:
    return [values[start : start + size] for start in range(0, len(values), size)]
