"""OpenAI's chat completions."""

import itertools
from typing import Any

from configs.sections import ROLLOUT
from rollout import chat_api
from rollout.agents.gateway.apis import fields
from rollout.agents.gateway.apis.fields import Body
from rollout.agents.gateway.apis.writer import Writer, event, spelt_arguments
from rollout.agents.gateway.forms import Answer, Asked, Call
from rollout.chat_api import ApiError, Options, optional
from rollout.prompts import PromptRenderer

_FIELDS = (
    *fields.COMMON,
    *chat_api.TOKEN_LIMITS,
    *("messages", "n", "stop", "stream_options", "parallel_tool_calls", "reasoning_effort", "verbosity"),
    *("store", "prediction"),  # No reply depends on these.
)
_HARMLESS: dict[str, tuple[Any, ...]] = {
    **chat_api.UNSUPPORTED,
    "top_logprobs": (0,),
    "repetition_penalty": (1,),
    "modalities": (["text"],),
}
_FINISH_REASONS = {"turn": "stop", "stop_string": "stop", "calls": "tool_calls", "length": "length"}


def read(body: Body, renderer: PromptRenderer) -> Asked:
    fields.check_fields(body, _FIELDS, _HARMLESS)
    options = Options.of(body)
    if options.n > 1:
        raise ApiError(f"n must be 1. Each session is one sample; {ROLLOUT}.n sets their number.", "n")
    functions = _read_functions(body)
    unenforced = {
        fields.FORCED_CALL: body.get("tool_choice") == "required",
        fields.STRICT_TOOL: any(function.get("strict") for function in functions),
        fields.VERBOSITY: body.get("verbosity"),
    }
    effort = optional(body, "reasoning_effort", str)
    return Asked(
        messages=chat_api.read_messages(body, renderer.format.pictures),
        messages_field="messages",
        tools=[fields.tool_schema({**function, "strict": None}) for function in functions],
        template_kwargs=fields.read_template_kwargs(body, renderer.tokenizer, reasoning_effort=effort),
        options=options,
        max_calls=fields.read_max_calls(body),
        separates_thoughts=False,
        unenforced=fields.asked_for(unenforced),
    )


def _read_functions(body: Body) -> list[Body]:
    tools: list[Any] = optional(body, "tools", list) or []
    if not all(map(_is_named_function, tools)):
        raise ApiError("Each tool must be a function with a name.", "tools")
    return [tool["function"] for tool in tools]


def _is_named_function(tool: Any) -> bool:
    if not isinstance(tool, dict) or not isinstance(tool.get("function"), dict):
        return False
    return isinstance(tool["function"].get("name"), str)


class ChatWriter(Writer):
    def __init__(self, body: Body) -> None:
        super().__init__()
        self._with_usage = bool((optional(body, "stream_options", dict) or {}).get("include_usage"))
        self._model = body.get("model")
        self._chunk = chat_api.envelope("chat.completion.chunk", self._model, [], 0, 0) | {"usage": None}
        self._call_numbers = itertools.count()

    def body(self, answer: Answer) -> Body:
        message: Body = {"role": "assistant", "content": answer.words.text}
        if answer.calls:
            message |= {"content": answer.words.text or None, "tool_calls": list(map(_tool_call, answer.calls))}
        choice = {"message": message, "finish_reason": _FINISH_REASONS[answer.ending]}
        return chat_api.envelope("chat.completion", self._model, [choice], answer.prompt_tokens, answer.tokens)

    def failure(self, error: ApiError) -> str:
        return event(self.error_body(error))

    def _opening(self, prompt_tokens: int) -> str:
        return self._delta({"role": "assistant", "content": ""})

    def _text(self, delta: str) -> str:
        return self._delta({"content": delta})

    def _call(self, call: Call) -> str:
        return self._delta({"tool_calls": [{"index": next(self._call_numbers), **_tool_call(call)}]})

    def _closing(self, answer: Answer) -> str:
        usage = event({**self._chunk, "usage": self.body(answer)["usage"]}) if self._with_usage else ""
        return self._delta({}, _FINISH_REASONS[answer.ending]) + usage + "data: [DONE]\n\n"

    def _delta(self, delta: Body, finish_reason: str | None = None) -> str:
        return event({**self._chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def _tool_call(call: Call) -> Body:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": spelt_arguments(call)}}
