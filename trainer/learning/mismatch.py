"""Rollout correction over many sequences at once: which actions stay, their weights, and the metrics of both."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from configs.schema import CorrectionConfig
from trainer.step_log import Metrics
from workers.tokens.arrays import Bools, Floats, Ints, offsets_of
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import IMPORTANCE_WEIGHTS
from workers.training.correction import importance_ratios, importance_weights, rule_statistic


@dataclass(frozen=True)
class Correction:
    """Per action."""

    keep: Bools
    weights: Floats
    metrics: Metrics

    def applied_to(self, batch: TokenBatch) -> TokenBatch:
        return batch.with_columns({IMPORTANCE_WEIGHTS: self.weights}).keeping(self.keep)


def correct(gaps: Floats, action_counts: Ints, config: CorrectionConfig) -> Correction:
    """`gaps` are the trainer's log-probs minus the engine's, for sequences of these lengths."""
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
        ratios = importance_ratios(gap, sequence_sum, config).numpy()
        metrics |= _weight_metrics(weights[units], ratios[units], config)
        if config.rollout_is_batch_normalize:
            mean_weight = weights[units].mean()
            metrics["rollout_is_batch_norm_factor"] = mean_weight
            weights = weights / (mean_weight or 1)
    return Correction(keep, weights, {f"rollout_corr/{name}": value for name, value in metrics.items()})


def _weight_metrics(weights: Floats, ratios: Floats, config: CorrectionConfig) -> Metrics:
    """Both arrays have an entry for each unit that is weighed: a token or a sequence."""
    low, high = config.weight_range
    lowest = 1 / high if low is None else low
    return _spread("rollout_is", weights) | {
        "rollout_is_eff_sample_size": weights.mean() ** 2 / max(np.square(weights).mean(), 1e-300),
        "rollout_is_ratio_fraction_high": (ratios > high).mean(),
        "rollout_is_ratio_fraction_low": (ratios < lowest).mean(),
    }


def _rejected(prefix: str, keep: Bools, starts: Ints) -> Metrics:
    touched = np.logical_or.reduceat(~keep, starts)
    return {f"{prefix}_masked_fraction": (~keep).mean(), f"{prefix}_seq_masked_fraction": touched.mean()}


def _spread(prefix: str, values: Floats) -> Metrics:
    return {f"{prefix}_{name}": getattr(values, name)() for name in ("mean", "max", "min", "std")}
