"""OpenAI's chat API on the policy. Each session has its own URL and key, and what is sampled for it is recorded."""

import contextlib
import inspect
import json
import logging
import secrets
import uuid
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from configs.errors import LockstepError, summarize
from configs.sections import ROLLOUT
from rollout import chat_api
from rollout.agents import keep_alive
from rollout.agents.conversation import Conversation, Reply
from rollout.agents.episode import Access, Episode
from rollout.agents.generation import OutOfRoom
from rollout.agents.turns import TemplateError
from rollout.chat_api import ApiError, Options, optional
from rollout.content import text_of
from rollout.long_text import is_far_over
from rollout.prompts import Message, PromptRenderer, Schemas
from rollout.tools.template_check import check_format

logger = logging.getLogger("lockstep")


@dataclass(frozen=True)
class _Asked:
    """A checked request."""

    model: Any
    messages: list[Message]
    tools: Schemas
    template_kwargs: dict[str, Any]
    options: Options
    max_calls: int | None
    with_usage: bool

    @classmethod
    def of(cls, body: dict[str, Any], renderer: PromptRenderer) -> "_Asked":
        options = Options.of(body)
        if options.n > 1:
            raise ApiError(f"n must be 1. Each session is one sample; {ROLLOUT}.n sets their number.", "n")
        return cls(
            model=body.get("model"),
            messages=chat_api.read_messages(body, renderer.format.pictures),
            tools=_read_tools(body),
            template_kwargs=_read_template_kwargs(body, renderer.tokenizer),
            options=options,
            max_calls=_read_max_calls(body),
            with_usage=_wants_usage(body),
        )


@dataclass
class _Thread:
    conversation: Conversation
    said: list[Any]  # The gist of each message so far, the model's included.
    tools: Schemas
    template_kwargs: dict[str, Any]
    busy: bool = False

    def leads_to(self, asked: _Asked, said: list[Any]) -> bool:
        """Whether the request only adds messages to this dialogue."""
        if self.tools != asked.tools or self.template_kwargs != asked.template_kwargs:
            return False
        return len(self.said) < len(said) and said[: len(self.said)] == self.said


class _Recorder:
    """One session's requests. One that extends an earlier exchange continues its trajectory."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.key = f"sk-{secrets.token_urlsafe(24)}"
        self._threads: list[_Thread] = []

    async def answer(self, asked: _Asked) -> tuple[Message, Reply, int]:
        """The assistant's message, the reply that it was made of, and the tokens before it."""
        options = asked.options
        said = [_gist(message) for message in asked.messages]
        extended = [thread for thread in self._threads if not thread.busy and thread.leads_to(asked, said)]
        thread = max(extended, key=lambda thread: len(thread.said), default=None)
        added = asked.messages[len(thread.said) :] if thread else []
        self._refuse_if_huge(asked, added)
        if thread is None:
            if asked.tools and asked.max_calls != 0:
                check_format(self.episode.limits.format, self.episode.renderer, asked.messages)
            conversation = self.episode.conversation(asked.messages, asked.tools, asked.template_kwargs)
            thread = _Thread(conversation, [], asked.tools, asked.template_kwargs)
        thread.busy = True
        try:
            reply = await thread.conversation.reply(*added, max_tokens=options.max_tokens, stop=options.stop)
        finally:
            thread.busy = False
        message = self._message(reply, asked)
        self.episode.transcript.note_reply(reply.token_ids, message)
        if not thread.said:
            self._threads.append(thread)
        thread.said = [*said, _gist(_as_sent_back(message))]
        return message, reply, len(thread.conversation.trajectory.ids) - reply.tokens

    def _refuse_if_huge(self, asked: _Asked, added: list[Message]) -> None:
        """Tokenizing it would hold up every other session's requests."""
        generator = self.episode.generator
        text = "".join(map(text_of, added))
        if not added:
            renderer = self.episode.renderer.with_template_kwargs(asked.template_kwargs)
            with contextlib.suppress(Exception):  # A template's fault is reported when the dialogue is built.
                text = renderer.text(asked.messages, asked.tools)
        if is_far_over(text, self.episode.tokenizer, generator.plan.context_length):
            detail = f"The dialogue has far more tokens than the context's {generator.plan.context_length}."
            generator.out_of_room = OutOfRoom("context_exhausted", detail)
            raise generator.out_of_room

    def _message(self, reply: Reply, asked: _Asked) -> Message:
        """If any call cannot be read, the agent gets the whole reply as text."""
        as_text = {"role": "assistant", "content": reply.text}
        if not asked.tools or asked.max_calls == 0 or reply.finish_reason != "stop":
            return as_text
        parsed = self.episode.parse(reply, asked.tools)
        if not parsed.calls or any(call.error for call in parsed.calls):
            return as_text
        functions = [
            {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
            for call in parsed.calls[: asked.max_calls]
        ]
        calls = [{"id": uuid.uuid4().hex[:9], "type": "function", "function": function} for function in functions]
        message = {"role": "assistant", "content": parsed.content.strip() or None, "tool_calls": calls}
        try:
            _as_sent_back(message)
        except ApiError:  # The agent could not send it back.
            self.episode.note_malformed(reply.token_ids, len(calls))
            return as_text
        self.episode.note_malformed(reply.token_ids, len(parsed.calls) - len(calls))  # The agent never sees those.
        return message


def _as_sent_back(message: Message) -> Message:
    """As it would be read in the agent's next request."""
    [read] = chat_api.read_messages({"messages": [message]})
    return read


def _gist(message: Message) -> Any:
    """Clients trim a reply, and write its calls' ids and JSON in their own way."""
    content = message["content"]  # Pictures are equal only if their files are.
    if message["role"] == "assistant" and isinstance(content, str):
        content = content.strip()
    return message["role"], content, [call["function"] for call in message.get("tool_calls", ())]


class Gateway:
    def __init__(self) -> None:
        self._recorders: dict[str, _Recorder] = {}  # By the name in their URL.
        self._names: dict[Episode, str] = {}
        self._has_warned = False

    async def start(self, host: str, advertised_host: str) -> None:
        app = chat_api.application()
        app.router.add_post("/{session}/v1/chat/completions", self._complete)
        app.router.add_get("/{session}/v1/models", self._models)
        self._runner, port = await chat_api.serve(app, host)
        is_ipv6 = ":" in advertised_host
        self._url = f"http://[{advertised_host}]:{port}" if is_ipv6 else f"http://{advertised_host}:{port}"

    def open(self, episode: Episode) -> Access:
        """An agent's thread may live on, and ask after its session has ended."""
        if episode.generator.closed:
            raise RuntimeError("The session has ended.")
        if episode not in self._names:
            name = self._names.setdefault(episode, uuid.uuid4().hex)
            self._recorders[name] = _Recorder(episode)
        name = self._names[episode]
        return Access(f"{self._url}/{name}/v1", self._recorders[name].key)

    def close(self, episode: Episode) -> None:
        self._recorders.pop(self._names.pop(episode, ""), None)

    def _recorder(self, request: web.Request) -> _Recorder:
        recorder = self._recorders.get(request.match_info["session"])
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not recorder or not secrets.compare_digest(given, f"Bearer {recorder.key}".encode()):
            raise ApiError("The key is not this session's, or the session has ended.", None, "invalid_api_key", 401)
        return recorder

    async def _models(self, request: web.Request) -> web.Response:
        self._recorder(request)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "lockstep"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        recorder = self._recorder(request)
        asked = _Asked.of(await chat_api.read_body(request), recorder.episode.renderer)
        self._note_ignored_sampling(asked.options, recorder.episode)
        return await keep_alive.respond(request, _completion(recorder, asked), asked.options.stream)

    def _note_ignored_sampling(self, options: Options, episode: Episode) -> None:
        sampling = episode.generator.plan.sampling
        pairs = [
            (options.temperature, sampling.temperature),
            (options.top_p, sampling.top_p),
            (options.top_k, sampling.top_k),
            (options.seed, None),
        ]
        if not self._has_warned and any(asked not in (None, ours) for asked, ours in pairs):
            self._has_warned = True
            logger.warning(
                "An agent asked the gateway for its own temperature, top_p, top_k or seed. Those of "
                f"{ROLLOUT} hold, since the update must know the distribution that was sampled."
            )


async def _completion(recorder: _Recorder, asked: _Asked) -> str:
    """The body of the response. What is the request's fault is raised before any token is generated."""
    try:
        message, reply, prompt_tokens = await recorder.answer(asked)
    except OutOfRoom as error:
        raise ApiError(str(error), "messages", "context_length_exceeded") from None
    except Exception as error:
        is_theirs = isinstance(error, TemplateError | LockstepError) and not recorder.episode.generator.engine_fault
        if is_theirs:
            raise ApiError(summarize(error), "messages", status=400) from None
        raise ApiError(summarize(error), None, status=500) from None
    choice = {"message": message, "finish_reason": _finish_reason(message, reply)}
    completion = chat_api.envelope("chat.completion", asked.model, [choice], prompt_tokens, reply.tokens)
    return _as_events(completion, asked.with_usage) if asked.options.stream else json.dumps(completion)


def _finish_reason(message: Message, reply: Reply) -> str:
    if "tool_calls" in message:
        return "tool_calls"
    return "stop" if reply.finish_reason == "stop" else "length"


def _read_max_calls(body: dict[str, Any]) -> int | None:
    if body.get("tool_choice") == "none":
        return 0
    return 1 if body.get("parallel_tool_calls") is False else None


def _wants_usage(body: dict[str, Any]) -> bool:
    stream_options = optional(body, "stream_options", dict) or {}
    return bool(stream_options.get("include_usage"))


def _read_template_kwargs(body: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Variables of the template. They must not be taken for arguments of the function that renders it."""
    given: dict[str, Any] = optional(body, "chat_template_kwargs", dict) or {}
    reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents"}
    clashing = sorted(given.keys() & reserved)
    if clashing:
        raise ApiError(f"chat_template_kwargs cannot set {', '.join(clashing)}.", "chat_template_kwargs")
    if given and tokenizer.chat_template is None:
        raise ApiError("chat_template_kwargs needs a model that has a chat template.", "chat_template_kwargs")
    effort = optional(body, "reasoning_effort", str)
    return {"reasoning_effort": effort, **given} if effort else given


def _read_tools(body: dict[str, Any]) -> Schemas:
    tools: list[Any] = optional(body, "tools", list) or []
    if not all(map(_is_named_function, tools)):
        raise ApiError("Each tool must be a function with a name.", "tools")
    return tools


def _is_named_function(tool: Any) -> bool:
    if not isinstance(tool, dict) or not isinstance(tool.get("function"), dict):
        return False
    return isinstance(tool["function"].get("name"), str)


def _as_events(completion: dict[str, Any], with_usage: bool) -> str:
    """The whole reply as a stream. It is sent once it is complete, when it is known which part is a tool call."""
    [choice] = completion["choices"]
    chunk = {**completion, "object": "chat.completion.chunk", "usage": None}
    message = choice["message"]
    deltas = [{"role": "assistant", "content": message["content"] or ""}]
    deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.get("tool_calls", ()))]
    events = [{**chunk, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    events.append({**chunk, "choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if with_usage:
        events.append({**chunk, "choices": [], "usage": completion["usage"]})
    return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"
