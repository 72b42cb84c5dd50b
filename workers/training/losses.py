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

from configs.schema import ActorConfig, CriticConfig, UpdateConfig
from configs.schema.models import KLEstimator
from workers.batch import Floats, Ints
from workers.model.networks import ActionOutputs


def row_weights(action_counts: Ints, config: UpdateConfig) -> Floats:
    """The weight of each of a row's actions in its mini-batch's loss. Rows without actions count for nothing."""
    actions, rows = max(int(action_counts.sum()), 1), max(int(np.count_nonzero(action_counts)), 1)
    divisor = {
        "token-mean": actions,
        "token-sum": 1,
        "seq-mean-token-sum": rows,
        "seq-mean-token-mean": rows * np.maximum(action_counts, 1),
        "seq-mean-token-sum-norm": rows * config.loss_scale_factor,
    }[config.loss_agg_mode]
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


def _like(outputs: ActionOutputs, array: Floats) -> Tensor:
    return outputs.scores.new_tensor(array)


@dataclass(frozen=True)
class PolicyObjective(Objective):
    config: ActorConfig
    advantages: Floats
    old_log_probs: Floats | None  # None in a step's first update, where they are this pass's own.
    ref_log_probs: Floats | None

    def terms(self, outputs: ActionOutputs) -> LossTerms:
        config, log_probs, advantages = self.config, outputs.scores, _like(outputs, self.advantages)
        old_log_probs = log_probs.detach() if self.old_log_probs is None else _like(outputs, self.old_log_probs)
        log_ratio = (log_probs - old_log_probs).clamp(-20, 20)
        ratio = log_ratio.exp()
        unclipped = -advantages * ratio
        clipped = -advantages * ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
        policy_loss = torch.where(clipped > unclipped, clipped, unclipped)
        bound = -advantages * config.clip_ratio_c
        dual_clipped = (advantages < 0) & (policy_loss > bound)
        loss = torch.where(dual_clipped, bound, policy_loss)
        weighted = {"pg_loss": loss}
        if config.entropy_coeff:
            assert outputs.entropy is not None
            weighted["entropy_loss"] = outputs.entropy
            loss = loss - config.entropy_coeff * outputs.entropy
        if config.use_kl_loss:
            assert self.ref_log_probs is not None
            weighted["kl_loss"] = kl_estimate(log_probs, _like(outputs, self.ref_log_probs), config.kl_loss_type)
            loss = loss + config.kl_loss_coef * weighted["kl_loss"]
        averaged = {"ppo_kl": -log_ratio, "pg_clipfrac": clipped > unclipped, "pg_clipfrac_lower": dual_clipped}
        return LossTerms({**weighted, "loss": loss}, averaged)


@dataclass(frozen=True)
class ValueObjective(Objective):
    config: CriticConfig
    returns: Floats
    old_values: Floats

    def terms(self, outputs: ActionOutputs) -> LossTerms:
        values, returns, old_values = outputs.scores, _like(outputs, self.returns), _like(outputs, self.old_values)
        reach = self.config.cliprange_value
        unclipped = (values - returns).square()
        clipped = (values.clamp(old_values - reach, old_values + reach) - returns).square()
        loss = torch.where(clipped > unclipped, clipped, unclipped) / 2
        return LossTerms({"vf_loss": loss, "loss": loss}, {"vf_clipfrac": clipped > unclipped, "vpred_mean": values})
