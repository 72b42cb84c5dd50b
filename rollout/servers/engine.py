"""The engine that generates on a fleet of servers."""

import contextlib
import logging
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from configs.errors import LockstepError
from rollout.occupancy import Occupancy
from rollout.servers.fleet import Fleet
from rollout.servers.router import Router
from rollout.servers.sync import WeightSync
from workers.batch import TokenBatch
from workers.cluster.waiting import result_of, wait_all
from workers.decoding.requests import Generation, Request, Sampling
from workers.training.roles import TrainedRole

logger = logging.getLogger("lockstep")

# The first sync shows a server that differs from the actor. The second shows one that does not follow it.
_CHECKED_SYNCS = 2
_PROBES, _PROBE_TOKENS = 8, 16


@dataclass(frozen=True)
class ServerClient:
    server: Any
    weight_version: str | None  # None for a model that never changes.

    async def generate(self, request: Request) -> Generation:
        generation: Generation = await result_of(self.server.generate.remote(request, self.weight_version))
        return generation


class ServerEngine:
    def __init__(self, fleet: Fleet, actor: TrainedRole, probe_prompt: Sequence[int], actor_offloads: bool) -> None:
        self._fleet = fleet
        self._actor = actor
        self._config = fleet.spec.config
        self._probe_prompt = tuple(probe_prompt[: max(1, fleet.spec.context_length - _PROBE_TOKENS)])
        self._take_turns = actor_offloads and self._config.free_cache_engine
        self._sync, self._syncs = WeightSync(fleet, actor), 0
        fleet.refill = lambda index: self._sync.refill(index, str(self._syncs))
        # Twice what a server runs at once, so that its queue does not run dry between groups.
        self._router = Router(len(fleet.servers), 2 * fleet.sequences_per_server)
        self.occupancy = Occupancy(len(fleet.servers))

    def sync_weights(self) -> None:
        self._syncs += 1
        self._sync.run(str(self._syncs))
        if self._syncs <= _CHECKED_SYNCS:
            self.check_log_probs()

    @contextlib.asynccontextmanager
    async def lease(self, group: int, samples: int) -> AsyncIterator[ServerClient]:
        async with self._router.lease(samples) as index:
            with self.occupancy.holding(index):
                yield ServerClient(self._fleet.servers[index], str(self._syncs))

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
        """Samples from each server without top-k or top-p, where all engines' log-probs mean what the actor's do."""
        config = self._config
        prompt = self._probe_prompt
        servers = self._fleet.servers
        length = min(_PROBE_TOKENS, self._fleet.spec.context_length - len(prompt))
        requests = [
            Request(prompt, Sampling(config.log_prob_temperature), length, seed, seed) for seed in range(_PROBES)
        ]
        calls = [server.generate.remote(request, str(self._syncs)) for server in servers for request in requests]
        replies: list[Generation] = wait_all(calls, "the servers' log-prob check")
        if self._take_turns:  # An actor that offloads may not fit beside the servers.
            self.sleep()
        responses = [reply.token_ids for reply in replies]
        count = len(replies)
        batch = TokenBatch.from_rows([prompt] * count, responses, [[1] * len(ids) for ids in responses], [0] * count)
        differences = np.abs(
            self._actor.scores(batch, config.pass_limits) - np.concatenate([r.log_probs for r in replies])
        )
        gaps = [float(part.mean()) for part in np.split(differences, batch.action_offsets[_PROBES:-1:_PROBES])]
        worst = int(np.argmax(gaps))
        if not gaps[worst] <= config.max_log_prob_gap:
            raise LockstepError(
                f"After weight sync {self._syncs}, the log-probs of {config.name} server {worst} differ from the "
                f"actor's by {gaps[worst]:.3g} on average, so it does not hold the actor's model. See its log in "
                f"{self._fleet.logs}. If quantization or precision explains the gap, raise "
                f"actor_rollout_ref.rollout.max_log_prob_gap (now {config.max_log_prob_gap:g})."
            )
        self.wake()
        logger.info("After weight sync %d, server and actor log-probs differ by %.2g.", self._syncs, gaps[worst])
