"""Runs inside vLLM's HTTP server, whose own `--api-key` leaves the control routes open."""

import os
import secrets
from typing import Any


class RequireKey:
    """ASGI middleware: every route needs the run's key."""

    def __init__(self, app: Any) -> None:
        self._app, self._expected = app, f"Bearer {os.environ['LOCKSTEP_SERVER_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", [])).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})
