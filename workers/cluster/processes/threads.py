"""Calls users' functions, plain or async, without blocking the event loop."""

import asyncio
import contextlib
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def in_thread(function: Callable[[], Any]) -> "Future[Any]":
    """A thread for each call: one that never returns must not use up a pool, or hold up the process's end."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(_as_exception(error))

    threading.Thread(target=contextvars.copy_context().run, args=(run,), daemon=True).start()
    return future


async def call(function: Callable[[], Any], when_ended: Callable[[], None] = lambda: None) -> Any:
    """Cancelling cannot stop a thread. `when_ended` is called when the work is really over."""
    loop = asyncio.get_running_loop()

    def report_end(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(when_ended)

    thread = None if inspect.iscoroutinefunction(function) else in_thread(function)
    try:
        result = function() if thread is None else await asyncio.wrap_future(thread)
        if inspect.isawaitable(result):
            return await result
        return result
    except (SystemExit, KeyboardInterrupt) as error:
        raise _as_exception(error) from None
    finally:
        if thread:
            thread.add_done_callback(report_end)
        else:
            when_ended()


def _as_exception(error: BaseException) -> Exception:
    """An exit would end the event loop, and a future cannot carry StopIteration."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration):
        return error
    return RuntimeError(repr(error)).with_traceback(error.__traceback__)
