"""Waiting for Ray calls: the first failure ends the wait, and a long wait says what it is for."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError

from configs.errors import LockstepError

logger = logging.getLogger("lockstep")

REPORT_SECONDS = 300.0


@contextlib.contextmanager
def plain_errors(what: str) -> Iterator[None]:
    """Takes Ray's wrapping off errors that are meant for the user. A bug keeps its remote traceback."""
    try:
        yield
    except RayTaskError as error:
        if isinstance(error.cause, LockstepError):
            raise LockstepError(str(error.cause)) from None
        if isinstance(error.cause, RayActorError):
            raise _died(what) from None
        raise
    except RayActorError as error:
        if error.actor_init_failed:
            raise
        raise _died(what) from None


def _died(what: str) -> LockstepError:
    return LockstepError(f"A worker process died during {what}. Was it killed, or is the machine out of memory?")


async def result_of(call: "ray.ObjectRef[Any]") -> Any:
    """Awaits an async actor's call. Cancelling the wait also ends the work."""
    try:
        return await call
    except asyncio.CancelledError:
        ray.cancel(call)
        raise


def wait_all(calls: Sequence["ray.ObjectRef[Any]"], what: str) -> list[Any]:
    """The results in order. One rank's error must not wait for the others: they may be stuck in a collective."""
    pending, started = list(calls), time.monotonic()
    with plain_errors(what):
        results = {}
        while pending:
            done, pending = ray.wait(pending, timeout=REPORT_SECONDS)
            if done:
                results[done[0]] = ray.get(done[0])
            else:
                late = [index for index, call in enumerate(calls) if call not in results]
                logger.info("Waiting for %s on workers %s, for %.0f s so far.", what, late, time.monotonic() - started)
        return [results[call] for call in calls]
