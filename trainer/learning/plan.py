"""What a step's learning consists of. It follows from the config, and from what the estimator and the loss read."""

import dataclasses
from collections.abc import Collection, Sequence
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
from trainer.learning.advantages import estimator_of
from trainer.learning.teaching import Teaching
from workers.tokens.columns import LOG_PROBS, OLD_ENTROPY, OLD_LOG_PROBS, OLD_VALUES, REF_LOG_PROBS, VALUES, Column
from workers.training.distillation import DistillationLoss
from workers.training.losses import CrossEntropy, EntropyBonus, KLLoss, PolicyLoss, ValueLoss
from workers.training.objective import LossTerm, Objective
from workers.training.policy_losses import LOSSES, Loss, LossByName, gpg
from workers.training.router_losses import router_terms
from workers.training.users.parameters import check_all_are_taken
from workers.training.users.policy_loss import KWARGS_KEY, UserPolicyLoss
from workers.training.users.terms import UserTerm

# Where the actor's log-probs and entropy from before the step come from. "own pass" runs before the advantages. With
# "first update", that update's training pass gives those of its own sequences, since the weights are still old, and
# only the other sequences need a pass. With "metrics only", none of the others gets one.
StartSource = Literal["own pass", "first update", "metrics only"]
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
class Goal:
    """What the actor learns from."""

    rewards: bool = True  # Through advantages and the policy loss.
    teaching: Teaching | None = None
    dialogues: bool = False


_REWARDS = Goal()


@dataclass(frozen=True)
class UpdatePlan:
    goal: Goal
    forward_passes: Sequence[ForwardPass]
    start_from: StartSource
    reads: Collection[Column[Any]]  # The columns that the estimator or the actor's loss asks for.
    log_prob_limits: PassLimits  # On the actor's passes without gradients.
    correction: CorrectionConfig
    corrects_ahead: CorrectionAhead
    actor_objective: Objective
    critic_objective: Objective | None
    skips_zero_advantage: bool
    records_routes: bool  # Whether the passes that give the start log-probs give the routes to replay too.


def actor_terms(
    config: ActorConfig, correction: CorrectionConfig, policy_loss: Loss, goal: Goal = _REWARDS
) -> list[LossTerm]:
    """`policy_loss` is the function that `loss_mode` names. The user's own code is imported and checked here."""
    terms = _reward_terms(config, correction, policy_loss) if goal.rewards else []
    parameters = [each for term in terms if isinstance(term, UserPolicyLoss) for each in term.parameters]
    if goal.teaching:
        terms.append(DistillationLoss(goal.teaching.config.distillation_loss, correction, goal.teaching.ends))
    if goal.dialogues:
        terms.append(CrossEntropy())
    for target in config.extra_terms:
        term = UserTerm.of(target, config.loss_kwargs)
        terms.append(term)
        parameters.append(term.parameters)
    if parameters:
        check_all_are_taken(config.loss_kwargs, KWARGS_KEY, parameters)
    return terms


def _reward_terms(config: ActorConfig, correction: CorrectionConfig, policy_loss: Loss) -> list[LossTerm]:
    if correction.reinforces:
        config = dataclasses.replace(config, policy_loss=PolicyLossConfig("gpg"))
        policy_loss = gpg
    is_built_in = config.policy_loss.loss_mode in LOSSES
    terms: list[LossTerm] = [
        PolicyLoss(policy_loss, config, correction) if is_built_in else UserPolicyLoss.of(config, correction)
    ]
    if config.entropy_coeff:
        terms.append(EntropyBonus(config.entropy_coeff))
    if config.use_kl_loss:
        terms.append(KLLoss(config.kl_loss_coef, config.kl_loss_type))
    return terms


def actor_objective_of(config: ActorConfig, correction: CorrectionConfig, goal: Goal = _REWARDS) -> Objective:
    terms = actor_terms(config, correction, LossByName(config.policy_loss.loss_mode), goal)
    return Objective(terms, config, router_terms(config))


def plan_update(
    algorithm: AlgorithmConfig, policy: ActorRolloutRefConfig, critic: CriticConfig | None, goal: Goal = _REWARDS
) -> UpdatePlan:
    """`critic` is None in a run without one."""
    actor_objective = actor_objective_of(policy.actor, algorithm.rollout_correction, goal)
    for_advantages: list[Column[Any]] = []
    if goal.rewards:
        for_advantages += estimator_of(algorithm).columns
        for_advantages += [OLD_LOG_PROBS, REF_LOG_PROBS] if algorithm.use_kl_in_reward else []
    reads = {*for_advantages, *actor_objective.columns}
    critic_objective = None
    forward_passes = []
    if REF_LOG_PROBS in reads:
        forward_passes.append(ForwardPass("ref", "reference", LOG_PROBS, REF_LOG_PROBS, policy.ref.pass_limits))
    if critic:
        forward_passes.append(ForwardPass("values", "critic", VALUES, OLD_VALUES, critic.pass_limits))
        critic_objective = Objective([ValueLoss(critic.cliprange_value)], critic, router_terms(critic))
    records_routes = policy.actor.router_replay.mode == "R2"
    ahead = {*for_advantages, *actor_objective.ahead}
    return UpdatePlan(
        goal=goal,
        forward_passes=forward_passes,
        start_from=_start_source(algorithm.rollout_correction, reads, ahead, records_routes),
        reads=reads,
        log_prob_limits=policy.rollout.pass_limits,
        correction=algorithm.rollout_correction,
        corrects_ahead=_correction_ahead(algorithm.rollout_correction),
        actor_objective=actor_objective,
        critic_objective=critic_objective,
        skips_zero_advantage=policy.actor.skip_zero_advantage and actor_objective.zero_advantage_has_no_gradient,
        records_routes=records_routes,
    )


def _start_source(
    correction: CorrectionConfig, reads: set[Column[Any]], ahead: set[Column[Any]], records_routes: bool
) -> StartSource:
    """`ahead` are those of the columns that are read before any training pass."""
    if OLD_ENTROPY in ahead:
        return "own pass"
    needs_log_probs = not correction.bypass_mode  # In a bypass, the old log-probs are the engine's.
    if needs_log_probs and (OLD_LOG_PROBS in ahead or _correction_ahead(correction) == "step"):
        return "own pass"
    if (needs_log_probs and OLD_LOG_PROBS in reads) or OLD_ENTROPY in reads or records_routes:
        return "first update"
    return "metrics only"


def _correction_ahead(correction: CorrectionConfig) -> CorrectionAhead:
    normalises = correction.weighs and correction.rollout_is_batch_normalize
    if not correction.rollout_rs and not normalises:
        return "nothing"
    return "each update" if correction.bypass_mode else "step"
