"""Importance weights and rejection, from each action's gap: the trainer's log-prob minus the engine's."""

from collections.abc import Callable

import torch
from torch import Tensor

from configs.schema import CorrectionConfig

# Gives each action a figure of its whole sequence.
OverSequence = Callable[[Tensor], Tensor]


def importance_ratios(gaps: Tensor, sequence_sum: OverSequence, config: CorrectionConfig) -> Tensor:
    return (gaps if config.rollout_is == "token" else sequence_sum(gaps)).clamp(-20, 20).exp()


def importance_weights(gaps: Tensor, sequence_sum: OverSequence, config: CorrectionConfig) -> Tensor:
    """Before any batch normalisation."""
    ratios = importance_ratios(gaps, sequence_sum, config)
    low, high = config.weight_range
    return ratios.clamp(max=high) if low is None else torch.where((low <= ratios) & (ratios <= high), ratios, 0)


def rule_statistic(name: str, gaps: Tensor, sequence_sum: OverSequence, sequence_max: OverSequence) -> Tensor:
    scope, _, estimator = name.rpartition("_")
    gaps = gaps.clamp(-20, 20)
    own = -gaps if estimator == "k1" else gaps.square() / 2 if estimator == "k2" else gaps.expm1() - gaps
    if scope == "seq_mean":
        return sequence_sum(own) / sequence_sum(torch.ones_like(own))
    return own if scope == "token" else sequence_sum(own) if scope == "seq_sum" else sequence_max(own)
