"""One object of the user's environment class, with a thread of its own.

It is built on that thread, and its plain methods run there one at a time, as in a program without threads. So it may
block, needs no locks, and may hold what is tied to a thread, such as an SQLite connection or a browser.
"""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from workers.cluster.processes import threads

CLOSE = "_close"  # Not public, since every public method is a tool.
_BUSY_SECONDS = 3.0


class Instance:
    def __init__(self) -> None:
        self.object: Any = None
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._unfinished: list[Future[Any]] = []
        # A daemon, since a method that never returns must not hold up the process's end.
        threading.Thread(target=self._work, name="environment", daemon=True).start()

    async def build(self, factory: Callable[[], Any]) -> None:
        def build() -> None:
            self.object = factory()  # Here, so that it is closed even if nobody waits for it any more.

        await self.run(build)

    async def run(self, function: Callable[[], Any]) -> Any:
        """After all earlier work. An async method only begins there, and runs on the caller's loop."""
        result = await asyncio.wrap_future(self._submit(function))
        if inspect.isawaitable(result):
            return await threads.call(functools.partial(_awaited, result))
        return result

    async def call(self, name: str, /, **arguments: Any) -> Any:
        return await self.run(lambda: getattr(self.object, name)(**arguments))

    async def close(self) -> bool:
        """Whether the thread was free. If not, `_close` may be what ends the method that holds it.

        That method may acquire more before it returns, so `_close` is then called again.
        """
        is_free = await self._becomes_free()
        if is_free:
            await self.run(self._close)
        else:
            self._submit(functools.partial(self._close_late, asyncio.get_running_loop()))
            await threads.call(self._close)
        return is_free

    def end(self) -> None:
        """Its thread ends after the work that it has."""
        self._jobs.put(None)

    async def _becomes_free(self) -> bool:
        if all(future.done() for future in self._unfinished):
            return True
        done, _ = await asyncio.wait([asyncio.wrap_future(self._submit(lambda: None))], timeout=_BUSY_SECONDS)
        return bool(done)

    def _close(self) -> Any:
        close = getattr(self.object, CLOSE, None)
        return close() if close else None

    def _close_late(self, loop: asyncio.AbstractEventLoop) -> None:
        closing = self._close()
        if inspect.iscoroutine(closing):
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                asyncio.run_coroutine_threadsafe(closing, loop)

    def _submit(self, function: Callable[[], Any]) -> "Future[Any]":
        future: Future[Any] = Future()
        self._unfinished = [each for each in self._unfinished if not each.done()] + [future]
        self._jobs.put(functools.partial(contextvars.copy_context().run, _settle, future, function))
        return future

    def _work(self) -> None:
        for job in iter(self._jobs.get, None):
            job()
        self.object = None  # Here, for a finalizer that is tied to the thread too.


async def _awaited(awaitable: Any) -> Any:
    return await awaitable


def _settle(future: "Future[Any]", function: Callable[[], Any]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except BaseException as error:
        is_ordinary = isinstance(error, Exception) and not isinstance(error, StopIteration)  # Others harm the loop.
        future.set_exception(error if is_ordinary else RuntimeError(repr(error)).with_traceback(error.__traceback__))
