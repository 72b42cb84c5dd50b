"""verl's records for tools. A schema keeps every key that it is given, such as `items`."""

import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from configs.errors import LockstepError
from rollout.tools.base import ToolResult
from trainer.verl_adapter.media import refuse_media


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")

    @field_validator("parameters", "properties", mode="before", check_fields=False)
    @classmethod
    def _null_is_empty(cls, value: Any) -> Any:
        return {} if value is None else value


class OpenAIFunctionPropertySchema(_Schema):
    type: str | list[str] | None = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = Field(default_factory=dict)
    required: list[str] | None = Field(default_factory=list)


class OpenAIFunctionSchema(_Schema):
    name: str
    description: str | None = ""
    parameters: OpenAIFunctionParametersSchema = Field(default_factory=OpenAIFunctionParametersSchema)
    strict: bool | None = False

    @model_validator(mode="before")
    @classmethod
    def _without_return(cls, given: Any) -> Any:
        """transformers adds it, and the model is not to see it."""
        if not isinstance(given, Mapping):
            return given
        return {key: value for key, value in given.items() if key != "return"}


class OpenAIFunctionToolSchema(_Schema):
    type: str = "function"
    function: OpenAIFunctionSchema


class OpenAIFunctionParsedSchema(BaseModel):
    name: str
    arguments: str  # JSON.


class OpenAIFunctionCallSchema(BaseModel):
    name: str
    arguments: dict[str, Any]

    @staticmethod
    def from_openai_function_parsed_schema(
        parsed_schema: OpenAIFunctionParsedSchema,
    ) -> tuple["OpenAIFunctionCallSchema", bool]:
        """The call, and whether its arguments were unreadable."""
        try:
            arguments = json.loads(parsed_schema.arguments)
        except ValueError:
            arguments = None
        if not isinstance(arguments, dict):
            return OpenAIFunctionCallSchema(name=parsed_schema.name, arguments={}), True
        return OpenAIFunctionCallSchema(name=parsed_schema.name, arguments=arguments), False


class OpenAIFunctionToolCall(BaseModel):
    id: str
    type: str = "function"
    function: OpenAIFunctionCallSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


def as_result(response: Any, tool_name: str, reward: float | None = None) -> ToolResult:
    """Video is refused here and not where the response is made, as a tool may catch its own errors."""
    if not isinstance(response, ToolResponse):
        raise LockstepError(f"The tool {tool_name} must answer with a ToolResponse, not a {type(response).__name__}.")
    refuse_media(f"The ToolResponse of {tool_name}", video=response.video)
    return ToolResult(response.text or "", 0.0 if reward is None else reward, images=response.image or ())


def as_response(result: ToolResult) -> ToolResponse:
    """Of a result whose images have been read."""
    return ToolResponse(text=result.text, image=[picture.open() for picture in result.images] or None)


def schema_dict(schema: Any) -> dict[str, Any]:
    """As verl shows it to the chat template."""
    return OpenAIFunctionToolSchema.model_validate(schema).model_dump(exclude_unset=True, exclude_none=True)
