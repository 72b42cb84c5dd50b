"""Runs a coroutine for a caller that cannot await it."""

import asyncio
from collections.abc import Coroutine
from typing import Any, TypeVar

from workers.cluster.processes import threads

T = TypeVar("T")


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, as the caller's may be running an event loop."""
    result: T = threads.in_thread(lambda: asyncio.run(coroutine)).result()
    return result
