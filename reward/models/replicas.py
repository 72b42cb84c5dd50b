"""Starts a reward model's replicas on a pool, on any engine, and spreads requests over them."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reward.models.spec import RewardModelSpec
from rollout.engines.embedded import EmbeddedClient
from rollout.engines.servers.dialect import ServerSpec
from rollout.engines.servers.engine import ServerClient
from rollout.engines.servers.fleet import Fleet
from rollout.engines.servers.router import Router
from workers.checks.startup import StartupChecks
from workers.cluster.pool import Hosted, Pool
from workers.cluster.waiting import result_of
from workers.frozen import FrozenClassifier, FrozenGenerator, FrozenModel
from workers.model.loading import open_language_model

logger = logging.getLogger("lockstep")


@dataclass(frozen=True)
class _EmbeddedClassifier:
    replicas: Hosted[FrozenClassifier]
    rank: int

    async def classify(self, ids: list[int]) -> list[float]:
        return await self.replicas.ask(self.rank, FrozenClassifier.logits, ids)


@dataclass(frozen=True)
class _ServedClassifier:
    server: Any

    async def classify(self, ids: list[int]) -> list[float]:
        logits: list[float] = await result_of(self.server.classify.remote(ids))
        return logits


@dataclass(frozen=True)
class Endpoints:
    """What any process needs to reach the replicas. A client has `classify` or `generate`, by the model's kind."""

    spec: RewardModelSpec
    clients: Sequence[Any]
    capacity: int  # Requests that one client takes at once.


class Dispatcher:
    """A request waits here until a replica has room, so that a time limit need not count the queue."""

    def __init__(self, endpoints: Endpoints) -> None:
        self.spec, self._clients = endpoints.spec, endpoints.clients
        self._router = Router(len(endpoints.clients), endpoints.capacity)

    def time_limit(self, seconds: float) -> asyncio.Timeout:
        """A server has its own limit, on a lack of progress. It is then restarted, which is no fault of a sample's."""
        return asyncio.timeout(seconds if self.spec.config.rollout.name == "embedded" else None)

    @contextlib.asynccontextmanager
    async def lease(self, requests: int = 1) -> AsyncIterator[Any]:
        async with self._router.lease(requests) as index:
            yield self._clients[index]


@dataclass(frozen=True)
class RewardReplicas:
    endpoints: Endpoints
    wake: Callable[[], Any]
    sleep: Callable[[], Any]

    @property
    def is_colocated(self) -> bool:
        return not self.endpoints.spec.config.enable_resource_pool


def start_replicas(spec: RewardModelSpec, pool: Pool, run_folder: Path, stack: contextlib.ExitStack) -> RewardReplicas:
    """On the trainer's pool they are left asleep."""
    rollout = spec.config.rollout
    dtype = rollout.dtype_beside(pool.dtype)
    if rollout.name == "embedded":
        replicas = _start_embedded(spec, pool, dtype)
    else:
        replicas = _start_servers(spec, pool, dtype, run_folder / "servers" / spec.key, stack)
    (replicas.sleep if replicas.is_colocated else replicas.wake)()
    count = pool.shape.nodes * (pool.devices_per_node // rollout.devices_per_replica)
    place = "the trainer's devices" if replicas.is_colocated else "its own pool"
    logger.info("%s: %d %s replica(s) on %s.", spec.key, count, rollout.name, place)
    return replicas


def _start_embedded(spec: RewardModelSpec, pool: Pool, dtype: str) -> RewardReplicas:
    config = spec.config
    path_key = f"{spec.key}.model_path"
    ranks = range(pool.size)
    hosted: Hosted[FrozenModel]
    if spec.labels:
        hosted = classifiers = pool.host(spec.key, FrozenClassifier, config, path_key, dtype)
        # One runs while the next waits.
        endpoints = Endpoints(spec, [_EmbeddedClassifier(classifiers, rank) for rank in ranks], 2)
    else:
        checks = StartupChecks()
        fast_paths = checks.of_model(pool, open_language_model, config.model, path_key, spec.context_length)
        hosted = generators = pool.host(spec.key, FrozenGenerator, config, path_key, dtype, fast_paths)
        generators.call(FrozenModel.wake)
        checks.of_decoders(pool, generators)
        endpoints = Endpoints(spec, [EmbeddedClient(generators, rank) for rank in ranks], config.rollout.max_num_seqs)
    rest = FrozenModel.sleep if config.rollout.free_cache_engine else FrozenModel.wake
    return RewardReplicas(endpoints, lambda: hosted.call(FrozenModel.wake), lambda: hosted.call(rest))


def _start_servers(
    spec: RewardModelSpec, pool: Pool, dtype: str, logs: Path, stack: contextlib.ExitStack
) -> RewardReplicas:
    server_spec = ServerSpec(
        spec.config.rollout,
        spec.config.model,
        spec.context_length,
        spec.vocabulary_size,
        dtype,
        pool.device_type,
        role="classifier" if spec.labels else "generator",
        section=f"{spec.key}.rollout",
    )
    fleet = Fleet(pool, server_spec, logs)
    stack.callback(fleet.close)
    fleet.start()
    clients = [_ServedClassifier(server) if spec.labels else ServerClient(server, None) for server in fleet.servers]
    return RewardReplicas(Endpoints(spec, clients, fleet.sequences_per_server), fleet.wake, fleet.sleep)
