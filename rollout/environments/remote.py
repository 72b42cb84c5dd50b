"""Lets a reward function read an environment that lives in an agent process.

A copy would not do: connections cannot be pickled, and what a copy points to may be on another node. Plain data comes
as a copy. Every other object stays where it is, and the reader gets a stand-in that forwards what is done to it.
"""

import collections
import contextlib
import datetime
import enum
import inspect
import io
import numbers
import operator
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, ModuleType, NoneType
from typing import Any

import numpy as np
import ray
from ray import cloudpickle
from ray.exceptions import RayActorError

_DATA = (
    *(NoneType, numbers.Number, str, bytes, bytearray, enum.Enum, PurePath),
    *(list, tuple, set, frozenset, dict, range, slice, collections.deque),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo),
    *(np.ndarray, np.generic, np.dtype, pickle.PickleBuffer),
)


@dataclass(frozen=True)
class EnvironmentHandle:
    """Names a session's environment, until that is released."""

    worker: Any  # The agent process.
    key: str

    def open(self) -> Any:
        """In the process that reads it. It costs nothing until the stand-in is used."""
        return StandIn(self, 0)


class Lent:
    """In the agent process: the environment, and those of its objects that a reader has a stand-in for."""

    def __init__(self, environment: Any) -> None:
        self._objects = [environment]

    def answer(self, request: bytes) -> bytes:
        try:
            function, arguments = _Unpickler(request, self._objects.__getitem__).load()
            return self._result(function(*arguments))
        except Exception as error:
            return _failure(error)

    async def answer_awaited(self, number: int) -> bytes:
        try:
            return self._result(await self._objects[number])
        except Exception as error:
            return _failure(error)

    def _result(self, value: Any) -> bytes:
        return _Pickler(self._reference).dumps((True, value))

    def _reference(self, value: Any) -> tuple[str, Any] | None:
        if isinstance(value, type):  # Apart, or a notebook's class would get stand-ins for its methods.
            return "class", cloudpickle.dumps(value)
        if value is not self._objects[0] and _is_data(value):
            return None
        self._objects.append(value)
        return "coroutine" if inspect.iscoroutine(value) else "object", len(self._objects) - 1


def _failure(error: Exception) -> bytes:
    """As it is where that can be, so that a reward function can catch it."""
    with contextlib.suppress(Exception):
        pickled: bytes = cloudpickle.dumps((False, error))
        pickle.loads(pickled)
        return pickled
    return pickle.dumps((False, RuntimeError(f"{type(error).__name__}: {error}")))


def _is_data(value: Any) -> bool:
    """Or a library's function, with which pickle rebuilds data."""
    if isinstance(value, BuiltinFunctionType):
        return isinstance(value.__self__, ModuleType | type | NoneType)
    if isinstance(value, FunctionType):
        return str(value.__module__).partition(".")[0] in ("numpy", "copyreg", "enum")
    return isinstance(value, _DATA)


class _Pickler(cloudpickle.Pickler):
    def __init__(self, reference_to: Callable[[Any], Any]) -> None:
        self._output = io.BytesIO()
        self._reference_to = reference_to
        super().__init__(self._output)

    def persistent_id(self, value: Any) -> Any:
        return self._reference_to(value)

    def dumps(self, value: Any) -> bytes:
        self.dump(value)
        return self._output.getvalue()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, object_of: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._object_of = object_of

    def persistent_load(self, reference: Any) -> Any:
        return self._object_of(reference)


def _forwarded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments: _ask(self, function, *arguments)


def _call(function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return function(*arguments, **keywords)


def _class_of(stand_in: "StandIn") -> Any:
    """For `isinstance`. A class that this process cannot import is none that it could ask about."""
    try:
        return _ask(stand_in, type)
    except ImportError:
        return StandIn


class StandIn:
    __slots__ = ("_lockstep_handle", "_lockstep_number")
    _lockstep_handle: EnvironmentHandle
    _lockstep_number: int

    def __init__(self, handle: EnvironmentHandle, number: int) -> None:
        object.__setattr__(self, "_lockstep_handle", handle)
        object.__setattr__(self, "_lockstep_number", number)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return _ask(self, _call, arguments, keywords)

    def __enter__(self) -> Any:
        return _ask(self, operator.methodcaller("__enter__"))

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        return _ask(self, operator.methodcaller("__exit__", kind, error, None))

    __class__ = property(_class_of)
    __getattr__ = _forwarded(getattr)
    __setattr__ = _forwarded(setattr)
    __getitem__ = _forwarded(operator.getitem)
    __contains__ = _forwarded(operator.contains)
    __eq__ = _forwarded(operator.eq)
    __ne__ = _forwarded(operator.ne)
    __lt__ = _forwarded(operator.lt)
    __le__ = _forwarded(operator.le)
    __gt__ = _forwarded(operator.gt)
    __ge__ = _forwarded(operator.ge)
    __hash__ = _forwarded(hash)
    __bool__ = _forwarded(bool)
    __len__ = _forwarded(len)
    __iter__ = _forwarded(iter)
    __next__ = _forwarded(next)
    __int__ = _forwarded(int)
    __float__ = _forwarded(float)
    __str__ = _forwarded(str)
    __repr__ = _forwarded(repr)


def _ask(target: StandIn, function: Callable[..., Any], *arguments: Any) -> Any:
    handle = target._lockstep_handle

    def number_of(value: Any) -> int | None:
        if type(value) is not StandIn:
            return None
        if value._lockstep_handle.key != handle.key:
            raise TypeError("Objects of two sessions' environments cannot meet. Read their plain values first.")
        return value._lockstep_number

    request = _Pickler(number_of).dumps((function, (target, *arguments)))
    with _while_alive():
        reply = ray.get(handle.worker.read_environment.remote(handle.key, request))
    return _read(handle, reply)


async def _awaited(handle: EnvironmentHandle, number: int) -> Any:
    """The agent process awaits it, on the loop that the environment's other async methods have run on."""
    with _while_alive():
        reply = await handle.worker.await_in_environment.remote(handle.key, number)
    return _read(handle, reply)


@contextlib.contextmanager
def _while_alive() -> Iterator[None]:
    try:
        yield
    except RayActorError:
        raise RuntimeError("The environment was lost with its agent process.") from None


def _read(handle: EnvironmentHandle, reply: bytes | None) -> Any:
    def object_of(reference: tuple[str, Any]) -> Any:
        kind, content = reference
        if kind == "class":
            return pickle.loads(content)
        return _awaited(handle, content) if kind == "coroutine" else StandIn(handle, content)

    if reply is None:
        raise RuntimeError("The environment has been released. It can be read only while its session is scored.")
    has_succeeded, value = _Unpickler(reply, object_of).load()
    if not has_succeeded:
        raise value
    return value
