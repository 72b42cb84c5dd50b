"""What an agent is given, and what it gives back."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from configs.schema import Config, MultiTurnConfig
from configs.user_code import code_in_use
from rollout.agents.conversation import Conversation, Reply
from rollout.agents.generation import Generator
from rollout.agents.malformed import MalformedCalls
from rollout.agents.transcript import Transcript
from rollout.agents.turns import dialogue_ids
from rollout.content import with_data_urls
from rollout.environments.live import LiveEnvironment
from rollout.prompts import Message, PromptRenderer, Row, Schemas
from rollout.tools.formats import Format, ParsedReply, TokenFormat, formats_of
from rollout.tools.toolbox import Toolbox
from rollout.trajectory import SessionId, Trajectory
from workers.decoding.requests import Generation


@dataclass(frozen=True)
class AgentResult:
    """An agent may also return None, a score, one trajectory, a list of them, or a dict of these fields."""

    trajectories: Sequence[Trajectory] | None = None  # None: all that it generated on. Empty: discard the session.
    score: float | None = None  # It takes the place of the scorers.
    stop_reason: str | None = None
    metadata: Any = None


class Access(NamedTuple):
    root_url: str  # The APIs' paths follow it, from /v1 on.
    api_key: str


@dataclass(eq=False)
class Episode:
    """One session while it runs."""

    row: Row
    id: SessionId
    tools: Toolbox
    limits: MultiTurnConfig
    renderer: PromptRenderer
    generator: Generator
    open_gateway: Callable[["Episode"], Access]
    config: Config = field(default_factory=Config)  # The whole run's.
    malformed_calls: MalformedCalls = field(default_factory=MalformedCalls)
    live_environment: LiveEnvironment | None = None

    @functools.cached_property
    def transcript(self) -> Transcript:
        return Transcript(self.tokenizer)

    @property
    def tokenizer(self) -> Any:
        return self.renderer.tokenizer

    @property
    def environment(self) -> Any:
        """The user's object, or None."""
        return self.live_environment.instance.object if self.live_environment else None

    @property
    def call_format(self) -> Format | TokenFormat:
        return formats_of(code_in_use())[self.limits.format]

    @property
    def validating(self) -> bool:
        return self.generator.plan.validating

    @property
    def base_url(self) -> str:
        """For an OpenAI client, with `api_key`."""
        return f"{self.open_gateway(self).root_url}/v1"

    @property
    def anthropic_base_url(self) -> str:
        """Anthropic's clients append the version themselves."""
        return self.open_gateway(self).root_url

    @property
    def api_key(self) -> str:
        return self.open_gateway(self).api_key

    @property
    def openai_messages(self) -> list[Message]:
        """The row's, as a client can send them: with any images as data URLs."""
        return with_data_urls(self.renderer.with_pictures(self.row.messages))

    @property
    def trajectories(self) -> list[Trajectory]:
        """Those that it generated on, the latest last."""
        return self.generator.extended

    def conversation(
        self,
        messages: Sequence[Message] | None = None,
        tools: Schemas = (),
        template_kwargs: Mapping[str, Any] | None = None,
    ) -> Conversation:
        """A new output. The row's own messages, the default, are held to the prompt limit; others to the context."""
        renderer = self.renderer.with_template_kwargs(template_kwargs) if template_kwargs else self.renderer
        if messages is None:
            messages = renderer.with_pictures(self.row.messages)
            ids = self.opening_ids(renderer, tools)
        else:
            messages = renderer.with_pictures(messages)
            ids = dialogue_ids(renderer, messages, tools, self.generator.plan.context_length)
        return Conversation(self.generator, self.transcript, renderer, messages, ids, tools)

    def opening_ids(self, renderer: PromptRenderer, tools: Schemas) -> list[int]:
        """Of the row's messages. No check at the start could measure a first observation, or vouch for its text."""
        if self.live_environment and self.live_environment.prompt:
            return dialogue_ids(renderer, self.row.messages, tools, self.generator.plan.context_length)
        return renderer.ids(self.row, tools)

    async def generate(
        self, trajectory: Trajectory, *, max_tokens: int | None = None, stop: Sequence[str] = ()
    ) -> Generation:
        """For agents that work on ids: samples what follows the trajectory, and appends it."""
        stop = [stop] if isinstance(stop, str) else stop
        return await self.generator.extend(trajectory, [], max_tokens, stop)

    def parse(self, reply: Reply, tools: Schemas | None = None) -> ParsedReply:
        """Finds tool calls by `multi_turn.format`."""
        parser = self.call_format
        schemas = self.tools.schemas if tools is None else tools
        if isinstance(parser, TokenFormat):
            parsed = parser.parse(list(reply.token_ids), self.tokenizer, schemas)
        else:
            parsed = parser(reply.marked_up, schemas)
        self.note_malformed(reply.token_ids, sum(bool(call.error) for call in parsed.calls))
        self.transcript.note_calls(reply.token_ids, parsed)
        return parsed

    def note_malformed(self, reply_ids: Sequence[int], count: int) -> None:
        self.malformed_calls.note(reply_ids, count, self.generator.responses)
