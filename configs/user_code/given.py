"""The functions and classes that a caller hands over as objects."""

import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from configs.credentials import Credential
from configs.errors import LockstepError, summarize
from configs.sections import ACTOR, ROLLOUT
from configs.user_code.ownership import users_modules

# What stands in a setting in the place of a file.
SCHEME = "given://"
REWARD = f"{SCHEME}reward"
ESTIMATOR = f"{SCHEME}estimator"
LOSS = f"{SCHEME}loss"
TOOLS = f"{SCHEME}tools"
ENVIRONMENT = f"{SCHEME}environment"
_ROLLOUT_CODE = f"{SCHEME}tools, agents and formats"

_KEYS = {
    REWARD: "reward.custom_reward_function.path",
    ESTIMATOR: "algorithm.adv_estimator",
    LOSS: f"{ACTOR}.policy_loss.loss_mode",
}


@dataclass(frozen=True)
class Registry:
    """What decorators have named."""

    agents: dict[str, Any] = field(default_factory=dict)
    formats: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class RolloutCode:
    """They are pickled as one, so that they still share their globals in an agent process."""

    tools: Sequence[Any] = ()
    agents: Mapping[str, Any] = field(default_factory=dict)
    formats: Mapping[str, Any] = field(default_factory=dict)
    registered: Registry = field(default_factory=Registry)  # By the caller, before the run.
    environment: Any = None  # A factory, or a dict of them.

    def titled(self) -> Iterator[tuple[str, Any]]:
        if self.environment is not None:
            yield f"the given environment {name_of(self.environment)}", self.environment
        for tool in self.tools:
            yield f"the given tool {name_of(getattr(tool, 'function', tool))}", tool
        named = {
            "given agent": self.agents,
            "given format": self.formats,
            "registered agent": self.registered.agents,
            "registered format": self.registered.formats,
        }
        for kind, objects in named.items():
            yield from ((f"the {kind} {name}", value) for name, value in objects.items())


class GivenObjects:
    """The driver keeps the caller's own objects. Another process unpickles only those that it asks for."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        rollout: RolloutCode,
        implied: Mapping[str, object] | None = None,
    ) -> None:
        """`functions` go by REWARD, ESTIMATOR and LOSS, or by a location that the `implied` settings name."""
        self._locations = list(functions)
        self._implied = dict(implied or {})
        self.digests: dict[str, str] = {}  # By location.
        self.credentials: list[Credential] = []
        self._objects: dict[str, Any] = {}
        self._pickles: dict[str, bytes] = {}
        for location, function in functions.items():
            title = f"the given {_argument_of(location)} {name_of(function)}"
            self._add(location, function, [(title, function)])
        if titled := list(rollout.titled()):
            self._add(_ROLLOUT_CODE, rollout, titled)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_objects": {}}

    @property
    def rollout(self) -> RolloutCode:
        return self._load(_ROLLOUT_CODE) if _ROLLOUT_CODE in self._pickles else RolloutCode()

    def function(self, location: str, key: str) -> Any:
        if location not in self._locations:
            raise not_given(location, key)
        return self._load(location)

    def mentions(self, location: str, word: str) -> bool:
        """Whether its code, or a value that it reaches, holds the word."""
        return word.encode() in self._pickles[location]

    def settings(self) -> dict[str, object]:
        settings: dict[str, object] = {key: location for location, key in _KEYS.items() if location in self._pickles}
        settings |= self._implied
        rollout = self.rollout
        if rollout.tools:
            settings[f"{ROLLOUT}.multi_turn.enable"] = True
            settings[f"{ROLLOUT}.multi_turn.function_tool_path"] = [TOOLS]
        if rollout.environment is not None:
            settings[f"{ROLLOUT}.environment.factory"] = ENVIRONMENT
        if len(rollout.agents) == 1:
            settings[f"{ROLLOUT}.agent.default_agent_loop"] = next(iter(rollout.agents))
        if len(rollout.formats) == 1:
            settings[f"{ROLLOUT}.multi_turn.format"] = next(iter(rollout.formats))
        return settings

    def unused(self, locations: Sequence[str | None]) -> Iterator[str]:
        """A message for each function that none of the settings' locations names."""
        keys = _KEYS | {str(location): key for key, location in self._implied.items()}
        for location in self._locations:
            if location not in locations:
                key = keys[location]
                argument = _argument_of(location)
                yield f"{key} takes the place of the function that was given as {argument}=. Leave out one of the two."

    def _add(self, location: str, whole: Any, titled: Sequence[tuple[str, Any]]) -> None:
        # Ray is slow to import, and the command gives no objects.
        from configs.user_code.digests import Digester
        from configs.user_code.pickling import ByValuePickler

        modules = users_modules()
        digester = Digester(ByValuePickler(modules))
        digests = []
        for title, value in titled:
            try:
                ByValuePickler(modules).dumps(value)
                digests.append((title, digester.digest(value)))
            except Exception as error:
                raise LockstepError(
                    f"Cannot pickle {title} for the run's processes. {summarize(error)}\n"
                    "Make locks, clients and open files inside it, or put it in a file that the settings name."
                ) from None
        self._objects[location] = whole
        self._pickles[location] = ByValuePickler(modules).dumps(whole)
        self.digests[location] = digester.digest(tuple(digests)).hex()[:16]
        self.credentials += digester.credentials

    def _load(self, location: str) -> Any:
        if location not in self._objects:
            try:
                self._objects[location] = pickle.loads(self._pickles[location])
            except Exception as error:
                raise LockstepError(f"{location} cannot be unpickled in a worker. {summarize(error)}") from None
        return self._objects[location]


def _argument_of(location: str) -> str:
    return location.removeprefix(SCHEME).partition("/")[0]


def not_given(location: str, key: str) -> LockstepError:
    return LockstepError(f"{key} is {location}, but trainer.train was given no such object. Give it, or name a file.")


def name_of(value: Any) -> str:
    """Never its `repr`, which may show a credential."""
    function = getattr(value, "func", value)  # A partial's.
    return str(getattr(function, "__name__", type(function).__name__))
