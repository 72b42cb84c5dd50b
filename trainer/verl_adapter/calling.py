"""Calls users' code, which may be written for any version of verl."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, TypeVar

from workers import threads

T = TypeVar("T")


def accepted(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the offered keywords that the function takes. verl has added some over time."""
    parameters = inspect.signature(function).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in offered.items() if takes_any or name in parameters}


def wait_for(coroutine: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, as the caller's may be running an event loop."""
    result: T = threads.in_thread(lambda: asyncio.run(coroutine)).result()
    return result
