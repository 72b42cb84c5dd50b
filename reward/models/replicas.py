"""Starts the reward models' replicas, on any engine, and spreads requests over them."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from configs.replicas import PoolShape
from configs.roles import RoleSpec
from reward.models.router import Router
from reward.models.spec import RewardModelSpec
from rollout.engines.backend import ServedModel
from rollout.engines.factory import start_frozen_engine
from rollout.engines.protocol import Task
from workers.cluster.pool import Pool


@dataclass(frozen=True)
class Endpoints:
    """What any process needs to reach the replicas. The fields after `spec` are those of a `FrozenEngine`."""

    spec: RewardModelSpec
    clients: Sequence[Any]
    capacity: int
    watches_progress: bool


class Dispatcher:
    """A request waits here until a replica has room, so that a time limit need not count the queue."""

    def __init__(self, endpoints: Endpoints) -> None:
        self.spec = endpoints.spec
        self._endpoints = endpoints
        self._router = Router(len(endpoints.clients), endpoints.capacity)

    def time_limit(self, seconds: float) -> asyncio.Timeout:
        """A server has its own limit, on a lack of progress. It is then restarted, which is no fault of a sample's."""
        return asyncio.timeout(None if self._endpoints.watches_progress else seconds)

    @contextlib.asynccontextmanager
    async def lease(self, requests: int = 1) -> AsyncIterator[Any]:
        async with self._router.lease(requests) as index:
            yield self._endpoints.clients[index]


@dataclass(frozen=True)
class RewardReplicas:
    endpoints: Endpoints
    is_colocated: bool
    wake: Callable[[], object]
    sleep: Callable[[], object]


def start_reward_models(
    roles: Sequence[RoleSpec],
    specs: Mapping[str, RewardModelSpec],
    pool_of: Callable[[PoolShape | None], Pool],
    run_folder: Path,
    stack: contextlib.ExitStack,
) -> dict[str, RewardReplicas]:
    """`specs` and the result are by the role's name. Those on the trainer's pool are left asleep."""
    return {
        role.name: _start(role, specs[role.name], pool_of(role.pool), run_folder, stack)
        for role in roles
        if role.name in specs
    }


def _start(
    role: RoleSpec, spec: RewardModelSpec, pool: Pool, run_folder: Path, stack: contextlib.ExitStack
) -> RewardReplicas:
    task: Task = "classifier" if spec.labels else "generator"
    if spec.pictures:
        role = replace(role, model=replace(role.model, use_images=True))
    model = ServedModel(role, task, spec.context_length, spec.vocabulary_size, spec.pictures)
    engine = start_frozen_engine(model, pool, run_folder, stack)
    endpoints = Endpoints(spec, engine.clients, engine.capacity, engine.watches_progress)
    return RewardReplicas(endpoints, model.is_colocated, engine.wake, engine.sleep)
