"""Loads the environments that the config names or the caller gives, and reads what each offers.

The rules are those of TRL's `environment_factory`. A factory shows its class only by building an object, and may add
methods as it does, so one is built and closed here.
"""

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from configs.errors import LockstepError
from configs.schema import EnvironmentConfig
from configs.sections import ENVIRONMENT
from configs.user_code import UserCode, given, user_traceback
from rollout.content import with_pictures_as
from rollout.environments.instance import CLOSE, Instance
from rollout.prompts import Row
from rollout.tools.base import Tool
from rollout.tools.loading import ToolSpec, checked_schema
from workers.cluster.processes import threads
from workers.media.picture import Picture

FACTORY_KEY = f"{ENVIRONMENT}.factory"
COLUMN = "environment"  # It picks one of several.
RESET = "reset"
GRADE = "get_reward"
GROUP_SEED = "group_seed"
_NAMES_OF_A_RELEASE = ("close", "release", "cleanup", "teardown", "shutdown")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class EnvironmentSpec:
    name: str | None  # None if it is the only one.
    title: str
    factory: Callable[[], Any]
    tools: Mapping[str, ToolSpec]  # Each session binds them to its object.
    reset: inspect.Signature
    grades: bool

    @property
    def tools_like_a_release(self) -> list[str]:
        named_so = [tool for name, tool in self.tools.items() if name in _NAMES_OF_A_RELEASE]
        return [tool.name for tool in named_so if not tool.schema["function"]["parameters"]["properties"]]

    def reset_arguments(self, row: Row, group_seed: int) -> dict[str, Any]:
        """The row as it was published, or as much of it as `reset` names."""
        offered = {"prompt": row.messages[0]["content"] if row.is_plain_text else row.messages, **row.columns}
        if row.pictures:
            offered = with_pictures_as(offered, Picture.open)
        if self.name is not None:
            del offered[COLUMN]
        parameters = self.reset.parameters
        if GROUP_SEED in parameters:
            offered.setdefault(GROUP_SEED, group_seed)
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return offered
        return {name: value for name, value in offered.items() if name in parameters}

    def check_row(self, row: Row) -> None:
        offered = self.reset_arguments(row, 0)
        for name, parameter in self.reset.parameters.items():
            if parameter.kind in _BY_NAME and parameter.default is parameter.empty and name not in offered:
                raise LockstepError(
                    f"{row.origin}: `{RESET}` of the environment {self.title} needs the column {name}, but the row has "
                    f"only {', '.join(['prompt', *row.columns])}. Add it, or give the parameter a default."
                )


def load_environments(
    config: EnvironmentConfig, code: UserCode, other_tools: Collection[str]
) -> dict[str | None, EnvironmentSpec]:
    target = _target(config.factory, code)
    if target is None:
        return {}
    factories: dict[str | None, Any] = {None: target}
    if isinstance(target, Mapping):
        if not target or not all(isinstance(name, str) for name in target):
            raise LockstepError(f"{FACTORY_KEY}: a dict of environments needs their names, as text, for its keys.")
        factories = dict(target)
    specs = {name: _spec(name, factory, config) for name, factory in factories.items()}
    for spec in specs.values():
        for tool in spec.tools:
            if tool in other_tools:
                raise LockstepError(f"{FACTORY_KEY}: {tool} names a tool and a method of {spec.title}. Rename one.")
    return specs


def named_by(row: Row, specs: Mapping[str | None, EnvironmentSpec]) -> EnvironmentSpec | None:
    if not specs or None in specs:
        return specs.get(None)
    name = row.columns.get(COLUMN)
    if name is not None and (not isinstance(name, str) or name not in specs):
        raise LockstepError(
            f"{row.origin}: its {COLUMN} is {name!r:.80}, but those of {FACTORY_KEY} are {', '.join(map(str, specs))}."
        )
    return specs.get(name)


def _target(setting: str | None, code: UserCode) -> Any:
    offered = code.objects.rollout.environment
    if offered is not None:
        if setting != given.ENVIRONMENT:
            raise LockstepError(
                f"{FACTORY_KEY} takes the place of what was given as environment=. Leave out one of the two."
            )
        return offered
    if setting is None:
        return None
    if setting.startswith(given.SCHEME):
        raise given.not_given(setting, FACTORY_KEY)
    location, _, name = setting.rpartition(":")
    if not location or not name.isidentifier():
        raise LockstepError(f"{FACTORY_KEY} is {setting}, but must be a file and a name in it, as in shop.py:Shop.")
    target = getattr(code.import_module(location, FACTORY_KEY), name, None)
    if target is None:
        raise LockstepError(f"{FACTORY_KEY}: {location} has no {name}.")
    return target


def _spec(name: str | None, target: Any, config: EnvironmentConfig) -> EnvironmentSpec:
    title = name or given.name_of(target)
    if not callable(target):
        raise LockstepError(
            f"{FACTORY_KEY}: the environment {title} must be a class, or a function that builds one. Each session "
            "builds its own object."
        )

    def factory() -> Any:
        return target(**copy.deepcopy(dict(config.kwargs)))

    # On a thread, as the caller may be inside an event loop.
    probing = threads.in_thread(lambda: asyncio.run(_probed(name, title, factory, config.timeout)))
    spec: EnvironmentSpec = probing.result()
    return spec


async def _probed(name: str | None, title: str, factory: Callable[[], Any], timeout: float) -> EnvironmentSpec:
    instance = Instance()
    try:
        try:
            async with asyncio.timeout(timeout) as limit:
                await instance.build(factory)
        except Exception as error:
            problem = f"took more than {ENVIRONMENT}.timeout={timeout:g} s." if limit.expired() else "failed."
            raise LockstepError(
                f"{FACTORY_KEY}: building the environment {title} {problem} "
                f"Its arguments come from {ENVIRONMENT}.kwargs.\n{user_traceback(error)}"
            ) from None
        return _read(name, factory, instance.object)
    finally:
        with contextlib.suppress(Exception):  # It has not been reset, which its `_close` may count on.
            await asyncio.wait_for(instance.close(), timeout)
        instance.end()


def _read(name: str | None, factory: Callable[[], Any], built: Any) -> EnvironmentSpec:
    title = name or type(built).__name__
    where = f"{FACTORY_KEY}: the environment {title}"
    # On the class, since a property of the object may fail before a reset.
    methods = {key: getattr(built, key) for key, _ in inspect.getmembers(type(built), inspect.isfunction)}
    if RESET not in methods:
        raise LockstepError(f"{where} needs a method `{RESET}(self, **row)`, but {type(built).__name__} has none.")
    if GRADE not in methods and inspect.getattr_static(built, GRADE, None) is not None:
        raise LockstepError(f"{where}: `{GRADE}` must be a plain method of the class, and no property or cache.")
    for key in methods.keys() & {GRADE, CLOSE}:
        try:
            inspect.signature(methods[key]).bind()
        except TypeError:
            raise LockstepError(f"{where}: `{key}` must take no arguments. Keep what it needs on self.") from None
    public = [key for key in methods if not key.startswith("_") and key not in (RESET, GRADE)]
    tools = {key: _tool(key, methods[key], where) for key in public}
    reset = inspect.signature(methods[RESET])
    return EnvironmentSpec(name, title, factory, tools, reset, GRADE in methods)


def _tool(name: str, method: Callable[..., Any], where: str) -> ToolSpec:
    try:
        schema = checked_schema(None, method, name, f"{where}, method {name}", describes_result=True)  # As in TRL.
    except LockstepError as error:
        fix = "no tool, begin its name with an underscore"
        if name in _NAMES_OF_A_RELEASE:
            fix = f"to be called at the session's end, name it {CLOSE}"
        raise LockstepError(f"{error}\nEvery public method is a tool. If this one is {fix}.") from None
    return ToolSpec(schema, Tool, None, is_method=True)
