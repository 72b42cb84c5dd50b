"""Importance weights and rejection, from each action's gap: the trainer's log-prob minus the engine's."""

from collections.abc import Callable

import torch
from torch import Tensor

from configs.schema import CorrectionConfig

# Gives each action a figure of its whole sequence.
OverSequence = Callable[[Tensor], Tensor]


def importance_ratios(gaps: Tensor, sequence_sum: OverSequence, config: CorrectionConfig) -> Tensor:
    log_ratios = gaps if config.rollout_is == "token" else sequence_sum(gaps)
    return log_ratios.clamp(-20, 20).exp()


def importance_weights(gaps: Tensor, sequence_sum: OverSequence, config: CorrectionConfig) -> Tensor:
    """Before any batch normalisation."""
    ratios = importance_ratios(gaps, sequence_sum, config)
    low, high = config.weight_range
    if low is None:
        return ratios.clamp(max=high)
    return torch.where((low <= ratios) & (ratios <= high), ratios, 0)


def rule_statistic(name: str, gaps: Tensor, sequence_sum: OverSequence, sequence_max: OverSequence) -> Tensor:
    scope, _, estimator = name.rpartition("_")
    own = _divergence(estimator, gaps.clamp(-20, 20))
    match scope:
        case "token":
            return own
        case "seq_sum":
            return sequence_sum(own)
        case "seq_mean":
            return sequence_sum(own) / sequence_sum(torch.ones_like(own))
        case _:
            return sequence_max(own)


def _divergence(estimator: str, gaps: Tensor) -> Tensor:
    match estimator:
        case "k1":
            return -gaps
        case "k2":
            return gaps.square() / 2
        case _:
            return gaps.expm1() - gaps
