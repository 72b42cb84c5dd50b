"""The agents and tools of a run, and which row gets which."""

import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.errors import LockstepError
from configs.schema import RolloutConfig
from configs.user_code import import_user_object
from rollout.agents.builtin import single_turn_agent, tool_agent
from rollout.agents.episode import Episode
from rollout.prompts import Row, Schemas
from rollout.tools.loading import load_tools, tools_for
from workers import threads

SECTION = "actor_rollout_ref.rollout.agent"
SINGLE_TURN, TOOL_AGENT = "single_turn_agent", "tool_agent"


@dataclass(frozen=True)
class CatalogSource:
    """The settings, and the content of the YAML files that they name. Every process builds its catalog from it."""

    config: RolloutConfig
    agents_yaml: tuple[Any, Path] | None = None
    tools_yaml: tuple[Any, Path] | None = None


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
    def __init__(self, source: CatalogSource) -> None:
        config, self.source = source.config, source
        self.tools = load_tools(config.multi_turn, *source.tools_yaml or (None, None))
        self.agents = {SINGLE_TURN: Agent(single_turn_agent, {}), TOOL_AGENT: Agent(tool_agent, {})}
        if source.agents_yaml:
            self._register(*source.agents_yaml)
        self._default = config.agent.default_agent_loop or (TOOL_AGENT if config.multi_turn.enable else SINGLE_TURN)
        self._require(self._default, f"{SECTION}.default_agent_loop")

    def name_for(self, row: Row) -> str:
        return self._require(row.agent_name or self._default, f"{row.origin}: agent_name")

    def is_custom(self, row: Row) -> bool:
        return self.name_for(row) not in (SINGLE_TURN, TOOL_AGENT)

    def schemas_for(self, row: Row) -> Schemas:
        """The tools that the row's prompt is measured with."""
        return (
            [] if self.name_for(row) == SINGLE_TURN else [spec.schema for spec in tools_for(row, self.tools).values()]
        )

    def _require(self, name: str, where: str) -> str:
        if name not in self.agents:
            raise LockstepError(
                f"{where} is {name!r}, but the agents are {', '.join(self.agents)}. "
                f"Register yours in {SECTION}.agent_loop_config_path."
            )
        return name

    def _register(self, entries: Any, path: Path) -> None:
        if not isinstance(entries, list):
            raise LockstepError(f"{SECTION}.agent_loop_config_path: {path} must be a list of {{name, _target_}}.")
        for number, entry in enumerate(entries, 1):
            where = f"{path}, agent {number}"
            if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in ("name", "_target_")):
                raise LockstepError(f"{where}: it needs a name and a _target_, such as my_file.my_agent.")
            if entry["name"] in self.agents:
                raise LockstepError(f"{where}: there is an agent called {entry['name']} already. Rename it.")
            target = import_user_object(entry["_target_"], path.parent, where)
            arguments = {key: value for key, value in entry.items() if key not in ("name", "_target_")}
            if not callable(getattr(target, "run", None) if isinstance(target, type) else target):
                raise LockstepError(f"{where}: {entry['_target_']} must be a function, or a class with a method `run`.")
            try:
                inspect.signature(target).bind(*([] if isinstance(target, type) else ["episode"]), **arguments)
            except TypeError as error:
                raise LockstepError(f"{where}: {entry['_target_']} cannot be called with its entry: {error}.") from None
            self.agents[entry["name"]] = Agent(target, arguments)
