"""verl's decorator for plain functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rollout.tools.base import FunctionTool, ToolResult
from trainer.verl_adapter.model import Model
from trainer.verl_adapter.tools.schemas import schema_dict, text_of


class _Decorated(FunctionTool):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The user's own calls get what the function returns."""
        return self.function.__wrapped__(*args, **kwargs)  # type: ignore[attr-defined]


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    if callable(name):
        return function_tool(schema=schema)(name)
    described = schema_dict(schema) if isinstance(schema, Model) else schema
    return lambda function: _Decorated(_with_our_results(function), name, described, None)


def _with_our_results(function: Callable[..., Any]) -> Callable[..., Any]:
    def converted(value: Any) -> Any:
        response, reward = (*value, None, None)[:2] if isinstance(value, tuple) else (value, None)
        return response if isinstance(response, dict | ToolResult) else text_of(response, function.__name__), reward

    async def awaiting(**arguments: Any) -> Any:
        return converted(await function(**arguments))

    def plain(**arguments: Any) -> Any:
        return converted(function(**arguments))

    return functools.wraps(function)(awaiting if inspect.iscoroutinefunction(function) else plain)
