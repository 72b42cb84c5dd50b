"""The roles of a run that are models in a layout, and their start."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from configs.sections import ACTOR, CRITIC, REFERENCE
from workers.checks.startup import StartupChecks
from workers.cluster.pool import Hosted, Pool
from workers.model.loading import CRITIC_KEY, POLICY_KEY, open_critic, open_language_model
from workers.training.building import RoleSpec, build_actor, build_critic, build_reference
from workers.training.roles import AdapterOff, Role, Shard, TrainedRole
from workers.training.shard import ModelShard


@dataclass(frozen=True)
class Roles:
    actor: TrainedRole
    reference: Role[ModelShard] | None
    critic: TrainedRole | None
    checks: StartupChecks = field(default_factory=StartupChecks)

    @classmethod
    def start(cls, pool_of: Callable[[str], Pool], spec: RoleSpec) -> "Roles":
        """`pool_of` takes a role's section."""
        config = spec.config
        trains = not spec.config.trainer.val_only
        roles = spec.config.actor_rollout_ref
        checks = StartupChecks()

        def host(name: str, section: str, build: Callable[..., Shard]) -> Hosted[Shard]:
            pool = pool_of(section)
            if section == CRITIC:
                allowed = checks.of_model(pool, open_critic, config.critic.model, CRITIC_KEY, spec.max_length)
            else:
                allowed = checks.of_model(pool, open_language_model, roles.model, POLICY_KEY, spec.max_length)
            temperature = roles.rollout.log_prob_temperature
            fast_paths = checks.for_training(pool, allowed, config.layouts[section].tensor, temperature)
            return pool.host(name, build, spec, fast_paths)

        reference: Role[ModelShard] | None = None
        critic = None
        actor = TrainedRole(pool_of(ACTOR), host("actor", ACTOR, build_actor), roles.actor)
        actor.rest()
        if trains and config.reference_is_actor:
            reference = AdapterOff(actor.pool, actor.shards, roles.actor.layout)
        elif trains and config.uses_reference:
            reference = Role(pool_of(REFERENCE), host("reference", REFERENCE, build_reference), roles.ref.layout)
            reference.rest()
        if trains and config.uses_critic:
            critic = TrainedRole(pool_of(CRITIC), host("critic", CRITIC, build_critic), config.critic)
            critic.rest()
        return cls(actor, reference, critic, checks)

    @property
    def all(self) -> list[Role[Any]]:
        return [role for role in (self.actor, self.reference, self.critic) if role]

    @property
    def trained(self) -> dict[str, TrainedRole]:
        return {"actor": self.actor, **({"critic": self.critic} if self.critic else {})}
