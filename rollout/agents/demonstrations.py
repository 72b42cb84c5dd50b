"""A written dialogue as the trajectory that a rollout of it would be.

Each reply has the tokens that the chat template writes for it while it is the latest, which are those that the model
samples. So reasoning that the template drops from earlier turns stays, as it does in a rollout.
"""

import itertools
import json
import os
import re
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from configs.errors import summarize
from configs.sections import MODEL, MULTI_TURN
from rollout.agents.turns import TemplateError, encode, ids_between_turns, inert
from rollout.content import text_of
from rollout.messages import Message
from rollout.prompts import PromptRenderer, Schemas
from rollout.trajectory import Trajectory

_QUESTION, _ANSWER = (f"lockstep{uuid.uuid4().hex}" for _ in range(2))  # Words that no text holds.
_THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")
_THOUGHT_START = "<think>"


@dataclass(frozen=True)
class Demonstrator:
    renderer: PromptRenderer
    stop_ids: Collection[int]
    tools: Schemas
    call_format: str
    limit: int  # A text that is far over so many tokens lacks its middle, and is still over the limit.

    def trajectory(self, prompt_ids: list[int], turns: Sequence[Message]) -> Trajectory:
        """`turns` begin with a reply. One with the weight 0 carries no loss. Raises `TemplateError`."""
        ids: list[int] = []
        mask: list[int] = []
        starts = [place for place, message in enumerate(turns) if message["role"] == "assistant"]
        for start, end in itertools.pairwise([*starts, len(turns)]):
            reply = turns[start]
            answers = _with_names(turns[start + 1 : end], reply)
            sampled = self._reply_ids(reply, answers)
            added = self._between(sampled[-1], answers) if end < len(turns) else []
            ids += [*sampled, *added]
            mask += [int(reply.get("weight", 1))] * len(sampled) + [0] * len(added)
        return Trajectory(prompt_ids, ids, mask)

    def _between(self, last_sampled: int | None, added: Sequence[Message]) -> list[int]:
        return ids_between_turns(self.renderer, last_sampled, self.stop_ids, added, self.tools, self.limit)

    def _reply_ids(self, reply: Message, answers: Sequence[Message]) -> list[int]:
        """Up to its end token."""
        ids, closing = self._words(inert(reply, self.renderer.tokenizer))
        for place, token in enumerate([*ids, *closing]):
            if token in self.stop_ids:
                return [*ids, *closing][: place + 1]
        # As in GLM, the next message's header may end a turn. A base model knows only its own end.
        follows = self._between(None, answers or [{"role": "user", "content": _QUESTION}])
        if follows and follows[0] in self.stop_ids:
            return [*ids, follows[0]]
        own = self.renderer.tokenizer.eos_token_id
        return [*ids, own if own in self.stop_ids else min(self.stop_ids)]

    def _words(self, reply: Message) -> tuple[list[int], list[int]]:
        """The ids of what it says, and of what the template writes after any reply."""
        if self.renderer.tokenizer.chat_template is None:
            return encode(self.renderer, text_of(reply) + self._calls_in_hermes(reply), self.limit), []
        closing = self._written({"role": "assistant", "content": _ANSWER}).rpartition(_ANSWER)[2]
        text = self._written(reply)
        if not _says_all_of(reply, text):
            text = self._as_given(reply, closing) + closing
        if not text.endswith(closing):  # A call may have an end of its own.
            closing = ""
        return encode(self.renderer, text.removesuffix(closing), self.limit), encode(self.renderer, closing)

    def _as_given(self, reply: Message, closing: str) -> str:
        """For a template that drops the reasoning even of the latest reply, or that writes no calls."""
        for name in _THOUGHT_FIELDS:
            if reply.get(name) and str(reply[name]).strip() not in self._written(reply):
                raise TemplateError(f"the chat template leaves out a reply's {name}. Put it into its content.")
        text = text_of(reply)
        if self._after_question([], generates=True).rstrip().endswith(_THOUGHT_START):
            text = re.sub(rf"^\s*{_THOUGHT_START}\n?", "", text)
        only_calls = {"role": "assistant", "content": "", "tool_calls": reply.get("tool_calls")}
        calls = self._written(only_calls) if reply.get("tool_calls") else ""
        return text + (calls.removesuffix(closing) if _says_all_of(only_calls, calls) else self._calls_in_hermes(reply))

    def _calls_in_hermes(self, reply: Message) -> str:
        calls = [call["function"] for call in reply.get("tool_calls") or ()]
        if calls and self.call_format != "hermes":
            raise TemplateError(
                f"the chat template writes no tool calls, and {MULTI_TURN}.format is not hermes. Put each call into "
                f"its reply's content, or set {MODEL}.custom_chat_template."
            )
        written = (json.dumps({key: call[key] for key in ("name", "arguments")}, ensure_ascii=False) for call in calls)
        return "\n".join(f"<tool_call>{each}</tool_call>" for each in written)

    def _written(self, reply: Message) -> str:
        """What the template puts after the prompt for it."""
        prompt = self._after_question([], generates=True)
        whole = self._after_question([reply], generates=False)
        shared = os.path.commonprefix([prompt, whole])  # noqa: RUF071 (they are not paths)
        if shared != prompt:  # The prompt opens a thought, and the two may part inside a tag.
            shared = re.sub(r"<[^<>]*$", "", shared)
        return whole.removeprefix(shared)

    def _after_question(self, messages: Sequence[Message], generates: bool) -> str:
        renderer = self.renderer.with_template_kwargs({"add_generation_prompt": generates})
        try:
            text = renderer.text([{"role": "user", "content": _QUESTION}, *messages], self.tools)
        except Exception as error:  # A template is a program, and can raise anything.
            raise TemplateError(f"the chat template cannot render a reply. {summarize(error)}") from None
        return text.rpartition(_QUESTION)[2]


def _says_all_of(reply: Message, text: str) -> bool:
    pieces = re.split(r"</?think>", text_of(reply))
    pieces += [str(reply.get(name) or "") for name in _THOUGHT_FIELDS]
    pieces += [call["function"]["name"] for call in reply.get("tool_calls") or ()]
    return all(piece.strip() in text for piece in pieces)


def _with_names(answers: Sequence[Message], reply: Message) -> list[Message]:
    """Some templates name the tool that answers. Without ids, answers go by the order of the calls."""
    names = (call["function"]["name"] for call in reply.get("tool_calls") or ())
    return [{"name": next(names, "tool"), **each} if each["role"] == "tool" else each for each in answers]
