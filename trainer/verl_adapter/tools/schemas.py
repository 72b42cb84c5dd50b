"""verl's records for tools. A schema keeps every key that it is given, such as `items`."""

import json
from typing import Any

from trainer.verl_adapter.media import refuse_media
from trainer.verl_adapter.model import Model


class OpenAIFunctionPropertySchema(Model):
    type: Any = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(Model):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []

    def _converted(self) -> dict[str, Any]:
        given = dict(self.properties or {})
        return {"properties": {name: OpenAIFunctionPropertySchema.model_validate(given[name]) for name in given}}


class OpenAIFunctionSchema(Model):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema(
        type="object", properties={}, required=[]
    )
    strict: bool = False

    def _converted(self) -> dict[str, Any]:
        vars(self).pop("return", None)  # transformers adds it, and the model is not to see it.
        return {"parameters": OpenAIFunctionParametersSchema.model_validate(self.parameters or {})}


class OpenAIFunctionToolSchema(Model):
    type: str = "function"
    function: OpenAIFunctionSchema

    def _converted(self) -> dict[str, Any]:
        return {"function": OpenAIFunctionSchema.model_validate(self.function)}


class OpenAIFunctionParsedSchema(Model):
    name: str
    arguments: str  # JSON.


class OpenAIFunctionCallSchema(Model):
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
        readable = isinstance(arguments, dict)
        return OpenAIFunctionCallSchema(name=parsed_schema.name, arguments=arguments if readable else {}), not readable


class OpenAIFunctionToolCall(Model):
    id: str
    type: str = "function"
    function: OpenAIFunctionCallSchema

    def _converted(self) -> dict[str, Any]:
        return {"function": OpenAIFunctionCallSchema.model_validate(self.function)}


class ToolResponse(Model):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


def text_of(response: Any, tool_name: str) -> str:
    """Media are refused here and not where the response is made, as a tool may catch its own errors."""
    if not isinstance(response, ToolResponse):
        return str(response)  # Older tools return their text as it is.
    refuse_media(f"The ToolResponse of {tool_name}", image=response.image, video=response.video)
    return str(response.text or "")


def schema_dict(schema: Any) -> dict[str, Any]:
    """As verl shows it to the chat template."""
    return OpenAIFunctionToolSchema.model_validate(schema).model_dump(exclude_unset=True, exclude_none=True)
