"""The tool that older verl configs name for GSM8K."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.verl_adapter.scorers import gsm8k
from trainer.verl_adapter.tools.base import BaseTool
from trainer.verl_adapter.tools.schemas import OpenAIFunctionToolSchema, ToolResponse

_NO_GAIN_REWARD = -0.05
_ANSWER = {"type": "string", "description": "The number that answers the question."}
_FUNCTION = {
    "name": "calc_gsm8k_reward",
    "description": "Checks an answer to the question.",
    "parameters": {"type": "object", "properties": {"answer": _ANSWER}, "required": ["answer"]},
}


@dataclass
class _Attempt:
    ground_truth: Any
    score: float = 0.0


class Gsm8kTool(BaseTool):
    """Tells the model whether its answer is right. The truth comes from the row's `create_kwargs`."""

    def __init__(self, config: Mapping[str, Any], tool_schema: OpenAIFunctionToolSchema | None) -> None:
        super().__init__(config, tool_schema)
        self._attempts: dict[str, _Attempt] = {}

    def get_openai_tool_schema(self) -> OpenAIFunctionToolSchema:
        own = OpenAIFunctionToolSchema.model_validate({"type": "function", "function": _FUNCTION})
        return super().get_openai_tool_schema() or own

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        instance_id, response = await super().create(instance_id)
        arguments = kwargs.get("create_kwargs", {}) | kwargs
        self._attempts[instance_id] = _Attempt(arguments.get("ground_truth"))
        return instance_id, response

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict[str, Any]]:
        attempt = self._attempts[instance_id]
        answer = str(parameters.get("answer", ""))
        before = attempt.score
        attempt.score = gsm8k.compute_score(answer, attempt.ground_truth, "flexible")
        # Trained models know these words.
        response = ToolResponse(text=f"Current parsed answer={answer!r} reward={attempt.score}")
        reward = 0.0 if attempt.score > before else _NO_GAIN_REWARD
        return response, reward, {}

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return self._attempts[instance_id].score

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        del self._attempts[instance_id]
