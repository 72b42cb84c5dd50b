"""The losses. Each is a weighted sum over actions.

The weights hold the divisor of the whole mini-batch, so the sums of any split into micro-batches and ranks add up to
the same loss and the same gradient.
"""

import dataclasses
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from configs.schema import ActorConfig, CorrectionConfig, CriticConfig, UpdateConfig
from configs.schema.models import AggregationMode, KLEstimator
from workers.arrays import Floats, Ints
from workers.model.networks import ActionOutputs
from workers.training.correction import importance_weights
from workers.training.policy_losses import Actions, apply_loss
from workers.upload import upload


def row_weights(action_counts: Ints, config: UpdateConfig, mode: AggregationMode | None = None) -> Floats:
    """The weight of each of a row's actions in its mini-batch's loss. Rows without actions count for nothing."""
    actions = max(int(action_counts.sum()), 1)
    rows = max(int(np.count_nonzero(action_counts)), 1)
    divisor = {
        "token-mean": actions,
        "token-sum": 1,
        "seq-mean-token-sum": rows,
        "seq-mean-token-mean": rows * np.maximum(action_counts, 1),
        "seq-mean-token-sum-norm": rows * config.loss_scale_factor,
    }[mode or config.loss_agg_mode]
    return np.ones(len(action_counts)) / np.asarray(divisor)


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, estimator: KLEstimator) -> Tensor:
    gap = log_probs - ref_log_probs
    match estimator.removesuffix("+"):
        case "kl" | "k1":
            estimate = gap
        case "abs":
            estimate = gap.abs()
        case "mse" | "k2":
            estimate = gap.square() / 2
        case _:
            bounded = gap.clamp(-20, 20)
            estimate = (torch.expm1(-bounded) + bounded).clamp(-10, 10)
    if estimator.endswith("+"):
        k2 = gap.square() / 2
        return k2 - k2.detach() + estimate.detach()
    return estimate


@dataclass(frozen=True)
class Objective:
    """A loss and its inputs. Every array has one entry per action."""

    weights: Floats

    def select(self, actions: Ints) -> Self:
        arrays = {name: value[actions] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, **arrays)

    def terms(self, outputs: ActionOutputs) -> "LossTerms":
        raise NotImplementedError


@dataclass(frozen=True)
class LossTerms:
    weighted: dict[str, Tensor]  # Per action, by metric name. "loss" is the one that is differentiated.
    averaged: dict[str, Tensor]  # Diagnostics, logged as plain means over the actions that ran.


def _like(outputs: ActionOutputs, array: Floats | Ints) -> Tensor:
    return upload(array, outputs.scores.device, outputs.scores.dtype)


@dataclass(frozen=True)
class PolicyObjective(Objective):
    config: ActorConfig
    advantages: Floats
    old_log_probs: Floats | None  # None in a step's first update, where they are this pass's own.
    ref_log_probs: Floats | None
    rows: Ints | None = None  # Each action's row in the batch. None: all are of one.
    policy_scale: Floats | None = None  # On the policy loss alone: importance weights, or an aggregation of its own.
    # Set where the importance weights are left to this pass, which computes the log-probs that they need.
    correction: CorrectionConfig | None = None
    rollout_log_probs: Floats | None = None

    def terms(self, outputs: ActionOutputs) -> LossTerms:
        config, log_probs = self.config, outputs.scores
        old_log_probs = log_probs.detach() if self.old_log_probs is None else _like(outputs, self.old_log_probs)
        rows = np.zeros(len(log_probs)) if self.rows is None else self.rows
        _, sequences, lengths = np.unique(rows, return_inverse=True, return_counts=True)
        actions = Actions(
            log_probs,
            old_log_probs,
            _like(outputs, self.advantages),
            upload(sequences, log_probs.device),
            _like(outputs, lengths),
        )
        loss, averaged = apply_loss(actions, config)
        if self.policy_scale is not None:
            loss = loss * _like(outputs, self.policy_scale)
        if self.correction and self.rollout_log_probs is not None:
            gaps = log_probs.detach() - _like(outputs, self.rollout_log_probs)
            loss = loss * importance_weights(gaps, actions.sequence_sum, self.correction)
        weighted = {"pg_loss": loss}
        if config.entropy_coeff:
            assert outputs.entropy is not None
            weighted["entropy_loss"] = outputs.entropy
            loss = loss - config.entropy_coeff * outputs.entropy
        if config.use_kl_loss:
            assert self.ref_log_probs is not None
            weighted["kl_loss"] = kl_estimate(log_probs, _like(outputs, self.ref_log_probs), config.kl_loss_type)
            loss = loss + config.kl_loss_coef * weighted["kl_loss"]
        return LossTerms({**weighted, "loss": loss}, averaged)


@dataclass(frozen=True)
class ValueObjective(Objective):
    config: CriticConfig
    returns: Floats
    old_values: Floats

    def terms(self, outputs: ActionOutputs) -> LossTerms:
        values = outputs.scores
        returns = _like(outputs, self.returns)
        old_values = _like(outputs, self.old_values)
        reach = self.config.cliprange_value
        unclipped = (values - returns).square()
        clipped = (values.clamp(old_values - reach, old_values + reach) - returns).square()
        loss = torch.where(clipped > unclipped, clipped, unclipped) / 2
        return LossTerms({"vf_loss": loss, "loss": loss}, {"vf_clipfrac": clipped > unclipped, "vpred_mean": values})
