"""Where a run starts, and whether what it is given fits that checkpoint."""

import logging

from configs.errors import LockstepError
from configs.roles import roles_of
from configs.schema import Config
from configs.secrets import shareable_settings
from trainer.checkpoints.identity.architectures import architectures_of
from trainer.checkpoints.identity.origin import RunOrigin
from trainer.checkpoints.resume import Identity, Start, find_start, models_of
from trainer.data.stream import PromptStream
from trainer.preflight.inputs import Inputs
from trainer.schedule import Schedule, limit_of
from trainer.step_log import VALIDATION
from trainer.tracking.metrics_file import logged_metrics

logger = logging.getLogger("lockstep")


def start_of(config: Config, is_restart: bool = False) -> Start:
    return find_start(config.trainer, roles_of(config), config.algorithm.kl_ctrl, is_restart)


def identity_of(config: Config, inputs: Inputs) -> Identity:
    roles = roles_of(config)
    architectures = architectures_of(roles, inputs.model_configs)
    origin = RunOrigin(models_of(roles), inputs.train_rows)
    return Identity(shareable_settings(config), architectures, origin, inputs.code_digests)


def check_start(config: Config, start: Start, identity: Identity, inputs: Inputs) -> Start:
    """Returns the start, which then knows how it departs from its checkpoint."""
    # Another architecture is also another model, which then needs no message of its own.
    start.check_architectures(identity.architectures)
    start = start.compared(config.trainer, config.data, models_of(roles_of(config)), identity, inputs.train_rows)
    if start.departures and not config.trainer.val_only and not _mends_a_failed_validation(config, start, identity):
        _require_steps(config, start, inputs)
    return start


def _mends_a_failed_validation(config: Config, start: Start, identity: Identity) -> bool:
    """Only the user's code has changed, and the checkpoint's run ended before the validation that it was to make."""
    if start.saved is None or not start.is_own or start.saved.settings["trainer"]["test_freq"] <= 0:
        return False
    logged = logged_metrics(config.trainer.run_folder, start.progress.step)
    is_validated = any(name.startswith(VALIDATION) for name in logged)
    return not is_validated and list(start.departures) == start.code_changes(start.saved, identity)


def _require_steps(config: Config, start: Start, inputs: Inputs) -> None:
    """Without any, the checkpoint's results would pass for those of the new settings."""
    done = start.progress.step
    prompts = PromptStream.resumed(inputs.train_rows, config.data, start.progress.data)
    limit = limit_of(config.trainer, config.data, done, prompts, config.drops_prompts)
    if limit.step > done:
        return
    listed = "".join(f"\n  {departure}" for departure in start.departures)
    afresh = "change trainer.experiment_name or set trainer.resume_mode=disable"
    if config.trainer.resume_from_path:
        afresh = "remove trainer.resume_from_path and set trainer.resume_mode=disable"
    raise LockstepError(
        f"{start.folder} has reached {limit.setting}, so these changes would train nothing:{listed}\n"
        f"To start afresh, {afresh}. To go on from that step, raise the limit. "
        f"To score it, set trainer.val_only=true.{start.export_advice}"
    )


def schedule_of(config: Config, start: Start, prompts: PromptStream, is_new_start: bool) -> Schedule:
    refills = config.drops_prompts
    schedule = Schedule(config.trainer, config.data, start, prompts, refills=refills, is_new_start=is_new_start)
    may_repeat = (
        refills or config.data.train_weights or schedule.last_step * config.data.train_batch_size > len(prompts)
    )
    if config.algorithm.curriculum.enable and schedule.steps and not may_repeat:
        logger.warning(
            "algorithm.curriculum acts on a prompt once it has been drawn, but this run ends within its first epoch. "
            "Train for longer, or use algorithm.filter_groups, which needs no earlier draw."
        )
    return schedule
