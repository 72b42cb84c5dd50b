"""verl's timer and trace decorator."""

import contextlib
import time
from collections.abc import Iterator, MutableMapping
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def simple_timer(name: str, timing_raw: MutableMapping[str, float]) -> Iterator[None]:
    started = time.perf_counter()
    try:
        yield
    finally:
        timing_raw[name] = timing_raw.get(name, 0.0) + time.perf_counter() - started


def rollout_trace_op(function: T) -> T:
    """There is no tracing backend: the dumps hold every session."""
    return function
