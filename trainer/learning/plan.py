"""What a step's learning consists of. It follows from the config and the loss terms alone."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from configs.schema import (
    ActorConfig,
    ActorRolloutRefConfig,
    AlgorithmConfig,
    CorrectionConfig,
    CriticConfig,
    PassLimits,
    PolicyLossConfig,
)
from workers.tokens.columns import LOG_PROBS, OLD_VALUES, REF_LOG_PROBS, VALUES, Column
from workers.training.losses import EntropyBonus, KLLoss, PolicyLoss, ValueLoss
from workers.training.objective import LossTerm, Objective
from workers.training.policy_losses import Loss, gpg

# "own pass" runs before the advantages. With "first update", that update's training pass gives those of its own
# sequences, since the weights are still old, and only the other sequences need a pass.
OldLogProbsSource = Literal["engine", "own pass", "first update"]
# Rejection changes the divisor, and normalisation the weights, so they are settled ahead of a training pass: once for
# the "step", or in a bypass for "each update" by its current policy. Plain importance weights need "nothing" ahead.
CorrectionAhead = Literal["nothing", "step", "each update"]


@dataclass(frozen=True)
class ForwardPass:
    """A role reads the whole batch before the advantages, and one of its outputs becomes a column."""

    phase: str  # Its name in the metrics.
    role: str
    output: Column[Any]
    column: Column[Any]
    limits: PassLimits


@dataclass(frozen=True)
class UpdatePlan:
    forward_passes: Sequence[ForwardPass]
    old_log_probs_from: OldLogProbsSource
    log_prob_limits: PassLimits  # On the actor's passes without gradients.
    correction: CorrectionConfig
    corrects_ahead: CorrectionAhead
    actor_objective: Objective
    critic_objective: Objective | None
    skips_zero_advantage: bool


def actor_terms(config: ActorConfig, correction: CorrectionConfig, policy_loss: Loss) -> list[LossTerm]:
    """`policy_loss` is the function that `loss_mode` names."""
    if correction.bypass_mode and correction.loss_type == "reinforce":
        config = dataclasses.replace(config, policy_loss=PolicyLossConfig("gpg"))
        policy_loss = gpg
    terms: list[LossTerm] = [PolicyLoss(policy_loss, config, correction)]
    if config.entropy_coeff:
        terms.append(EntropyBonus(config.entropy_coeff))
    if config.use_kl_loss:
        terms.append(KLLoss(config.kl_loss_coef, config.kl_loss_type))
    return terms


def plan_update(
    algorithm: AlgorithmConfig, policy: ActorRolloutRefConfig, critic: CriticConfig | None, terms: Sequence[LossTerm]
) -> UpdatePlan:
    """`critic` is None in a run without one. `terms` are the actor's."""
    actor_objective = Objective(terms, policy.actor)
    critic_objective = None
    forward_passes = []
    if algorithm.use_kl_in_reward or REF_LOG_PROBS in actor_objective.columns:
        forward_passes.append(ForwardPass("ref", "reference", LOG_PROBS, REF_LOG_PROBS, policy.ref.pass_limits))
    if critic:
        forward_passes.append(ForwardPass("values", "critic", VALUES, OLD_VALUES, critic.pass_limits))
        critic_objective = Objective([ValueLoss(critic.cliprange_value)], critic)
    return UpdatePlan(
        forward_passes=forward_passes,
        old_log_probs_from=_old_log_probs_source(algorithm),
        log_prob_limits=policy.rollout.pass_limits,
        correction=algorithm.rollout_correction,
        corrects_ahead=_correction_ahead(algorithm.rollout_correction),
        actor_objective=actor_objective,
        critic_objective=critic_objective,
        skips_zero_advantage=policy.actor.skip_zero_advantage and actor_objective.zero_advantage_has_no_gradient,
    )


def _old_log_probs_source(algorithm: AlgorithmConfig) -> OldLogProbsSource:
    correction = algorithm.rollout_correction
    if correction.bypass_mode:
        return "engine"
    if algorithm.use_kl_in_reward or _correction_ahead(correction) == "step":
        return "own pass"
    return "first update"


def _correction_ahead(correction: CorrectionConfig) -> CorrectionAhead:
    normalises = correction.weighs and correction.rollout_is_batch_normalize
    if not correction.rollout_rs and not normalises:
        return "nothing"
    return "each update" if correction.bypass_mode else "step"
