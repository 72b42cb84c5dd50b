"""Lets a generation be cut off, and go on later under other weights. The agent gets one whole reply."""

import asyncio
import contextlib
import dataclasses
import threading
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from rollout.engines.protocol import EngineClient, OnTokens
from rollout.trajectory import Head
from workers.decoding.requests import Drafts, FinishReason, Generation, Request
from workers.tokens.columns import WEIGHT_VERSIONS, Columns


class Gate:
    """Holds a process's requests back while the engine is away. It may be used from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._opening: Future[None] | None = None  # Set while it is closed.
        self._closed_at = 0.0
        self._closed_seconds = 0.0
        self.weight_version = 0
        self.in_flight = 0

    @property
    def is_closed(self) -> bool:
        return self._opening is not None

    def clock(self) -> float:
        """In seconds. It stands still while the gate is closed."""
        with self._lock:
            return (self._closed_at if self._opening else time.monotonic()) - self._closed_seconds

    def close(self) -> None:
        with self._lock:
            if self._opening is None:
                self._opening = Future()
                self._closed_at = time.monotonic()

    def open(self, weight_version: int) -> None:
        with self._lock:
            self.weight_version = weight_version
            opening, self._opening = self._opening, None
            if opening:
                self._closed_seconds += time.monotonic() - self._closed_at
        if opening:
            opening.set_result(None)

    @contextlib.asynccontextmanager
    async def passing(self) -> AsyncIterator[None]:
        while opening := self._enter():
            await asyncio.shield(asyncio.wrap_future(opening))  # Others wait for it too.
        try:
            yield
        finally:
            with self._lock:
                self.in_flight -= 1

    def _enter(self) -> Future[None] | None:
        """What to wait for, if it is closed."""
        with self._lock:
            self.in_flight += self._opening is None
            return self._opening


@dataclass
class SessionClient:
    """One session's requests, on their way to the engine."""

    engine: EngineClient
    gate: Gate
    weight_version: int | None  # The least that it may meet. None if versions are not recorded.
    head: Head | None = None  # What an earlier attempt sampled for its first request.
    keeps_head: bool = False  # Then `head` is its latest reply.
    tokens: int = 0
    drafts: Drafts = field(default_factory=Drafts)
    versions: set[int] = field(default_factory=set)  # Of the weights that sampled its tokens.

    async def generate(self, request: Request) -> Generation:
        return await self._across_pauses(request, self._from_head(request), self.engine.generate)

    async def stream(self, request: Request, on_tokens: OnTokens) -> Generation:
        """Only single turns have a head, and they do not stream."""
        begun = Generation([], [], "abort")
        return await self._across_pauses(request, begun, lambda rest: self.engine.stream(rest, on_tokens))

    async def _across_pauses(
        self, request: Request, whole: Generation, send: Callable[[Request], Awaitable[Generation]]
    ) -> Generation:
        while True:
            async with self.gate.passing():
                piece = self._noted(await send(_rest_of(request, whole)))
                was_cut = self.gate.is_closed
            whole = whole.followed_by(piece)
            reason = _finish_reason(request, whole)
            if reason != "abort" or not was_cut:
                break
        whole = dataclasses.replace(whole, finish_reason=reason)
        if self.keeps_head:
            self.head = Head.of(_checksum(request), whole)
        return whole

    def _from_head(self, request: Request) -> Generation:
        """After a resume, the prompt, the sampling or the limit may be another."""
        head, self.head = self.head, None
        if head is None or head.checksum != _checksum(request) or len(head.token_ids) > request.max_new_tokens:
            return Generation([], [], "abort")
        self.tokens += len(head.token_ids)
        self.versions.update(np.unique(head.columns[WEIGHT_VERSIONS]).tolist())
        return Generation(head.token_ids.tolist(), head.log_probs.tolist(), "abort", head.columns)

    def _noted(self, piece: Generation) -> Generation:
        self.tokens += len(piece.token_ids)
        self.drafts += piece.drafts
        if self.weight_version is None:
            return piece
        version = max(self.weight_version, self.gate.weight_version)
        if piece.token_ids:
            self.versions.add(version)
        versions = np.full(len(piece.token_ids), version, np.int32)
        return dataclasses.replace(piece, columns=Columns({**piece.columns, WEIGHT_VERSIONS: versions}))


def _rest_of(request: Request, whole: Generation) -> Request:
    """A reply that is complete asks for nothing. It is sent all the same, since a round counts its requests."""
    drawn = len(whole.token_ids)
    if not drawn:
        return request
    if _finish_reason(request, whole) != "abort":
        return dataclasses.replace(request, max_new_tokens=0, drawn=drawn)
    ids = (*request.prompt_ids, *whole.token_ids)
    budget = request.max_new_tokens - drawn
    return dataclasses.replace(request, prompt_ids=ids, max_new_tokens=budget, routes_from=len(ids) - 1, drawn=drawn)


def _finish_reason(request: Request, whole: Generation) -> FinishReason:
    if whole.token_ids and whole.token_ids[-1] in request.sampling.stop_ids:
        return "stop"
    return "length" if len(whole.token_ids) >= request.max_new_tokens else "abort"


def _checksum(request: Request) -> int:
    return zlib.crc32(repr(request.sampling).encode(), zlib.crc32(np.array(request.keyed_ids, np.int64).tobytes()))
