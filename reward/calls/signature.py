"""What a user's function asks for, read from its parameters."""

import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal

Style = Literal["sample", "batch", "trl"]  # verl's, for one sample or with lists, and TRL's.

VERL_NAMES = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_NAMES = tuple(f"{name}s" for name in VERL_NAMES)
TRL_NAMES = ("prompts", "completions", "completion_ids", "environments", "trainer_state", "log_extra", "log_metric")
SESSION_NAMES = (
    "prompt",
    "messages",
    "columns",
    "images",
    "step",
    "split",
    "num_tokens",
    "response_ids",
    "response_mask",
    "group",
    "group_index",
    "environment",
)
MODEL_NAMES = ("reward_router_address", "reward_model_tokenizer")

_Parameters = Mapping[str, inspect.Parameter]


@dataclass(frozen=True)
class Signature:
    """Without the parameters that the settings fill."""

    style: Style = "sample"
    takes_any: bool = True
    names: frozenset[str] = frozenset()
    required: frozenset[str] = frozenset()
    defaulted: frozenset[str] = frozenset()  # Their default is not None.

    def takes(self, name: str) -> bool:
        return self.takes_any or name in self.names

    def asks_for(self, name: str) -> bool:
        """A default such as `prompt=JUDGE_PROMPT` is the function's own setting, whatever its name."""
        return name in self.names and name not in self.defaulted

    def takes_from_sample(self, field: str) -> bool:
        """Whether it is given that one of verl's four arguments."""
        if self.style == "trl":
            return False
        return self.takes(f"{field}s" if self.style == "batch" else field)

    @property
    def model_arguments(self) -> tuple[str, ...]:
        """In TRL's signature, `**kwargs` stands for columns."""
        accepts = self.asks_for if self.style == "trl" else self.takes
        return tuple(filter(accepts, MODEL_NAMES))

    @property
    def needs_group(self) -> bool:
        return self.style == "trl" or self.asks_for("group") or self.asks_for("group_index")

    @property
    def needs_token_ids(self) -> bool:
        return any(map(self.asks_for, ["completion_ids", "response_ids", "response_mask"]))

    @property
    def reads_environment(self) -> bool:
        return self.asks_for("environment") or (self.style == "trl" and self.takes("environments"))

    @property
    def sees_nothing(self) -> bool:
        """It takes no part of a session, so it can only be a factory of functions."""
        is_known = not self.names.isdisjoint([*VERL_NAMES, *BATCH_NAMES, *TRL_NAMES])
        return not (self.takes_any or is_known or any(map(self.asks_for, SESSION_NAMES)))


def signature_of(
    function: Callable[..., Any], filled: Collection[str], convention: str | None = None, is_batch: bool = False
) -> Signature:
    """Raises ValueError for a built-in that has none. `convention` is verl or trl, where the user has chosen."""
    own = _own_parameters(function)
    takes_any = _takes_any(own)
    parameters = _named(own)
    if takes_any:  # It may be a decorator that hands all on.
        wrapped = inspect.signature(function).parameters
        takes_any = _takes_any(wrapped)
        parameters = {**_named(wrapped), **parameters}
    names = frozenset(parameters.keys() - set(filled))
    defaults = {name: parameters[name].default for name in names}
    without_default = {name for name, default in defaults.items() if default is inspect.Parameter.empty}
    with_none = {name for name, default in defaults.items() if default is None}
    return Signature(
        style=_style(names, convention, is_batch),
        takes_any=takes_any,
        names=names,
        required=frozenset(without_default & own.keys()),  # A decorator may fill the others.
        defaulted=names - without_default - with_none,
    )


def _style(names: frozenset[str], convention: str | None, is_batch: bool) -> Style:
    looks_like_trl = not names.isdisjoint(TRL_NAMES) and names.isdisjoint(["solution_str", "solution_strs"])
    if convention == "trl" or (convention is None and looks_like_trl):
        return "trl"
    return "batch" if is_batch or "solution_strs" in names else "sample"


def _own_parameters(function: Callable[..., Any]) -> _Parameters:
    try:
        return inspect.signature(function, follow_wrapped=False).parameters
    except ValueError:  # The wrapper is a built-in, such as a cache.
        return inspect.signature(function).parameters


def _takes_any(parameters: _Parameters) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _named(parameters: _Parameters) -> _Parameters:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return {name: parameter for name, parameter in parameters.items() if parameter.kind not in variadic}
