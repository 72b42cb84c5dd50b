"""Why sessions ended, and after how many turns."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollout.metadata import STOP_REASONS, stop_reason_of, turns_of
from trainer.step_log import Metrics

_PERCENTILES = (50, 90, 95, 99)


def ending_metrics(prefix: str, metadata: Sequence[Any]) -> Metrics:
    """One entry of `metadata` per session. The keys are always the same, unless there is no session."""
    if not metadata:
        return {}
    reasons = Counter(map(stop_reason_of, metadata))
    turns = np.array([turns_of(each) for each in metadata], np.float64)
    metrics: Metrics = {"num_turn/min": turns.min(), "num_turn/mean": turns.mean(), "num_turn/max": turns.max()}
    metrics |= {f"num_turn/p{percent}": float(np.percentile(turns, percent)) for percent in _PERCENTILES}
    for reason in STOP_REASONS:
        metrics[f"stop_reason/{reason}/count"] = reasons[reason]
        metrics[f"stop_reason/{reason}/ratio"] = reasons[reason] / len(metadata)
    return {prefix + name: value for name, value in metrics.items()}
