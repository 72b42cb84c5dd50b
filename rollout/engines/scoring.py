"""Has a frozen model's servers give the log-probs of tokens that another model sampled."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from configs.roles import RoleSpec
from rollout.engines.protocol import FrozenEngine, ScoreRequest, Scores, ScoringClient
from workers.cluster.pool import Pool
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import CANDIDATES, LOG_PROBS, TOP_IDS, TOP_LOG_PROBS, Columns


@dataclass
class ServedReader:
    """A `Reader`. Of `CANDIDATES` it reads only their number, and gives that many of its likeliest tokens."""

    spec: RoleSpec
    pool: Pool
    engine: FrozenEngine

    def read(self, batch: TokenBatch) -> Columns:
        top_k = batch.columns[CANDIDATES].shape[1] if CANDIDATES in batch.columns else 0
        self.engine.wake()
        scores = asyncio.run(self._score(batch, top_k))
        if self.spec.pool is None:
            self.engine.sleep()
        parts = map(np.concatenate, zip(*scores, strict=True))
        return Columns(dict(zip([LOG_PROBS, TOP_IDS, TOP_LOG_PROBS], parts, strict=True)))

    async def _score(self, batch: TokenBatch, top_k: int) -> list[Scores]:
        clients = cast(Sequence[ScoringClient], self.engine.clients)
        places = [asyncio.Semaphore(self.engine.capacity) for _ in clients]

        async def score(sequence: int) -> Scores:
            replica = batch.groups[sequence] % len(clients)  # A group's prompt stays in one prefix cache.
            async with places[replica]:
                ids = batch.tokens[batch.offsets[sequence] : batch.offsets[sequence + 1]].tolist()
                positions = batch.action_positions(sequence).tolist()
                return await clients[replica].score(ScoreRequest(ids, positions, top_k, batch.media_of(sequence)))

        return await asyncio.gather(*map(score, np.flatnonzero(batch.action_counts).tolist()))
