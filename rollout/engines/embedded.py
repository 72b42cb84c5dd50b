"""The embedded engine: one replica on each device of its pool."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from configs.errors import Findings
from configs.roles import EngineSpec
from configs.schema import RolloutConfig
from rollout.engines.backend import Connect, ServedModel
from rollout.engines.log_prob_check import CHECKED_SYNCS, LogProbCheck, Probe
from rollout.engines.protocol import ClassifierClient, Engine, EngineClient, FrozenEngine, OnTokens
from rollout.engines.streaming import generate_and_follow
from workers.checks.startup import StartupChecks
from workers.cluster.pool import Hosted, Pool
from workers.decoding.feeds import Cursor
from workers.decoding.frozen import FrozenClassifier, FrozenGenerator, FrozenModel
from workers.decoding.replica import Replica
from workers.decoding.requests import Ending, Generation, Request, Round
from workers.decoding.weights import ActorReplica, PolicyReplica
from workers.roles.roster import Roles, allowed_fast_paths
from workers.training.bridge import Bridge
from workers.training.buckets import BucketStream
from workers.training.changes import Extent


@dataclass(frozen=True)
class EmbeddedClient:
    replicas: Hosted[Replica]
    rank: int

    async def generate(self, request: Request) -> Generation:
        return await self.replicas.submit(self.rank, Replica.submit, Replica.serve, request)

    async def stream(self, request: Request, on_tokens: OnTokens) -> Generation:
        return await generate_and_follow(self.generate, self._tokens_after, request, on_tokens)

    async def _tokens_after(self, cursor: Cursor) -> list[int]:
        return await self.replicas.submit(self.rank, Replica.tokens_after, None, cursor)


@dataclass(frozen=True)
class _ClientInRounds(EmbeddedClient):
    async def generate(self, request: Request) -> Generation:
        return await self.replicas.submit(self.rank, Replica.join_rounds, None, request)


@dataclass(frozen=True)
class EmbeddedRounds:
    replicas: Hosted[Replica]

    @property
    def clients(self) -> Sequence[EngineClient]:
        return [_ClientInRounds(self.replicas, rank) for rank in range(self.replicas.size)]

    async def run(self, rounds: Sequence[Round]) -> list[Ending]:
        calls = [self.replicas.ask(rank, Replica.run_round, own) for rank, own in enumerate(rounds)]
        try:
            return [ending for own in await asyncio.gather(*calls) for ending in own]
        except BaseException:  # The others may be waiting for requests that will now never come.
            self.replicas.signal(Replica.abort)
            raise

    async def end(self) -> None:
        await asyncio.to_thread(self.replicas.call, Replica.end_rounds)


@dataclass(frozen=True)
class EmbeddedClassifier:
    replicas: Hosted[FrozenClassifier]
    rank: int

    async def classify(self, ids: list[int]) -> list[float]:
        return await self.replicas.ask(self.rank, FrozenClassifier.logits, ids)


def _answer_probes(replica: Replica, requests: Sequence[Request]) -> list[Generation]:
    futures = [replica.submit(request) for request in requests]
    replica.serve()
    return [future.result() for future in futures]


class _EmbeddedEngine(ABC):
    def __init__(
        self, pool: Pool, replicas: Hosted[PolicyReplica], roles: Roles, config: RolloutConfig, check: LogProbCheck
    ) -> None:
        if roles.actor.spec.routing_replay == "R3":
            replicas.call(Replica.record_routes)
        self._pool = pool
        self._startup = roles.checks
        assert roles.actor.spec.engine
        self._mtp = roles.actor.spec.engine.mtp
        self._replicas = replicas
        self._check = check
        self._syncs = 0
        self.clients = [EmbeddedClient(replicas, rank) for rank in range(replicas.size)]
        self.capacity = config.max_num_seqs
        self.rounds = EmbeddedRounds(replicas)

    @abstractmethod
    def wake(self) -> None: ...

    @abstractmethod
    def sleep(self) -> None: ...

    @abstractmethod
    def _load_weights(self) -> None: ...

    def sync_weights(self) -> None:
        self._syncs += 1
        self._load_weights()
        if self._syncs == 1:
            self._startup.of_decoders(self._pool, self._replicas)
            if self._mtp.is_on:  # That check may have given up the path that drafts need.
                self._replicas.call(Replica.use_drafts, self._mtp.num_speculative_tokens)
        if self._syncs <= CHECKED_SYNCS:
            self.check_log_probs()

    def check_log_probs(self) -> None:
        answers = self._replicas.call(_answer_probes, self._check.requests)
        replies = {f"embedded replica {rank}": own for rank, own in enumerate(answers)}
        self._check.verify(self, self._syncs, replies, "Try trainer.precision=fp32, or another engine.")

    def count_steps(self) -> int:
        return max(self._replicas.call(Replica.count_steps))

    def abort(self) -> None:
        self._replicas.interrupt(Replica.abort)


class ColocatedEngine(_EmbeddedEngine):
    _replicas: Hosted[ActorReplica]

    def __init__(self, roles: Roles, config: RolloutConfig, check: LogProbCheck) -> None:
        actor = roles.actor
        replicas = actor.pool.host("engine", ActorReplica, actor.shards.resident, config)
        super().__init__(actor.pool, replicas, roles, config, check)
        self._asleep = True

    def _load_weights(self) -> None:
        self._replicas.call(ActorReplica.load_weights)
        self._asleep = False

    def wake(self) -> None:
        if self._asleep:
            self._load_weights()

    def sleep(self) -> None:
        self._replicas.call(ActorReplica.release)
        self._asleep = True


class OwnPoolEngine(_EmbeddedEngine):
    def __init__(self, pool: Pool, roles: Roles, config: RolloutConfig, check: LogProbCheck) -> None:
        actor = roles.actor
        skeleton = actor.shards.call_on(0, lambda shard: shard.skeleton)
        replicas = pool.host("engine", PolicyReplica, skeleton, actor.fast_paths, config)
        super().__init__(pool, replicas, roles, config, check)
        self._actor = actor
        size = config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        self._stream = actor.pool.host(
            "weight stream", BucketStream, actor.shards.resident, pool.dtype, size, False, False
        )
        self._bridge = Bridge(actor.pool, self._stream, pool)

    def _load_weights(self) -> None:
        for _ in self._bridge.crossings():
            self._replicas.call(PolicyReplica.load_bucket, self._bridge.inlets.resident)
        self._stream.call(BucketStream.limit_to, Extent.CHANGED)  # The replicas keep the rest.
        self._actor.rest()

    def wake(self) -> None:
        """It never sleeps."""

    def sleep(self) -> None:
        """Nothing else wants its devices."""


class EmbeddedBackend:
    def check(
        self, engine: EngineSpec, device_type: str, devices_per_node: int, is_here: bool, findings: Findings
    ) -> None:
        """It needs nothing that the trainer does not."""

    def start_policy(self, model: ServedModel, pool: Pool, logs: Path, stack: contextlib.ExitStack) -> Connect:
        """Its replicas are made from the actor, so nothing starts before that."""
        config = model.engine.config

        def connect(roles: Roles, probe: Probe) -> Engine:
            check = LogProbCheck(roles.actor, config, probe, model.context_length)
            if model.is_colocated:
                return ColocatedEngine(roles, config, check)
            return OwnPoolEngine(pool, roles, config, check)

        return connect

    def start_frozen(self, model: ServedModel, pool: Pool, logs: Path, stack: contextlib.ExitStack) -> FrozenEngine:
        config = model.engine.config
        dtype = config.dtype_beside(pool.dtype)
        replicas: Hosted[FrozenModel]
        clients: Sequence[EngineClient] | Sequence[ClassifierClient]
        if model.task == "classifier":
            replicas = classifiers = pool.host(model.role.name, FrozenClassifier, model.role, dtype)
            clients = [EmbeddedClassifier(classifiers, rank) for rank in range(pool.size)]
            capacity = 2  # One runs while the next waits.
        else:
            replicas = generators = _start_generators(model, pool, dtype)
            clients = [EmbeddedClient(generators, rank) for rank in range(pool.size)]
            capacity = config.max_num_seqs
        rest = FrozenModel.sleep if config.free_cache_engine else FrozenModel.wake
        return FrozenEngine(
            clients,
            capacity,
            watches_progress=False,
            wake=lambda: replicas.call(FrozenModel.wake),
            sleep=lambda: replicas.call(rest),
        )


def _start_generators(model: ServedModel, pool: Pool, dtype: str) -> Hosted[FrozenGenerator]:
    checks = StartupChecks()
    fast_paths = allowed_fast_paths(model.role, pool, checks, model.context_length)
    generators = pool.host(model.role.name, FrozenGenerator, model.role, model.engine.config, dtype, fast_paths)
    generators.call(FrozenModel.wake)
    checks.of_decoders(pool, generators)
    return generators
