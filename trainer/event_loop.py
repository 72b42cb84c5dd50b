"""The driver's event loop. It has a thread of its own, since the caller's thread may be running a loop already."""

import asyncio
import contextlib
from collections.abc import Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from workers.cluster.processes.threads import in_thread

R = TypeVar("R")


class EventLoop:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop

    def run(self, coroutine: Coroutine[Any, Any, R]) -> R:
        """Blocks until it has ended. If the wait is interrupted, the coroutine is cancelled."""
        future = asyncio.run_coroutine_threadsafe(coroutine, self.loop)
        try:
            return future.result()
        finally:
            future.cancel()


@contextlib.contextmanager
def event_loop() -> Iterator[EventLoop]:
    """Tasks that are left at the end of the block are cancelled, and waited for."""
    started: Future[asyncio.AbstractEventLoop] = Future()
    ended: Future[None] = Future()

    async def serve() -> None:
        started.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(ended)

    thread = in_thread(lambda: asyncio.run(serve()))
    try:
        yield EventLoop(started.result())
    finally:
        ended.set_result(None)
        thread.result()
