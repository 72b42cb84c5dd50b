"""Starts the batch source of RL: the scorers, the agents, the reward models and the engine."""

import dataclasses
import functools

from configs.roles import RoleSpec, roles_of
from configs.schema import Config
from reward.models.replicas import start_reward_models
from reward.pool import ScorerPool
from reward.rewards import Rewards, check_models_are_used
from reward.scoring import RunLength
from rollout.agents.pool import AgentPool, worker_count
from rollout.agents.worker import WorkerSetup
from rollout.engines.backend import ServedModel
from rollout.engines.factory import start_frozen_engine, start_policy_engine
from rollout.engines.log_prob_check import Probe
from rollout.engines.protocol import Engine
from rollout.engines.scoring import ServedReader
from trainer.collection.curriculum import Curriculum
from trainer.collection.failures import FailureWatch
from trainer.collection.launched import Collector
from trainer.collection.ledger.entries import Ledger
from trainer.collection.long_tail import policy_for
from trainer.collection.metrics.breakdown import commonest
from trainer.collection.policies import BatchPolicy, Refill
from trainer.collection.rollouts import RolloutSource, Training, Validation
from trainer.collection.scoring import SessionScorer, added_info
from trainer.collection.source import SourceState
from trainer.collection.supervisor import Supervisor
from trainer.event_loop import EventLoop, event_loop
from trainer.preflight.inputs import Inputs
from trainer.preflight.reward_trial import RewardTrial
from trainer.run.attempt import Attempt
from trainer.run.shipping import pack_files
from trainer.schedule import limit_of
from workers.cluster.sites import Sites
from workers.roles.roster import Roles


def start_rollouts(attempt: Attempt, policy: BatchPolicy | None = None) -> tuple[RolloutSource, Roles]:
    """`policy` takes the place of the one that the config chooses."""
    config = attempt.run.config
    inputs = attempt.run.inputs
    pack_files(config, inputs.code)
    sites = Sites(attempt.pools.nodes, inputs.code)
    scorers = ScorerPool(config.reward, inputs.reward.functions, sites)
    agents = start_agents(config, inputs, sites)
    attempt.stack.callback(agents.close)
    loop = attempt.stack.enter_context(event_loop())
    _check_user_code(attempt, scorers, agents, loop)
    ledger = Ledger([]) if config.trainer.val_only else attempt.start.ledger_of(inputs.train_rows)
    attempt.begin()
    # Reward models first: a server sizes its cache by the memory that is free, and they leave it all again.
    rewards = _start_rewards(attempt, scorers)
    engine, roles = _start_policy(attempt)

    agent_config = config.actor_rollout_ref.rollout.agent
    extra_info = added_info(config.reward, config.trainer.experiment_name)
    scorer = SessionScorer(rewards, agent_config, extra_info, _run_length(attempt), config.uses_rewards)
    collector = Collector(engine, agents, scorer, FailureWatch(agent_config), Supervisor(loop))
    filter_groups = config.algorithm.filter_groups
    training = Training(
        attempt.prompts,
        ledger,
        config.trainer.solved_above,
        inputs.train_plan,
        policy or _batch_policy(config),
        inputs.renderer.format.max_length,
        needs_greedy_scores=config.uses_rewards and config.algorithm.adv_estimator == "remax",
        named_sources=commonest(row.data_source for row in inputs.train_rows),
        long_tail=config.actor_rollout_ref.rollout.long_tail,
        total_epochs=None if config.drops_prompts else config.trainer.total_epochs,
        filter_metric=filter_groups.metric if filter_groups.enable else None,
    )
    validation = Validation(inputs.val_rows, inputs.val_plan, config.data.val_batch_size)
    saved = SourceState() if config.trainer.val_only else attempt.start.source_state(attempt.prompts.position)
    return RolloutSource(collector, training, validation, saved), roles


def start_agents(config: Config, inputs: Inputs, sites: Sites) -> AgentPool:
    catalog = inputs.catalog
    source = catalog.source
    dataset_file = config.data.custom_cls.path
    if dataset_file is not None:  # The driver has seen what that file registers.
        source = dataclasses.replace(source, imports={"data.custom_cls.path": dataset_file})
    model = config.actor_rollout_ref.model
    sandbox = config.reward.sandbox_fusion
    setup = WorkerSetup(model, inputs.renderer.format, source, sandbox, worker_count(catalog), sites, config)
    return AgentPool(setup, catalog, [*inputs.train_rows, *inputs.val_rows])


def _batch_policy(config: Config) -> BatchPolicy:
    algorithm = config.algorithm
    size = config.data.train_batch_size
    for_size = functools.partial(policy_for, config=config.actor_rollout_ref.rollout.long_tail)
    policy = Refill(size, algorithm.filter_groups, for_size) if algorithm.filter_groups.enable else for_size(size)
    return Curriculum(policy, algorithm.curriculum, config.data) if algorithm.curriculum.enable else policy


def _check_user_code(attempt: Attempt, scorers: ScorerPool, agents: AgentPool, loop: EventLoop) -> None:
    """Where it will run, and before any weights load."""
    run = attempt.run
    inputs = run.inputs
    scorers.prepare()
    check_models_are_used(inputs.reward, scorers)
    agents.prepare()
    if not run.has_begun:
        rows = [*inputs.train_rows, *inputs.val_rows]
        RewardTrial(run.config, inputs.reward, inputs.catalog, rows).in_pool(scorers, loop)


def _run_length(attempt: Attempt) -> RunLength:
    config = attempt.run.config
    refills = config.drops_prompts
    limit = limit_of(config.trainer, config.data, attempt.start.progress.step, attempt.prompts, refills)
    return RunLength(limit.step, len(attempt.prompts) // config.data.train_batch_size)


def _start_rewards(attempt: Attempt, scorers: ScorerPool) -> Rewards:
    config = attempt.run.config
    inputs = attempt.run.inputs
    folder = config.trainer.run_folder
    replicas = start_reward_models(roles_of(config), inputs.reward.models, attempt.pools.of, folder, attempt.stack)
    return Rewards(inputs.reward, scorers, replicas, inputs.renderer.tokenizer.chat_template is None)


def _start_policy(attempt: Attempt) -> tuple[Engine, Roles]:
    """The engine has no weights until its first sync."""
    config = attempt.run.config
    inputs = attempt.run.inputs
    actor = roles_of(config)[0]
    prompt_format = inputs.renderer.format
    context_length = inputs.train_plan.context_length
    model = ServedModel(actor, "policy", context_length, prompt_format.vocabulary_size, prompt_format.pictures)
    connect = start_policy_engine(model, attempt.pools.of(model.engine.pool), config.trainer.run_folder, attempt.stack)
    served = [_start_served_teacher(attempt, role) for role in roles_of(config) if _is_served_teacher(config, role)]
    roles = dataclasses.replace(attempt.load_roles(), served=served)
    return connect(roles, _probe(inputs)), roles


def _is_served_teacher(config: Config, role: RoleSpec) -> bool:
    return role.name in config.distillation.teachers and role.held_by == "engine"


def _start_served_teacher(attempt: Attempt, role: RoleSpec) -> ServedReader:
    inputs = attempt.run.inputs
    prompt_format = inputs.renderer.format
    pictures = prompt_format.pictures if role.model.use_images else None
    # A server scores a prompt only on its way to generating a token.
    model = ServedModel(role, "teacher", inputs.train_plan.context_length + 1, prompt_format.vocabulary_size, pictures)
    pool = attempt.pools.of(role.pool)
    return ServedReader(
        role, pool, start_frozen_engine(model, pool, attempt.run.config.trainer.run_folder, attempt.stack)
    )


def _probe(inputs: Inputs) -> Probe:
    """With an image if any row has one, so that the engine's tower is checked too."""
    rows = [*inputs.train_rows, *inputs.val_rows]
    row = next((row for row in rows if row.pictures), rows[0])
    ids = inputs.renderer.ids(row)
    return Probe(ids, inputs.renderer.format.locate(ids, row.pictures), inputs.train_plan.sampling.banned_ids)
