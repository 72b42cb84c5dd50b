"""Runs one session's tool calls. What goes wrong in a call becomes text for the model."""

import asyncio
import dataclasses
import functools
import inspect
import json
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

import jsonschema

from configs.errors import LockstepError, summarize
from configs.schema import MultiTurnConfig
from configs.secrets import masker
from rollout.json_values import to_json_value
from rollout.prompts import Row, Schemas
from rollout.tools.base import SharedState, Tool, ToolResult
from rollout.tools.formats import ToolCall
from rollout.tools.loading import ToolSpec
from workers import threads
from workers.sandbox.program import Sandbox, SandboxOutage

MAX_OUTPUT_CHARACTERS = 64_000_000


class Toolbox:
    """`slots` and `sandbox` are shared by the sessions of a process."""

    def __init__(
        self,
        specs: Mapping[str, ToolSpec],
        row: Row,
        config: MultiTurnConfig,
        slots: Mapping[str, asyncio.Semaphore],
        sandbox: Sandbox,
    ) -> None:
        self._specs, self._row, self._config, self._slots, self._sandbox = specs, row, config, slots, sandbox
        self.shared = SharedState(list(row.messages))
        self._made: list[Tool] = []
        self._opening: dict[str, asyncio.Task[Tool]] = {}

    @property
    def specs(self) -> list[ToolSpec]:
        return list(self._specs.values())

    @property
    def schemas(self) -> Schemas:
        return [spec.schema for spec in self._specs.values()]

    async def run(self, call: ToolCall) -> ToolResult:
        """It raises only for what is no fault of the model's: a failed `open`, a sandbox outage or a LockstepError."""
        if problem := call.error or self._problem(call):
            result = _error(problem)
        else:
            result = await self._execute(self._specs[call.name], call.arguments)
        if len(result.text) > MAX_OUTPUT_CHARACTERS:
            refusal = f"Error: the output of {call.name} has more than {MAX_OUTPUT_CHARACTERS:,} characters."
            result = dataclasses.replace(result, text=refusal, failed=True)
        text = masker().in_input(result.text).encode(errors="replace").decode()  # A lone surrogate cannot be tokenized.
        return dataclasses.replace(result, text=shortened(text, self._config))

    async def release(self) -> None:
        """Every tool gets its turn. The first failure is raised after that."""
        if self._opening:  # What an `open` is still acquiring must be released too.
            await asyncio.wait(self._opening.values(), timeout=self._config.tool_timeout)
        for task in self._opening.values():
            task.cancel()
        own = [tool.release for tool in self._made if type(tool).release is not Tool.release]
        releases = [asyncio.wait_for(threads.call(release), self._config.tool_timeout) for release in own]
        for outcome in await asyncio.gather(*releases, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    def _problem(self, call: ToolCall) -> str | None:
        if call.name not in self._specs:
            return f"there is no tool {call.name!r}. The tools are: {', '.join(self._specs)}."
        if self._specs[call.name].checks_own_arguments:
            return None
        parameters = self._specs[call.name].schema["function"].get("parameters") or {}
        properties = parameters.get("properties") or {}
        # transformers marks an optional argument as nullable, which JSON Schema does not know.
        nullable = [name for name, schema in properties.items() if isinstance(schema, dict) and schema.get("nullable")]
        given = {name: value for name, value in call.arguments.items() if value is not None or name not in nullable}
        parameters = {**parameters, "required": [n for n in parameters.get("required", ()) if n not in call.arguments]}
        if error := next(jsonschema.Draft202012Validator(parameters).iter_errors(given), None):
            return f"bad arguments for {call.name}: {''.join(f'{part}: ' for part in error.path)}{error.message}."
        return None

    async def _execute(self, spec: ToolSpec, arguments: dict[str, Any]) -> ToolResult:
        async with asyncio.timeout(self._config.tool_timeout):
            tool = await self._opened(spec)
        limit = None
        try:
            inspect.signature(tool.call).bind(**arguments)
            free_slot = await self._take_slot(spec.name)
            async with asyncio.timeout(self._config.tool_timeout) as limit:
                return _as_result(await threads.call(functools.partial(tool.call, **arguments), free_slot))
        except (SandboxOutage, LockstepError):
            raise
        except Exception as error:
            if limit and limit.expired():
                return _error(f"{spec.name} did not answer within {self._config.tool_timeout:g} s.")
            return _error(summarize(error))

    async def _take_slot(self, name: str) -> Callable[[], None]:
        if name not in self._slots:
            return lambda: None
        await self._slots[name].acquire()
        return self._slots[name].release

    async def _opened(self, spec: ToolSpec) -> Tool:
        """Parallel calls share one opening."""
        if spec.name not in self._opening:
            self._opening[spec.name] = asyncio.create_task(self._open(spec))
        return await asyncio.shield(self._opening[spec.name])

    async def _open(self, spec: ToolSpec) -> Tool:
        tool = spec.make()
        tool.config = spec.config
        tool.row = self._row
        tool.shared = self.shared
        tool.sandbox = self._sandbox
        self._made.append(tool)
        if type(tool).open is not Tool.open:
            own = ((self._row.extra_info.get("tools_kwargs") or {}).get(spec.name) or {}).get("create_kwargs") or {}
            # Parquet fills in other rows' fields as nulls.
            await threads.call(functools.partial(tool.open, **{k: v for k, v in own.items() if v is not None}))
        return tool


def shortened(text: str, config: MultiTurnConfig) -> str:
    limit = config.max_tool_response_length
    if len(text) <= limit:
        return text
    if config.tool_response_truncate_side == "left":
        return "(truncated)..." + text[-limit:]
    if config.tool_response_truncate_side == "right":
        return text[:limit] + "...(truncated)"
    return text[: limit // 2] + "...(truncated)..." + text[len(text) - limit // 2 :]


def _error(text: str) -> ToolResult:
    return ToolResult(f"Error: {text}", failed=True)


def _as_result(value: Any) -> ToolResult:
    has_reward = isinstance(value, tuple) and len(value) in (2, 3) and isinstance(value[0], str | dict | ToolResult)
    value, reward = value[:2] if has_reward else (value, None)
    if not isinstance(value, ToolResult):
        value = ToolResult(value if isinstance(value, str) else json.dumps(to_json_value(value), ensure_ascii=False))
    reward = value.reward if reward is None else reward
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        raise ValueError(f"a tool's reward must be a finite number, but is {reward!r:.80}")
    return dataclasses.replace(value, text=str(value.text), reward=float(reward))
