"""The parts of a server on its other nodes, as its first node sees them."""

import asyncio
import contextlib
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple, TypeVar

from ray.exceptions import RayError

from rollout.engines.servers.connection import Unresponsive
from rollout.engines.servers.dialect import ServerSpec, Span
from rollout.engines.servers.part import Site

T = TypeVar("T")
_ANSWER_SECONDS = 10.0


class Follower(NamedTuple):
    part: Any  # The actor of a `ServerPart`.
    site: Site


class Followers:
    """A server on one node has none. When one ends, the first part may notice nothing and wait for it for ever."""

    def __init__(self, followers: Sequence[Follower]) -> None:
        self._followers = followers
        self._watches: list[asyncio.Task[str]] = []

    async def prepare(self, spec: ServerSpec, key: str) -> None:
        await asyncio.gather(*(part.prepare.remote(spec, site, key) for part, site in self._followers))

    async def start(self, spans: Sequence[Span]) -> None:
        await asyncio.gather(*(each.part.start.remote(span) for each, span in zip(self._followers, spans, strict=True)))
        self._watches = [asyncio.create_task(_until_lost(each)) for each in self._followers]

    @property
    def loss(self) -> Unresponsive | None:
        return next((Unresponsive(watch.result()) for watch in self._watches if watch.done()), None)

    async def while_all_run(self, work: Coroutine[Any, Any, T]) -> T:
        task = asyncio.create_task(work)
        try:
            while not task.done():
                if loss := self.loss:
                    raise loss
                await asyncio.wait([task, *self._watches], return_when=asyncio.FIRST_COMPLETED)
            return task.result()
        finally:
            task.cancel()

    async def last_lines(self) -> list[str]:
        return await asyncio.gather(*(part.last_line.remote() for part, _ in self._followers))

    async def reports(self) -> list[str]:
        return await asyncio.gather(*map(_report, self._followers))

    async def kill(self) -> None:
        self._stop_watching()
        await asyncio.gather(*(part.kill.remote() for part, _ in self._followers))

    async def stop(self) -> None:
        self._stop_watching()
        # The process of a dead actor has ended with it.
        await asyncio.gather(*(part.stop.remote() for part, _ in self._followers), return_exceptions=True)

    def _stop_watching(self) -> None:
        while self._watches:
            self._watches.pop().cancel()


async def _until_lost(follower: Follower) -> str:
    with contextlib.suppress(RayError):  # Its node, or its actor, has died.
        await follower.part.until_ended.remote()
    return f"lost its process on the node {follower.site.address}"


async def _report(follower: Follower) -> str:
    try:
        report = await asyncio.wait_for(follower.part.report.remote(), _ANSWER_SECONDS)
    except (RayError, TimeoutError):
        report = "It does not answer."
    return f"Its part on the node {follower.site.address}: {report}"
