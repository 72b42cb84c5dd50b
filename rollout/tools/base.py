"""What a tool is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, overload

from rollout.prompts import Message, Row
from workers.sandbox.program import Sandbox


@dataclass(frozen=True)
class ToolResult:
    """A tool may also return text, a JSON value, a PIL image, or a tuple of one of them and a reward."""

    text: str
    reward: float = 0.0
    done: bool = False  # Ends the session, as env_done.
    failed: bool = False
    images: Sequence[Any] = ()  # PIL images, files' bytes, paths or data URLs.


@dataclass(eq=False)
class SharedState:
    """What all the tools of one session see."""

    messages: list[Message]  # The row's. `tool_agent` adds each turn, up to the reply that holds the call.
    metadata: dict[str, Any] = field(default_factory=dict)  # Added to the session's, once the tools are released.


class Tool:
    """Each session gets its own object, on its first call, so state can live on `self`. Any method may be async."""

    name: ClassVar[str | None] = None  # Default: the schema's, or the class's in lower case.
    schema: ClassVar[dict[str, Any] | None] = None  # Default: from the type hints and docstring of `call`.
    max_concurrency: ClassVar[int | None] = None
    needs_sandbox: ClassVar[bool] = False
    checks_own_arguments: ClassVar[bool] = False  # Then the schema is only shown to the model.

    config: Mapping[str, Any]  # From the tool's YAML entry.
    row: Row
    shared: SharedState
    sandbox: Sandbox  # With needs_sandbox.

    def open(self, **create_kwargs: Any) -> Any:
        """Before the first call, with the row's `extra_info.tools_kwargs.<name>.create_kwargs`."""

    call: Callable[..., Any]

    def release(self) -> Any:
        """When the session ends, however it does, if `open` had begun."""


@dataclass(frozen=True)
class FunctionTool:
    """What `function_tool` makes of a function. It can still be called."""

    function: Callable[..., Any]
    name: str | None
    schema: dict[str, Any] | None
    max_concurrency: int | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


@overload
def function_tool(name: Callable[..., Any], /) -> FunctionTool: ...
@overload
def function_tool(
    name: str | None = None, *, schema: dict[str, Any] | None = None, max_concurrency: int | None = None
) -> Callable[[Callable[..., Any]], FunctionTool]: ...
def function_tool(name: Any = None, *, schema: dict[str, Any] | None = None, max_concurrency: int | None = None) -> Any:
    """Without `schema`, it comes from the function's type hints and Google-style docstring."""
    if callable(name):
        return FunctionTool(name, None, None, None)
    return lambda function: FunctionTool(function, name, schema, max_concurrency)
