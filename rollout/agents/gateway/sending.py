"""Sends a request's answer: whole, or as events while it is sampled.

Filler breaks any silence, since clients and proxies give up on a connection that says nothing.
"""

import asyncio
import contextlib
import json
import time

from aiohttp import web

from rollout.agents.gateway.apis.writer import Writer
from rollout.agents.gateway.forms import Asked
from rollout.agents.gateway.live import LiveReply
from rollout.agents.gateway.recorder import Recorder
from rollout.chat_api import ApiError

KEEP_ALIVE_SECONDS = 2.0  # Within the 5 s that httpx waits by default.


class _Channel:
    """The status is sent with the first bytes, so an error that comes before them still has its own."""

    def __init__(self, request: web.Request, is_stream: bool) -> None:
        self._request = request
        self._filler = ": keep-alive\n\n" if is_stream else " "  # A comment among events, and whitespace before JSON.
        self._last_sent = time.monotonic()
        self.response = web.StreamResponse()
        self.response.content_type = "text/event-stream" if is_stream else "application/json"
        self.response.charset = "utf-8"

    async def send(self, text: str) -> None:
        if not text:
            return
        with contextlib.suppress(ConnectionError):  # The client has hung up, which is about to cancel the request.
            await self.response.prepare(self._request)
            await self.response.write(text.encode())
        self._last_sent = time.monotonic()

    async def idle_until(self, news: asyncio.Event) -> None:
        """Or until filler is due."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._seconds_to_filler):
                await news.wait()
        news.clear()

    async def keep_alive(self) -> None:
        if self._seconds_to_filler <= 0:
            await self.send(self._filler)

    @property
    def _seconds_to_filler(self) -> float:
        return self._last_sent + KEEP_ALIVE_SECONDS - time.monotonic()


async def respond(request: web.Request, recorder: Recorder, asked: Asked, writer: Writer) -> web.StreamResponse:
    channel = _Channel(request, asked.options.stream)
    news = asyncio.Event()
    live = LiveReply(recorder.episode, asked, news.set) if asked.options.stream else None
    answering = asyncio.create_task(recorder.answer(asked, live))
    answering.add_done_callback(lambda _: news.set())
    try:
        await channel.idle_until(news)
        while not answering.done():
            if live and live.prompt_tokens is not None:
                await channel.send(writer.advance(live.prompt_tokens, live.settled()))
            await channel.keep_alive()
            await channel.idle_until(news)
        answer = answering.result()
        events = writer.finish(answer)
        await channel.send(events if live else json.dumps(writer.body(answer)))
    except ApiError as error:
        if not channel.response.prepared:
            raise
        await channel.send(writer.failure(error) if live else json.dumps(writer.error_body(error)))
        if not live and request.transport:  # A body that ends well would be taken for an answer.
            request.transport.close()
    finally:
        answering.cancel()
    return channel.response
