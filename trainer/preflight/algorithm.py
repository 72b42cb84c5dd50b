"""Holds the user's own estimator and losses against the settings, and starts the roles that they read."""

import contextlib
import logging

from configs.errors import Findings, LockstepError
from configs.roles import with_reference
from configs.schema import Config
from trainer.learning.advantages import estimator_of
from trainer.learning.plan import Goal, actor_objective_of
from workers.tokens.columns import REF_LOG_PROBS
from workers.training.objective import Objective
from workers.training.users.parameters import Parameters
from workers.training.users.policy_loss import UserPolicyLoss

logger = logging.getLogger("lockstep")


def check_algorithm(config: Config, findings: Findings) -> None:
    estimator = findings.attempt(estimator_of, config.algorithm) if config.uses_rewards else None
    if estimator:
        _warn_of_defaults(estimator.parameters)
    objective = findings.attempt(_objective_of, config)
    for term in objective.terms if objective else ():
        if isinstance(term, UserPolicyLoss):
            for parameters in term.parameters:
                _warn_of_defaults(parameters)


def with_roles_asked_for(config: Config) -> Config:
    """Code that cannot be read asks for nothing. `check_algorithm` names it later, beside the run's other problems."""
    if config.trainer.val_only:
        return config
    with contextlib.suppress(LockstepError):
        for_advantages = estimator_of(config.algorithm).columns if config.uses_rewards else ()
        if REF_LOG_PROBS in [*for_advantages, *_objective_of(config).columns]:
            return with_reference(config)
    return config


def _warn_of_defaults(parameters: Parameters) -> None:
    for name in parameters.kept:
        logger.warning(
            f"In {parameters.title}, the parameter {name} has a default, and keeps it. "
            f"To get the run's {name}, remove the default or make it None."
        )


def _objective_of(config: Config) -> Objective:
    return actor_objective_of(
        config.actor_rollout_ref.actor, config.algorithm.rollout_correction, Goal(config.uses_rewards)
    )
