"""The agents, tools and environments of a run, and which row gets which.

A class of another interface can be an agent if its `as_agent(name, arguments, where)` returns an agent function.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from configs.schema import RolloutConfig
from configs.secrets import secret_values, watch
from configs.sections import AGENT
from configs.user_code import UserCode, given
from rollout.agents.builtin import single_turn_agent, tool_agent
from rollout.agents.commands.agent import CommandAgent
from rollout.agents.commands.entry import read_command
from rollout.agents.episode import Episode
from rollout.environments.loading import EnvironmentSpec, load_environments, named_by
from rollout.prompts import Row, Schemas
from rollout.tools.loading import ToolSpec, load_tools, tools_for
from workers.cluster.processes import threads

SINGLE_TURN = "single_turn_agent"
TOOL_AGENT = "tool_agent"
_BUILT_IN = (single_turn_agent, tool_agent)


@dataclass(frozen=True)
class CatalogSource:
    """The settings, and the content of the YAML files that they name. Every process builds its catalog from it."""

    config: RolloutConfig
    agents_yaml: tuple[Any, Path] | None = None
    tools_yaml: tuple[Any, Path] | None = None
    imports: Mapping[str, str] = field(default_factory=dict)  # By their keys, other files that may register something.


@dataclass(frozen=True)
class Agent:
    target: Callable[..., Any]
    arguments: Mapping[str, Any]

    async def run(self, episode: Episode) -> Any:
        """A class is built anew for each session. A plain function or method runs on a thread."""
        if isinstance(self.target, type):
            return await threads.call(functools.partial(self.target(**self.arguments).run, episode))
        return await threads.call(functools.partial(self.target, episode, **self.arguments))


class Catalog:
    def __init__(self, source: CatalogSource, code: UserCode) -> None:
        self.source = source
        config = source.config
        watch(secret_values(source.agents_yaml))
        for key, location in source.imports.items():
            code.import_module(location, key)
        self.agents = {SINGLE_TURN: Agent(single_turn_agent, {}), TOOL_AGENT: Agent(tool_agent, {})}
        if source.agents_yaml:  # Before the tools, as an agent's file may register the call format.
            self._add_listed(*source.agents_yaml, code)
        for name, target in code.objects.rollout.agents.items():
            self._add(name, target, {}, f"The given agent {name}")
        self.tools = _tools_of(source, code)
        watch(secret_values([spec.config for spec in self.tools.values()]))
        self.environments = load_environments(config.environment, code, self.tools)
        for name, target in code.agents.items():  # A YAML entry or a given agent of the same name wins.
            if name not in self.agents or self.agents[name].target in _BUILT_IN:
                self._add(name, target, {}, f"{target.__module__}.{target.__name__}")
        self.has_own_format = config.multi_turn.format in code.formats
        has_tools = config.multi_turn.enable and self.tools
        self._default = config.agent.default_agent_loop or (TOOL_AGENT if has_tools else SINGLE_TURN)
        self._require(self._default, f"{AGENT}.default_agent_loop")

    @property
    def has_custom_agents(self) -> bool:
        return any(agent.target not in _BUILT_IN for agent in self.agents.values())

    def name_for(self, row: Row) -> str:
        name = row.agent_name or self.source.config.agent.default_agent_loop
        if not name:
            name = TOOL_AGENT if named_by(row, self.environments) else self._default
        return self._require(name, f"{row.origin}: agent_name")

    def environment_for(self, row: Row) -> EnvironmentSpec | None:
        return None if self.name_for(row) == SINGLE_TURN else named_by(row, self.environments)

    def is_custom(self, row: Row) -> bool:
        return self.agents[self.name_for(row)].target not in _BUILT_IN

    def may_score_itself(self, row: Row) -> bool:
        environment = self.environment_for(row)
        return self.is_custom(row) or (environment is not None and environment.grades)

    def tools_for(self, row: Row) -> dict[str, ToolSpec]:
        if self.name_for(row) == SINGLE_TURN:
            return {}
        environment = self.environment_for(row)
        return tools_for(row, {**self.tools, **environment.tools} if environment else self.tools)

    def schemas_for(self, row: Row) -> Schemas:
        """The tools that the row's prompt is measured with."""
        return [spec.schema for spec in self.tools_for(row).values()]

    def _require(self, name: str, where: str) -> str:
        if name not in self.agents:
            raise LockstepError(
                f"{where} is {name!r}, but the agents are {', '.join(self.agents)}. "
                f"Register yours in {AGENT}.agent_loop_config_path."
            )
        return name

    def _add_listed(self, entries: Any, path: Path, code: UserCode) -> None:
        if not isinstance(entries, list):
            raise LockstepError(f"{AGENT}.agent_loop_config_path: {path} must be a list of {{name, _target_}}.")
        for number, entry in enumerate(entries, 1):
            where = f"{path}, agent {number}"
            is_named = isinstance(entry, dict) and isinstance(entry.get("name"), str)
            if is_named and isinstance(entry.get("_target_"), str):
                arguments = {key: value for key, value in entry.items() if key not in ("name", "_target_")}
                self._add(entry["name"], code.import_object(entry["_target_"], path.parent, where), arguments, where)
            elif is_named and "command" in entry:
                folders = [code.files.locate(path.parent), path.parent]
                self._add(entry["name"], CommandAgent(read_command(entry, folders, where)).run, {}, where)
            else:
                raise LockstepError(f"{where}: it needs a name and a _target_, such as my_file.my_agent, or a command.")

    def _add(self, name: str, target: Any, arguments: Mapping[str, Any], where: str) -> None:
        is_adapted = hasattr(target, "as_agent")
        label = given.name_of(target)
        # Never the single-turn agent: the engine counts on its one request.
        replaces_built_in = is_adapted and name == TOOL_AGENT and self.agents[name].target is tool_agent
        if name in self.agents and not replaces_built_in:
            raise LockstepError(f"{where}: there is an agent called {name} already. Rename it.")
        if is_adapted:
            target = target.as_agent(name, arguments, where)
            arguments = {}
        is_class = isinstance(target, type)
        if not callable(getattr(target, "run", None) if is_class else target):
            raise LockstepError(f"{where}: {label} must be a function, or a class with a method `run`.")
        positional = [] if is_class else ["episode"]
        try:
            inspect.signature(target).bind(*positional, **arguments)
        except TypeError as error:
            raise LockstepError(f"{where}: {label} cannot be called with its entry: {error}.") from None
        self.agents[name] = Agent(target, arguments)


def _tools_of(source: CatalogSource, code: UserCode) -> dict[str, ToolSpec]:
    config = source.config.multi_turn
    locations = config.function_tool_path
    if code.objects.rollout.tools and given.TOOLS not in locations:  # The user's own files have taken that key.
        config = dataclasses.replace(config, function_tool_path=(*locations, given.TOOLS))
    content, path = source.tools_yaml or (None, None)
    return load_tools(config, code, content, path)
