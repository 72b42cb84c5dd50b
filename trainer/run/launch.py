"""Builds a run's parts in the order that shows mistakes soonest, and takes them down however the run ends."""

import asyncio
import contextlib
import copy
import dataclasses
import logging
from collections.abc import Callable
from dataclasses import dataclass

from configs.roles import engines_of, roles_of
from configs.schema import Config
from configs.secrets import secret_values, shareable_settings, watch
from configs.user_code import UserCode
from configs.user_text import printable
from reward.models.replicas import start_reward_models
from reward.pool import ScorerPool
from reward.rewards import Rewards, check_models_are_used
from rollout.agents.pool import AgentPool, worker_count
from rollout.agents.worker import WorkerSetup
from rollout.engines.backend import ServedModel
from rollout.engines.factory import start_policy_engine
from rollout.engines.protocol import Engine
from trainer.checkpoints.aside import Clearing
from trainer.checkpoints.evaluation import apart_from_training
from trainer.checkpoints.foreign import refuse_verls_run_folder
from trainer.checkpoints.lock import folders_locked
from trainer.checkpoints.origin import Origin
from trainer.checkpoints.rescue import Rescue
from trainer.checkpoints.resume import Start, architectures_of, find_start, models_of
from trainer.checkpoints.saving import Saver
from trainer.collection.collect import Collector, added_info
from trainer.collection.sampling import Sampler
from trainer.data.stream import PromptStream
from trainer.fit import Trainer
from trainer.learning.learner import Learner
from trainer.preflight.cluster import check_shared_folder, check_sizes
from trainer.preflight.hardware import Hardware
from trainer.preflight.inputs import Inputs, load_inputs
from trainer.preflight.reward_trial import RewardTrial
from trainer.preflight.shortfalls import shortfalls, workload_of
from trainer.run.import_guard import WORKER_HOOK
from trainer.run.restarts import Restarts
from trainer.run.shipping import install_code, pack_files
from trainer.run.stopping import Stop
from trainer.schedule import Schedule
from trainer.tracking.trackers import open_trackers
from workers.cluster.faults import WorkerLost
from workers.cluster.pool import count_nodes, wait_for_nodes
from workers.cluster.pools import Pools
from workers.cluster.runtime import edit_worker_output, ray_runtime
from workers.cluster.sites import Sites
from workers.cluster.waiting import patience, reporting
from workers.model.files import pad_id_of
from workers.roles.roster import Roles

logger = logging.getLogger("lockstep")


@dataclass
class _Run:
    """What outlasts a restart."""

    config: Config
    inputs: Inputs
    stop: Stop
    restarts: Restarts
    clearing: Clearing
    nodes: int = 0  # Of the cluster, when the run began.
    is_checked: bool = False


def run(config: Config, code: UserCode, stop: Stop, drive: Callable[[Trainer], None] = Trainer.fit) -> None:
    patience.seconds = config.trainer.stall_seconds
    watch(secret_values(config))
    edit_worker_output(printable)
    with code.in_use(), contextlib.ExitStack() as stack:
        with reporting("the search for a checkpoint"):
            if config.trainer.val_only:
                config = apart_from_training(config, start := find_start(config))
            else:
                refuse_verls_run_folder(config.trainer.run_folder)
                stack.enter_context(folders_locked(config.trainer))
                start = find_start(config)
        with reporting("the reading of the inputs"):
            inputs = load_inputs(config, code)
        architectures = architectures_of(config, inputs.model_configs)
        start.check_architectures(architectures)
        with reporting("the fingerprinting of the models and the rows"):
            origin = Origin(models_of(config), inputs.train_rows)
            start.check_origin(config, origin, inputs.train_rows)
        start.report_changes(config)
        clearing = Clearing(config.trainer, start)
        clearing.refuse_moving_inputs(shareable_settings(config))
        state = _Run(config, inputs, stop, Restarts(config.trainer.max_restarts), clearing)
        is_new_start = bool(start.changes(config))
        while True:
            saver = Saver(config, start, architectures, origin, inputs.renderer.tokenizer)
            try:
                return _attempt(state, start, saver, is_new_start, drive)
            except WorkerLost as fault:
                stop.check()
                state.restarts.allow(fault)
            if saver.has_saved:
                start = find_start(config, is_restart=True)
                is_new_start = False


def _attempt(state: _Run, start: Start, saver: Saver, is_new_start: bool, drive: Callable[[Trainer], None]) -> None:
    """From Ray's start to its end, so nothing of one attempt is left for the next."""
    config = state.config
    inputs = state.inputs
    progress = start.progress
    prompts = PromptStream.resumed(inputs.train_rows, config.data, progress.data)
    if not (schedule := Schedule(config, start, prompts, is_new_start)).has_work:
        return
    with contextlib.ExitStack() as stack:
        stack.enter_context(ray_runtime(config.ray_kwargs.ray_init, WORKER_HOOK))
        state.stop.listen()
        wait_for_nodes(state.nodes, config.trainer.placement_timeout)
        state.nodes = state.nodes or count_nodes()
        pools = Pools(config.trainer, roles_of(config), config.actor_rollout_ref.nccl_timeout, stack)
        runner = stack.enter_context(asyncio.Runner())
        rewards, agents = _start_helpers(state, pools, start, runner, stack)
        roles, engine = start_models(config, inputs, pools, stack)
        start.restore(roles)
        for role in roles.all:
            role.token_cap = state.restarts.token_caps.get(role.spec.name)
        collector = Collector(
            engine, agents, rewards, config.actor_rollout_ref.rollout.agent, runner, added_info(config)
        )
        sampler = Sampler(config, prompts, collector, inputs.train_plan)
        learner = Learner(
            config.algorithm,
            config.actor_rollout_ref,
            config.critic,
            roles,
            copy.deepcopy(progress.learner),
            total_steps=schedule.last_step,
            critic_warmup=config.trainer.critic_warmup,
            engine_rate=pools.of(engines_of(config)[0].pool).peak_rate,
        )
        trackers = stack.enter_context(open_trackers(config, progress.step, schedule.last_step, start.run_id))
        rescue = Rescue(saver, roles, engine, config.actor_rollout_ref.actor.fsdp_config)
        stop = state.stop
        drive(
            Trainer(config, inputs, schedule, roles, engine, sampler, learner, saver, rescue, trackers, stop, progress)
        )
    logger.info("Done. The results are in %s. Open its report.html.", config.trainer.default_local_dir)


def _start_helpers(
    state: _Run, pools: Pools, start: Start, runner: asyncio.Runner, stack: contextlib.ExitStack
) -> tuple[Rewards, AgentPool]:
    """Everything that comes before the policy's weights."""
    config, inputs = state.config, state.inputs
    pack_files(config, inputs.code)
    sites = Sites(pools.nodes, inputs.code)
    folder = config.trainer.run_folder
    check_sizes(config, inputs.model_configs, pools.trainer.shape)
    scorers = ScorerPool(config.reward, inputs.reward.functions, sites)
    agents = start_agents(config, inputs, sites)
    stack.callback(agents.close)
    scorers.prepare()
    check_models_are_used(inputs.reward, scorers)
    agents.prepare()
    pools.connect()
    if not state.is_checked:
        rows = [*inputs.train_rows, *inputs.val_rows]
        RewardTrial(config, inputs.reward, inputs.catalog, rows).in_pool(scorers, runner)
        if workload := workload_of(config, inputs):
            for shortfall in shortfalls(config, workload, Hardware.of_pool(config.trainer, pools.trainer)):
                logger.warning(shortfall)
        state.clearing.carry_out()
        state.is_checked = True
    if ":" in config.actor_rollout_ref.actor.policy_loss.loss_mode:
        pools.trainer.devices.call(install_code, inputs.code)
    check_shared_folder(folder, start.folder, config.trainer.saves, pools.of_trained(roles_of(config)))
    # Reward models first: a server sizes its cache by the memory that is free, and they leave it all again.
    replicas = start_reward_models(roles_of(config), inputs.reward.models, pools.of, folder, stack)
    return Rewards(inputs.reward, scorers, replicas, inputs.renderer.tokenizer.chat_template is None), agents


def start_agents(config: Config, inputs: Inputs, sites: Sites) -> AgentPool:
    catalog = inputs.catalog
    model = config.actor_rollout_ref.model
    sandbox = config.reward.sandbox_fusion
    source = catalog.source
    if (location := config.data.custom_cls.path) is not None:  # The driver has seen what that file registers.
        source = dataclasses.replace(source, imports={"data.custom_cls.path": location})
    setup = WorkerSetup(model, inputs.renderer.format, source, sandbox, worker_count(catalog), sites, config)
    return AgentPool(setup, catalog, [*inputs.train_rows, *inputs.val_rows])


def start_models(config: Config, inputs: Inputs, pools: Pools, stack: contextlib.ExitStack) -> tuple[Roles, Engine]:
    """The engine has no weights until its first sync."""
    specs = roles_of(config)
    context = inputs.train_plan.context_length
    policy = ServedModel(specs[0], "policy", context, inputs.renderer.format.vocabulary_size)
    connect = start_policy_engine(policy, pools.of(policy.engine.pool), config.trainer.run_folder, stack)
    roles = Roles.start(specs, pools.of, context, pad_id_of(inputs.renderer.tokenizer))
    return roles, connect(roles, inputs.renderer.ids((inputs.train_rows or inputs.val_rows)[0]))
