"""Continuous batching: responses join when there is room, and leave when they are complete."""

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from workers.decoding.cache import Past, compacted
from workers.decoding.decoder import Decoder
from workers.decoding.drafts import FEW_RESPONSES, Drafter
from workers.decoding.requests import Drafts
from workers.decoding.responses import Response, append, extend
from workers.decoding.routes import RouteRecorder
from workers.decoding.sampler import sample
from workers.decoding.shared import SharedPromptDecoder
from workers.model.fast_paths import FastPaths
from workers.tokens.upload import upload


@dataclass(frozen=True)
class Batching:
    device: torch.device
    fast_paths: FastPaths
    capacity: int  # Responses.
    prefill_tokens: int
    burst: int  # Tokens that are drawn before the host looks at them.
    pasts: dict[str, Past] | None  # The replica's, by session and the oldest first. None if it keeps none.
    recorder: RouteRecorder | None
    draft_tokens: int


class Batch:
    def __init__(self, decoder: Decoder, batching: Batching) -> None:
        self._decoder = decoder
        self._batching = batching
        self._recorder = batching.recorder
        self._device_noise = batching.fast_paths.device_noise
        self._drafter = Drafter(batching.draft_tokens) if batching.draft_tokens else None
        self._waiting: deque[list[Response]] = deque()
        self._running: list[Response] = []
        self._is_admitting = False
        self.steps = 0  # Passes of the model.

    @property
    def responses(self) -> list[Response]:
        return [*self._running, *itertools.chain(*self._waiting)]

    def __bool__(self) -> bool:
        return bool(self._running or self._waiting)

    def add(self, arrived: Sequence[Response]) -> list[Response]:
        """Returns those that are complete as they are.

        Rounding depends on what shares a pass. These are admitted in a fixed order, whichever of them came first.
        """
        complete = []
        by_prompt = defaultdict(list)
        for response in sorted(arrived, key=lambda response: (response.request.group, response.request.sample)):
            if response.finish_if_complete():
                complete.append(response)
            else:
                by_prompt[response.request.keyed_ids].append(response)
        limit = self._batching.capacity
        for own in by_prompt.values():
            self._waiting += [own[start : start + limit] for start in range(0, len(own), limit)]
        if self._drafter:
            self._drafter.meet(list(itertools.chain(*by_prompt.values())))
        return complete

    @torch.no_grad()
    def go_on(self, most_steps: int | None = None) -> list[Response]:
        """By a prefill, or by one or more tokens. Returns the responses that this has completed."""
        batching = self._batching
        # Only those that start together share a padded batch, so they wait until many can.
        holds_back = batching.fast_paths.pads_decoding and 2 * len(self._running) > batching.capacity
        admitted = self._admit() if self._is_admitting or not holds_back else []
        self._is_admitting = bool(admitted)
        if admitted:
            self._start(admitted)
        elif any(drafts := self._drafts()):
            self._check(drafts)
        else:
            self._advance(min(self._burst, most_steps or self._burst))
        return self._drop_finished()

    def _admit(self) -> list[list[Response]]:
        """Takes the groups for one prefill. A prompt over the token limit goes alone."""
        waiting = self._waiting
        running = len(self._running)
        admitted: list[list[Response]] = []
        tokens = 0
        while waiting and running + len(waiting[0]) <= self._batching.capacity:
            tokens += len(waiting[0][0].request.prompt_ids)
            if admitted and tokens > self._batching.prefill_tokens:
                break
            running += len(waiting[0])
            admitted.append(waiting.popleft())
        return admitted

    def _start(self, groups: list[list[Response]]) -> None:
        """Prefills each group's prompt, and draws the first token of each response."""
        requests = [group[0].request for group in groups]
        prompts = [request.keyed_ids for request in requests]
        pasts = [(self._batching.pasts or {}).pop(request.session or "", None) for request in requests]
        responses = list(itertools.chain(*groups))
        self._running += responses
        self.steps += 1
        media = [request.media for request in requests]
        logits = self._decoder.start(prompts, [len(group) for group in groups], pasts, media)
        extend(responses, logits, self._device_noise)
        if self._recorder:
            for group, routes in zip(groups, self._recorder.of_prompts, strict=True):
                for response in group:
                    response.routes.append(routes)

    def _advance(self, burst: int) -> None:
        """Draws a burst of tokens where no draw needs the host to see the one before it, and else one token."""
        running = self._running
        tokens = upload([response.token_ids[-1] for response in running], self._batching.device)
        sampling, *others = {response.request.sampling for response in running}
        if others or sampling.records_sets or sampling.repetition_penalty != 1:
            self.steps += 1
            logits = self._decoder.advance(tokens)
            self._note_routes(running, self._step_routes)
            extend(running, logits, self._device_noise)
            return
        seeds = [response.request.seed for response in running]
        drawn = []
        for ahead in range(min(burst, *(response.room for response in running))):
            self.steps += 1
            positions = [response.position + ahead for response in running]
            tokens, log_probs, _ = sample(self._decoder.advance(tokens), sampling, seeds, positions, self._device_noise)
            drawn.append((tokens, log_probs, self._step_routes))
        all_tokens, all_log_probs, all_routes = zip(*drawn, strict=True)
        on_host = torch.stack(all_tokens).cpu(), torch.stack(all_log_probs).cpu()  # Two reads for the whole burst.
        for tokens, log_probs, routes in zip(*on_host, all_routes, strict=True):
            self._note_routes(running, routes)
            append(running, tokens, log_probs)

    def _drafts(self) -> list[list[int]]:
        if self._drafter and len(self._running) <= FEW_RESPONSES:
            return [self._drafter.draft_for(response) for response in self._running]
        return []

    def _check(self, drafts: list[list[int]]) -> None:
        """One pass reads each last token and its draft. A response then draws for as long as it draws its draft."""
        running = self._running
        device = self._batching.device
        decoder = cast(SharedPromptDecoder, self._decoder)
        width = 1 + max(map(len, drafts))
        rows = [[each.token_ids[-1], *draft] for each, draft in zip(running, drafts, strict=True)]
        self.steps += 1
        logits = decoder.read_ahead(upload([row + row[-1:] * (width - len(row)) for row in rows], device))
        routes = self._step_routes
        drawn = np.zeros(len(running), np.int64)
        following = list(range(len(running)))
        for place in range(width):
            responses = [running[index] for index in following]
            chosen = upload(following, device)
            self._note_routes(responses, None if routes is None else routes[chosen, place])
            extend(responses, logits[chosen, place], self._device_noise)
            drawn[following] += 1
            following = [
                index
                for index, response in zip(following, responses, strict=True)
                if drafts[index][place : place + 1] == response.token_ids[-1:] and not response.has_stopped
            ]
            if not following:
                break
        decoder.keep_read(drawn)
        for response, draft, count in zip(running, drafts, drawn.tolist(), strict=True):
            response.drafts += Drafts(len(draft), count - 1, int(bool(draft)))

    @property
    def _step_routes(self) -> Tensor | None:
        return self._recorder.of_step if self._recorder else None

    def _note_routes(self, responses: list[Response], routes: Tensor | None) -> None:
        if self._recorder and routes is not None:
            for response, own in zip(responses, self._recorder.on_host(routes), strict=True):
                if not response.has_stopped:
                    response.routes.append(own[None].copy())  # A view would keep the whole step's alive.

    @property
    def _burst(self) -> int:
        """A recurrent state that has gone past the end of a turn would be of no use to the next."""
        batching = self._batching
        paths = batching.fast_paths
        has_sessions = batching.pasts is not None and any(each.request.session for each in self._running)
        return batching.burst if paths.packing and not (paths.scan_shapes and has_sessions) else 1

    def _drop_finished(self) -> list[Response]:
        running = self._running
        order = compacted([not response.finish_if_complete() for response in running])
        if len(order) == len(running):
            return []
        finished = sorted(set(range(len(running))) - set(order))
        for index in finished:
            self._remember(index, running[index])
        self._decoder.keep(order)
        self._running = [running[index] for index in order]
        return [running[index] for index in finished]

    def _remember(self, index: int, response: Response) -> None:
        """Keeps the caches of as many waiting sessions as may run at once."""
        request = response.request
        pasts = self._batching.pasts
        if request.session is None or pasts is None:
            return
        past = self._decoder.past(index, [*request.keyed_ids, *response.token_ids])
        if past:
            routes = np.concatenate(response.routes) if response.routes else None
            pasts[request.session] = dataclasses.replace(past, routes=routes)
        if len(pasts) > self._batching.capacity:
            del pasts[next(iter(pasts))]
