"""A session's environment, from its start to its release."""

import asyncio
import contextlib
import copy
import dataclasses
import functools
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from typing import Any

from configs.errors import LockstepError
from configs.schema import EnvironmentConfig
from configs.secrets import masker
from configs.sections import ENVIRONMENT
from configs.user_code import user_traceback
from rollout.content import Content, image_part, images_in, is_image, joined, parts_of, text_of
from rollout.environments.instance import CLOSE, Instance
from rollout.environments.loading import GRADE, RESET, EnvironmentSpec
from rollout.environments.remote import Lent
from rollout.json_values import to_json_value
from rollout.prompts import Message, Row
from rollout.tools.base import Tool, ToolResult
from rollout.tools.loading import ToolSpec

logger = logging.getLogger("lockstep")

_LARGEST_GRADE = 3.4e38  # Advantages are trained on in single precision.


class EnvironmentFailure(Exception):
    """Its text continues "The agent"."""

    def __init__(self, stage: str, text: str) -> None:
        super().__init__(text)
        self.stage = stage


class LiveEnvironment:
    """`when_released` gets whether another session could use the instance, and the failure of its `_close`."""

    def __init__(
        self,
        spec: EnvironmentSpec,
        group_seed: int,
        timeout: float,
        instance: Instance,
        when_released: Callable[[bool, EnvironmentFailure | None], None],
    ) -> None:
        self.spec = spec
        self.instance = instance
        self.prompt: list[Message] | None = None  # The row's messages with the first observation, if there is one.
        self._group_seed = group_seed
        self._timeout = timeout
        self._when_released = when_released
        self._has_failed = False
        self._releasing: asyncio.Task[None] | None = None

    @property
    def is_released(self) -> bool:
        return self._releasing is not None

    @functools.cached_property
    def lent(self) -> Lent:
        return Lent(self.instance.object)

    def bound(self, specs: Mapping[str, ToolSpec]) -> dict[str, ToolSpec]:
        """The session's tools, with those that are methods calling its own object."""
        bound = dict(specs)
        for name, spec in specs.items():
            if spec.is_method:
                bound[name] = dataclasses.replace(spec, make=functools.partial(_Method, self, name))
        return bound

    async def start(self, row: Row) -> None:
        if self.instance.object is None:
            async with self._stage("build"):
                await self.instance.build(self.spec.factory)
        async with self._stage(RESET):
            arguments = copy.deepcopy(self.spec.reset_arguments(row, self._group_seed))
            returned = await self.instance.call(RESET, **arguments)
            self.prompt = _with_observation(row.messages, returned)

    async def grade(self) -> float | None:
        if not self.spec.grades:
            return None
        async with self._stage(GRADE):
            return _checked_grade(await self.instance.call(GRADE))

    async def release(self) -> None:
        """It happens once, and goes on if the caller is cancelled. A failure spoils no session, which has ended."""
        if self._releasing is None:
            self._releasing = asyncio.create_task(self._release())
        await asyncio.shield(self._releasing)

    async def _release(self) -> None:
        try:
            async with self._stage(CLOSE):
                was_free = await self.instance.close()
        except EnvironmentFailure as failure:
            self._when_released(False, failure)
        else:
            self._when_released(was_free and not self._has_failed, None)

    @contextlib.asynccontextmanager
    async def _stage(self, stage: str) -> AsyncIterator[None]:
        had_failed = self._has_failed
        self._has_failed = True  # Also by a cancellation.
        what = "its constructor" if stage == "build" else f"`{stage}`"
        try:
            async with asyncio.timeout(self._timeout) as limit:
                yield
        except Exception as error:
            if limit.expired():
                problem = f"did not return within {ENVIRONMENT}.timeout={self._timeout:g} s."
            elif isinstance(error, _BadValue):
                problem = str(error)
            else:
                problem = f"raised:\n{user_traceback(error)}"
            text = f"failed in its environment {self.spec.title}, where {what} {problem}"
            raise EnvironmentFailure(stage.lstrip("_"), text) from None
        self._has_failed = had_failed


class Environments:
    """Those of one process that have not been released, by their keys."""

    def __init__(self, config: EnvironmentConfig) -> None:
        self._config = config
        self.live: dict[str, LiveEnvironment] = {}
        self._spare: dict[str | None, list[Instance]] = {}  # By the environment's name.
        self._failed_releases = 0

    def open(self, spec: EnvironmentSpec, group_seed: int, key: str) -> LiveEnvironment:
        spare = self._spare.setdefault(spec.name, [])

        instance = spare.pop() if spare else Instance()

        def when_released(is_sound: bool, failure: EnvironmentFailure | None) -> None:
            del self.live[key]
            if failure:
                self._warn(failure)
            if self._config.reuse and is_sound:
                spare.append(instance)
            else:
                instance.end()

        self.live[key] = LiveEnvironment(spec, group_seed, self._config.timeout, instance, when_released)
        return self.live[key]

    async def release(self, keys: Iterable[str]) -> None:
        await asyncio.gather(*[self.live[key].release() for key in keys if key in self.live])

    async def read(self, key: str, request: bytes) -> bytes | None:
        """For a reward function's stand-in. None if it is too late."""
        environment = self.live.get(key)
        if environment is None or environment.is_released:
            return None
        reply: bytes = await environment.instance.run(functools.partial(environment.lent.answer, request))
        return reply

    async def read_awaited(self, key: str, number: int) -> bytes | None:
        return await self.live[key].lent.answer_awaited(number) if key in self.live else None

    def _warn(self, failure: EnvironmentFailure) -> None:
        """At the first, the tenth, the hundredth, and so on."""
        self._failed_releases += 1
        count = self._failed_releases
        if str(count).rstrip("0") == "1":
            logger.warning(masker().in_log(f"{count} release(s) of this process failed. The latest {failure}"))


class _BadValue(Exception):
    pass


class _Method(Tool):
    def __init__(self, environment: LiveEnvironment, name: str) -> None:
        self._environment = environment
        self._name = name

    async def call(self, /, **arguments: Any) -> ToolResult:
        """As in TRL, the model reads `str` of any value. So a tuple holds no reward."""
        if self._environment.is_released:
            raise LockstepError("The session has ended.")
        returned = await self._environment.instance.call(self._name, **arguments)
        if isinstance(returned, ToolResult):
            return returned
        try:
            content = _content_of(returned) if _is_content(returned) else str(returned)
            message = {"content": content}
            return ToolResult(text_of(message), images=images_in([message]))
        except _BadValue as error:
            raise LockstepError(f"The environment's method {self._name} {error}") from None


def _is_content(value: Any) -> bool:
    """A list of OpenAI's content parts."""
    if not isinstance(value, list) or not value:
        return False
    return all(map(_is_part, value))


def _is_part(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, Mapping) else None
    return kind in ("text", "image", "image_url", "video", "audio") and kind in value


def _content_of(parts: list[Mapping[str, Any]]) -> Content:
    pieces: list[Content] = []
    for part in parts:
        if part["type"] in ("video", "audio"):
            raise _BadValue(f"returned a part of type {part['type']}, and only text and images are supported.")
        pieces.append([image_part(part[part["type"]])] if is_image(part) else str(part["text"]))
    return joined(pieces)


def _with_observation(messages: list[Message], observation: Any) -> list[Message] | None:
    """As in TRL, it follows the last message's text with nothing between them."""
    if observation is None:
        return None
    if not (_is_content(observation) or isinstance(observation, str)):
        raise _BadValue(f"returned a {type(observation).__name__}. It must return text, content parts or None.")
    content = observation if isinstance(observation, str) else _content_of(observation)
    pieces = [[part] if is_image(part) else _as_input(part["text"]) for part in parts_of(content)]
    *earlier, last = (dict(message) for message in messages)
    return [*earlier, {**last, "content": joined([last["content"], *pieces])}]


def _as_input(text: str) -> str:
    return masker().in_input(text).encode(errors="replace").decode()  # A lone surrogate cannot be tokenized.


def _checked_grade(returned: Any) -> float | None:
    if returned is None:
        return None
    grade = to_json_value(returned)
    if not isinstance(grade, int | float) or abs(grade) > _LARGEST_GRADE:
        raise _BadValue(f"returned {returned!r:.80}. It must return a finite number or None.")
    return float(grade)
