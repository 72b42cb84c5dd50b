"""The embedded engine: one replica on each of the actor's devices."""

import asyncio
import contextlib
from dataclasses import dataclass

from configs.schema import RolloutConfig
from workers.cluster.pool import Hosted, Pool
from workers.decoding.replica import Replica
from workers.decoding.requests import Generation, Request
from workers.training.shard import TrainedShard


@dataclass(frozen=True)
class EmbeddedClient:
    replicas: Hosted[Replica]
    rank: int

    async def generate(self, request: Request) -> Generation:
        return await self.replicas.submit(self.rank, Replica.submit, request)


class EmbeddedEngine:
    def __init__(self, pool: Pool, actor: Hosted[TrainedShard], config: RolloutConfig) -> None:
        self._replicas = pool.host("engine", Replica, actor.resident, config)

    def lease(self, group: int, samples: int) -> contextlib.AbstractAsyncContextManager[EmbeddedClient]:
        # Not by load: what shares a batch must follow from the data alone, or the bits would vary between runs.
        return contextlib.nullcontext(EmbeddedClient(self._replicas, group % self._replicas.size))

    def sync_weights(self) -> None:
        self._replicas.call(Replica.load_weights)

    async def serve(self, groups: int, samples: int) -> None:
        size = self._replicas.size
        expected = [len(range(rank, groups, size)) * samples for rank in range(size)]
        await asyncio.gather(*self._replicas.start(Replica.serve, expected))

    def abort(self) -> None:
        self._replicas.interrupt(Replica.abort)

    def sleep(self) -> None:
        self._replicas.call(Replica.release)
