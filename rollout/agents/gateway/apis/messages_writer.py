"""Answers of Anthropic's Messages API."""

import uuid
from typing import Any

from rollout.agents.gateway.apis.fields import Body
from rollout.agents.gateway.apis.messages import NO_THREAD, PREVIOUS, Thread, Threads
from rollout.agents.gateway.apis.writer import Writer, event, spelt_arguments
from rollout.agents.gateway.forms import NO_ROOM, Answer, Call
from rollout.chat_api import ApiError

_STOP_REASONS = {"turn": "end_turn", "calls": "tool_use", "stop_string": "stop_sequence", "length": "max_tokens"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_SIGNATURE = "lockstep"  # Nothing checks it, but some clients drop a thought that has none.


class MessagesWriter(Writer):
    def __init__(self, body: Body, thread: Thread, threads: Threads) -> None:
        super().__init__()
        self._thread = thread
        self._threads = threads if body.get("thread") else None
        model = str(body.get("model"))
        self._message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model}
        self._blocks: list[Body] = []

    @staticmethod
    def error_body(error: ApiError) -> Body:
        """Clients of this API know a full context by the first words, and a session by the last."""
        message = f"prompt is too long: {error} ({NO_ROOM})" if error.code == NO_ROOM else str(error)
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        details = {"details": {"error_code": NO_THREAD}} if error.code == NO_THREAD else {}
        return {"type": "error", "error": {"type": kind, "message": message, **details}}

    def body(self, answer: Answer) -> Body:
        return {**self._message, "content": self._blocks, **_ending(answer), "usage": _usage(answer)}

    def failure(self, error: ApiError) -> str:
        return event(self.error_body(error), "error")

    def _opening(self, prompt_tokens: int) -> str:
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        begun: Body = {**self._message, "content": [], "stop_reason": None, "stop_sequence": None, "usage": usage}
        return _event("message_start", message=begun)

    def _thought(self, delta: str) -> str:
        return self._words({"type": "thinking", "thinking": "", "signature": ""}, delta)

    def _text(self, delta: str) -> str:
        return self._words({"type": "text", "text": ""}, delta)

    def _call(self, call: Call) -> str:
        events = self._start_block({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        self._blocks[-1]["input"] = call.arguments
        return events + self._delta("input_json_delta", partial_json=spelt_arguments(call))

    def _closing(self, answer: Answer) -> str:
        if self._threads is not None:
            said = [*(message for _, message in self._thread.messages), {"role": "assistant", "content": self._blocks}]
            self._threads[self._message["id"]] = Thread(self._thread.kept, [(PREVIOUS, message) for message in said])
        ending = _event("message_delta", delta=_ending(answer), usage=_usage(answer))
        return self._stop_block() + ending + _event("message_stop")

    def _words(self, empty: Body, delta: str) -> str:
        kind = empty["type"]
        is_open = bool(self._blocks) and self._blocks[-1]["type"] == kind
        events = "" if is_open else self._start_block(empty)
        self._blocks[-1][kind] += delta
        return events + self._delta(f"{kind}_delta", **{kind: delta})

    def _start_block(self, block: Body) -> str:
        events = self._stop_block() + _event("content_block_start", index=len(self._blocks), content_block=block)
        self._blocks.append(block)
        return events

    def _stop_block(self) -> str:
        if not self._blocks:
            return ""
        events = ""
        if self._blocks[-1]["type"] == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            events = self._delta("signature_delta", signature=_SIGNATURE)
        return events + _event("content_block_stop", index=len(self._blocks) - 1)

    def _delta(self, kind: str, **data: str) -> str:
        return _event("content_block_delta", index=len(self._blocks) - 1, delta={"type": kind, **data})


def _event(kind: str, **data: Any) -> str:
    return event({"type": kind, **data}, kind)


def _ending(answer: Answer) -> Body:
    stop_sequence = answer.stop_string if answer.ending == "stop_string" else None
    return {"stop_reason": _STOP_REASONS[answer.ending], "stop_sequence": stop_sequence}


def _usage(answer: Answer) -> Body:
    return {"input_tokens": answer.prompt_tokens, "output_tokens": answer.tokens}
