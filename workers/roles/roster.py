"""The roles of a run whose passes go through shards, and their start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.roles import RoleSpec
from workers.checks.startup import Opener, StartupChecks
from workers.cluster.pool import Hosted, Pool
from workers.model.fast_paths import FastPaths
from workers.model.loading import open_critic, open_language_model
from workers.parallel.dims import ParallelDims
from workers.roles.handles import AdapterOff, Reader, Role, TrainedRole
from workers.training.building import build_shard
from workers.training.shard import TrainedShard


@dataclass(frozen=True)
class Roles:
    all: Sequence[Role[Any]]
    checks: StartupChecks = field(default_factory=StartupChecks)
    served: Sequence[Reader] = ()  # Those that read batches on servers.

    @classmethod
    def start(
        cls, specs: Sequence[RoleSpec], pool_of: Callable[[PoolShape | None], Pool], max_length: int, pad_id: int
    ) -> "Roles":
        """Each rests before the next one loads. Those that only an engine holds are left to it."""
        checks = StartupChecks()
        started: dict[str, Role[Any]] = {}
        for spec in specs:
            if spec.held_by == "shards":
                pool = pool_of(spec.pool)
                fast_paths = _usable_fast_paths(spec, pool, checks, max_length)
                started[spec.name] = start_role(spec, pool, ParallelDims(spec.layout, pool.size), fast_paths, pad_id)
            elif spec.held_by == "actor":
                actor = started["actor"]
                started[spec.name] = AdapterOff(spec, actor.pool, actor.shards, actor.dims)
        return cls(list(started.values()), checks)

    def named(self, name: str) -> Role[Any] | None:
        return next((role for role in self.all if role.spec.name == name), None)

    def reader(self, name: str) -> Reader:
        readers: list[Reader] = [*self.all, *self.served]
        return next(each for each in readers if each.spec.name == name)

    @property
    def trained(self) -> dict[str, TrainedRole]:
        return {role.spec.name: role for role in self.all if isinstance(role, TrainedRole)}

    @property
    def actor(self) -> TrainedRole:
        return self.trained["actor"]

    @property
    def reference(self) -> Role[Any] | None:
        return self.named("reference")

    @property
    def critic(self) -> TrainedRole | None:
        return self.trained.get("critic")


def start_role(spec: RoleSpec, pool: Pool, dims: ParallelDims, fast_paths: FastPaths, pad_id: int) -> Role[Any]:
    shards = pool.host(spec.name, build_shard, spec, dims, fast_paths, pad_id)
    role: Role[Any]
    if spec.trains:
        role = TrainedRole(spec, pool, cast(Hosted[TrainedShard], shards), dims)
    else:
        role = Role(spec, pool, shards, dims)
    role.rest()
    return role


def allowed_fast_paths(spec: RoleSpec, pool: Pool, checks: StartupChecks, max_length: int) -> FastPaths:
    """By the model's architecture, on any device."""
    paths = checks.of_model(pool, _opener(spec), spec.model, spec.path_key, max_length)
    if spec.model.use_images and not paths.packing:
        raise LockstepError(
            f"{spec.path_key}: images need packed sequences, but the {spec.name} takes the plain path: {paths.why_not}."
        )
    return paths


def _usable_fast_paths(spec: RoleSpec, pool: Pool, checks: StartupChecks, max_length: int) -> FastPaths:
    allowed = allowed_fast_paths(spec, pool, checks, max_length)
    paths = checks.for_training(pool, allowed, spec.layout.tensor * spec.layout.context, spec.temperature)
    if spec.layout.context > 1 and not paths.packing:
        raise LockstepError(
            f"{spec.section}.ulysses_sequence_parallel_size needs packed sequences, but the {spec.name} takes the "
            f"plain path: {paths.why_not}. Set it to 1."
        )
    return checks.for_role(pool, paths, _opener(spec), spec)


def _opener(spec: RoleSpec) -> Opener:
    return open_critic if spec.outputs == "values" else open_language_model
