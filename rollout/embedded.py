"""The embedded engine: one replica on each of the actor's devices."""

import contextlib
from dataclasses import dataclass

from configs.schema import RolloutConfig
from workers.cluster.pool import Hosted, Pool
from workers.decoding.replica import ActorReplica, Replica
from workers.decoding.requests import Generation, Request
from workers.training.shard import TrainedShard


@dataclass(frozen=True)
class EmbeddedClient:
    replicas: Hosted[Replica]
    rank: int

    async def generate(self, request: Request) -> Generation:
        return await self.replicas.submit(self.rank, Replica.submit, Replica.serve, request)


class EmbeddedEngine:
    def __init__(self, pool: Pool, actor: Hosted[TrainedShard], config: RolloutConfig) -> None:
        self._replicas = pool.host("engine", ActorReplica, actor.resident, config)
        self._asleep = True

    def lease(self, group: int, samples: int) -> contextlib.AbstractAsyncContextManager[EmbeddedClient]:
        # Not by load: what shares a batch must follow from the data alone, or the bits would vary between runs.
        return contextlib.nullcontext(EmbeddedClient(self._replicas, group % self._replicas.size))

    def sync_weights(self) -> None:
        self._replicas.call(ActorReplica.load_weights)
        self._asleep = False

    def wake(self) -> None:
        if self._asleep:
            self.sync_weights()

    def expect(self, groups: int, samples: int) -> None:
        size = self._replicas.size
        self._replicas.scatter(Replica.expect, [len(range(rank, groups, size)) * samples for rank in range(size)])

    def abort(self) -> None:
        self._replicas.interrupt(Replica.abort)

    def sleep(self) -> None:
        self._replicas.call(ActorReplica.release)
        self._asleep = True
