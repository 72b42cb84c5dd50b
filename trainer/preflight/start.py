"""Where a run starts, and whether what it is given fits that checkpoint."""

from configs.roles import roles_of
from configs.schema import Config
from configs.secrets import shareable_settings
from trainer.checkpoints.identity.architectures import architectures_of
from trainer.checkpoints.identity.origin import RunOrigin
from trainer.checkpoints.resume import Identity, Start, find_start, models_of
from trainer.data.stream import PromptStream
from trainer.preflight.inputs import Inputs
from trainer.schedule import Schedule


def start_of(config: Config, is_restart: bool = False) -> Start:
    return find_start(config.trainer, roles_of(config), config.algorithm.kl_ctrl, is_restart)


def identity_of(config: Config, inputs: Inputs) -> Identity:
    roles = roles_of(config)
    architectures = architectures_of(roles, inputs.model_configs)
    origin = RunOrigin(models_of(roles), inputs.train_rows)
    return Identity(shareable_settings(config), architectures, origin, inputs.code_digests)


def check_start(config: Config, start: Start, identity: Identity, inputs: Inputs) -> None:
    """Another architecture is also another model, which then needs no message of its own."""
    start.check_architectures(identity.architectures)
    start.check_origin(config.trainer, config.data, models_of(roles_of(config)), identity.origin, inputs.train_rows)


def schedule_of(config: Config, start: Start, prompts: PromptStream, is_new_start: bool) -> Schedule:
    refills = config.algorithm.filter_groups.enable
    return Schedule(config.trainer, config.data, start, prompts, refills=refills, is_new_start=is_new_start)
