"""Plain sums of losses, for tests that update a shard or a role without a learner."""

import dataclasses

from configs.schema import CorrectionConfig
from trainer.learning.plan import actor_terms
from workers.tokens.columns import ADVANTAGES, OLD_VALUES, RETURNS
from workers.training.losses import ValueLoss
from workers.training.objective import Objective
from workers.training.policy_losses import loss_called


def policy_sum(batch, config, advantages):
    """The batch as the ranks get it, and the objective. `config` is the actor's."""
    config = dataclasses.replace(config, loss_agg_mode="token-sum")
    terms = actor_terms(config, CorrectionConfig(), loss_called(config.policy_loss.loss_mode))
    objective = Objective(terms, config)
    return objective.prepare(batch.with_columns({ADVANTAGES: advantages})), objective


def value_sum(batch, config, returns, old_values):
    """The same for the critic."""
    objective = Objective([ValueLoss(config.cliprange_value)], dataclasses.replace(config, loss_agg_mode="token-sum"))
    return objective.prepare(batch.with_columns({RETURNS: returns, OLD_VALUES: old_values})), objective


def update_in_one_pass(shard, prepared, rate):
    batch, objective = prepared
    return shard.update([batch], objective, rate)
