"""verl's tool loop, with the states and methods that subclasses override. Without a subclass, `tool_agent` runs."""

import asyncio
import dataclasses
import enum
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from configs.errors import LockstepError, summarize
from configs.secrets import masker
from rollout.agents.builtin import tool_messages
from rollout.agents.turns import ids_between_turns
from rollout.content import images_in
from rollout.messages import Message
from rollout.tools.toolbox import MAX_OUTPUT_CHARACTERS
from rollout.trajectory import ToolUse
from trainer.verl_adapter.agents.base import AgentLoopBase, ToolListWrap
from trainer.verl_adapter.agents.current import current_episode
from trainer.verl_adapter.agents.output import AgentLoopMetrics, AgentLoopOutput
from trainer.verl_adapter.media import listed
from trainer.verl_adapter.tools.base import AgentData, call_once
from trainer.verl_adapter.tools.parsers import FunctionCall, ToolParser, extract
from trainer.verl_adapter.tools.registry import ToolboxTool
from trainer.verl_adapter.tools.schemas import ToolResponse, as_response, as_result, schema_dict
from trainer.verl_adapter.tracing import simple_timer
from workers.sandbox.program import SandboxOutage


class AgentState(enum.Enum):
    PENDING = "pending"
    GENERATING = "generating"
    PROCESSING_TOOLS = "processing_tools"
    TERMINATED = "terminated"


class ToolAgentLoop(AgentLoopBase):
    def __init__(self, *args: Any, tools: ToolListWrap | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        episode = current_episode()
        limits = episode.limits
        self.__tool_timeout = limits.tool_timeout
        self.max_user_turns = limits.max_user_turns
        self.max_assistant_turns = limits.max_assistant_turns
        self.max_parallel_calls = limits.max_parallel_calls
        self.max_tool_response_length = limits.max_tool_response_length or MAX_OUTPUT_CHARACTERS
        self.tool_response_truncate_side = limits.tool_response_truncate_side
        self.prompt_length = self.rollout_config.prompt_length
        self.response_length = episode.generator.plan.response_length
        self.tools = {tool.name: tool for tool in (tools or ToolListWrap(episode)).tools}
        self.tool_schemas = [schema_dict(tool.tool_schema) for tool in self.tools.values()]
        self.tool_parser_name = limits.format
        self.tool_parser = ToolParser.get_tool_parser(limits.format, self.tokenizer)

    async def run(self, sampling_params: dict[str, Any], **kwargs: Any) -> AgentLoopOutput:
        data = AgentData(list(kwargs["raw_prompt"]), tools_kwargs=kwargs.get("tools_kwargs") or {})
        data.image_data = (await self.process_multi_modal_info(data.messages)).get("images")
        state = AgentState.PENDING
        while state is not AgentState.TERMINATED:
            if state is AgentState.PENDING:
                state = await self._handle_pending_state(data, sampling_params)
            elif state is AgentState.GENERATING:
                state = await self._handle_generating_state(data, sampling_params)
            else:
                state = await self._handle_processing_tools_state(data)
        start = len(data.prompt_ids) - len(data.response_mask)
        limit = self.response_length
        return AgentLoopOutput(
            prompt_ids=data.prompt_ids[:start],
            response_ids=data.prompt_ids[start : start + limit],
            response_mask=data.response_mask[:limit],
            response_logprobs=data.response_logprobs[:limit] or None,
            multi_modal_data={"images": data.image_data} if data.image_data else {},
            num_turns=1 + data.assistant_turns + data.user_turns,
            metrics=AgentLoopMetrics.model_validate(data.metrics),
            extra_fields=data.extra_fields | {"turn_scores": data.turn_scores, "tool_rewards": data.tool_rewards},
        )

    async def _handle_pending_state(self, agent_data: AgentData, sampling_params: dict[str, Any]) -> AgentState:
        agent_data.prompt_ids = await self.ct_build_initial_tokens(agent_data.messages, tools=self.tool_schemas)
        return AgentState.GENERATING

    async def _handle_generating_state(
        self, agent_data: AgentData, sampling_params: dict[str, Any], ignore_termination: bool = False
    ) -> AgentState:
        data = agent_data
        room = self.response_length - len(agent_data.response_mask)
        if room > 0 and not ignore_termination and not sampling_params.keys() & {"max_tokens", "max_new_tokens"}:
            sampling_params = sampling_params | {"max_tokens": room}  # Any more would be cut off.
        with simple_timer("generate_sequences", data.metrics):
            reply = await self.server_manager.generate(
                data.request_id, prompt_ids=data.prompt_ids, sampling_params=sampling_params, image_data=data.image_data
            )
        merged, data.response_mask, log_probs = await self.ct_merge_assistant_token(
            data.prompt_ids, reply.token_ids, data.response_mask, data.response_logprobs, reply.log_probs
        )
        data.prompt_ids = merged.token_ids
        data.response_ids = reply.token_ids
        data.response_logprobs = log_probs or []
        data.assistant_turns += 1
        text = self.tokenizer.decode(reply.token_ids, skip_special_tokens=True)
        data.messages.append({"role": "assistant", "content": text})
        counts = [(data.assistant_turns, self.max_assistant_turns), (data.user_turns, self.max_user_turns)]
        if not ignore_termination:
            counts.append((len(data.response_mask), self.response_length))
        if any(limit and count >= limit for count, limit in counts):
            return AgentState.TERMINATED
        if self.__is_cut(reply.token_ids):
            return await self.__after_cut_turn(data)
        _, data.tool_calls = await extract(self.tool_parser, reply.token_ids, self.tool_schemas)
        return AgentState.PROCESSING_TOOLS if data.tool_calls else AgentState.TERMINATED

    async def _handle_processing_tools_state(self, agent_data: AgentData) -> AgentState:
        data = agent_data
        calls = agent_data.tool_calls[: self.max_parallel_calls]
        with simple_timer("tool_calls", data.metrics):
            async with asyncio.TaskGroup() as tasks:
                running = [tasks.create_task(self._call_tool(call, data.tools_kwargs, data)) for call in calls]
        results = [task.result() for task in running]
        names = [call.name for call in calls]
        answers = [as_result(response, name) for name, (response, _, _) in zip(names, results, strict=True)]
        images = [answer.images for answer in answers]
        texts = self.__fitted(names, [answer.text for answer in answers], images, data)
        data.tool_rewards += [reward for _, reward, _ in results if reward is not None]
        return await self.__answer(data, tool_messages(names, texts, images))

    def __is_cut(self, ids: list[int]) -> bool:
        """verl's reply does not say whether it has reached its limit."""
        generator = current_episode().generator
        has_stopped = bool(ids) and ids[-1] in generator.plan.sampling.stop_ids
        return generator.is_cut(ids, "stop" if has_stopped else "length")

    async def __after_cut_turn(self, data: AgentData) -> AgentState:
        """A call in it may lack its end, and must not run."""
        notice = current_episode().limits.cut_turn_message
        return await self.__answer(data, [{"role": "user", "content": notice}]) if notice else AgentState.TERMINATED

    async def __answer(self, data: AgentData, messages: list[Message]) -> AgentState:
        before = list(data.messages)
        data.messages += messages
        merged, mask, log_probs = await self.ct_merge_non_assistant_msg(
            before,
            data.messages,
            data.prompt_ids,
            data.response_mask,
            data.response_logprobs or None,
            self.tool_schemas,
        )
        if len(mask) >= self.response_length:
            return AgentState.TERMINATED
        data.prompt_ids = merged.token_ids
        data.response_mask = mask
        data.response_logprobs = log_probs or []
        data.image_data = [*listed(data.image_data), *images_in(messages)] or None
        data.user_turns += 1
        return AgentState.GENERATING

    def __fitted(
        self, names: list[str], texts: list[str], images: Sequence[Sequence[Any]], data: AgentData
    ) -> list[str]:
        episode = current_episode()
        plan = episode.generator.plan

        def tokens_of(texts: Sequence[str]) -> int:
            messages = tool_messages(names, texts, images)
            stop_ids = plan.sampling.stop_ids
            return len(ids_between_turns(episode.renderer, data.prompt_ids[-1], stop_ids, messages, self.tool_schemas))

        room = min(self.response_length - len(data.response_mask), plan.context_length - len(data.prompt_ids))
        return episode.tools.fit(names, texts, room, tokens_of) if texts else []

    async def _call_tool(
        self, tool_call: FunctionCall, tools_kwargs: Mapping[str, Any], agent_data: AgentData
    ) -> tuple[ToolResponse, float | None, dict[str, Any]]:
        toolbox = current_episode().tools
        started = time.perf_counter()
        tool = self.tools.get(tool_call.name)
        if tool is None:
            toolbox.record(tool_call.name, True, started)
            return _error(f"there is no tool {tool_call.name!r}. The tools are: {', '.join(self.tools)}.")
        in_toolbox = isinstance(tool, ToolboxTool)  # It keeps the limits and the counts itself.
        toolbox.note(tool_call.name, ToolUse(calls=0 if in_toolbox else 1))
        try:
            async with asyncio.timeout(None if in_toolbox else self.__tool_timeout):
                result, reward, metrics = await call_once(
                    tool, json.loads(tool_call.arguments), tools_kwargs, agent_data
                )
        except (SandboxOutage, LockstepError):
            raise
        except Exception as error:
            toolbox.note_error(tool_call.name, error, summarize(error))
            toolbox.record(tool_call.name, True, started)
            return _error(summarize(error))
        if in_toolbox:
            return ToolResponse(text=result.text, image=list(result.images) or None), reward, metrics
        result = await toolbox.with_pictures(tool_call.name, result)
        toolbox.record(tool_call.name, result.failed, started)
        text = masker().in_input(result.text)  # A credential that is cut in two would not be found.
        text = toolbox.cut(tool_call.name, text, self.max_tool_response_length, self.tool_response_truncate_side)
        return as_response(dataclasses.replace(result, text=text)), reward, metrics


def _error(text: str) -> tuple[ToolResponse, float, dict[str, Any]]:
    return ToolResponse(text=f"Error: {text}"), 0.0, {}
