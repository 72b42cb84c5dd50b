"""The policy's engine and the roles, without the rest of a run."""

from configs.roles import roles_of
from rollout.engines.backend import ServedModel
from rollout.engines.factory import start_policy_engine
from rollout.engines.log_prob_check import Probe
from workers.model.files import pad_id_of
from workers.roles.roster import Roles


def start_models(config, inputs, pools, stack):
    specs, context = roles_of(config), inputs.train_plan.context_length
    policy = ServedModel(specs[0], "policy", context, inputs.renderer.format.vocabulary_size)
    connect = start_policy_engine(policy, pools.of(policy.engine.pool), config.trainer.run_folder, stack)
    roles = Roles.start(specs, pools.of, context, pad_id_of(inputs.renderer.tokenizer))
    return roles, connect(roles, Probe(inputs.renderer.ids(inputs.train_rows[0])))
