"""A saver, without the rest of a run."""

from configs.roles import roles_of
from configs.secrets import shareable_settings
from trainer.checkpoints.exports.companions import Companions
from trainer.checkpoints.identity.origin import RunOrigin
from trainer.checkpoints.resume import Identity, models_of
from trainer.checkpoints.saving import Saver
from trainer.preflight.start import start_of


def identity_with(config, architectures=None, code=None):
    origin = RunOrigin(models_of(roles_of(config)), [])
    return Identity(shareable_settings(config), architectures or {}, origin, code or {})


def saver_with(config, tokenizer, architectures=None):
    policy = config.actor_rollout_ref
    companions = Companions(policy.model, policy.rollout, config.data.apply_chat_template_kwargs, tokenizer)
    return Saver(config.trainer, start_of(config), identity_with(config, architectures), companions)
