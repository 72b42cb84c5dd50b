"""The embedded engine: one replica on each device of its pool."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from configs.schema import RolloutConfig
from rollout.occupancy import Occupancy
from workers.cluster.pool import Hosted, Pool
from workers.decoding.replica import Replica
from workers.decoding.requests import Generation, Request
from workers.decoding.weights import ActorReplica, PolicyReplica
from workers.training.buckets import BucketStream, stored_buckets
from workers.training.roles import TrainedRole


@dataclass(frozen=True)
class EmbeddedClient:
    replicas: Hosted[Replica]
    rank: int

    async def generate(self, request: Request) -> Generation:
        return await self.replicas.submit(self.rank, Replica.submit, Replica.serve, request)


class _EmbeddedEngine:
    _replicas: Hosted[PolicyReplica]
    occupancy: Occupancy

    @contextlib.asynccontextmanager
    async def lease(self, group: int, samples: int) -> AsyncIterator[EmbeddedClient]:
        # Not by load: what shares a batch must follow from the data alone, or the bits would vary between runs.
        with self.occupancy.holding(rank := group % self._replicas.size):
            yield EmbeddedClient(self._replicas, rank)

    def expect(self, groups: int, samples: int) -> None:
        size = self._replicas.size
        self._replicas.scatter(Replica.expect, [len(range(rank, groups, size)) * samples for rank in range(size)])

    def abort(self) -> None:
        self._replicas.interrupt(Replica.abort)


class ColocatedEngine(_EmbeddedEngine):
    _replicas: Hosted[ActorReplica]

    def __init__(self, actor: TrainedRole, config: RolloutConfig) -> None:
        self._replicas = actor.pool.host("engine", ActorReplica, actor.shards.resident, config)
        self._asleep = True
        self.occupancy = Occupancy(actor.pool.size)

    def sync_weights(self) -> None:
        self._replicas.call(ActorReplica.load_weights)
        self._asleep = False

    def wake(self) -> None:
        if self._asleep:
            self.sync_weights()

    def sleep(self) -> None:
        self._replicas.call(ActorReplica.release)
        self._asleep = True


class OwnPoolEngine(_EmbeddedEngine):
    def __init__(self, pool: Pool, actor: TrainedRole, config: RolloutConfig) -> None:
        skeleton = actor.shards.call(lambda shard: None if shard.device.rank else shard.skeleton)[0]
        assert skeleton is not None
        self._actor = actor
        self._replicas = pool.host("engine", PolicyReplica, skeleton, actor.packs, config)
        self.occupancy = Occupancy(pool.size)
        size = config.checkpoint_engine.update_weights_bucket_megabytes * 2**20
        self._stream = actor.pool.host(
            "weight stream", BucketStream, actor.shards.resident, pool.dtype, size, False, False
        )

    def sync_weights(self) -> None:
        for bucket in stored_buckets(self._stream):
            self._replicas.call(PolicyReplica.load_bucket, bucket)
        self._actor.rest()

    def wake(self) -> None:
        """It never sleeps."""

    def sleep(self) -> None:
        """Nothing else wants its devices."""
