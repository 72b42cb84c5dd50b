"""`trainer.dry_run`: every check that needs neither Ray nor weights, and then the plan. It writes nothing."""

import functools
import logging

from configs.components import engines_of
from configs.errors import Findings
from configs.schema import Config, RolloutConfig
from configs.user_code import UserCode
from configs.user_text import printable
from rollout.engines.servers.command import require_engine, users_flags
from rollout.engines.servers.fleet import choose_transport
from trainer.checkpoints.resume import architectures_of, find_start
from trainer.data.stream import PromptStream
from trainer.preflight.cluster import check_sizes
from trainer.preflight.hardware import Hardware
from trainer.preflight.inputs import read_inputs
from trainer.preflight.plan import Plan
from trainer.preflight.reward_trial import RewardTrial, Tried
from trainer.preflight.shortfalls import workload_of
from trainer.schedule import Schedule

logger = logging.getLogger("lockstep")


def dry_run(config: Config, code: UserCode, findings: Findings) -> None:
    """`findings` has the config's own problems."""
    hardware = Hardware.assumed(config)
    tried: list[Tried] = []
    start = findings.attempt(find_start, config)
    inputs = read_inputs(
        config, code, findings, lambda *found: tried.extend(RewardTrial(config, *found).without_ray(code))
    )
    for role, section, engine in engines_of(config):
        if engine.name != "embedded":
            _check_server(engine, section, hardware.pool_of(config, role).devices_per_node, hardware, findings)
    prompts = None
    if inputs:
        findings.attempt(check_sizes, config, inputs.model_configs, functools.partial(hardware.pool_of, config))
    if inputs and start:
        findings.attempt(start.check_architectures, architectures_of(config, inputs.model_configs))
        prompts = findings.attempt(PromptStream.resumed, inputs.train_rows, config.data, start.progress.data)
    findings.raise_any()
    assert inputs and start and prompts is not None
    start.report_changes(config)
    schedule = Schedule(config, start, prompts, bool(start.changes(config)))
    plan = Plan(config, inputs, schedule, hardware, workload_of(config, inputs), tried)
    print(printable(str(plan)), flush=True)
    logger.info("The dry run found no problem in the settings or the data.")


def _check_server(engine: RolloutConfig, section: str, per_node: int, hardware: Hardware, findings: Findings) -> None:
    findings.attempt(users_flags, engine, section)
    findings.attempt(choose_transport, engine.checkpoint_engine.backend, hardware.device_type, per_node)
    if hardware.is_here:
        findings.attempt(require_engine, engine, section)
