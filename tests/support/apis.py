"""One dialogue through each of the gateway's APIs, as a user of its official client would hold it."""

import json
from dataclasses import dataclass

import anthropic
import openai

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}}}
SYSTEM = "Be brief."


@dataclass
class Turn:
    thought: str
    text: str
    calls: list  # Ids, names and arguments.
    ending: str
    usage: tuple


def openai_client(episode):
    return openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key, max_retries=0)


def anthropic_client(episode):
    return anthropic.Anthropic(base_url=episode.anthropic_base_url, api_key=episode.api_key, max_retries=0)


class Dialogue:
    def __init__(self, episode, streams, on_text=lambda delta: None):
        self.client, self.streams, self.on_text = self.connect(episode), streams, on_text
        self.history = [{"role": "user", "content": "hello"}]

    def say(self, content, role="user"):
        self.history.append({"role": role, "content": content})


class Chat(Dialogue):
    connect = staticmethod(openai_client)

    def ask(self, limit=500, **options):
        tools = [{"type": "function", "function": {"parameters": PARAMETERS, "description": "Adds.", "name": "add"}}]
        messages = [{"role": "system", "content": SYSTEM}, *self.history]
        options = {"model": "m", "messages": messages, "tools": tools, "max_tokens": limit, **options}
        if self.streams:
            with self.client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
                for event in stream:
                    if event.type == "content.delta":
                        self.on_text(event.delta)
                reply = stream.current_completion_snapshot
        else:
            reply = self.client.chat.completions.create(**options)
        [choice] = reply.choices
        self.history.append(choice.message)
        calls = choice.message.tool_calls or ()
        calls = [(call.id, call.function.name, json.loads(call.function.arguments)) for call in calls]
        usage = (reply.usage.prompt_tokens, reply.usage.completion_tokens)
        return Turn("", choice.message.content or "", calls, choice.finish_reason, usage)

    def answer(self, results):
        self.history += [{"role": "tool", "tool_call_id": call, "content": text} for call, text in results]


class Responses(Dialogue):
    connect = staticmethod(openai_client)

    def ask(self, limit=500, **options):
        tools = [{"type": "function", "name": "add", "description": "Adds.", "parameters": PARAMETERS, "strict": False}]
        options = {"model": "m", "instructions": SYSTEM, "tools": tools, "max_output_tokens": limit, **options}
        if self.streams:
            with self.client.responses.stream(input=self.history, **options) as stream:
                for event in stream:
                    if event.type == "response.output_text.delta":
                        self.on_text(event.delta)
                reply = event.response
        else:
            reply = self.client.responses.create(input=self.history, **options)
        self.keep(reply)
        thought = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
        calls = [item for item in reply.output if item.type == "function_call"]
        calls = [(call.call_id, call.name, json.loads(call.arguments)) for call in calls]
        ending = reply.incomplete_details.reason if reply.status == "incomplete" else reply.status
        return Turn(thought, reply.output_text, calls, ending, (reply.usage.input_tokens, reply.usage.output_tokens))

    def keep(self, reply):
        self.history += reply.output

    def answer(self, results):
        self.history += [{"type": "function_call_output", "call_id": call, "output": text} for call, text in results]


class ChainedResponses(Responses):
    previous = openai.omit

    def ask(self, limit=500, **options):
        return super().ask(limit, previous_response_id=self.previous, **options)

    def keep(self, reply):
        self.history, self.previous = [], reply.id


class Messages(Dialogue):
    """With Claude Code's habits: a billing header that varies, and a cache mark that moves."""

    connect = staticmethod(anthropic_client)

    def request(self):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(self.history)};"}
        system = [billing, {"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]
        *earlier, last = self.history
        blocks = [{"type": "text", "text": last["content"]}] if isinstance(last["content"], str) else last["content"]
        last = {**last, "content": [{**block, "cache_control": {"type": "ephemeral"}} for block in blocks]}
        tools = [{"input_schema": PARAMETERS, "name": "add", "description": "Adds."}]
        return {"model": "m", "system": system, "messages": [*earlier, last], "tools": tools}

    def ask(self, limit=500, **options):
        options = {**self.request(), "max_tokens": limit, **options}
        if self.streams:
            with self.client.messages.stream(**options) as stream:
                for delta in stream.text_stream:
                    self.on_text(delta)
                reply = stream.get_final_message()
        else:
            reply = self.client.messages.create(**options)
        self.keep(reply)
        thought = "".join(block.thinking for block in reply.content if block.type == "thinking")
        text = "".join(block.text for block in reply.content if block.type == "text")
        calls = [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
        ending = " ".join(filter(None, [reply.stop_reason, reply.stop_sequence]))
        return Turn(thought, text, calls, ending, (reply.usage.input_tokens, reply.usage.output_tokens))

    def keep(self, reply):
        self.say(reply.content, "assistant")

    def answer(self, results):
        self.say([{"type": "tool_result", "tool_use_id": call, "content": text} for call, text in results])


class ThreadedMessages(Messages):
    thread = None

    def request(self):
        whole = super().request()
        if self.thread is None:
            return whole | {"extra_body": {"thread": {"type": "create"}}}
        return {"model": "m", "messages": whole["messages"], "extra_body": {"thread": self.thread}}

    def keep(self, reply):
        self.history, self.thread = [], {"type": "continue", "previous_message_id": reply.id}
