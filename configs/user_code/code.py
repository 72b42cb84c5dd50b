"""The user's code of one run."""

import contextlib
import importlib
import importlib.util
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from configs.errors import LockstepError
from configs.secrets import watch
from configs.user_code.files import UserFiles
from configs.user_code.given import ESTIMATOR, LOSS, SCHEME, GivenObjects, Registry, RolloutCode
from configs.user_code.modules import UserModules
from configs.user_code.ownership import OUR_NAMES, top_level
from configs.user_code.rewards import RewardArgument, given_rewards
from configs.user_code.sources import Source, sources_of_module, sources_of_package, with_their_imports
from configs.user_code.tracebacks import user_traceback


class UserCode:
    """It travels beside the config. A pickled copy has the given objects and the files, and has imported nothing.

    A location is a file, file://..., pkg://dotted.module, or given://... for an object.
    """

    def __init__(self, objects: GivenObjects, files: UserFiles) -> None:
        self.objects = objects
        self.files = files
        self._start_afresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return UserCode, (self.objects, self.files)

    @classmethod
    def given(
        cls,
        *,
        reward: RewardArgument | None = None,
        tools: Sequence[Any] = (),
        environment: Any = None,
        agents: Mapping[str, Any] | None = None,
        formats: Mapping[str, Any] | None = None,
        estimator: Callable[..., Any] | None = None,
        loss: Callable[..., Any] | None = None,
    ) -> "UserCode":
        """It also takes the agents and formats that the caller has registered so far."""
        rewards = given_rewards(reward)
        offered = {ESTIMATOR: estimator, LOSS: loss}
        functions = {location: function for location, function in offered.items() if function is not None}
        for location, function in functions.items():
            if not callable(function):
                raise _wrong_type(location.removeprefix(SCHEME), "a function", function)
        if not isinstance(tools, list | tuple):
            raise _wrong_type("tools", "a list of functions or Tool classes", tools)
        callers = _OUTSIDE_A_RUN.registry
        registered = Registry(dict(callers.agents), dict(callers.formats))
        agents = _by_name("agents", agents)
        formats = _by_name("formats", formats)
        rollout = RolloutCode(tuple(tools), agents, formats, registered, environment)
        return cls(GivenObjects(rewards.functions | functions, rollout, rewards.settings), UserFiles())

    def settings(self) -> dict[str, object]:
        """The dotted keys that the given objects imply. The user's own settings go on top."""
        return self.objects.settings()

    @contextlib.contextmanager
    def in_use(self) -> Iterator["UserCode"]:
        """Around the whole run. Afterwards the process knows nothing of the user's files."""
        if self is code_in_use():
            yield self
            return
        self._start_afresh()
        watch(self.objects.credentials)
        _in_use.append(self)
        try:
            yield self
        finally:
            _in_use.remove(self)
            self._modules.forget()

    def settle_in(self, scratch_folder: Callable[[], Path]) -> None:
        """In a worker. It stays in use until another run's code settles in."""
        _settled.close()
        if self.files.contents:
            self.files = self.files.unpacked(scratch_folder())
        _settled.enter_context(self.in_use())
        self._modules.search(self.files.locate("."))

    @property
    def agents(self) -> dict[str, Any]:
        """Those that decorators have named, without the given ones."""
        return {**self.objects.rollout.registered.agents, **self.registry.agents}

    @property
    def formats(self) -> dict[str, Any]:
        rollout = self.objects.rollout
        return {**rollout.registered.formats, **self.registry.formats, **rollout.formats}

    def register_agent(self, name: str, agent: Any) -> None:
        self.registry.agents[name] = agent
        self._import_again_in_a_later_run(agent)

    def register_format(self, name: str, parser: Any) -> None:
        self.registry.formats[name] = parser
        self._import_again_in_a_later_run(getattr(parser, "definition", parser))

    def import_module(self, location: str, key: str) -> ModuleType:
        """A file runs once in a run, however often it is named."""
        try:
            if location.startswith("pkg://"):
                return self._import_package(location)
            return self._import_file(self.files.locate(location), key)
        except LockstepError:
            raise
        except (Exception, SystemExit) as error:
            raise LockstepError(f"{key}: importing {location} failed.\n{user_traceback(error)}") from None

    def import_object(self, target: str, beside: Path, key: str) -> Any:
        """`target` is module.name. The module may be a file in the folder `beside` or in the working directory."""
        module_name, _, name = target.rpartition(".")
        if not module_name:
            raise LockstepError(f"{key}: {target!r} must be module.name, such as my_file.MyClass.")
        for folder in (beside, Path()):
            self._modules.search(self.files.locate(folder))
        files = [folder / f"{module_name}.py" for folder in (beside, Path())]
        location = next((str(file) for file in files if self.files.locate(file).is_file()), f"pkg://{module_name}")
        module = self.import_module(location, key)
        if not hasattr(module, name):
            raise LockstepError(f"{key}: {module_name} has no {name}.")
        return getattr(module, name)

    def function(self, target: str, key: str) -> Any:
        """`target` is a given function's location, or another location, a colon and a name."""
        if target.startswith(SCHEME):
            return self.objects.function(target, key)
        if target not in self._functions:  # A loss is asked for in every pass.
            location, _, name = target.rpartition(":")
            function = getattr(self.import_module(location, key), name, None)
            if not callable(function):
                raise LockstepError(f"{key}: {location} has no function {name}.")
            self._functions[target] = function
        return self._functions[target]

    def digests(self, others: Iterable[str] = ()) -> dict[str, str]:
        """Of the given objects, the files imported so far and those at `others`, and the user's files behind them."""
        digests = dict(self.objects.digests)
        sources = list(self._sources)
        for location in others:
            sources += self._sources_at(location)
        working_folder = self.files.locate(".")
        for source in with_their_imports(sources, working_folder):
            is_inside = source.path.is_relative_to(working_folder)
            name = source.path.relative_to(working_folder) if is_inside else source.path
            digests[str(name)] = source.digest()
        return digests

    def _start_afresh(self) -> None:
        self.registry = Registry()
        self._modules = UserModules()
        self._imported: dict[str | Path, ModuleType] = {}
        self._functions: dict[str, Any] = {}
        self._sources: list[Source] = []

    def _import_again_in_a_later_run(self, registered: Any) -> None:
        """Or that run would miss the registration."""
        if module_name := getattr(registered, "__module__", None):
            self._modules.own(module_name)

    def _sources_at(self, location: str) -> list[Source]:
        if location.startswith(SCHEME):
            return []
        if location.startswith("pkg://"):
            return sources_of_package(_module_name(location))
        path = self.files.locate(location)
        return [Source(path, path.parent)]

    def _import_package(self, location: str) -> ModuleType:
        if location not in self._imported:
            self._modules.search(self.files.locate("."))
            self._prepare(self._sources_at(location))
            self._imported[location] = importlib.import_module(_module_name(location))
        return self._imported[location]

    def _import_file(self, path: Path, key: str) -> ModuleType:
        if path not in self._imported:
            if not path.is_file() or path.suffix != ".py":
                raise LockstepError(f"{key}: there is no Python file {path}.")
            source = Source(path, path.parent)
            self._prepare([source])
            _check_siblings(source, key)
            self._imported[path] = self._modules.import_file(path)
        return self._imported[path]

    def _prepare(self, sources: Sequence[Source]) -> None:
        self._sources += sources
        needed = with_their_imports(sources, self.files.locate("."))
        for source in needed:
            self._modules.search(source.folder)
        self._modules.set_aside_earlier_imports(needed)


# Decorators have no argument that could carry a run. Outside one, they register with the process.
_OUTSIDE_A_RUN = UserCode(GivenObjects({}, RolloutCode()), UserFiles())
_in_use = [_OUTSIDE_A_RUN]
_settled = contextlib.ExitStack()


def code_in_use() -> UserCode:
    """The code of the run that this process is working for."""
    return _in_use[-1]


def _module_name(location: str) -> str:
    return location.removeprefix("pkg://").replace("/", ".")


def _check_siblings(source: Source, key: str) -> None:
    """A name means one module in a process, and an installed one, or another file's sibling, may have it."""
    names = {top_level(name) for name in source.imported_names()} - {source.path.stem, *OUR_NAMES}
    for name in sorted(names):
        siblings = [sibling.path for sibling in sources_of_module(name, source.folder)]
        found = importlib.util.find_spec(name) if siblings else None
        # A module with no origin comes from an import hook, which is meant to win.
        if found and found.origin and Path(found.origin).resolve() not in [each.resolve() for each in siblings]:
            raise LockstepError(
                f"{key}: {source.path} would import {found.origin} in place of {siblings[0]}. Rename that one."
            )


def _by_name(argument: str, objects: Mapping[str, Any] | None) -> dict[str, Any]:
    if objects is None:
        return {}
    if not isinstance(objects, Mapping) or not all(isinstance(name, str) for name in objects):
        raise _wrong_type(argument, f"a dict of {argument} by their names", objects)
    return dict(objects)


def _wrong_type(argument: str, wanted: str, value: Any) -> LockstepError:
    return LockstepError(f"{argument}= must be {wanted}, but is a {type(value).__name__}.")
