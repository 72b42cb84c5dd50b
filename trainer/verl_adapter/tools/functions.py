"""verl's decorator for plain functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from PIL.Image import Image
from pydantic import BaseModel

from rollout.tools.base import FunctionTool, ToolResult
from trainer.verl_adapter.tools.schemas import ToolResponse, as_result, schema_dict


class _Decorated(FunctionTool):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The user's own calls get what the function returns."""
        return self.function.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    if callable(name):
        return function_tool(schema=schema)(name)
    described = schema_dict(schema) if isinstance(schema, BaseModel) else schema
    return lambda function: _Decorated(_with_our_results(function), name, described, None)


def _with_our_results(function: Callable[..., Any]) -> Callable[..., Any]:
    def converted(value: Any) -> tuple[Any, float | None]:
        """It may be a response, or a tuple of one, a reward and metrics."""
        parts = value if isinstance(value, tuple) else (value,)
        response = parts[0]
        reward = parts[1] if len(parts) > 1 else None
        if isinstance(response, ToolResponse):
            return as_result(response, function.__name__), reward
        if isinstance(response, dict | Image | ToolResult):
            return response, reward
        return str(response), reward

    async def awaiting(**arguments: Any) -> Any:
        return converted(await function(**arguments))

    def plain(**arguments: Any) -> Any:
        return converted(function(**arguments))

    return functools.wraps(function)(awaiting if inspect.iscoroutinefunction(function) else plain)
