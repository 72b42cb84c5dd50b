"""The engine that generates on a fleet of servers."""

from dataclasses import dataclass, replace
from typing import Any

from rollout.engines.log_prob_check import CHECKED_SYNCS, LogProbCheck
from rollout.engines.protocol import OnTokens, ScoreRequest, Scores
from rollout.engines.servers.fleet import Fleet
from rollout.engines.servers.sync import WeightSync
from rollout.engines.streaming import generate_and_follow
from workers.cluster.waiting import result_of, wait_all
from workers.decoding.feeds import Cursor
from workers.decoding.requests import Generation, Request
from workers.roles.handles import TrainedRole

_SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclass(frozen=True)
class ServerClient:
    server: Any
    # The server's data-parallel rank. None leaves it to the request's group, which for a judge is its prompt's hash.
    data_rank: int | None = None

    def submit(self, request: Request) -> Any:
        if self.data_rank is not None:
            request = replace(request, group=self.data_rank)
        if request.drawn:  # A server may begin its noise anew with each request, and would repeat the earlier tokens'.
            request = replace(request, seed=(request.seed + request.drawn * _SEED_STRIDE) % 2**63)
        return self.server.generate.remote(request)

    async def generate(self, request: Request) -> Generation:
        generation: Generation = await result_of(self.submit(request))
        return generation

    async def stream(self, request: Request, on_tokens: OnTokens) -> Generation:
        return await generate_and_follow(self.generate, self._tokens_after, request, on_tokens)

    async def classify(self, ids: list[int]) -> list[float]:
        logits: list[float] = await result_of(self.server.classify.remote(ids))
        return logits

    async def score(self, request: ScoreRequest) -> Scores:
        scores: Scores = await result_of(self.server.score.remote(request))
        return scores

    async def _tokens_after(self, cursor: Cursor) -> list[int]:
        tokens: list[int] = await result_of(self.server.tokens_after.remote(cursor))
        return tokens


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
        self.clients = [ServerClient(fleet.servers[server], rank) for server, rank in self._places]
        self.capacity = fleet.spec.config.max_num_seqs
        self.rounds = None  # Servers batch requests as they come.

    def sync_weights(self) -> None:
        self._syncs += 1
        self._sync.run(str(self._syncs))
        self.expect_version(str(self._syncs))
        if self._syncs <= CHECKED_SYNCS:
            self.check_log_probs()

    def expect_version(self, version: str) -> None:
        wait_all([server.expect_version.remote(version) for server in self._fleet.servers], "the servers' actors")

    def wake(self) -> None:
        if self._fleet.asleep:
            self._sync.run(str(self._syncs))

    def count_steps(self) -> None:
        """Servers do not say."""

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
        for (server, rank), client in zip(self._places, self.clients, strict=True):
            name = f"{fleet.spec.config.name} server {server}"
            if fleet.data_ranks_per_server > 1:
                name += f" (data-parallel rank {rank})"
            calls[name] = [client.submit(request) for request in self._check.requests]
        replies = {name: wait_all(own, "the servers' log-prob check") for name, own in calls.items()}
        self._check.verify(self, self._syncs, replies, f"See its log in {fleet.logs}.")
