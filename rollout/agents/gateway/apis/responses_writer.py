"""Answers of OpenAI's Responses API."""

import itertools
import time
import uuid
from typing import Any, NamedTuple

from rollout.agents.gateway.apis.fields import Body, Items
from rollout.agents.gateway.apis.responses import PREVIOUS, Stored
from rollout.agents.gateway.apis.writer import Writer, event, spelt_arguments
from rollout.agents.gateway.forms import FREE_TEXT, Answer, Asked, Call
from rollout.chat_api import ApiError, optional


class _Kind(NamedTuple):
    """Of an item that holds words."""

    id_prefix: str
    item: Body
    part: Body
    in_events: Body


_THOUGHT = _Kind("rs", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_TEXT = _Kind(
    "msg", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}, {"logprobs": []}
)
_ECHOED: Body = {
    **dict.fromkeys(("instructions", "metadata", "max_output_tokens", "reasoning", PREVIOUS)),
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


class ResponsesWriter(Writer):
    def __init__(self, body: Body, asked: Asked, items: Items, stored: Stored) -> None:
        super().__init__()
        self._free_text_tools = asked.free_text_tools
        self._input = items
        self._stored = None if optional(body, "store", bool) is False else stored
        self._response = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "model": str(body.get("model")),
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: default if body.get(name) is None else body[name] for name, default in _ECHOED.items()},
        }
        self._numbers = itertools.count()
        self._output: list[Body] = []
        self._open: _Kind | None = None  # That of the last item, while it grows.
        self._deltas: list[str] = []

    def body(self, answer: Answer) -> Body:
        usage = {
            "input_tokens": answer.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": answer.tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": answer.prompt_tokens + answer.tokens,
        }
        details = {"reason": "max_output_tokens"} if answer.ending == "length" else None
        ended = {"status": _status(answer), "incomplete_details": details, "output": self._output, "usage": usage}
        return self._response | ended

    def failure(self, error: ApiError) -> str:
        """The official client raises only for the nested form."""
        nested = self.error_body(error)
        return self._event("error", code=error.code, message=str(error), param=error.param, **nested)

    def _opening(self, prompt_tokens: int) -> str:
        begun = self._response | {"status": "in_progress", "output": []}
        return self._event("response.created", response=begun) + self._event("response.in_progress", response=begun)

    def _thought(self, delta: str) -> str:
        return self._words(_THOUGHT, delta)

    def _text(self, delta: str) -> str:
        return self._words(_TEXT, delta)

    def _call(self, call: Call) -> str:
        if call.name in self._free_text_tools:
            prefix, kind, field, value = "ctc", "custom_tool_call", "input", call.arguments[FREE_TEXT]
        else:
            prefix, kind, field, value = "fc", "function_call", "arguments", spelt_arguments(call)
        events = self._end_words("completed")
        events += self._add_item(
            {"id": _new_id(prefix), "type": kind, "call_id": call.id, "name": call.name, field: ""}
        )
        events += self._item_event(f"response.{kind}_{field}.delta", delta=value)
        events += self._item_event(f"response.{kind}_{field}.done", name=call.name, **{field: value})
        return events + self._end_item({field: value, "status": "completed"})

    def _closing(self, answer: Answer) -> str:
        events = self._end_words(_status(answer))
        if self._stored is not None:
            earlier = [item for _, item in self._input] + self._output
            self._stored[self._response["id"]] = [(PREVIOUS, item) for item in earlier]
        return events + self._event(f"response.{_status(answer)}", response=self.body(answer))

    def _words(self, kind: _Kind, delta: str) -> str:
        events = ""
        if self._open is not kind:
            events += self._end_words("completed")
            events += self._add_item({"id": _new_id(kind.id_prefix), **kind.item, "content": []})
            events += self._item_event("response.content_part.added", content_index=0, part=kind.part | {"text": ""})
            self._open, self._deltas = kind, []
        self._deltas.append(delta)
        name = f"response.{kind.part['type']}.delta"
        return events + self._item_event(name, content_index=0, delta=delta, **kind.in_events)

    def _end_words(self, status: str) -> str:
        kind, self._open = self._open, None
        if kind is None:
            return ""
        text = "".join(self._deltas)
        part = kind.part | {"text": text}
        events = self._item_event(f"response.{part['type']}.done", content_index=0, text=text, **kind.in_events)
        events += self._item_event("response.content_part.done", content_index=0, part=part)
        return events + self._end_item({"content": [part], "status": status})

    def _add_item(self, item: Body) -> str:
        self._output.append(item | {"status": "in_progress"})
        return self._event("response.output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _end_item(self, changes: Body) -> str:
        self._output[-1] |= changes
        return self._event("response.output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _item_event(self, kind: str, /, **data: Any) -> str:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **data)

    def _event(self, kind: str, /, **data: Any) -> str:
        return event({"type": kind, "sequence_number": next(self._numbers), **data}, kind)


def _status(answer: Answer) -> str:
    return "incomplete" if answer.ending == "length" else "completed"
