"""One session's access to the engine: seeds, token budgets and stop strings."""

import asyncio
import bisect
import contextlib
import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from rollout.engines.protocol import EngineClient
from rollout.long_text import describe_length
from rollout.prompts import PromptFormat
from rollout.readings import tokens_covered
from rollout.trajectory import SessionId, Trajectory
from workers.decoding.requests import Generation, Request, Sampling
from workers.media.refs import Media
from workers.tokens.routes import ROUTES

# Engines get no tokenizer, so stop strings are looked for here, after each piece of this many tokens.
_PIECE_TOKENS = 64


@dataclass(frozen=True)
class GenerationPlan:
    """How each prompt of a batch is answered."""

    samples: int
    sampling: Sampling
    response_length: int
    context_length: int
    seed: int
    validating: bool
    vocabulary_size: int
    step: int = 0
    records_versions: bool = False  # Its responses may go on under newer weights.
    is_baseline: bool = False  # The greedy responses of remax.

    @property
    def is_outside_batches(self) -> bool:
        """Then its sessions are never paused, and run while those of batches are."""
        return self.validating or self.is_baseline


class Listener(Protocol):
    """Follows a turn while it is sampled."""

    def begin(self, prompt_ids: Sequence[int]) -> None:
        """The turn has passed every check."""

    def hear(self, tokens: list[int]) -> None:
        """These may go on past a stop string."""


class OutOfRoom(Exception):
    """No token fits any more. An agent may let it through: the session then ends with what it has, and is scored."""

    def __init__(self, stop_reason: str, detail: str) -> None:
        super().__init__(detail)
        self.stop_reason = stop_reason


def request_seed(seed: int, session: SessionId, request: int = 0) -> int:
    """63 bits, which every engine accepts. A training uid holds the step and the place in the batch."""
    text = f"{seed}/{session.uid}/{session.session_id}" + (f"/{request}" if request else "")
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest()) >> 1


def check_ids(prompt_ids: Sequence[int], ids: Sequence[int], vocabulary_size: int) -> None:
    array = np.asarray(ids)
    if not len(prompt_ids) or array.dtype.kind not in "iu" or array.min() < 0 or array.max() >= vocabulary_size:
        raise ValueError(f"a trajectory needs a prompt, and token ids from 0 to {vocabulary_size - 1}")


class Generator:
    """It may be used from the agent's event loop and from the gateway's."""

    def __init__(
        self,
        engine: EngineClient,
        tokenizer: Any,
        plan: GenerationPlan,
        session: SessionId,
        group: int,
        turns: bool,
        max_turn_tokens: int | None,
        prompt_format: PromptFormat,
    ) -> None:
        self._format = prompt_format
        self._engine, self._tokenizer, self.plan, self._session, self._group = engine, tokenizer, plan, session, group
        self._cache_key = f"{session.uid}/{session.session_id}" if turns else None
        self._numbers, self.closed = itertools.count(), False
        self._in_flight: set[asyncio.Task[Generation]] = set()
        self._growing: set[int] = set()
        self._max_turn_tokens = max_turn_tokens
        self.responses = 0
        self.cut_turns = 0
        self.cut_replies = 0
        self.extended: list[Trajectory] = []  # The latest last.
        self.engine_fault: Exception | None = None  # It is the run's fault, whatever the agent makes of it.
        self.out_of_room: OutOfRoom | None = None  # If the latest request was refused.
        self.reached_limit = False  # Whether the latest request's reply has ended at its limit of tokens.

    async def extend(
        self,
        trajectory: Trajectory,
        added: Sequence[int],
        max_tokens: int | None,
        stop: Sequence[str],
        sampling: Sampling | None = None,
        added_images: Sequence[Any] = (),
        listener: Listener | None = None,
    ) -> Generation:
        """Appends `added` and its images with mask 0, and then a sampled turn. If it raises, nothing was appended.

        The update assumes the plan's sampling. A caller that gives another answers for what is trained on.
        """
        ids, plan = [*trajectory.ids, *added], self.plan
        in_budget = plan.response_length - len(trajectory.response_ids) - len(added)
        in_context = plan.context_length - len(ids)
        self.out_of_room, self.reached_limit = None, False
        if min(in_budget, in_context) < 1:
            if in_context < in_budget:
                length = describe_length(len(ids), plan.context_length)
                detail = f"The dialogue has {length} tokens, and the context holds {plan.context_length}."
            else:
                detail = f"No reply fits within the response limit of {plan.response_length} tokens."
            self.out_of_room = OutOfRoom("context_exhausted" if in_context < in_budget else "budget_exhausted", detail)
            raise self.out_of_room
        if max_tokens is not None and max_tokens < 1:
            raise ValueError(f"max_tokens must be at least 1, but is {max_tokens}")
        if not all(stop):
            raise ValueError("a stop string must not be empty")
        if id(trajectory) in self._growing:
            raise RuntimeError("A trajectory takes one turn at a time. Give each parallel branch its own conversation.")
        check_ids(trajectory.prompt_ids, ids, plan.vocabulary_size)
        media = self._format.locate(ids, [*trajectory.images, *added_images])
        self._growing.add(id(trajectory))
        try:
            budget = min(in_budget, in_context, max_tokens or in_budget, self._max_turn_tokens or in_budget)
            routes_from = tokens_covered(trajectory.readings, ROUTES, ids[:-1]) if trajectory.readings else 0
            request = self._request_for(ids, sampling or plan.sampling, budget, routes_from, media)
            if listener:
                listener.begin(ids)
            generation = await self._sample(request, stop, listener)
        finally:
            self._growing.discard(id(trajectory))
        trajectory.images = [ref.picture for ref in media]
        trajectory.append_response_tokens(added, trainable=False)
        trajectory.append_generation(generation)
        self.responses += 1
        self.reached_limit = generation.finish_reason == "length"
        self.cut_replies += self.reached_limit
        self.cut_turns += self.is_cut(generation.token_ids, generation.finish_reason)
        self.extended = [*(each for each in self.extended if each is not trajectory), trajectory]
        return generation

    def is_cut(self, ids: Sequence[int], finish_reason: str) -> bool:
        """Whether the limit on a turn has ended this reply."""
        return finish_reason == "length" and len(ids) == self._max_turn_tokens

    def room_after(self, trajectory: Trajectory) -> int:
        """The tokens that it may still grow by."""
        in_budget = self.plan.response_length - len(trajectory.response_ids)
        return min(in_budget, self.plan.context_length - len(trajectory.prompt_ids) - len(trajectory.response_ids))

    def close(self) -> None:
        """Nothing of this session may reach the engine once the step has moved on."""
        self.closed = True
        for task in list(self._in_flight):
            with contextlib.suppress(RuntimeError):  # Its loop has closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    def _request_for(self, ids: list[int], sampling: Sampling, budget: int, routes_from: int, media: Media) -> Request:
        """It gets its seed when it is sent."""
        sample = self._session.session_id
        return Request(tuple(ids), sampling, budget, 0, self._group, sample, self._cache_key, routes_from, media)

    async def _sample(self, request: Request, stop: Sequence[str], listener: Listener | None) -> Generation:
        if not stop:
            return await self._send(request, listener)
        whole = Generation([], [], "length")
        routes_from = request.routes_from
        while whole.finish_reason == "length" and len(whole.token_ids) < request.max_new_tokens:
            known = len(whole.token_ids)
            ids = (*request.prompt_ids, *whole.token_ids)
            limit = min(_PIECE_TOKENS, request.max_new_tokens - known)
            piece = replace(request, prompt_ids=ids, max_new_tokens=limit, routes_from=routes_from)
            whole = whole.followed_by(await self._send(piece, listener))
            routes_from = len(request.prompt_ids) + len(whole.token_ids) - 1
            length = self._length_at_stop(whole.token_ids, known, stop)
            if length is not None:
                return whole.stopped_after(length)
        return whole

    def _length_at_stop(self, tokens: list[int], known: int, stop: Sequence[str]) -> int | None:
        """The fewest tokens whose text has a stop string. The first `known` have none."""

        def has_stop(length: int) -> bool:
            text = self._tokenizer.decode(tokens[:length])
            return any(each in text for each in stop)

        length = bisect.bisect_left(range(len(tokens) + 1), True, lo=known + 1, key=has_stop)
        return length if length <= len(tokens) else None

    async def _send(self, request: Request, listener: Listener | None) -> Generation:
        if self.closed:
            raise RuntimeError("The session has ended.")
        request = replace(request, seed=request_seed(self.plan.seed, self._session, next(self._numbers)))
        sending = self._engine.stream(request, listener.hear) if listener else self._engine.generate(request)
        self._in_flight.add(task := asyncio.create_task(sending))
        try:
            return await task
        except Exception as fault:
            self.engine_fault = fault
            raise
        finally:
            self._in_flight.discard(task)
