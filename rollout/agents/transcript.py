"""Tells a session's tokens as messages, whichever agent made them.

Whatever turns messages into tokens, or a reply into calls, leaves a note. Notes are found by their tokens, so they hold
for a trajectory that an agent has copied, masked or put together itself.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from configs.secrets import masker
from rollout.content import with_images_changed
from rollout.json_values import to_json_value
from rollout.messages import Message, for_template
from rollout.tools.formats import ParsedReply
from rollout.trajectory import Trajectory


def call_id(number: int) -> str:
    """Nine characters, which Mistral's templates insist on."""
    return f"call{number:05}"


class Transcript:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # All go by their tokens, spelt as text.
        self._prompts: dict[str, list[Message]] = {}
        self._added: dict[str, list[Message]] = {}
        self._replies: dict[str, Message | None] = {}  # None: nothing has read it.

    def note_prompt(self, ids: Sequence[int], messages: Sequence[Message]) -> None:
        self._prompts[_spelt(ids)] = [dict(message) for message in messages]

    def note_added(self, ids: Sequence[int], messages: Sequence[Message]) -> None:
        if not ids:
            return
        tokens = _spelt(ids)
        added = _plain(messages)
        # Most templates leave out a tool's name, so equal answers of two tools have the same tokens. The call tells.
        for message, earlier in zip(added, self._added.get(tokens, ()), strict=False):
            for key in ("name", "tool_call_id"):
                if message.get(key) != earlier.get(key):
                    message.pop(key, None)
        self._added[tokens] = added

    def note_reply(self, ids: Sequence[int], message: Message | None = None) -> None:
        if message:
            self._replies[_spelt(ids)] = _plain([message])[0]
        else:
            self._replies.setdefault(_spelt(ids), None)

    def note_calls(self, ids: Sequence[int], parsed: ParsedReply) -> None:
        """A call that cannot be read stays in the text."""
        calls = []
        for index, call in enumerate(parsed.calls):
            if not call.error:
                calls.append({"id": call_id(index), "function": {"name": call.name, "arguments": call.arguments}})
        if calls:
            content = parsed.content.strip() if len(calls) == len(parsed.calls) else self._text(_spelt(ids))
            self.note_reply(ids, {"role": "assistant", "content": content, "tool_calls": calls})

    def turns_of(self, trajectory: Trajectory) -> list[Message]:
        """The messages of its response."""
        messages: list[Message] = []
        tokens = _spelt(trajectory.response_ids)
        start = 0
        for is_sampled, run in itertools.groupby(trajectory.loss_mask):
            end = start + len(list(run))
            if is_sampled:
                messages.append(self._reply(tokens[start:end]))
            else:
                self._extend_by_unsampled(messages, tokens[start:end])
            start = end
        # Notes of other pictures have the same tokens.
        names = iter([ref.picture.name for ref in trajectory.media if ref.start >= len(trajectory.prompt_ids)])
        return _with_calls_numbered(with_images_changed(messages, lambda part: next(names, part.get("image"))))

    def dialogue_of(self, final: Trajectory, turns: list[Message]) -> list[Message]:
        """Its turns, after the session's earlier ones that its prompt repeats."""
        if len(self._prompts) < 2:
            return turns
        first = _plain(next(iter(self._prompts.values())))
        own = _plain(self._prompts.get(_spelt(final.prompt_ids), []))
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, own, strict=False))))
        earlier = list(itertools.dropwhile(lambda message: message.get("role") != "assistant", own[shared:]))
        return _with_calls_numbered([*earlier, *turns])

    def _reply(self, tokens: str) -> Message:
        """A turn that was sampled in several parts has the calls of its last."""
        if whole := self._replies.get(tokens):
            return dict(whole)
        for known, message in list(self._replies.items()):  # A thread of the agent's may still add to them.
            if message and "tool_calls" in message and tokens.endswith(known):
                before = self._text(tokens.removesuffix(known))
                return {**message, "content": before + message["content"]}
        return {"role": "assistant", "content": self._text(tokens)}

    def _extend_by_unsampled(self, messages: list[Message], tokens: str) -> None:
        for piece in filter(None, self._pieces(tokens)):
            if piece in self._added:
                messages += self._added[piece]
            elif piece in self._replies:  # The agent has masked it.
                messages.append(self._reply(piece))
            elif (text := self._text(piece)).strip():  # The agent's own tokens.
                is_answer = bool(messages) and "tool_calls" in messages[-1]
                messages.append({"role": "tool" if is_answer else "user", "content": text})

    def _pieces(self, tokens: str) -> Iterator[str]:
        """Cuts the added messages out of a run of tokens. A reply is too short to be told from any other text."""
        while tokens:
            found = [known for known in self._added if known in tokens]
            if not found:
                yield tokens
                return
            first = min(found, key=lambda known: (tokens.index(known), -len(known)))
            before, _, tokens = tokens.partition(first)
            yield from (before, first)

    def _text(self, tokens: str) -> str:
        return str(self._tokenizer.decode(list(map(ord, tokens)), skip_special_tokens=True))


def _spelt(ids: Sequence[int]) -> str:
    """A character for each token, so that the search is `str`'s. No vocabulary has a million tokens."""
    return "".join(map(chr, ids))


def _plain(messages: Sequence[Message]) -> list[Message]:
    mask = masker()
    plain: list[Message] = mask.throughout(to_json_value(for_template(messages)), mask.in_input)
    return plain


def _with_calls_numbered(messages: Sequence[Message]) -> list[Message]:
    """Agents make up random ids, or use the same in every turn. These are unique, and the same in every run."""
    numbered = []
    numbers = itertools.count()
    unanswered: list[tuple[Any, Message]] = []  # The latest reply's calls, each with the id that it had.
    for message in messages:
        calls = message.get("tool_calls")
        if isinstance(calls, list) and all(isinstance(call, dict) for call in calls):
            unanswered = [(call.get("id"), {**call, "id": call_id(next(numbers))}) for call in calls]
            message = {**message, "tool_calls": [call for _, call in unanswered]}
        elif message.get("role") == "assistant":
            unanswered = []
        elif message.get("role") == "tool":
            message = _as_answer(message, unanswered)
        numbered.append(message)
    return numbered


def _as_answer(message: Message, unanswered: list[tuple[Any, Message]]) -> Message:
    """Takes its call out of the list: the one with its id, or else the first of its tool."""
    answer = {key: value for key, value in message.items() if key != "tool_call_id"}
    fitting = [entry for entry in unanswered if message.get("name") in (None, _name_of(entry[1]))]
    if not fitting:
        return answer
    chosen = next((entry for entry in fitting if entry[0] == message.get("tool_call_id")), fitting[0])
    unanswered.remove(chosen)
    _, call = chosen
    return {**answer, "name": _name_of(call), "tool_call_id": call["id"]}


def _name_of(call: Message) -> Any:
    function = call.get("function")
    return function.get("name") if isinstance(function, dict) else None
