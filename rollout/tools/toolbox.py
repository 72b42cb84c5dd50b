"""Runs one session's tool calls. What goes wrong in a call becomes text for the model."""

import asyncio
import dataclasses
import functools
import inspect
import json
import math
import numbers
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jsonschema
from PIL.Image import Image

from configs.errors import LockstepError, summarize
from configs.schema import MultiTurnConfig
from configs.secrets import masker
from rollout.json_values import to_json_value
from rollout.prompts import PromptFormat, Row, Schemas
from rollout.tools.base import SharedState, Tool, ToolResult
from rollout.tools.cutting import fitted, shortened
from rollout.tools.faults import is_the_tools_fault
from rollout.tools.formats import ToolCall
from rollout.tools.loading import ToolSpec
from rollout.trajectory import CallRecord, ToolUse
from workers.cluster.processes import threads
from workers.media.picture import BadImage
from workers.media.refs import PlaceholderError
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
        prompt_format: PromptFormat,
    ) -> None:
        self._format = prompt_format
        self._images_returned = 0
        self._specs = specs
        self._row = row
        self._config = config
        self._slots = slots
        self._sandbox = sandbox
        self.shared = SharedState(list(row.messages))
        self.use: dict[str, ToolUse] = {}
        self.calls: list[CallRecord] = []
        self._in_order = asyncio.Lock()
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
        started = time.perf_counter()
        problem = call.error or self._problem(call)
        if problem:
            result = _error(problem)
        elif self._specs[call.name].is_method:  # Each call may change the state that the next one acts on.
            async with self._in_order:
                result = await self._execute(self._specs[call.name], call.arguments)
        else:
            result = await self._execute(self._specs[call.name], call.arguments)
        if len(result.text) > MAX_OUTPUT_CHARACTERS:
            refusal = f"Error: the output of {call.name} has more than {MAX_OUTPUT_CHARACTERS:,} characters."
            result = dataclasses.replace(result, text=refusal, failed=True)
        result = await self.with_pictures(call.name, result)
        self.record(call.name, result.failed, started)
        text = masker().in_input(result.text).encode(errors="replace").decode()  # A lone surrogate cannot be tokenized.
        limit = self._config.max_tool_response_length
        side = self._config.tool_response_truncate_side
        return dataclasses.replace(result, text=self.cut(call.name, text, limit, side))

    async def with_pictures(self, name: str, result: ToolResult) -> ToolResult:
        """With its images read, or an error in its place if the model cannot be shown them."""
        if not result.images:
            return result
        tokens = self._format.require_pictures()
        try:
            pictures = await threads.call(functools.partial(self._format.read_images, result.images))
            tokens.check_count(len(self._row.pictures) + self._images_returned + len(pictures))
        except BadImage as error:
            problem = f"an image from {name} {error}"
            self.note(name, ToolUse(faults=1, first_fault=problem))
        except PlaceholderError:
            problem = f"a conversation may have only {tokens.limit} image(s), so those from {name} cannot be shown."
        else:
            self._images_returned += len(pictures)
            return dataclasses.replace(result, images=pictures)
        return dataclasses.replace(result, text=f"Error: {problem}", failed=True, images=())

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
        fitting = fitted(texts, room, self._config.tool_response_truncate_side, tokens_of)
        for name, whole, text in zip(names, texts, fitting, strict=True):
            if text != whole:
                self.note(name, ToolUse(cuts=1))
        return fitting

    def note(self, name: str, use: ToolUse) -> None:
        if name in self._specs:  # A model may call anything.
            self.use[name] = self.use.get(name, ToolUse()) + use

    def record(self, name: str, failed: bool, started: float) -> None:
        """Of a call that has just been answered. `started` is by `time.perf_counter`."""
        self.calls.append(CallRecord(name if name in self._specs else "", failed, time.perf_counter() - started))

    def note_error(self, name: str, error: Exception, description: str) -> None:
        if is_the_tools_fault(error):
            self.note(name, ToolUse(faults=1, first_fault=description))

    async def release(self) -> None:
        """Every tool gets its turn. The first failure is raised after that."""
        if self._opening:  # What an `open` is still acquiring must be released too.
            await asyncio.wait(self._opening.values(), timeout=self._config.tool_timeout)
        for task in self._opening.values():
            task.cancel()
        holding = [tool for tool in self._made if type(tool).release is not Tool.release]
        releases = [asyncio.wait_for(threads.call(tool.release), self._config.tool_timeout) for tool in holding]
        for outcome in await asyncio.gather(*releases, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    def _problem(self, call: ToolCall) -> str | None:
        if call.name not in self._specs:
            return f"there is no tool {call.name!r}. The tools are: {', '.join(self._specs)}."
        spec = self._specs[call.name]
        if spec.checks_own_arguments:
            return None
        error = _first_error(call.arguments, spec.schema["function"].get("parameters") or {})
        if error is None:
            return None
        path = "".join(f"{part}: " for part in error.path)
        return f"bad arguments for {call.name}: {path}{error.message}."

    async def _execute(self, spec: ToolSpec, arguments: dict[str, Any]) -> ToolResult:
        async with asyncio.timeout(self._config.tool_timeout):
            tool = await self._opened(spec)
        limit = None
        try:
            inspect.signature(tool.call).bind(**arguments)
            free_slot = await self._take_slot(spec.name)
            self.note(spec.name, ToolUse(calls=1))
            async with asyncio.timeout(self._config.tool_timeout) as limit:
                returned = await threads.call(functools.partial(tool.call, **arguments), free_slot)
            return _as_result(returned)
        except (SandboxOutage, LockstepError):
            raise
        except Exception as error:
            if limit is not None and limit.expired():
                result = _error(f"{spec.name} did not answer within {self._config.tool_timeout:g} s.")
            else:
                result = _error(summarize(error))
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
            await threads.call(functools.partial(tool.open, **_create_kwargs(self._row, spec.name)))
        return tool


def _first_error(arguments: Mapping[str, Any], parameters: Mapping[str, Any]) -> Any:
    """transformers marks an optional argument as nullable, which JSON Schema does not know. Its null is not checked."""
    checked = dict(arguments)
    for name, schema in (parameters.get("properties") or {}).items():
        is_nullable = isinstance(schema, dict) and schema.get("nullable")
        if is_nullable and checked.get(name) is None:
            checked.pop(name, None)
    missing = [name for name in parameters.get("required", ()) if name not in arguments]
    validator = jsonschema.Draft202012Validator({**parameters, "required": missing})
    return next(validator.iter_errors(checked), None)


def _create_kwargs(row: Row, tool_name: str) -> dict[str, Any]:
    """Parquet fills in other rows' fields as nulls, at every level."""
    for_all_tools = row.extra_info.get("tools_kwargs") or {}
    for_this_tool = for_all_tools.get(tool_name) or {}
    given = for_this_tool.get("create_kwargs") or {}
    return {name: value for name, value in given.items() if value is not None}


def _error(text: str) -> ToolResult:
    return ToolResult(f"Error: {text}", failed=True)


def _holds_an_image(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_holds_an_image, value.values() if isinstance(value, dict) else value))
    return isinstance(value, Image)


def _as_result(value: Any) -> ToolResult:
    reward = None
    has_reward = (
        isinstance(value, tuple) and len(value) in (2, 3) and isinstance(value[0], str | dict | Image | ToolResult)
    )
    if has_reward and not isinstance(value[1], Image):
        value, reward = value[:2]
    if isinstance(value, str):
        value = ToolResult(value)
    elif isinstance(value, Image):
        value = ToolResult("", images=[value])
    elif isinstance(value, list | tuple) and value and all(isinstance(each, Image) for each in value):
        value = ToolResult("", images=value)
    elif _holds_an_image(value):  # The model would read its `repr`.
        raise RuntimeError("a tool that returns images beside other values must return ToolResult(text, images=[...])")
    elif not isinstance(value, ToolResult):
        value = ToolResult(json.dumps(to_json_value(value), ensure_ascii=False))
    if reward is None:
        reward = value.reward
    if not isinstance(reward, numbers.Real) or not math.isfinite(reward):
        # No ValueError, which would pass for a refusal of the model's arguments.
        raise RuntimeError(f"a tool's reward must be a finite number, but is {reward!r:.80}")
    images = value.images if isinstance(value.images, list | tuple) else [value.images]
    return dataclasses.replace(value, text=str(value.text), reward=float(reward), images=images)
