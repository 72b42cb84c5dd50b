"""The terms of the actor's and the critic's losses."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from configs.schema import ActorConfig, CorrectionConfig
from configs.schema.models import KLEstimator
from workers.tokens.arrays import Floats
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import (
    ADVANTAGES,
    ENTROPY,
    IMPORTANCE_WEIGHTS,
    LOG_PROBS,
    OLD_LOG_PROBS,
    OLD_VALUES,
    REF_LOG_PROBS,
    RETURNS,
    ROLLOUT_LOG_PROBS,
    VALUES,
    Column,
)
from workers.tokens.upload import upload
from workers.training.correction import importance_weights
from workers.training.objective import LossTerm, Needs, TermInputs, TermLoss, action_weights
from workers.training.policy_losses import PER_SEQUENCE, Actions, Diagnosed, Loss

# Turns the config's aggregation into a mean per sequence. It includes any importance weights that are known ahead.
_PER_SEQUENCE_SCALE: Column[Floats] = Column("per_sequence_scale")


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
class PolicyLoss(LossTerm):
    """`function` is the built-in one that `loss_mode` names. Importance weights apply to this term alone."""

    function: Loss
    config: ActorConfig
    correction: CorrectionConfig

    @property
    def needs(self) -> Needs:
        columns = (ADVANTAGES, OLD_LOG_PROBS, *correction_columns(self.correction))
        return Needs((LOG_PROBS,), columns, zero_advantage_has_no_gradient=True)

    def prepare(self, mini_batch: TokenBatch) -> Mapping[Column[Any], Any]:
        if not self._is_per_sequence:
            return {}
        scale = action_weights(mini_batch, self.config, "seq-mean-token-mean")
        if self._has_weights(mini_batch):
            scale = mini_batch.columns[IMPORTANCE_WEIGHTS] * scale
        return {_PER_SEQUENCE_SCALE: scale / action_weights(mini_batch, self.config)}

    def loss(self, inputs: TermInputs) -> TermLoss:
        actions = actions_of(inputs, inputs[ADVANTAGES])
        result = self._apply(actions, inputs)
        losses, own = result if isinstance(result, tuple) else (result, {})
        none = torch.zeros_like(actions.log_probs)
        diagnostics = {"ppo_kl": -actions.log_ratio, "pg_clipfrac": none, "pg_clipfrac_lower": none, **own}
        if self._is_per_sequence:
            losses = losses * inputs[_PER_SEQUENCE_SCALE]
        if not (self._is_per_sequence and self._has_weights(inputs.batch)):
            losses = weighed(losses, inputs, self.correction)
        return TermLoss("pg_loss", losses, diagnostics=diagnostics)

    def _apply(self, actions: Actions, inputs: TermInputs) -> Tensor | Diagnosed:
        return self.function(actions, self.config)

    @property
    def _is_per_sequence(self) -> bool:
        return self.config.policy_loss.loss_mode in PER_SEQUENCE

    def _has_weights(self, batch: TokenBatch) -> bool:
        return self.correction.weighs and IMPORTANCE_WEIGHTS in batch.columns


def correction_columns(correction: CorrectionConfig) -> tuple[Column[Any], ...]:
    """Those that `weighed` reads."""
    return (IMPORTANCE_WEIGHTS, ROLLOUT_LOG_PROBS, OLD_LOG_PROBS) if correction.weighs else ()


def weighed(losses: Tensor, inputs: TermInputs, correction: CorrectionConfig) -> Tensor:
    """By the importance weights that were found ahead, or else by those of this pass."""
    if not correction.weighs:
        return losses
    if IMPORTANCE_WEIGHTS in inputs.batch.columns:
        return losses * inputs[IMPORTANCE_WEIGHTS]
    gaps = inputs[LOG_PROBS].detach() - inputs[ROLLOUT_LOG_PROBS]
    return losses * importance_weights(gaps, actions_of(inputs, gaps).sequence_sum, correction)


def actions_of(inputs: TermInputs, advantages: Tensor) -> Actions:
    log_probs = inputs[LOG_PROBS]
    counts = inputs.batch.action_counts
    lengths = counts[counts > 0]
    return Actions(
        log_probs=log_probs,
        old_log_probs=inputs[OLD_LOG_PROBS],
        advantages=advantages,
        sequences=upload(np.repeat(np.arange(len(lengths)), lengths), log_probs.device),
        lengths=upload(lengths, log_probs.device, log_probs.dtype),
    )


class CrossEntropy(LossTerm):
    @property
    def needs(self) -> Needs:
        return Needs((LOG_PROBS,))

    def loss(self, inputs: TermInputs) -> TermLoss:
        return TermLoss("cross_entropy", -inputs[LOG_PROBS])


@dataclass(frozen=True)
class EntropyBonus(LossTerm):
    coefficient: float

    @property
    def needs(self) -> Needs:
        return Needs((ENTROPY,))

    def loss(self, inputs: TermInputs) -> TermLoss:
        return TermLoss("entropy_loss", inputs[ENTROPY], coefficient=-self.coefficient)


@dataclass(frozen=True)
class KLLoss(LossTerm):
    coefficient: float
    estimator: KLEstimator

    @property
    def needs(self) -> Needs:
        return Needs((LOG_PROBS,), (REF_LOG_PROBS,))

    def loss(self, inputs: TermInputs) -> TermLoss:
        kl = kl_estimate(inputs[LOG_PROBS], inputs[REF_LOG_PROBS], self.estimator)
        return TermLoss("kl_loss", kl, coefficient=self.coefficient)


@dataclass(frozen=True)
class ValueLoss(LossTerm):
    clip_range: float

    @property
    def needs(self) -> Needs:
        return Needs((VALUES,), (RETURNS, OLD_VALUES))

    def loss(self, inputs: TermInputs) -> TermLoss:
        values = inputs[VALUES]
        returns = inputs[RETURNS]
        old_values = inputs[OLD_VALUES]
        unclipped = (values - returns).square()
        clipped = (values.clamp(old_values - self.clip_range, old_values + self.clip_range) - returns).square()
        is_clipped = clipped > unclipped
        losses = torch.where(is_clipped, clipped, unclipped) / 2
        return TermLoss("vf_loss", losses, diagnostics={"vf_clipfrac": is_clipped, "vpred_mean": values})
