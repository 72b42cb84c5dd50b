"""An agent written against the official `openai` client. `solve` knows nothing of training."""

import json
from typing import Any

from openai import AsyncOpenAI

from rollout.agents import AgentResult, Episode
from rollout.tools.calculator import calculator

_PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}, "required": ["expression"]}
TOOLS: list[Any] = [{"type": "function", "function": {"name": "calculator", "parameters": _PARAMETERS}}]


async def solve(client: AsyncOpenAI, messages: list[Any], max_turns: int) -> str:
    """Adds to `messages`, and returns the last finish reason."""
    for _ in range(max_turns):
        completion = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
        [choice] = completion.choices
        messages.append(choice.message)
        if not choice.message.tool_calls:
            break
        for call in choice.message.tool_calls:
            try:
                output = calculator(**json.loads(call.model_dump()["function"]["arguments"]))
            except Exception as error:
                output = f"Error: {error}"
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
    return choice.finish_reason


async def calculator_agent(episode: Episode, max_turns: int) -> AgentResult:
    messages = episode.openai_messages
    async with AsyncOpenAI(base_url=episode.base_url, api_key=episode.api_key) as client:
        finish_reason = await solve(client, messages, max_turns)
    stop_reason = {"stop": "completed", "length": "finish_length", "tool_calls": "max_turns"}[finish_reason]
    used_tools = len(messages) > len(episode.row.messages) + 1
    return AgentResult(stop_reason=stop_reason, metadata={"reward_extra_info": {"used_tools": used_tools}})
