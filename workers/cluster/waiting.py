"""Waiting for Ray calls: the first failure ends the wait, and a long wait says what it is for."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import (
    ActorUnschedulableError,
    NodeDiedError,
    ObjectLostError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
)

from configs.errors import LockstepError
from workers.cluster.faults import WorkerLost, death, fault_in

logger = logging.getLogger("lockstep")

_DEATHS = (RayActorError, ActorUnschedulableError, NodeDiedError, ObjectLostError, OutOfMemoryError)


@dataclass
class _Patience:
    seconds: float = 300.0  # Between two reports of a wait. The driver sets it.


patience = _Patience()


@contextlib.contextmanager
def reporting(what: str) -> Iterator[None]:
    """Names the block in the log for as long as it lasts, even if its thread is stuck."""
    ended = threading.Event()
    started = time.monotonic()

    def report() -> None:
        while not ended.wait(patience.seconds):
            logger.info("Still in %s, after %.0f s.", what, time.monotonic() - started)

    threading.Thread(target=report, name="stall report", daemon=True).start()
    try:
        yield
    finally:
        ended.set()


@contextlib.contextmanager
def plain_errors(what: str) -> Iterator[None]:
    """Takes Ray's wrapping off errors that are meant for the user. A bug keeps its remote traceback."""
    try:
        yield
    except RayTaskError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        plain = _plain_error(cause, what)
        if plain is None:
            raise
        raise plain from None
    except _DEATHS as error:
        if getattr(error, "actor_init_failed", False):
            raise
        raise death(error, what) from None


def _plain_error(cause: BaseException, what: str) -> LockstepError | None:
    """None for a bug."""
    if isinstance(cause, WorkerLost):
        return WorkerLost(str(cause))
    if isinstance(cause, LockstepError):
        return LockstepError(str(cause))
    if isinstance(cause, _DEATHS):
        return death(cause, what)
    return fault_in(cause, what)


async def result_of(call: "ray.ObjectRef[Any]") -> Any:
    """Awaits an async actor's call. Cancelling the wait also ends the work."""
    try:
        return await call
    except asyncio.CancelledError:
        ray.cancel(call)
        raise


def wait_all(
    calls: Sequence["ray.ObjectRef[Any]"],
    what: str,
    describe: Callable[[list[int]], str] = lambda late: f"workers {late}",
) -> list[Any]:
    """The results in order. One rank's error must not wait for the others: they may be stuck in a collective."""
    pending = list(calls)
    started = time.monotonic()
    with plain_errors(what):
        results = {}
        while pending:
            done, pending = ray.wait(pending, timeout=patience.seconds)
            if done:
                results[done[0]] = ray.get(done[0])
            else:
                late = describe([index for index, call in enumerate(calls) if call not in results])
                logger.info("Waiting for %s, for %.0f s so far, on %s.", what, time.monotonic() - started, late)
        return [results[call] for call in calls]
