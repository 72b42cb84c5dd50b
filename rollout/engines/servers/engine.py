"""The engine that generates on a fleet of servers."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from typing import Any

from rollout.engines.log_prob_check import CHECKED_SYNCS, LogProbCheck
from rollout.engines.occupancy import Occupancy
from rollout.engines.router import Router
from rollout.engines.servers.fleet import Fleet
from rollout.engines.servers.sync import WeightSync
from workers.cluster.waiting import result_of, wait_all
from workers.decoding.requests import Generation, Request
from workers.roles.handles import TrainedRole


@dataclass(frozen=True)
class ServerClient:
    server: Any
    weight_version: str | None  # None for a model that never changes.
    # The server's data-parallel rank. None leaves it to the request's group, which for a judge is its prompt's hash.
    data_rank: int | None = None

    def submit(self, request: Request) -> Any:
        if self.data_rank is not None:
            request = replace(request, group=self.data_rank)
        return self.server.generate.remote(request, self.weight_version)

    async def generate(self, request: Request) -> Generation:
        generation: Generation = await result_of(self.submit(request))
        return generation

    async def classify(self, ids: list[int]) -> list[float]:
        logits: list[float] = await result_of(self.server.classify.remote(ids))
        return logits


class ServerEngine:
    def __init__(self, fleet: Fleet, actor: TrainedRole, check: LogProbCheck) -> None:
        self._fleet = fleet
        self._actor = actor
        self._check = check
        self._sync = WeightSync(fleet, actor)
        self._syncs = 0
        fleet.refill = lambda index: self._sync.refill(index, str(self._syncs))
        # Each data-parallel rank has its own queue and prefix cache, so each is routed to by itself.
        self._places = []
        for rank in range(fleet.data_ranks_per_server):
            self._places += [(server, rank) for server in range(len(fleet.servers))]
        # Twice what a rank runs at once, so that its queue does not run dry between groups.
        self._router = Router(len(self._places), 2 * fleet.spec.config.max_num_seqs)
        self.occupancy = Occupancy(len(self._places))

    def sync_weights(self) -> None:
        self._syncs += 1
        self._sync.run(str(self._syncs))
        if self._syncs <= CHECKED_SYNCS:
            self.check_log_probs()

    @contextlib.asynccontextmanager
    async def lease(self, group: int, samples: int) -> AsyncIterator[ServerClient]:
        async with self._router.lease(samples) as index:
            with self.occupancy.holding(index):
                yield self._client(*self._places[index])

    def wake(self) -> None:
        if self._fleet.asleep:
            self._sync.run(str(self._syncs))

    def expect(self, groups: int, samples: int) -> None:
        """Servers batch requests as they come."""

    def abort(self) -> None:
        self._fleet.tell_all(self._fleet.dialect.abort())

    def sleep(self) -> None:
        if self._fleet.pool is self._actor.pool:
            self._fleet.sleep()
        else:  # A restart takes the actor's weights, which must not change meanwhile.
            self._fleet.wait_until_usable()

    def check_log_probs(self) -> None:
        fleet = self._fleet
        calls = {}
        for server, rank in self._places:
            name = f"{fleet.spec.config.name} server {server}"
            if fleet.data_ranks_per_server > 1:
                name += f" (data-parallel rank {rank})"
            calls[name] = [self._client(server, rank).submit(request) for request in self._check.requests]
        replies = {name: wait_all(own, "the servers' log-prob check") for name, own in calls.items()}
        self._check.verify(self, self._syncs, replies, f"See its log in {fleet.logs}.")

    def _client(self, server: int, data_rank: int) -> ServerClient:
        return ServerClient(self._fleet.servers[server], str(self._syncs), data_rank)
