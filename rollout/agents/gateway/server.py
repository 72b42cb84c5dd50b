"""The gateway's routes. Each session has its own URL and key."""

import logging
import secrets
import uuid
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

from configs.sections import ROLLOUT
from rollout import chat_api
from rollout.agents.episode import Access, Episode
from rollout.agents.gateway.apis import chat, messages, messages_writer, responses, responses_writer
from rollout.agents.gateway.apis.writer import Writer
from rollout.agents.gateway.forms import Asked
from rollout.agents.gateway.recorder import Recorder
from rollout.agents.gateway.sending import respond
from rollout.chat_api import ApiError
from rollout.prompts import PromptRenderer

logger = logging.getLogger("lockstep")

_MESSAGES = "/v1/messages"


@dataclass(frozen=True)
class _Session:
    recorder: Recorder
    key: str = field(default_factory=lambda: f"sk-{secrets.token_urlsafe(24)}")
    stored: responses.Stored = field(default_factory=dict)
    threads: messages.Threads = field(default_factory=dict)

    @property
    def renderer(self) -> PromptRenderer:
        return self.recorder.episode.renderer


class Gateway:
    def __init__(self) -> None:
        self._sessions: dict[str, _Session] = {}  # By the name in their URL.
        self._names: dict[Episode, str] = {}
        self._warnings: set[str] = set()

    async def start(self, host: str, advertised_host: str) -> None:
        app = chat_api.application(_error_body)
        app.router.add_post("/{session}/v1/chat/completions", self._chat)
        app.router.add_post("/{session}/v1/responses", self._responses)
        app.router.add_post(f"/{{session}}{_MESSAGES}", self._messages)
        app.router.add_post(f"/{{session}}{_MESSAGES}/count_tokens", self._count_tokens)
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
            self._sessions[name] = _Session(Recorder(episode))
        name = self._names[episode]
        return Access(f"{self._url}/{name}", self._sessions[name].key)

    def close(self, episode: Episode) -> None:
        self._sessions.pop(self._names.pop(episode, ""), None)

    def _session(self, request: web.Request) -> _Session:
        session = self._sessions.get(request.match_info["session"])
        if session:
            for header, wanted in (("Authorization", f"Bearer {session.key}"), ("x-api-key", session.key)):
                if secrets.compare_digest(request.headers.get(header, "").encode(errors="replace"), wanted.encode()):
                    return session
        raise ApiError("The key is not this session's, or the session has ended.", None, "invalid_api_key", 401)

    async def _models(self, request: web.Request) -> web.Response:
        self._session(request)
        model = {"id": "policy", "object": "model", "created": 0, "owned_by": "lockstep"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        session = self._session(request)
        body = await chat_api.read_body(request)
        return await self._respond(request, session, chat.read(body, session.renderer), chat.ChatWriter(body))

    async def _responses(self, request: web.Request) -> web.StreamResponse:
        session = self._session(request)
        body = await chat_api.read_body(request)
        asked, items = responses.read(body, session.renderer, session.stored)
        writer = responses_writer.ResponsesWriter(body, asked, items, session.stored)
        return await self._respond(request, session, asked, writer)

    async def _messages(self, request: web.Request) -> web.StreamResponse:
        session = self._session(request)
        body = await chat_api.read_body(request)
        asked, thread = messages.read(body, session.renderer, session.threads)
        writer = messages_writer.MessagesWriter(body, thread, session.threads)
        return await self._respond(request, session, asked, writer)

    async def _count_tokens(self, request: web.Request) -> web.Response:
        session = self._session(request)
        asked, _ = messages.read(await chat_api.read_body(request), session.renderer, session.threads)
        return web.json_response({"input_tokens": session.recorder.count_tokens(asked)})

    async def _respond(
        self, request: web.Request, session: _Session, asked: Asked, writer: Writer
    ) -> web.StreamResponse:
        self._warn_of_what_does_not_hold(asked, session.recorder.episode)
        return await respond(request, session.recorder, asked, writer)

    def _warn_of_what_does_not_hold(self, asked: Asked, episode: Episode) -> None:
        """Frameworks ask for these by default, so a refusal would shut them out."""
        options, sampling = asked.options, episode.generator.plan.sampling
        pairs = [
            (options.temperature, sampling.temperature),
            (options.top_p, sampling.top_p),
            (options.top_k, sampling.top_k),
            (options.seed, None),
        ]
        if any(theirs not in (None, ours) for theirs, ours in pairs):
            self._warn_once(
                "An agent asked the gateway for its own temperature, top_p, top_k or seed. Those of "
                f"{ROLLOUT} hold, since the update must know the distribution that was sampled."
            )
        for name in sorted(asked.unenforced):
            self._warn_once(f"An agent asked the gateway for {name}. It is not enforced: the policy samples freely.")

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning(warning)


def _error_body(request: web.Request, error: ApiError) -> dict[str, Any]:
    is_anthropics = _MESSAGES in request.path or "anthropic-version" in request.headers
    return (messages_writer.MessagesWriter if is_anthropics else Writer).error_body(error)
