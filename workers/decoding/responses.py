"""A request while it is being answered."""

import contextlib
import math
from collections import defaultdict
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from configs.errors import LockstepError
from workers.decoding.feeds import Feed
from workers.decoding.requests import Drafts, FinishReason, Generation, Request, Sampling
from workers.decoding.sampler import penalize_repeats, sample
from workers.tokens.arrays import Ints
from workers.tokens.columns import KEPT_SETS, Column, Columns, TokenSets
from workers.tokens.routes import ROUTES
from workers.tokens.upload import upload


@dataclass(eq=False)
class Response:
    request: Request
    future: Future[Generation] = field(default_factory=Future)
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    kept_sets: list[Ints] = field(default_factory=list)
    routes: list[Ints] = field(default_factory=list)  # Of its prompt, and of each token that has been read since.
    drafts: Drafts = field(default_factory=Drafts)
    feed: Feed | None = None

    @property
    def position(self) -> int:
        return len(self.request.prompt_ids) + len(self.token_ids)

    @property
    def has_stopped(self) -> bool:
        return bool(self.token_ids) and self.token_ids[-1] in self.request.sampling.stop_ids

    @property
    def room(self) -> int:
        return self.request.max_new_tokens - len(self.token_ids)

    def finish_if_complete(self, aborted: bool = False) -> bool:
        reason: FinishReason
        if self.has_stopped:
            reason = "stop"
        elif self.room <= 0:
            reason = "length"
        elif aborted or self.future.cancelled():
            reason = "abort"
        else:
            return False
        with contextlib.suppress(InvalidStateError):  # Its caller may cancel it at any time.
            self.future.set_result(Generation(self.token_ids, self.log_probs, reason, self._recorded(), self.drafts))
        return True

    def fail(self, error: Exception) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)

    def _recorded(self) -> Columns:
        recorded: dict[Column[Any], Any] = {}
        if self.request.sampling.records_sets:
            recorded[KEPT_SETS] = TokenSets.of(self.kept_sets)
        if self.request.sampling.records_routes and self.routes:
            recorded[ROUTES] = np.concatenate(self.routes)[self.request.routes_from :]
        return Columns(recorded)


def extend(responses: list[Response], logits: Tensor, device_noise: bool) -> None:
    """Samples one more token for each response."""
    by_sampling: dict[Sampling, list[int]] = defaultdict(list)
    for index, response in enumerate(responses):
        request = response.request
        by_sampling[request.sampling].append(index)
        if request.sampling.repetition_penalty != 1:
            seen = [*request.prompt_ids, *response.token_ids]
            penalize_repeats(logits[index], seen, request.sampling.repetition_penalty)
    for sampling, indices in by_sampling.items():
        chosen = [responses[index] for index in indices]
        seeds = [response.request.seed for response in chosen]
        positions = [response.position for response in chosen]
        own_logits = logits if len(by_sampling) == 1 else logits[upload(indices, logits.device)]
        draws = sample(own_logits, sampling, seeds, positions, device_noise)
        if sampling.records_sets:
            for response, kept in zip(chosen, draws.kept_sets(), strict=True):
                response.kept_sets.append(kept)
        append(chosen, draws.tokens, draws.log_probs)


def append(responses: list[Response], tokens: Tensor, log_probs: Tensor) -> None:
    for response, token, log_prob in zip(responses, tokens.tolist(), log_probs.tolist(), strict=True):
        if response.has_stopped:  # Earlier in the same burst.
            continue
        if not math.isfinite(log_prob):
            raise LockstepError(
                "The model's logits are not finite. If training has begun, it has diverged: "
                "lower actor_rollout_ref.actor.optim.lr. Otherwise check the weights."
            )
        response.token_ids.append(token)
        response.log_probs.append(log_prob)
        if response.feed:
            response.feed.publish(response.token_ids)
