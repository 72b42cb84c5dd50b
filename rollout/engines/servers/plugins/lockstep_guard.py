"""Starts vLLM's server, and keeps it private to the run."""

import os
import secrets
import socket
from typing import Any


class RequireKey:
    """ASGI middleware: every route needs the run's key. vLLM's own `--api-key` leaves the control routes open."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._expected = f"Bearer {os.environ['LOCKSTEP_SERVER_KEY']}".encode()

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        given = dict(scope.get("headers", [])).get(b"authorization", b"")
        if scope["type"] == "lifespan" or secrets.compare_digest(given, self._expected):
            await self._app(scope, receive, send)
        elif scope["type"] == "http":
            await send({"type": "http.response.start", "status": 401, "headers": []})
            await send({"type": "http.response.body", "body": b""})


def serve() -> None:
    from vllm.distributed import utils
    from vllm.entrypoints.cli.main import main

    create_store = utils.create_tcp_store

    def create_bound_store(host: str, port: int, listen_socket: socket.socket | None = None, **options: Any) -> Any:
        """The rendezvous of data-parallel ranks would otherwise listen on every interface."""
        if options.get("is_master") and listen_socket is None:
            listen_socket = socket.create_server((host, port))
            port = listen_socket.getsockname()[1]
        return create_store(host, port, listen_socket, **options)

    utils.create_tcp_store = create_bound_store
    main()


if __name__ == "__main__":
    serve()
