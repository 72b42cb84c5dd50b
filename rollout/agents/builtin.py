"""The agents that need no registration."""

import asyncio
import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

from configs.schema import MultiTurnConfig
from rollout.agents.conversation import Conversation
from rollout.agents.episode import AgentResult, Episode
from rollout.agents.generation import OutOfRoom
from rollout.agents.transcript import call_id
from rollout.content import image_part, joined
from rollout.metadata import STOP_REASON_OF
from rollout.prompts import Message
from rollout.tools.base import ToolResult
from rollout.tools.formats import ToolCall


async def single_turn_agent(episode: Episode) -> AgentResult:
    reply = await episode.conversation().reply()
    return AgentResult(stop_reason=STOP_REASON_OF[reply.finish_reason])


async def tool_agent(episode: Episode) -> AgentResult:
    results: list[ToolResult] = []
    try:
        stop_reason = await _call_tools_until_done(episode, results)
    except OutOfRoom as full:
        stop_reason = full.stop_reason
    extras = {
        "tool_calls": len(results),
        "tool_errors": sum(result.failed for result in results),
        "malformed_calls": episode.malformed_calls.total,
        "used_tools": bool(results),
    }
    metadata = {"tool_rewards": [result.reward for result in results], "reward_extra_info": extras}
    return AgentResult(stop_reason=stop_reason, metadata=metadata)


async def _call_tools_until_done(episode: Episode, all_results: list[ToolResult]) -> str:
    chat = episode.conversation(tools=episode.tools.schemas)
    answers: list[Message] = []
    for turn in itertools.count(1):
        reply = await chat.reply(*answers)
        if reply.is_cut and episode.limits.cut_turn_message and not _is_last_turn(turn, episode.limits):
            episode.tools.shared.messages += [*answers, {"role": "assistant", "content": reply.text}]
            answers = [{"role": "user", "content": episode.limits.cut_turn_message}]
            continue
        calls = episode.parse(reply).calls if reply.finish_reason == "stop" else []
        if not calls:
            break
        if _is_last_turn(turn, episode.limits):
            return "format_error" if all(call.error for call in calls) else "max_turns"
        episode.tools.shared.messages += [*answers, {"role": "assistant", "content": reply.text}]
        calls = _with_surplus_refused(calls, episode.limits.max_parallel_calls)
        async with asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(episode.tools.run(call)) for call in calls]
        results = [task.result() for task in running]
        all_results += results
        reward = sum(result.reward for result in results)
        if reward:
            chat.trajectory.add_turn_reward(reward)
        if any(result.done for result in results):
            return "env_done"
        answers = _answers(episode, chat, calls, results)
    return STOP_REASON_OF[reply.finish_reason]


def _is_last_turn(turn: int, limits: MultiTurnConfig) -> bool:
    """`turn` counts the assistant's, from 1. Each one before it has had an answer."""
    if turn == limits.max_assistant_turns:
        return True
    return bool(limits.max_user_turns) and turn - 1 == limits.max_user_turns


def _with_surplus_refused(calls: list[ToolCall], limit: int) -> list[ToolCall]:
    error = f"only {limit} call(s) can run in one turn. This one did not run."
    refused = [dataclasses.replace(call, error=error) for call in calls[limit:]]
    return [*calls[:limit], *refused]


def _answers(episode: Episode, chat: Conversation, calls: list[ToolCall], results: list[ToolResult]) -> list[Message]:
    def tokens_of(texts: Sequence[str]) -> int:
        return len(chat.ids_after_reply(tool_messages(names, texts, images)))

    names = [call.name for call in calls]
    images = [result.images for result in results]
    room = episode.generator.room_after(chat.trajectory)
    fitted = episode.tools.fit(names, [result.text for result in results], room, tokens_of)
    return tool_messages(names, fitted, images)


def tool_messages(names: Sequence[str], texts: Sequence[str], images: Sequence[Sequence[Any]]) -> list[Message]:
    answers = enumerate(zip(names, texts, images, strict=True))
    return [
        tool_message(ToolCall(name, {}), ToolResult(text, images=own), index) for index, (name, text, own) in answers
    ]


def tool_message(call: ToolCall, result: ToolResult, index: int = 0) -> Message:
    """As in verl, its images come before its text."""
    content = joined([[image_part(image) for image in result.images], result.text])
    return {"role": "tool", "content": content, "name": call.name, "tool_call_id": call_id(index)}
