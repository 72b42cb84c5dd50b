"""`trainer.dry_run`: every check that needs neither Ray nor weights, and then the plan. It writes nothing."""

import logging
from collections.abc import Mapping

from configs.errors import Findings
from configs.roles import engines_of
from configs.schema import Config
from configs.secrets import shareable_settings
from configs.user_code import UserCode
from configs.user_text import printable
from rollout.engines.factory import check_engine
from trainer.checkpoints.folders.aside import EARLIER, Clearing
from trainer.checkpoints.resume import Start
from trainer.data.stream import PromptStream
from trainer.preflight.cluster import check_sizes
from trainer.preflight.hardware import Hardware
from trainer.preflight.inputs import read_inputs
from trainer.preflight.plan import Plan
from trainer.preflight.reward_trial import RewardTrial, Tried
from trainer.preflight.shortfalls import workload_of
from trainer.preflight.start import check_start, identity_of, schedule_of, start_of

logger = logging.getLogger("lockstep")


def dry_run(config: Config, spellings: Mapping[str, str], code: UserCode, findings: Findings) -> None:
    """`findings` has the config's own problems."""
    hardware = Hardware.assumed(config)
    tried: list[Tried] = []
    start = findings.attempt(start_of, config)
    inputs = read_inputs(
        config, code, findings, lambda *found: tried.extend(RewardTrial(config, *found).without_ray(code))
    )
    for engine in engines_of(config):
        devices_per_node = hardware.pool_of(engine).devices_per_node
        check_engine(engine, hardware.device_type, devices_per_node, hardware.is_here, findings)
    identity = None
    prompts = None
    if inputs:
        config = inputs.config
        findings.attempt(check_sizes, config, inputs.model_configs, hardware.pool)
        identity = findings.attempt(identity_of, config, inputs)
    if inputs and identity and start:
        start = findings.attempt(check_start, config, start, identity, inputs) or start
        findings.attempt(_check_clearing, config, start)
        prompts = findings.attempt(PromptStream.resumed, inputs.train_rows, config.data, start.progress.data)
    findings.raise_any()
    assert inputs and identity and start and prompts is not None
    start.report_changes(identity, config.trainer.val_only)
    schedule = schedule_of(config, start, prompts, is_new_start=bool(start.changes(identity)))
    plan = Plan(config, inputs, schedule, hardware, workload_of(config, inputs), tried, spellings)
    print(printable(str(plan)), flush=True)
    logger.info("The dry run found no problem in the settings or the data.")


def _check_clearing(config: Config, start: Start) -> None:
    if config.trainer.val_only:  # It may be given a new folder.
        return
    clearing = Clearing(config.trainer, start)
    clearing.refuse_moving_inputs(shareable_settings(config))
    for folder in clearing.folders:
        logger.info("The run would move earlier results into %s.", folder / EARLIER)
