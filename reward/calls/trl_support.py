"""What TRL's trainer gives a reward function beside its lists, and how it reads the result."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from reward.score import NotApplicable, Outcome, ScoreFailure, read_extras, read_result


@dataclass(frozen=True)
class TrainerState:
    """The fields of `transformers.TrainerState` that have a meaning here. That class would import torch."""

    global_step: int  # Those that are done.
    max_steps: int
    epoch: float
    num_train_epochs: int
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


class CallLog:
    """What one call logs. It becomes extras of that call's samples."""

    def __init__(self) -> None:
        self._columns: dict[str, list[Any]] = defaultdict(list)
        self._metrics: dict[str, list[float]] = defaultdict(list)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._columns[column].extend(values)

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))

    def outcomes(self, results: list[Any]) -> list[Outcome]:
        for column, values in self._columns.items():
            if len(values) != len(results):
                reason = f"gave log_extra {len(values)} values of {column!r:.80} for {len(results)} completions."
                return [ScoreFailure(reason)] * len(results)
        return [self._outcome(result, place) for place, result in enumerate(results)]

    def _outcome(self, result: Any, place: int) -> Outcome:
        outcome = NotApplicable() if _is_none_or_nan(result) else read_result(result)
        logged = {column: values[place] for column, values in self._columns.items()}
        # A call's mean must not pass for a sample's own `acc`.
        logged |= {f"metric/{name}": _mean(values) for name, values in self._metrics.items()}
        extras = read_extras(logged)
        if isinstance(extras, ScoreFailure):
            return extras
        return replace(outcome, extras=extras | outcome.extras)


def _mean(values: list[float]) -> float | None:
    return fmean(values) if all(map(math.isfinite, values)) else None


def _is_none_or_nan(result: Any) -> bool:
    if getattr(result, "ndim", None) == 0:
        result = result.item()
    return result is None or (isinstance(result, float) and math.isnan(result))
