"""Runs one session's tool calls. What goes wrong in a call becomes text for the model."""

import asyncio
import dataclasses
import functools
import inspect
import json
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jsonschema

from configs.errors import LockstepError, summarize
from configs.schema import MultiTurnConfig
from configs.secrets import masker
from rollout.json_values import to_json_value
from rollout.prompts import Row, Schemas
from rollout.tools.base import SharedState, Tool, ToolResult
from rollout.tools.cutting import fitted, shortened
from rollout.tools.faults import is_the_tools_fault
from rollout.tools.formats import ToolCall
from rollout.tools.loading import ToolSpec
from rollout.trajectory import ToolUse
from workers.cluster import threads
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
        self.use: dict[str, ToolUse] = {}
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
        limit, side = self._config.max_tool_response_length, self._config.tool_response_truncate_side
        return dataclasses.replace(result, text=self.cut(call.name, text, limit, side))

    def cut(self, name: str, text: str, limit: int | None, side: str) -> str:
        if limit is not None and len(text) > limit:
            self.note(name, ToolUse(cuts=1))
        return shortened(text, limit, side)

    def fit(
        self, names: Sequence[str], texts: Sequence[str], room: int, tokens_of: Callable[[Sequence[str]], int]
    ) -> list[str]:
        """One turn's results, held to the tokens that are left unless the user has set a limit."""
        if self._config.max_tool_response_length is not None:
            return list(texts)
        kept = fitted(texts, room, self._config.tool_response_truncate_side, tokens_of)
        for name, whole, text in zip(names, texts, kept, strict=True):
            if text != whole:
                self.note(name, ToolUse(cuts=1))
        return kept

    def note(self, name: str, use: ToolUse) -> None:
        if name in self._specs:  # A model may call anything.
            self.use[name] = self.use.get(name, ToolUse()) + use

    def note_error(self, name: str, error: Exception, description: str) -> None:
        if is_the_tools_fault(error):
            self.note(name, ToolUse(faults=1, first_fault=description))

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
            self.note(spec.name, ToolUse(calls=1))
            async with asyncio.timeout(self._config.tool_timeout) as limit:
                return _as_result(await threads.call(functools.partial(tool.call, **arguments), free_slot))
        except (SandboxOutage, LockstepError):
            raise
        except Exception as error:
            is_late = limit is not None and limit.expired()
            late = f"{spec.name} did not answer within {self._config.tool_timeout:g} s."
            result = _error(late if is_late else summarize(error))
            self.note_error(spec.name, error, result.text)
            return result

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


def _error(text: str) -> ToolResult:
    return ToolResult(f"Error: {text}", failed=True)


def _as_result(value: Any) -> ToolResult:
    has_reward = isinstance(value, tuple) and len(value) in (2, 3) and isinstance(value[0], str | dict | ToolResult)
    value, reward = value[:2] if has_reward else (value, None)
    if not isinstance(value, ToolResult):
        value = ToolResult(value if isinstance(value, str) else json.dumps(to_json_value(value), ensure_ascii=False))
    reward = value.reward if reward is None else reward
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        # No ValueError, which would pass for a refusal of the model's arguments.
        raise RuntimeError(f"a tool's reward must be a finite number, but is {reward!r:.80}")
    return dataclasses.replace(value, text=str(value.text), reward=float(reward))
