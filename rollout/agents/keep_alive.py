"""Sends filler while a reply is generated, since clients and proxies give up on a connection that is silent."""

import asyncio
import contextlib
import json
from collections.abc import Coroutine
from typing import Any

from aiohttp import web

from rollout.chat_api import ApiError

KEEP_ALIVE_SECONDS = 2.0  # Within the 5 s that httpx waits by default.


async def respond(request: web.Request, making_body: Coroutine[Any, Any, str], is_stream: bool) -> web.StreamResponse:
    """The status is sent with the first filler, so an error that comes before it still has its own."""
    response = web.StreamResponse()
    response.content_type = "text/event-stream" if is_stream else "application/json"
    response.charset = "utf-8"
    filler = b": keep-alive\n\n" if is_stream else b" "  # A comment among events, and whitespace before JSON.
    body = asyncio.create_task(making_body)
    try:
        await asyncio.wait([body], timeout=KEEP_ALIVE_SECONDS)
        while not body.done():
            await _send(request, response, filler)
            await asyncio.wait([body], timeout=KEEP_ALIVE_SECONDS)
        await _send(request, response, body.result().encode())
    except ApiError as error:
        if not response.prepared:
            raise
        await _fail_late(request, response, error, is_stream)
    finally:
        body.cancel()
    return response


async def _send(request: web.Request, response: web.StreamResponse, data: bytes) -> None:
    with contextlib.suppress(ConnectionError):  # The client has hung up, which is about to cancel the request.
        await response.prepare(request)
        await response.write(data)


async def _fail_late(request: web.Request, response: web.StreamResponse, error: ApiError, is_stream: bool) -> None:
    """A stream has an event for errors. Any other body that ends well would be taken for a completion."""
    text = json.dumps(error.body())
    if is_stream:
        await _send(request, response, f"data: {text}\n\n".encode())
        return
    await _send(request, response, text.encode())
    if request.transport:
        request.transport.close()
