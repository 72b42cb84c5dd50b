"""HTTP to one server: checked generation, control calls, retries, and a time limit on lack of progress."""

import asyncio
import functools
import itertools
import json
import math
import operator
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Any, TypeVar, cast

import aiohttp
import numpy as np

from rollout.engines.protocol import ScoreRequest, Scores
from rollout.engines.servers.dialect import Call, Dialect, Scored, ServerSpec
from rollout.engines.servers.routes import routes_in_reply
from workers.decoding.feeds import Feed
from workers.decoding.requests import Drafts, FinishReason, Generation, Request
from workers.tokens.arrays import Ints
from workers.tokens.columns import KEPT_SETS, Column, Columns, TokenSets
from workers.tokens.routes import ROUTES

T = TypeVar("T")

_RETRY_PAUSES = (0.2, 1.0, 3.0)
_BUSY = (429, 502, 503)
_LOG_PROB_FLOOR = -9999.0  # What vLLM sends in place of NaN, minus infinity or a missing value.


class ServerFault(Exception):
    """Its text continues the server's name."""


class Unresponsive(ServerFault):
    """It has died or hangs."""


class _Transient(Exception):
    pass


class Connection:
    def __init__(self, url: str, key: str, dialect: Dialect, spec: ServerSpec) -> None:
        self._dialect = dialect
        self._spec = spec
        # A request's routes come in one line, with up to 6 characters for each number.
        route_numbers = spec.context_length * spec.routes.depth * spec.routes.chosen if spec.routes else 0
        self._session = aiohttp.ClientSession(
            url,
            headers={"Authorization": f"Bearer {key}"},
            # The router bounds concurrency. Idle connections close before the server's 5 s would race a request.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=2**22 + 6 * route_numbers,
        )
        self._last_progress = time.monotonic()

    async def is_healthy(self) -> bool:
        try:
            async with self._session.get("/health", timeout=aiohttp.ClientTimeout(total=5)) as response:
                return response.ok
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def control(self, calls: Sequence[Call]) -> None:
        """These change the server's state, so they are never retried."""
        for call in calls:
            await self._while_progressing(self._control(call), call.route)

    async def generate(self, request: Request, weight_version: str | None, feed: Feed | None = None) -> Generation:
        self._check_input(request.prompt_ids, request.max_new_tokens)
        if request.max_new_tokens == 0:
            return Generation([], [], "length")
        generation, versions = await self._with_retries(lambda: self._stream(request, feed), "generation")
        if weight_version and generation.token_ids and versions != {weight_version}:
            raise ServerFault(f"is stale: it answered with weight versions {sorted(versions)}, not {weight_version}")
        if problem := _reply_problem(request, generation, self._spec.vocabulary_size):
            raise ServerFault(f"gave a reply that cannot be trained on: {problem}")
        return generation

    async def classify(self, ids: list[int]) -> list[float]:
        self._check_input(ids, 0)
        call = self._dialect.classify(ids)
        return self._dialect.read_logits(await self._with_retries(lambda: self._reply_to(call), "scoring"))

    async def score(self, request: ScoreRequest) -> Scores:
        self._check_input(request.ids, 1)
        call = await asyncio.to_thread(self._dialect.score, request, self._spec.pictures)  # It may encode images.
        scored = self._dialect.read_scores(request, await self._with_retries(lambda: self._reply_to(call), "scoring"))
        if request.media:
            _require_same_prompt(request.ids, scored.prompt_ids or [])
        return _scores_of(request, scored)

    async def close(self) -> None:
        await self._session.close()

    def _check_input(self, ids: Sequence[int], new_tokens: int) -> None:
        """An id outside the vocabulary can end a server, and one would cut a long request short without a word."""
        spec = self._spec
        if not ids or min(ids) < 0 or max(ids) >= spec.vocabulary_size:
            raise ServerFault(f"was not sent a prompt that is empty or has ids outside 0..{spec.vocabulary_size - 1}")
        length = len(ids) + new_tokens
        if length > spec.context_length:
            raise ServerFault(f"was not sent a request of {length} tokens: its context holds {spec.context_length}")

    async def _with_retries(self, attempt: Callable[[], Coroutine[Any, Any, T]], what: str) -> T:
        """A request changes nothing and has its seed, so one that was cut off or turned away is sent again."""
        import tenacity  # Runs without a server do not need it.

        attempts = len(_RETRY_PAUSES) + 1

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type((aiohttp.ClientError, _Transient)),
            wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _RETRY_PAUSES)),
            stop=tenacity.stop_after_attempt(attempts),
        )
        async def send() -> T:
            return await self._while_progressing(attempt(), what)

        try:
            return await send()
        except tenacity.RetryError as error:
            raise Unresponsive(f"failed a request {attempts} times: {error.last_attempt.exception()}") from None

    async def _while_progressing(self, work: Coroutine[Any, Any, T], what: str) -> T:
        """Any reply from the server counts as progress, so a request may wait in its queue for as long as it takes."""
        task = asyncio.ensure_future(work)
        started = time.monotonic()
        limit = self._spec.config.server_timeout

        def seconds_left() -> float:
            return max(started, self._last_progress) + limit - time.monotonic()

        try:
            while seconds_left() > 0:
                await asyncio.wait([task], timeout=seconds_left())
                if task.done():
                    return task.result()
            raise Unresponsive(f"made no progress on {what} for {limit:g} s ({self._spec.section}.server_timeout)")
        finally:
            task.cancel()

    async def _control(self, call: Call) -> None:
        try:
            async with self._session.post(call.route, json=call.body) as response:
                text = await response.text()
        except aiohttp.ClientError as error:
            raise Unresponsive(f"did not answer {call.route}: {error}") from None
        # Some routes report a failure with status 200.
        if not response.ok or (text.startswith("{") and json.loads(text).get("success") is False):
            raise ServerFault(f"refused {call.route} with status {response.status}: {text[:500]}")

    async def _reply_to(self, call: Call) -> Any:
        async with self._session.post(call.route, json=call.body) as response:
            await _require_accepted(response)
            reply = await response.json()
        self._last_progress = time.monotonic()
        return reply

    async def _stream(self, request: Request, feed: Feed | None) -> tuple[Generation, set[str]]:
        make_call = functools.partial(self._dialect.generate, request, self._spec.config, self._spec.pictures)
        call = await asyncio.to_thread(make_call) if request.media else make_call()  # Images may need encoding.
        prompt_ids = None
        token_ids: list[int] = []
        log_probs = []
        versions = set()
        finish_reason = None
        sets: list[Ints] = []
        routes = None
        drafts = Drafts()
        async with self._session.post(call.route, json=call.body, headers=call.headers) as response:
            await _require_accepted(response)
            async for line in response.content:
                if not line.startswith(b"data: {"):
                    continue
                self._last_progress = time.monotonic()
                event = json.loads(line[6:])
                if "error" in event:
                    raise ServerFault(f"failed a request: {str(event['error'])[:500]}")
                chunk = self._dialect.read_chunk(event)
                token_ids += chunk.token_ids
                log_probs += chunk.log_probs
                sets += [np.array(kept, np.int32) for kept in chunk.kept_sets]
                routes = routes if chunk.routes is None else chunk.routes
                prompt_ids = chunk.prompt_ids or prompt_ids
                drafts = chunk.drafts or drafts
                versions |= chunk.weight_versions
                finish_reason = chunk.finish_reason or finish_reason
                if feed:
                    feed.publish(token_ids)
        if finish_reason is None:
            raise _Transient("the reply ended early")
        if request.media and token_ids:
            _require_same_prompt(request.prompt_ids, prompt_ids or [])
        recorded: dict[Column[Any], Any] = {KEPT_SETS: TokenSets.of(sets)} if request.sampling.records_sets else {}
        if request.sampling.records_routes and token_ids:
            recorded[ROUTES] = self._checked_routes(routes, request, len(token_ids), finish_reason == "abort")
        return Generation(token_ids, log_probs, cast(FinishReason, finish_reason), Columns(recorded), drafts), versions

    def _checked_routes(self, sent: Ints | None, request: Request, sampled: int, is_aborted: bool) -> Ints:
        sizes = self._spec.routes
        assert sizes, "the server was started to record routes"
        tokens = len(request.prompt_ids) + sampled - 1 - request.routes_from
        try:
            return routes_in_reply(sent, tokens, sizes)
        except ValueError as error:
            if is_aborted:  # Neither server promises the routes of a request that did not finish.
                return sizes.blank_routes(tokens)
            raise ServerFault(f"gave a reply that cannot be trained on: {error}") from None


def _require_same_prompt(ours: Sequence[int], servers: Sequence[int]) -> None:
    if list(ours) == list(servers):
        return
    place = len(list(itertools.takewhile(bool, map(operator.eq, ours, servers))))
    raise ServerFault(
        f"has expanded a prompt's images into other tokens than the trainer: {len(servers)} against {len(ours)}, and "
        f"from place {place} on {list(servers[place : place + 4])} against {list(ours[place : place + 4])}. Set the "
        "image processor through data.mm_processor_kwargs alone, or use the embedded engine"
    )


def _scores_of(request: ScoreRequest, scored: Scored) -> Scores:
    by_position = dict(enumerate(scored.log_probs, len(request.ids) - len(scored.log_probs)))
    chosen = []
    top_ids = []
    top_log_probs = []
    for position in request.positions:
        place = by_position.get(position, {})
        if request.ids[position] not in place or len(place) < request.top_k or not _are_finite(place.values()):
            raise ServerFault(f"gave a reply that cannot be trained on: token {position} lacks finite log-probs")
        chosen.append(place[request.ids[position]])
        top_ids.append(sorted(place, key=place.__getitem__, reverse=True)[: request.top_k])
        top_log_probs.append([place[token] for token in top_ids[-1]])
    return Scores(np.array(chosen, np.float32), np.array(top_ids, np.int32), np.array(top_log_probs, np.float32))


def _are_finite(log_probs: Iterable[float | None]) -> bool:
    return all(value is not None and _LOG_PROB_FLOOR < value < math.inf for value in log_probs)


async def _require_accepted(response: aiohttp.ClientResponse) -> None:
    if not response.ok:
        fault = _Transient if response.status in _BUSY else ServerFault
        raise fault(f"refused a request with status {response.status}: {(await response.text())[:500]}")


def _reply_problem(request: Request, reply: Generation, vocabulary_size: int) -> str | None:
    ids = reply.token_ids
    stop_ids = set(request.sampling.stop_ids)
    if len(reply.log_probs) != len(ids) or not _are_finite(reply.log_probs):
        return f"its {len(ids)} tokens do not each have a finite log-prob"
    if not all(0 <= token < vocabulary_size for token in ids):
        return "it has an id outside the vocabulary"
    if not set(request.sampling.banned_ids).isdisjoint(ids):
        return "it has a placeholder for an image"
    sets = reply.columns.get(KEPT_SETS)
    if sets is not None and not (len(sets) == len(ids) and all(map(operator.contains, sets, ids))):
        return "its tokens are not each in a set of kept tokens"
    if len(ids) > request.max_new_tokens or stop_ids.intersection(ids[:-1]):
        return "it went on past its limit or a stop token"
    stopped = bool(ids) and ids[-1] in stop_ids
    full = len(ids) == request.max_new_tokens
    if not {"stop": stopped, "length": full, "abort": True}.get(reply.finish_reason):
        return (
            f"it ended with {reply.finish_reason!r} after {len(ids)} of {request.max_new_tokens} tokens, on {ids[-1:]}"
        )
    return None
