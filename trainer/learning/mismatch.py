"""Rollout correction over many rows at once: which actions are kept, their weights, and the metrics of both."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from configs.schema import CorrectionConfig
from trainer.step_log import Metrics
from workers.arrays import Floats, Ints, offsets_of
from workers.training.correction import importance_ratios, importance_weights, rule_statistic


@dataclass(frozen=True)
class Correction:
    """Per action."""

    keep: NDArray[np.bool_]
    weights: Floats
    metrics: Metrics


def correct(gaps: Floats, action_counts: Ints, config: CorrectionConfig) -> Correction:
    """`gaps` are the trainer's log-probs minus the engine's, for rows of these lengths."""
    keep = np.ones(len(gaps), np.bool_)
    weights = np.ones(len(gaps))
    metrics = Metrics()
    if not len(gaps):
        return Correction(keep, weights, metrics)
    lengths = action_counts[action_counts > 0]
    starts = offsets_of(lengths)[:-1]
    gap = torch.tensor(gaps, dtype=torch.float64)

    def sequence_sum(values: Tensor) -> Tensor:
        return torch.from_numpy(np.repeat(np.add.reduceat(values.numpy(), starts), lengths))

    def sequence_max(values: Tensor) -> Tensor:
        return torch.from_numpy(np.repeat(np.maximum.reduceat(values.numpy(), starts), lengths))

    for name, lowest, highest in config.rules:
        statistic = rule_statistic(name, gap, sequence_sum, sequence_max).numpy()
        passes = (lowest <= statistic) & (statistic <= highest)
        keep &= passes
        metrics |= _rejected(f"rollout_rs_{name}", passes, starts)
        metrics |= _spread(f"rollout_rs_{name}", statistic if name.startswith("token") else statistic[starts])
    if config.rules:
        metrics |= _rejected("rollout_rs", keep, starts)
    if config.rollout_is:
        units = slice(None) if config.rollout_is == "token" else starts
        weights = importance_weights(gap, sequence_sum, config).numpy()
        low, high = config.weight_range
        ratios = importance_ratios(gap, sequence_sum, config).numpy()[units]
        own = weights[units]
        metrics |= _spread("rollout_is", own) | {
            "rollout_is_eff_sample_size": own.mean() ** 2 / max(np.square(own).mean(), 1e-300),
            "rollout_is_ratio_fraction_high": (ratios > high).mean(),
            "rollout_is_ratio_fraction_low": (ratios < (1 / high if low is None else low)).mean(),
        }
        if config.rollout_is_batch_normalize:
            metrics["rollout_is_batch_norm_factor"] = own.mean()
            weights = weights / (own.mean() or 1)
    return Correction(keep, weights, {f"rollout_corr/{name}": value for name, value in metrics.items()})


def _rejected(prefix: str, keep: NDArray[np.bool_], starts: Ints) -> Metrics:
    touched = np.logical_or.reduceat(~keep, starts)
    return {f"{prefix}_masked_fraction": (~keep).mean(), f"{prefix}_seq_masked_fraction": touched.mean()}


def _spread(prefix: str, values: Floats) -> Metrics:
    return {f"{prefix}_{name}": getattr(values, name)() for name in ("mean", "max", "min", "std")}
