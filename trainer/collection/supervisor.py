"""Tasks that outlast one call from the driver's thread. The first to fail ends them all."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from trainer.event_loop import EventLoop
from workers.cluster.waiting import patience, plain_errors

logger = logging.getLogger("lockstep")

R = TypeVar("R")


class _Abandoned(Exception):
    pass


class Supervisor:
    """`run` and `abandon` are for the driver's thread, and the rest for coroutines on the loop."""

    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._tasks: set[asyncio.Task[Any]] = set()
        self.is_abandoned = False
        self._fault: asyncio.Future[BaseException] = loop.loop.create_future()

    def run(self, coroutine: Coroutine[Any, Any, R]) -> R:
        try:
            with plain_errors("generation"):
                return self._loop.run(self._supervised(coroutine))
        except _Abandoned:
            raise KeyboardInterrupt from None

    def abandon(self) -> None:
        """Makes this `run`, and any later one, raise KeyboardInterrupt. A signal handler may call it."""
        self.is_abandoned = True
        self._loop.loop.call_soon_threadsafe(self._fail, _Abandoned())

    def start(self, coroutine: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        task = asyncio.create_task(coroutine)
        self._tasks.add(task)
        task.add_done_callback(self._note_end)
        return task

    async def reporting(self, awaitable: Awaitable[R], describe: Callable[[], str]) -> R:
        """Says in the log what it is waiting for, for as long as that lasts."""
        started = time.monotonic()

        async def report() -> None:
            while True:
                await asyncio.sleep(patience.seconds)
                logger.info("Waiting for %s, for %.0f s so far.", describe(), time.monotonic() - started)

        reports = asyncio.create_task(report())
        try:
            return await awaitable
        finally:
            reports.cancel()

    async def _supervised(self, coroutine: Coroutine[Any, Any, R]) -> R:
        if self.is_abandoned:
            coroutine.close()
            raise _Abandoned
        main = self.start(coroutine)
        watched: list[asyncio.Future[Any]] = [main, self._fault]
        await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        if not self._fault.done():
            return main.result()
        await cancel_and_wait(list(self._tasks))
        fault = self._fault.result()
        self._fault = self._loop.loop.create_future()
        raise fault

    def _note_end(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if error is not None:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        if not self._fault.done():
            self._fault.set_result(error)


async def cancel_and_wait(tasks: list[asyncio.Task[Any]]) -> None:
    """A cancelled session still has its tools to release."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
