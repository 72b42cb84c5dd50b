"""The Ray actor that launches one server and owns it. All requests go through it, so loopback is enough."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any, TypeVar

from configs.errors import LockstepError
from rollout.engines.protocol import ScoreRequest, Scores
from rollout.engines.servers.command import DIALECTS
from rollout.engines.servers.connection import Connection, ServerFault, Unresponsive
from rollout.engines.servers.dialect import Call, ServerSpec, Span
from rollout.engines.servers.followers import Follower, Followers
from rollout.engines.servers.part import ServerPart, Site
from rollout.engines.servers.process import reserve_port
from workers.cluster.faults import WorkerLost
from workers.decoding.feeds import Cursor, Feeds
from workers.decoding.requests import Generation, Request

T = TypeVar("T")
_RESTARTS_PER_REQUEST = 2  # More would suggest that the request is what kills it.


class Server:
    """When a process is lost, requests wait here while the fleet brings all up anew, and are then sent again."""

    async def launch(self, spec: ServerSpec, site: Site, key: str, followers: Sequence[Follower] = ()) -> None:
        self._spec = spec
        self._key = key
        self._weight_version: str | None = None  # It stays None for a model that never changes.
        self._first = ServerPart()
        self._followers = Followers(followers)
        await asyncio.gather(self._followers.prepare(spec, key), self._first.prepare(spec, site, key))
        self._addresses = (site.address, *(each.site.address for each in followers))
        self._reservations = [reserve_port(site.address) for _ in range(2)] if followers else []
        self._losses: asyncio.Queue[str | None] = asyncio.Queue()
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._feeds = Feeds()
        self._given_up = ""  # Why, if it was lost and could not be restarted.
        self._usable = asyncio.Event()
        self._usable.set()
        await self._start()

    async def address(self) -> tuple[str, str]:
        """Its URL on its own node, and its key."""
        return self._url, self._key

    async def next_loss(self) -> str | None:
        """Waits until a process is lost, and says how. None once it is stopped."""
        return await self._losses.get()

    async def relaunch(self) -> None:
        await self._connection.close()
        await asyncio.gather(self._followers.kill(), self._first.kill())
        await self._start()

    async def resume(self, failure: str = "") -> None:
        self._given_up = failure
        self._usable.set()

    async def until_usable(self) -> None:
        has_died = self._first.process.exit_code is not None
        fault = ServerFault("has died") if has_died else self._followers.loss
        if fault and not self._given_up:
            await self._lose(fault)
        await self._usable.wait()
        if self._given_up:
            raise WorkerLost(self._given_up)

    async def startup_status(self) -> str | None:
        """None when it is ready, and until then the last line of its log."""
        async with self._reporting_faults():
            if self._first.process.exit_code is not None or self._followers.loss:
                raise ServerFault("did not start")
            if await self._connection.is_healthy():
                return None
            lines = [await self._first.last_line(), *await self._followers.last_lines()]
            if lines != self._last_lines:
                self._heard(lines)
            limit = self._spec.config.server_timeout
            if time.monotonic() - self._last_spoke > limit:
                raise ServerFault(f"logged nothing for {limit:g} s ({self._spec.section}.server_timeout)")
            return lines[0]

    async def expect_version(self, weight_version: str) -> None:
        self._weight_version = weight_version

    async def generate(self, request: Request) -> Generation:
        feed = self._feeds.named(request.feed) if request.feed else None
        return await self._across_restarts(lambda: self._connection.generate(request, self._weight_version, feed))

    async def tokens_after(self, cursor: Cursor) -> list[int]:
        return await asyncio.wrap_future(self._feeds.after(cursor))

    async def classify(self, ids: list[int]) -> list[float]:
        return await self._across_restarts(lambda: self._connection.classify(ids))

    async def score(self, request: ScoreRequest) -> Scores:
        return await self._across_restarts(lambda: self._connection.score(request))

    async def control(self, calls: Sequence[Call]) -> None:
        async with self._reporting_faults():
            await self._followers.while_all_run(self._connection.control(calls))

    async def stop(self) -> None:
        if hasattr(self, "_connection"):
            self._losses.put_nowait(None)
            await self._connection.close()
            await asyncio.gather(self._followers.stop(), self._first.stop())
            for reservation in self._reservations:
                reservation.close()

    async def _start(self) -> None:
        """No part is waited for, since each waits for all the others."""
        ports = [reservation.getsockname()[1] for reservation in self._reservations]
        spans = [Span(self._addresses, node, *ports) for node in range(len(self._addresses))] if ports else []
        await self._first.start(spans[0] if spans else None)
        self._url = f"http://127.0.0.1:{self._first.port}"
        self._connection = Connection(self._url, self._key, DIALECTS[self._spec.config.name], self._spec)
        await self._followers.start(spans[1:])
        self._heard([])

    def _heard(self, lines: list[str]) -> None:
        self._last_lines = lines
        self._last_spoke = time.monotonic()

    async def _across_restarts(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        for _ in range(_RESTARTS_PER_REQUEST + 1):
            await self.until_usable()
            task = asyncio.create_task(self._unless_lost(attempt))
            self._in_flight.add(task)
            try:
                await asyncio.wait([task])
            finally:
                self._in_flight.discard(task)
                task.cancel()
            if not task.cancelled():
                return task.result()
        fault = ServerFault(f"was lost {_RESTARTS_PER_REQUEST + 1} times during one request")
        raise WorkerLost(await self._described(fault))

    async def _unless_lost(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async with self._reporting_faults():
            try:
                return await self._followers.while_all_run(attempt())
            except ServerFault as fault:
                # A server whose engine has died answers with errors for a moment.
                if not isinstance(fault, Unresponsive) and await self._connection.is_healthy():
                    raise
                await self._lose(fault)
                raise asyncio.CancelledError from None

    async def _lose(self, fault: ServerFault) -> None:
        if self._usable.is_set():
            self._usable.clear()
            for task in self._in_flight - {asyncio.current_task()}:
                task.cancel()
            await asyncio.shield(self._announce(fault))  # Even if the request that met it is given up.

    async def _announce(self, fault: ServerFault) -> None:
        self._losses.put_nowait(await self._described(fault))

    @contextlib.asynccontextmanager
    async def _reporting_faults(self) -> AsyncIterator[None]:
        try:
            yield
        except ServerFault as fault:
            kind = WorkerLost if isinstance(fault, Unresponsive) else LockstepError
            raise kind(await self._described(fault)) from None

    async def _described(self, fault: ServerFault) -> str:
        first = f"The {self._spec.config.name} server {fault}. {await self._first.report()}"
        return "\n".join([first, *await self._followers.reports()])
