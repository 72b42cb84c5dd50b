"""The roles of a run, as a list. To add one, add a function to `SOURCES`."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from configs.components import served_models
from configs.replicas import PoolShape, own_pool, teachers_pool
from configs.schema import (
    ActorConfig,
    Config,
    CriticConfig,
    FrozenShardingConfig,
    Layout,
    ModelConfig,
    MtpConfig,
    PassLimits,
    RolloutConfig,
)
from configs.schema.models import ReplayMode
from configs.sections import ACTOR, CRITIC, MODEL, REFERENCE, ROLLOUT


@dataclass(frozen=True)
class EngineSpec:
    """The engine that serves a role's model."""

    section: str  # Where `config` was set.
    config: RolloutConfig
    pool: PoolShape | None  # None if it shares the trainer's.
    records_routes: bool = False
    mtp: MtpConfig = MtpConfig()  # noqa: RUF009


@dataclass(frozen=True, kw_only=True)
class RoleSpec:
    """All that the driver, the dry run and a device know of a role. Sections and keys are only for messages."""

    name: str
    section: str  # Where its layout and its pool were set.
    model: ModelConfig
    path_key: str  # Where the model's path was set.
    pool: PoolShape | None = None  # None if it shares the trainer's.
    # Where its weights are: in shards of its own, in the actor's with the adapter off, or only in its engine.
    held_by: Literal["shards", "actor", "engine"] = "shards"
    engine: EngineSpec | None = None

    # These are for passes through shards.
    layout: Layout = Layout()  # noqa: RUF009
    sharding: FrozenShardingConfig = FrozenShardingConfig()  # noqa: RUF009
    outputs: Literal["log_probs", "values"] = "log_probs"
    temperature: float = 1.0  # Of log-probs.
    limits: PassLimits = PassLimits(None, None)  # noqa: RUF009
    budget_key: str = ""  # Where `limits.tokens` was set.
    update: ActorConfig | CriticConfig | None = None  # None if it is frozen.
    seed: int = 0  # Of a new adapter.
    routing_replay: ReplayMode = "disabled"

    @property
    def trains(self) -> bool:
        return self.update is not None

    @property
    def model_section(self) -> str:
        return self.path_key.rpartition(".")[0]

    @property
    def sharding_section(self) -> str:
        return f"{self.section}.fsdp" if self.section == CRITIC else f"{self.section}.fsdp_config"


class _ConfigWithReference(Config):
    @property
    def uses_reference(self) -> bool:
        return True


def with_reference(config: Config) -> Config:
    """The same settings, for a run whose user code reads the reference's log-probs. No key says that."""
    return _ConfigWithReference(**vars(config))


def roles_of(config: Config) -> list[RoleSpec]:
    """In the order in which they start. The actor is the first."""
    roles: list[RoleSpec] = []
    for source in SOURCES:
        roles += source(config)
    return roles


def sharded_roles(config: Config) -> list[RoleSpec]:
    return [role for role in roles_of(config) if role.held_by == "shards"]


def engines_of(config: Config) -> list[EngineSpec]:
    return [role.engine for role in roles_of(config) if role.engine]


def own_pools(roles: Sequence[RoleSpec]) -> list[PoolShape]:
    """Those beside the trainer's."""
    pools = []
    for role in roles:
        pools.append(role.pool)
        if role.engine:
            pools.append(role.engine.pool)
    return [pool for pool in dict.fromkeys(pools) if pool]


def _actor(config: Config) -> Iterator[RoleSpec]:
    actor = config.actor_rollout_ref.actor
    rollout = config.actor_rollout_ref.rollout
    replay: ReplayMode = "disabled" if config.trainer.val_only else actor.router_replay.mode
    model = config.actor_rollout_ref.model
    engine = EngineSpec(ROLLOUT, rollout, own_pool(rollout, ROLLOUT), records_routes=replay == "R3", mtp=model.mtp)
    yield RoleSpec(
        name="actor",
        section=ACTOR,
        model=model,
        path_key=f"{MODEL}.path",
        engine=None if config.trainer.supervised else engine,
        layout=actor.layout,
        sharding=actor.fsdp_config,
        temperature=rollout.log_prob_temperature,
        limits=actor.pass_limits,
        budget_key=f"{ACTOR}.ppo_max_token_len_per_gpu",
        update=actor,
        seed=config.trainer.seed,
        routing_replay=replay,
    )


def _reference(config: Config) -> Iterator[RoleSpec]:
    if config.trainer.val_only or not config.uses_reference:
        return
    policy = config.actor_rollout_ref
    is_the_actor = policy.model.uses_lora and not policy.ref.enable_resource_pool
    holder = policy.actor if is_the_actor else policy.ref
    yield RoleSpec(
        name="reference",
        section=REFERENCE,
        model=dataclasses.replace(policy.model, lora_rank=0, lora_adapter_path=None),
        path_key=f"{MODEL}.path",
        pool=own_pool(policy.ref, REFERENCE),
        held_by="actor" if is_the_actor else "shards",
        layout=holder.layout,
        sharding=holder.fsdp_config,
        temperature=policy.rollout.log_prob_temperature,
        limits=policy.ref.pass_limits,
        budget_key=f"{REFERENCE}.log_prob_max_token_len_per_gpu",
    )


def _critic(config: Config) -> Iterator[RoleSpec]:
    if config.trainer.val_only or not config.uses_critic:
        return
    critic = config.critic
    yield RoleSpec(
        name="critic",
        section=CRITIC,
        model=critic.model,
        path_key=f"{CRITIC}.model.path",
        pool=own_pool(critic, CRITIC),
        layout=critic.layout,
        sharding=critic.fsdp,
        outputs="values",
        limits=critic.pass_limits,
        budget_key=f"{CRITIC}.ppo_max_token_len_per_gpu",
        update=critic,
        seed=config.trainer.seed,
    )


def _reward_models(config: Config) -> Iterator[RoleSpec]:
    for key, model in served_models(config.reward):
        pool = own_pool(model, key)
        yield RoleSpec(
            name=key,
            section=key,
            model=model.model,
            path_key=f"{key}.model_path",
            pool=pool,
            held_by="engine",
            engine=EngineSpec(f"{key}.rollout", model.rollout, pool),
        )


def _teachers(config: Config) -> Iterator[RoleSpec]:
    for section, teacher in config.distillation.teachers.items():
        pool = teachers_pool(config.distillation, section)
        yield RoleSpec(
            name=section,
            section=section,
            model=teacher.model,
            path_key=f"{section}.model_path",
            pool=pool,
            held_by="engine" if teacher.is_served else "shards",
            engine=EngineSpec(f"{section}.inference", teacher.inference, pool) if teacher.is_served else None,
            layout=teacher.layout,
            sharding=teacher.fsdp_config,
            temperature=teacher.temperature or config.actor_rollout_ref.rollout.log_prob_temperature,
            limits=teacher.pass_limits,
            budget_key=f"{section}.log_prob_max_token_len_per_gpu",
        )


SOURCES: tuple[Callable[[Config], Iterator[RoleSpec]], ...] = (_actor, _reference, _critic, _teachers, _reward_models)
