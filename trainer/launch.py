"""Builds a run's parts in the order that shows mistakes soonest, and takes them down however the run ends."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import signal
import sys
from pathlib import Path

from configs.components import components_of
from configs.errors import LockstepError
from configs.schema import Config
from configs.user_code import import_user_module
from configs.user_files import UserFiles
from reward.models.replicas import start_replicas
from reward.pool import ScorerPool
from reward.rewards import Rewards, check_models_are_used
from rollout.agents.pool import AgentPool, worker_count
from rollout.agents.worker import WorkerSetup
from rollout.embedded import ColocatedEngine, OwnPoolEngine
from rollout.engine import Engine
from rollout.servers.dialect import ServerSpec
from rollout.servers.engine import ServerEngine
from rollout.servers.fleet import Fleet
from trainer.checkpoints import Checkpoints
from trainer.cluster_checks import check_shared_folder, check_sizes
from trainer.collect import Collector
from trainer.data.stream import PromptStream
from trainer.fit import Trainer, is_due
from trainer.import_guard import WORKER_HOOK
from trainer.inputs import Inputs, load_inputs
from trainer.learning.learner import Learner
from trainer.tracking.metrics_file import has_validation
from trainer.tracking.trackers import open_trackers
from workers.cluster.pools import ROLLOUT, Pools
from workers.cluster.runtime import is_private, ray_runtime
from workers.cluster.sites import Sites
from workers.model.files import pad_id_of
from workers.training.roles import Roles, RoleSpec

logger = logging.getLogger("lockstep")


def run(config: Config) -> None:
    inputs, checkpoints = load_inputs(config), Checkpoints(config)
    start, rollout = checkpoints.start, config.actor_rollout_ref.rollout
    prompts = PromptStream(inputs.train_rows, config.data, start.data)
    last_step = start.step if config.trainer.val_only else _last_step(config, start.step, prompts)
    validate_first = _validates_first(config, start.step, last_step)
    if last_step == start.step and not validate_first:
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_runtime(config.ray_kwargs.ray_init, WORKER_HOOK))
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # Ray's own handler prints a native stack trace.
        pools = Pools(config, stack)
        sites = Sites(pools.nodes, _user_files(config))
        check_sizes(config, inputs.model_configs, lambda section: pools.of(section).shape)
        scorers, agents = ScorerPool(config.reward, inputs.reward.functions, sites), start_agents(config, inputs, sites)
        stack.callback(agents.close)
        scorers.prepare()
        check_models_are_used(inputs.reward, scorers)
        agents.prepare()
        pools.connect()
        saves = config.trainer.save_freq > 0 and not config.trainer.val_only
        check_shared_folder(_run_folder(config), checkpoints.resume_from, saves, pools)
        # Reward models first: a server sizes its cache by the memory that is free, and they leave it all again.
        replicas = {
            key: start_replicas(spec, pools.of(key), _run_folder(config), stack)
            for key, spec in inputs.reward.models.items()
        }
        rewards = Rewards(inputs.reward, scorers, replicas, inputs.renderer.tokenizer.chat_template is None)
        roles, engine = start_models(config, inputs, pools, stack)
        checkpoints.restore(roles)
        collector = Collector(engine, agents, rewards, rollout.agent, stack.enter_context(asyncio.Runner()))
        learner = Learner(config, roles, start.learner, last_step)
        trackers = stack.enter_context(open_trackers(config, start.step, last_step))
        Trainer(
            config, inputs, prompts, roles, engine, collector, learner, checkpoints, trackers, last_step, validate_first
        ).fit()
    logger.info("Done. The results are in %s.", config.trainer.default_local_dir)


def _user_files(config: Config) -> UserFiles | None:
    """None for a private Ray, whose workers see what the driver sees."""
    if is_private(config.ray_kwargs.ray_init):
        return None
    rollout = config.actor_rollout_ref.rollout
    functions = [component.config.function.path for component in components_of(config.reward)]
    tools = [rollout.multi_turn.tool_config_path, *rollout.multi_turn.function_tool_path]
    for location in functions:
        if location and location.startswith("pkg://"):  # Only an import shows whether it is in the working folder.
            with contextlib.suppress(LockstepError):
                import_user_module(location, "")
    files = UserFiles.gather([*functions, *tools, rollout.agent.agent_loop_config_path, config.data.custom_cls.path])
    if (tools_yaml := rollout.multi_turn.tool_config_path) and not tools_yaml.startswith("pkg://"):
        path = Path(os.path.normpath(Path(tools_yaml).expanduser().absolute()))
        files.files[path] = path.read_bytes()  # An agent may read it for itself.
    return files


def start_agents(config: Config, inputs: Inputs, sites: Sites) -> AgentPool:
    catalog, model, sandbox = inputs.catalog, config.actor_rollout_ref.model, config.reward.sandbox_fusion
    source = catalog.source
    if (location := config.data.custom_cls.path) is not None:  # The driver has seen what that file registers.
        source = dataclasses.replace(source, imports={"data.custom_cls.path": location})
    setup = WorkerSetup(model, inputs.renderer.format, source, sandbox, worker_count(catalog), sites, config)
    return AgentPool(setup, catalog)


def start_models(config: Config, inputs: Inputs, pools: Pools, stack: contextlib.ExitStack) -> tuple[Roles, Engine]:
    """The engine has no weights until its first sync."""
    model, rollout, pool = config.actor_rollout_ref.model, config.actor_rollout_ref.rollout, pools.of(ROLLOUT)
    context, is_colocated = inputs.train_plan.context_length, pool is pools.trainer
    role_spec = RoleSpec(config, context, pad_id_of(inputs.renderer.tokenizer))
    if rollout.name == "embedded":
        roles = Roles.start(pools.of, role_spec)
        if is_colocated:
            return roles, ColocatedEngine(roles.actor, rollout)
        return roles, OwnPoolEngine(pool, roles.actor, rollout)
    dtype = pool.dtype if rollout.dtype == "auto" else rollout.dtype
    spec = ServerSpec(rollout, model, context, inputs.renderer.format.vocabulary_size, dtype, pool.device_type)
    fleet = Fleet(pool, spec, _run_folder(config) / "servers")
    stack.callback(fleet.close)
    fleet.start()
    if is_colocated:
        fleet.sleep()
    roles = Roles.start(pools.of, role_spec)
    probe_prompt = inputs.renderer.ids((inputs.train_rows or inputs.val_rows)[0])
    return roles, ServerEngine(
        fleet, roles.actor, probe_prompt, config.actor_rollout_ref.actor.fsdp_config.param_offload
    )


def _run_folder(config: Config) -> Path:
    return Path(config.trainer.default_local_dir).expanduser().absolute()


def _validates_first(config: Config, steps_done: int, last_step: int) -> bool:
    trainer = config.trainer
    if trainer.val_only or (trainer.val_before_train and config.data.val_files and last_step > steps_done):
        return True
    # An earlier run may have saved this step and then ended before its validation did.
    was_due = steps_done > 0 and is_due(steps_done, trainer.test_freq, last_step)
    return was_due and not has_validation(_run_folder(config), steps_done)


def _last_step(config: Config, steps_done: int, prompts: PromptStream) -> int:
    trainer = config.trainer
    last, limit = steps_done + prompts.batches_left(trainer.total_epochs), f"total_epochs={trainer.total_epochs}"
    if trainer.total_training_steps is not None and trainer.total_training_steps <= last:
        last, limit = trainer.total_training_steps, f"total_training_steps={trainer.total_training_steps}"
    if last <= steps_done:
        logger.warning(
            f"Nothing to train: the checkpoint is at step {steps_done}, and trainer.{limit} is reached. "
            "Raise that limit to go on, or change trainer.experiment_name to start afresh."
        )
        return steps_done
    logger.info("Training steps %d to %d, the limit set by trainer.%s.", steps_done + 1, last, limit)
    return last
