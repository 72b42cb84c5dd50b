"""Chooses a replica of a reward model for each group of requests."""

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Router:
    """Groups are served first come, first served. One waits here, not in a server's queue, until some server has room.

    So a server whose answers were short takes more of the work. All calls must come from one event loop.
    """

    def __init__(self, servers: int, capacity: int) -> None:
        self._loads = [0] * servers
        self._capacity = capacity
        self._turn = asyncio.Lock()
        self._freed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def lease(self, sessions: int) -> AsyncIterator[int]:
        """The least-loaded server. An idle one takes a group of any size."""
        async with self._turn:
            while not self._has_room(sessions):
                self._freed.clear()
                await self._freed.wait()
            server = self._loads.index(min(self._loads))
            self._loads[server] += sessions
        try:
            yield server
        finally:
            self._loads[server] -= sessions
            self._freed.set()

    def _has_room(self, sessions: int) -> bool:
        least = min(self._loads)
        return least == 0 or least + sessions <= self._capacity
