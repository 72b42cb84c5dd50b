"""Follows a request's feed while it is generated."""

import asyncio
import contextlib
import dataclasses
import uuid
from collections.abc import Awaitable, Callable

from ray.exceptions import RayError

from rollout.engines.protocol import OnTokens
from workers.decoding.feeds import Cursor
from workers.decoding.requests import Generation, Request


async def generate_and_follow(
    generate: Callable[[Request], Awaitable[Generation]],
    tokens_after: Callable[[Cursor], Awaitable[list[int]]],
    request: Request,
    on_tokens: OnTokens,
) -> Generation:
    """The request takes the same way as any other, so streaming changes nothing of what is sampled."""
    feed = uuid.uuid4().hex
    known = 0

    async def follow() -> None:
        nonlocal known
        with contextlib.suppress(RayError):  # The request meets the same fault, and reports it.
            while True:
                tokens = await tokens_after(Cursor(feed, known))
                known += len(tokens)
                on_tokens(tokens)

    following = asyncio.create_task(follow())
    try:
        generation = await generate(dataclasses.replace(request, feed=feed))
    finally:
        following.cancel()
    if rest := generation.token_ids[known:]:
        on_tokens(rest)
    return generation
