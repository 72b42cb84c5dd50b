"""A dialogue that grows one trajectory."""

from collections.abc import Sequence
from dataclasses import dataclass

from rollout.agents.generation import Generator, Listener
from rollout.agents.transcript import Transcript
from rollout.agents.turns import dialogue_ids, ids_between_turns
from rollout.chat_api import before_stop
from rollout.content import images_in
from rollout.prompts import Message, PromptRenderer, Schemas
from rollout.trajectory import Trajectory
from workers.decoding.requests import FinishReason


@dataclass(frozen=True)
class Reply:
    text: str  # Without special tokens, and up to a stop string.
    marked_up: str  # With the special tokens but the last one, for a parser of tool calls.
    finish_reason: FinishReason
    token_ids: list[int]
    is_cut: bool = False  # By agent.max_turn_tokens.
    stop_string: str | None = None  # The one that has ended it.

    @property
    def tokens(self) -> int:
        return len(self.token_ids)


class Conversation:
    def __init__(
        self,
        generator: Generator,
        transcript: Transcript,
        renderer: PromptRenderer,
        opening: Sequence[Message],
        ids: list[int],
        tools: Schemas,
    ) -> None:
        self._generator = generator
        self._transcript = transcript
        self._renderer = renderer
        self._opening = list(opening)
        self._tools = tools
        self.trajectory = Trajectory(ids, rollout_log_probs=[], images=images_in(opening))

    def ids_after_reply(self, messages: Sequence[Message], limit: int | None = None) -> list[int]:
        """What these messages would add to the trajectory."""
        stop_ids = self._generator.plan.sampling.stop_ids
        last_sampled = self.trajectory.response_ids[-1]
        return ids_between_turns(self._renderer, last_sampled, stop_ids, messages, self._tools, limit)

    async def reply(
        self,
        *messages: Message,
        max_tokens: int | None = None,
        stop: Sequence[str] = (),
        listener: Listener | None = None,
    ) -> Reply:
        """Adds the messages, and samples the assistant's next turn. Without messages, an unfinished turn goes on."""
        stop_ids = self._generator.plan.sampling.stop_ids
        context_length = self._generator.plan.context_length
        sampled = self.trajectory.response_ids
        added = []
        added_images = []
        messages = tuple(self._renderer.with_pictures(messages))
        dialogue = [*self._opening, *messages]
        stop = [stop] if isinstance(stop, str) else stop
        if messages and sampled:
            added = self.ids_after_reply(messages, context_length)
            added_images = images_in(messages)
        elif messages:
            self.trajectory.images = images_in(dialogue)
            self.trajectory.prompt_ids = dialogue_ids(self._renderer, dialogue, self._tools, context_length)
        elif sampled and sampled[-1] in stop_ids:
            raise ValueError("The assistant's turn has ended. Add a message, or start another conversation.")
        generation = await self._generator.extend(
            self.trajectory, added, max_tokens, stop, added_images=added_images, listener=listener
        )
        ids = generation.token_ids
        if not sampled:
            self._transcript.note_prompt(self.trajectory.prompt_ids, dialogue)
        self._transcript.note_added(added, messages)
        self._transcript.note_reply(ids)
        decode = self._renderer.tokenizer.decode
        words = ids[:-1] if ids and ids[-1] in stop_ids else ids
        text = before_stop(decode(words, skip_special_tokens=True), stop)
        whole = decode(words, skip_special_tokens=False)
        marked_up = before_stop(whole, stop)
        stop_string = next((each for each in stop if whole.startswith(each, len(marked_up))), None)
        is_cut = self._generator.is_cut(ids, generation.finish_reason)
        return Reply(text, marked_up, generation.finish_reason, ids, is_cut, stop_string)
