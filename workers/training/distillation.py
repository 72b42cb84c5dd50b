"""The loss that draws the actor towards a teacher, on the actor's own samples."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from configs.schema import ActorConfig, CorrectionConfig, DistillationLossConfig
from configs.schema.models import KLEstimator
from workers.tokens.arrays import Bools, Floats, Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import (
    CANDIDATE_LOG_PROBS,
    CANDIDATES,
    LOG_PROBS,
    OLD_LOG_PROBS,
    TEACHER_LOG_PROBS,
    TEACHER_TOP_IDS,
    TEACHER_TOP_LOG_PROBS,
    TOP_IDS,
    Column,
    Columns,
)
from workers.training.losses import actions_of, correction_columns, kl_estimate, weighed
from workers.training.objective import LossTerm, Needs, TermInputs, TermLoss
from workers.training.policy_losses import LOSSES

_ENDS: Column[Bools] = Column("ends")  # Whether an action is one of the merged end tokens.


@dataclass(frozen=True)
class MergedEnds:
    """End tokens that count as one: any of them has the probability of all together.

    A student that ends in another token than its teacher would otherwise be punished for ending at all.
    """

    ids: tuple[int, ...] = ()

    def asked_of(self, batch: TokenBatch) -> dict[Column[Any], Ints]:
        """The column that makes a network give each one's log-prob."""
        return {CANDIDATES: np.tile(np.array(self.ids, np.int32), (batch.num_actions, 1))} if self.ids else {}

    def among(self, batch: TokenBatch) -> Bools:
        return np.isin(batch.tokens[batch.is_action], self.ids)

    def log_probs(self, batch: TokenBatch, outputs: Columns) -> Floats:
        if not self.ids:
            return outputs[LOG_PROBS]
        return np.where(self.among(batch), np.logaddexp.reduce(outputs[CANDIDATE_LOG_PROBS], 1), outputs[LOG_PROBS])


@dataclass(frozen=True)
class DistillationLoss(LossTerm):
    config: DistillationLossConfig
    correction: CorrectionConfig
    ends: MergedEnds

    @property
    def needs(self) -> Needs:
        outputs: tuple[Column[Any], ...] = (LOG_PROBS,)
        columns: tuple[Column[Any], ...] = (TEACHER_LOG_PROBS, *correction_columns(self.correction))
        if self.config.use_policy_gradient:
            columns += (OLD_LOG_PROBS,)
        if self.config.top_k:
            outputs += (CANDIDATE_LOG_PROBS, TOP_IDS)
            return Needs(outputs, (*columns, TEACHER_TOP_LOG_PROBS), ahead=(TEACHER_TOP_IDS,))
        return Needs((*outputs, CANDIDATE_LOG_PROBS) if self.ends.ids else outputs, columns)

    def prepare(self, mini_batch: TokenBatch) -> Mapping[Column[Any], Any]:
        if self.config.top_k:
            return {CANDIDATES: mini_batch.columns[TEACHER_TOP_IDS]}
        return {**self.ends.asked_of(mini_batch), _ENDS: self.ends.among(mini_batch)} if self.ends.ids else {}

    def loss(self, inputs: TermInputs) -> TermLoss:
        config = self.config
        log_probs = inputs[LOG_PROBS]
        if self.ends.ids:
            log_probs = torch.where(inputs[_ENDS] > 0, inputs[CANDIDATE_LOG_PROBS].logsumexp(1), log_probs)
        if config.top_k:
            losses, diagnostics = self._forward_kl(inputs)
        else:
            losses = kl_estimate(log_probs, inputs[TEACHER_LOG_PROBS], cast(KLEstimator, config.loss_mode))
            diagnostics = {}
        diagnostics |= {"abs_loss": losses.abs(), "reverse_kl": log_probs - inputs[TEACHER_LOG_PROBS]}
        ranges = {"distillation/loss": losses}
        if config.loss_max_clamp:
            losses = losses.clamp(-config.loss_max_clamp, config.loss_max_clamp)
        if config.use_policy_gradient:
            losses, of_policy_loss = self._policy_loss(inputs, -losses.detach())
            diagnostics |= of_policy_loss
        return TermLoss(
            "distillation/loss",
            weighed(losses, inputs, self.correction),
            coefficient=config.distillation_loss_coef if config.use_task_rewards else 1.0,
            diagnostics={f"distillation/{name}": each for name, each in diagnostics.items()},
            ranges=ranges,
        )

    def _forward_kl(self, inputs: TermInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """Neither side is renormalised, so the sum can be negative. A teacher's -inf marks a place without a token."""
        student = inputs[CANDIDATE_LOG_PROBS]
        teacher = inputs[TEACHER_TOP_LOG_PROBS]
        is_token = teacher.isfinite()
        is_shared = (inputs[CANDIDATES][:, :, None] == inputs[TOP_IDS][:, None]).any(2) & is_token
        diagnostics = {
            "student_mass": (student.exp() * is_token).sum(1),
            "teacher_mass": teacher.exp().sum(1),
            "overlap_ratio": is_shared.float().mean(1),
        }
        student, teacher = student.where(is_token, 0), teacher.where(is_token, 0)
        if floor := self.config.log_prob_min_clamp:
            student, teacher = student.clamp(min=floor), teacher.clamp(min=floor)
        return (teacher.exp() * (teacher - student)).sum(1).clamp(min=0), diagnostics

    def _policy_loss(self, inputs: TermInputs, advantages: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        config = self.config
        actions = actions_of(inputs, advantages)
        function = LOSSES["gpg" if self.correction.reinforces else config.policy_loss_mode]
        ranges = ActorConfig(clip_ratio_low=config.clip_ratio_low, clip_ratio_high=config.clip_ratio_high)
        result = function(actions, ranges)
        losses, diagnostics = result if isinstance(result, tuple) else (result, {})
        return losses, {"ppo_kl": -actions.log_ratio, **diagnostics}
