"""Answers one session's requests, and records what is sampled for them as its trajectories."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from configs.errors import LockstepError, summarize
from rollout import chat_api
from rollout.agents.conversation import Conversation, Reply
from rollout.agents.episode import Episode
from rollout.agents.gateway.forms import FREE_TEXT, NO_ROOM, Answer, Asked, Call, Ending, Words
from rollout.agents.gateway.system_messages import with_system_messages_placed
from rollout.agents.gateway.thoughts import ThoughtSplitter
from rollout.agents.generation import Listener, OutOfRoom
from rollout.agents.turns import TemplateError
from rollout.chat_api import ApiError
from rollout.content import text_of
from rollout.long_text import is_far_over
from rollout.prompts import Message, Schemas
from rollout.tools.formats import ToolCall
from rollout.tools.template_check import check_format


@dataclass
class _Thread:
    conversation: Conversation
    tools: Schemas
    template_kwargs: dict[str, Any]
    said: list[Any] = field(default_factory=list)  # The gist of each message so far, the model's included.
    last_thought: str = ""
    busy: bool = False

    def leads_to(self, asked: Asked, said: list[Any]) -> bool:
        """Whether the request only adds messages to this dialogue."""
        if self.tools != asked.tools or self.template_kwargs != asked.template_kwargs:
            return False
        return len(self.said) < len(said) and said[: len(self.said)] == self.said

    def fit(self, messages: list[Message]) -> tuple[int, bool]:
        """A client need not send a thought back. If it does, that tells apart two replies with the same text."""
        thought = messages[len(self.said) - 1].get("reasoning_content", "")
        return len(self.said), thought.strip() == self.last_thought


class Recorder:
    """A request that extends an earlier exchange continues its trajectory. Every error is an `ApiError`."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self._threads: list[_Thread] = []

    async def answer(self, asked: Asked, listener: Listener | None) -> Answer:
        """What is the request's fault is raised before any token is generated."""
        with self._as_api_errors(asked):
            try:
                thread, added, said = self._thread_for(asked)
            except OutOfRoom as full:
                self.episode.generator.out_of_room = full
                raise
            options = asked.options
            thread.busy = True
            try:
                reply = await thread.conversation.reply(
                    *added, max_tokens=options.max_tokens, stop=options.stop, listener=listener
                )
            finally:
                thread.busy = False
            answer = self._answer_of(reply, asked, thread.conversation.trajectory.ids)
            if not thread.said:
                self._threads.append(thread)
            thread.said = [*said, _gist(_as_sent_back(answer.words.text, answer.calls))]
            thread.last_thought = answer.words.thought
            return answer

    def count_tokens(self, asked: Asked) -> int:
        """Those that the model would read. Nothing is recorded."""
        with self._as_api_errors(asked):
            thread, added, _ = self._thread_for(asked)
            conversation = thread.conversation
            return len(conversation.trajectory.ids) + (len(conversation.ids_after_reply(added)) if added else 0)

    @contextlib.contextmanager
    def _as_api_errors(self, asked: Asked) -> Iterator[None]:
        try:
            yield
        except OutOfRoom as error:
            raise ApiError(str(error), asked.messages_field, NO_ROOM) from None
        except Exception as error:
            if isinstance(error, TemplateError | LockstepError) and not self.episode.generator.engine_fault:
                raise ApiError(summarize(error), asked.messages_field) from None
            raise ApiError(summarize(error), status=500) from None

    def _thread_for(self, asked: Asked) -> tuple[_Thread, list[Message], list[Any]]:
        """Also the messages that the request adds to it, and the gist of all its messages."""
        episode = self.episode
        messages = with_system_messages_placed(asked.messages, episode.tokenizer)
        said = [_gist(message) for message in messages]
        extended = [thread for thread in self._threads if not thread.busy and thread.leads_to(asked, said)]
        if extended:
            thread = max(extended, key=lambda thread: thread.fit(messages))
            added = messages[len(thread.said) :]
            self._refuse_if_huge("".join(map(text_of, added)))
            return thread, added, said
        text = ""
        with contextlib.suppress(Exception):  # A template's fault is reported when the dialogue is built.
            text = episode.renderer.with_template_kwargs(asked.template_kwargs).text(messages, asked.tools)
        self._refuse_if_huge(text)
        if asked.may_call:
            check_format(episode.limits.format, episode.renderer, messages)
        conversation = episode.conversation(messages, asked.tools, asked.template_kwargs)
        return _Thread(conversation, asked.tools, asked.template_kwargs), [], said

    def _refuse_if_huge(self, text: str) -> None:
        """Tokenizing it would hold up every other session's requests."""
        limit = self.episode.generator.plan.context_length
        if is_far_over(text, self.episode.tokenizer, limit):
            raise OutOfRoom("context_exhausted", f"The dialogue has far more tokens than the context's {limit}.")

    def _answer_of(self, reply: Reply, asked: Asked, ids: list[int]) -> Answer:
        content, calls = self._content_and_calls(reply, asked)
        self.episode.transcript.note_reply(reply.token_ids, _as_sent_back(content.strip() if calls else content, calls))
        prompt_ids = ids[: len(ids) - reply.tokens]
        words = Words(text=content)
        if asked.separates_thoughts:
            words = ThoughtSplitter(self.episode.tokenizer, prompt_ids).split(content, is_whole=True)
        return Answer(words, calls, _ending(reply, calls), reply.stop_string, len(prompt_ids), reply.tokens)

    def _content_and_calls(self, reply: Reply, asked: Asked) -> tuple[str, list[Call]]:
        """If any call cannot be read, the agent gets the whole reply as text."""
        if not asked.may_call or reply.finish_reason != "stop":
            return reply.text, []
        parsed = self.episode.parse(reply, asked.tools)
        if not parsed.calls or any(call.error for call in parsed.calls):
            return reply.text, []
        given = parsed.calls[: asked.max_calls]
        if not all(_can_be_sent(call, asked) for call in given):
            self.episode.note_malformed(reply.token_ids, len(given))
            return reply.text, []
        self.episode.note_malformed(reply.token_ids, len(parsed.calls) - len(given))  # The agent never sees those.
        # Whitespace at the start stays, since a stream has sent it before it meets a call.
        return parsed.content.rstrip(), [Call(uuid.uuid4().hex[:9], call.name, call.arguments) for call in given]


def _ending(reply: Reply, calls: list[Call]) -> Ending:
    if calls:
        return "calls"
    if reply.finish_reason != "stop":
        return "length"
    return "stop_string" if reply.stop_string else "turn"


def _can_be_sent(call: ToolCall, asked: Asked) -> bool:
    """To the agent, and back in its next request."""
    if call.name in asked.free_text_tools:
        is_free_text = call.arguments.keys() == {FREE_TEXT} and isinstance(call.arguments[FREE_TEXT], str)
        if not is_free_text:
            return False
    try:
        _as_sent_back("", [Call("", call.name, call.arguments)])
    except ApiError:
        return False
    return True


def _as_sent_back(content: str, calls: list[Call]) -> Message:
    """As it would be read in the agent's next request."""
    spelt = [
        {"id": call.id, "function": {"name": call.name, "arguments": json.dumps(call.arguments)}} for call in calls
    ]
    [read] = chat_api.read_messages({"messages": [{"role": "assistant", "content": content, "tool_calls": spelt}]})
    return read


def _gist(message: Message) -> Any:
    """Clients trim a reply, and write its calls' ids and JSON in their own way."""
    content = message["content"]  # Pictures are equal only if their files are.
    if message["role"] == "assistant" and isinstance(content, str):
        content = content.strip()
    return message["role"], content, [call["function"] for call in message.get("tool_calls", ())]
