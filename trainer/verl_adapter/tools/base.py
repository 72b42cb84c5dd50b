"""verl's tool class, and how it becomes one of ours."""

import functools
import uuid
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic import ValidationError

from configs.errors import LockstepError
from configs.user_code import user_traceback
from rollout.content import images_in
from rollout.prompts import Message
from rollout.tools.base import SharedState, Tool, ToolResult
from trainer.verl_adapter.tools.schemas import OpenAIFunctionToolSchema, ToolResponse, as_result, schema_dict


@dataclass(eq=False)
class AgentData:
    """One session's state in `ToolAgentLoop`. A tool gets it as `agent_data`."""

    messages: list[Message]
    image_data: Any = None
    video_data: Any = None
    metrics: dict[str, Any] = field(default_factory=dict)
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    tools_kwargs: Mapping[str, Any] = field(default_factory=dict)
    audio_data: Any = None
    mm_processor_kwargs: Any = None
    prompt_ids: list[int] = field(default_factory=list)  # Every token so far, the response's too.
    response_ids: list[int] = field(default_factory=list)  # The latest reply.
    response_mask: list[int] = field(default_factory=list)
    response_logprobs: list[float] = field(default_factory=list)
    turn_scores: list[float] = field(default_factory=list)
    tool_rewards: list[float] = field(default_factory=list)
    user_turns: int = 0
    assistant_turns: int = 0
    tool_calls: list[Any] = field(default_factory=list)
    routed_experts: Any = None
    extra_fields: dict[str, Any] = field(default_factory=dict)


class BaseTool:
    """One object serves all the sessions of a process."""

    def __init__(self, config: Mapping[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        self.config = config
        schema = tool_schema or self.get_openai_tool_schema()
        if schema is None:
            raise ValueError("the tool has no schema. Give it a tool_schema, or a method get_openai_tool_schema")
        self.tool_schema = OpenAIFunctionToolSchema.model_validate(schema)
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema | None:
        return getattr(self, "tool_schema", None)

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        if instance_id is None:
            instance_id = str(uuid.uuid4())
        return instance_id, ToolResponse()

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float | None, dict[str, Any]]:
        raise LockstepError(f"The tool {self.name} has no method `execute`. Give {type(self).__name__} one.")

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        pass

    @classmethod
    def as_tool(cls, config: Mapping[str, Any], schema: Any, where: str) -> "type[AdaptedTool]":
        """With a schema, the object is built on its first use, and so never in the driver."""
        try:
            given = OpenAIFunctionToolSchema.model_validate(schema) if schema else None
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(["tool_schema", *map(str, problem["loc"])])
            raise LockstepError(f"{where}: {key} does not fit a function's schema. {problem['msg']}.") from None

        @functools.cache
        def build() -> BaseTool:
            try:
                return cls(config=config, tool_schema=given)
            except Exception as error:
                raise LockstepError(f"{where}: building {cls.__name__} failed.\n{user_traceback(error)}") from None

        members = {"schema": schema_dict(given or build().tool_schema), "served": staticmethod(build)}
        return type(cls.__name__, (AdaptedTool,), members)


class AdaptedTool(Tool):
    checks_own_arguments = True  # verl checks none, and its users' schemas are often loose.
    served: ClassVar[Callable[[], BaseTool]]
    _agent_data: ClassVar[weakref.WeakKeyDictionary[SharedState, AgentData]] = weakref.WeakKeyDictionary()

    async def call(self, /, **parameters: Any) -> ToolResult:
        tools_kwargs = self.row.extra_info.get("tools_kwargs") or {}
        tool = type(self).served()
        fresh = AgentData(self.shared.messages, tools_kwargs=tools_kwargs, extra_fields=self.shared.metadata)
        agent_data = self._agent_data.setdefault(self.shared, fresh)
        agent_data.image_data = [picture.open() for picture in images_in(self.shared.messages)] or None
        result, _, _ = await call_once(tool, parameters, tools_kwargs, agent_data)
        return result


async def call_once(
    tool: BaseTool, parameters: dict[str, Any], tools_kwargs: Mapping[str, Any], agent_data: AgentData
) -> tuple[ToolResult, float | None, dict[str, Any]]:
    create_kwargs = (tools_kwargs.get(tool.name) or {}).get("create_kwargs") or {}
    created: Any = await tool.create(create_kwargs=create_kwargs)
    if not isinstance(created, tuple):
        raise LockstepError(f"`create` of the tool {tool.name} must return an id and a ToolResponse.")
    instance_id, _ = created
    try:
        response, reward, metrics = await tool.execute(instance_id, parameters, agent_data=agent_data)
    finally:
        await tool.release(instance_id)
    return as_result(response, tool.name, reward), reward, metrics
