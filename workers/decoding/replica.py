"""One replica of the embedded engine: a continuous-batching loop on one device."""

import contextlib
import dataclasses
import itertools
import logging
import math
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from configs.errors import LockstepError, summarize_with_ending
from configs.schema import RolloutConfig
from workers.cluster.devices.device import Device
from workers.decoding.cache import Past, compacted
from workers.decoding.graphs import Capture, CudaCapture
from workers.decoding.plain import PlainDecoder
from workers.decoding.requests import FinishReason, Generation, Request, Sampling
from workers.decoding.routes import RouteRecorder
from workers.decoding.sampler import penalize_repeats, sample
from workers.decoding.shared import SharedPromptDecoder
from workers.media.refs import Media
from workers.model.attention.interface import using_attention
from workers.model.fast_paths import FastPaths
from workers.model.products import PrepackedLayers
from workers.tokens.arrays import Ints
from workers.tokens.columns import KEPT_SETS, Column, Columns, TokenSets
from workers.tokens.routes import ROUTES
from workers.tokens.upload import upload

logger = logging.getLogger("lockstep")

_CUDA_BURST = 8


class Decoder(Protocol):
    """Holds the caches of a list of responses. Logits are fp32, [responses, vocabulary]."""

    def start(
        self,
        prompts: Sequence[Sequence[int]],
        counts: Sequence[int],
        pasts: Sequence[Past | None],
        media: Sequence[Media] = (),
    ) -> Tensor:
        """Appends counts[i] responses to prompts[i], and returns their first logits. Prompts are keyed by `media`."""

    def advance(self, tokens: Tensor) -> Tensor:
        """Feeds every response its latest token."""

    def keep(self, order: Sequence[int]) -> None:
        """Keeps only these responses, in this order."""

    def past(self, response: int, tokens: Sequence[int]) -> Past | None:
        """A copy of a response's cache, if a later `start` can use one. `tokens` are its prompt's and its own."""

    def close(self) -> None: ...


@dataclass
class _Response:
    request: Request
    future: Future[Generation] = field(default_factory=Future)
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    kept_sets: list[Ints] = field(default_factory=list)
    routes: list[Ints] = field(default_factory=list)  # Of its prompt, and of each token that has been read since.

    @property
    def position(self) -> int:
        return len(self.request.prompt_ids) + len(self.token_ids)

    @property
    def has_stopped(self) -> bool:
        return bool(self.token_ids) and self.token_ids[-1] in self.request.sampling.stop_ids

    def finish_if_complete(self, aborted: bool = False) -> bool:
        reason: FinishReason
        if self.has_stopped:
            reason = "stop"
        elif len(self.token_ids) >= self.request.max_new_tokens:
            reason = "length"
        elif aborted or self.future.cancelled():
            reason = "abort"
        else:
            return False
        with contextlib.suppress(InvalidStateError):  # Its caller may cancel it at any time.
            self.future.set_result(Generation(self.token_ids, self.log_probs, reason, self._recorded()))
        return True

    def _recorded(self) -> Columns:
        recorded: dict[Column[Any], Any] = {}
        if self.request.sampling.records_sets:
            recorded[KEPT_SETS] = TokenSets.of(self.kept_sets)
        if self.request.sampling.records_routes and self.routes:
            recorded[ROUTES] = np.concatenate(self.routes)[self.request.routes_from :]
        return Columns(recorded)


class Replica:
    def __init__(self, device: Device, model: PreTrainedModel, fast_paths: FastPaths, config: RolloutConfig) -> None:
        self.device = device
        self.model = model
        self._config = config
        self.fast_paths = fast_paths
        is_cuda = device.torch_device.type == "cuda"
        self.capture: Capture | None = CudaCapture() if is_cuda and not config.enforce_eager else None
        self.burst = _CUDA_BURST if is_cuda else 1  # Tokens that are drawn before the host looks at them.
        self._inbox: queue.SimpleQueue[_Response] = queue.SimpleQueue()
        self._aborted = threading.Event()
        self._expected = 0
        self._singly = False
        self._pasts: dict[str, Past] = {}  # By session, the oldest first.
        self._prepacked: PrepackedLayers | None = None
        self._recorder: RouteRecorder | None = None

    def record_routes(self) -> None:
        """Call it once, before any request that asks for them."""
        self._recorder = RouteRecorder(self.model)

    def expect(self, requests: int) -> None:
        """Holds decoding until this many requests have come.

        Rounding depends on what shares a batch. Those that wait together are admitted in a fixed order, so the order
        of their arrival changes nothing.
        """
        self._expected = requests

    def submit(self, request: Request) -> Future[Generation]:
        """May be called from any thread. A call of `serve` must follow."""
        response = _Response(request)
        self._inbox.put(response)
        return response.future

    def abort(self) -> None:
        """Ends the requests that are being served, each with the tokens that it has. May be called from any thread."""
        self._aborted.set()

    def serve(self) -> None:
        """Decodes until no request is left, taking in those that arrive meanwhile. An error goes to their futures."""
        if self._inbox.qsize() < max(self._expected, 1):
            return
        # Unannounced requests come when they come. Only on its own does each round the same way every time.
        self._singly = self.device.deterministic and not self._expected
        self._expected = 0
        self._aborted.clear()
        received: list[_Response] = []
        try:
            with self.decoder(self._capture_if_possible if self.capture else None) as decoder:
                self._decode(decoder, received)
        except Exception as error:
            for response in received:
                with contextlib.suppress(InvalidStateError):
                    response.future.set_exception(error)

    @contextlib.contextmanager
    def decoder(self, capture: Capture | None) -> Iterator[Decoder]:
        model = self.model
        device = self.device.torch_device
        if self._prepacked is None:
            self._prepacked = PrepackedLayers(model)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._prepacked.in_use())
            decoder: Decoder
            if self.fast_paths.packing:
                decoder = SharedPromptDecoder(model, device, self.fast_paths, capture, self._recorder)
            else:
                stack.enter_context(using_attention(model, self.fast_paths.own_attention))
                decoder = PlainDecoder(model, device, self.fast_paths.pads_decoding, self._recorder)
            yield stack.enter_context(contextlib.closing(decoder))

    def _capture_if_possible(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A step of a new shape can fail where that of the start-up check did not."""
        if self.capture:
            try:
                return self.capture(run)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                self.capture = None
                logger.warning("The embedded engine decodes without CUDA graphs. %s", summarize_with_ending(error))
        return run

    @torch.no_grad()
    def _decode(self, decoder: Decoder, received: list[_Response]) -> None:
        waiting: deque[list[_Response]] = deque()
        running: list[_Response] = []
        admitted: list[list[_Response]] = []
        while not self._aborted.is_set():
            arrived = [self._inbox.get() for _ in range(self._inbox.qsize())]
            if arrived:
                received += arrived
                arrived.sort(key=lambda response: (response.request.group, response.request.sample))
                waiting += self._grouped([response for response in arrived if not response.finish_if_complete()])
            # Only those that start together share a padded batch, so they wait until many can.
            holds_back = self.fast_paths.pads_decoding and not admitted and 2 * len(running) > self._capacity
            admitted = [] if holds_back else self._admit(waiting, len(running))
            if admitted:
                running += self._start(decoder, admitted)
            elif running:
                self._advance(decoder, running)
            else:
                break
            running = self._without_finished(decoder, running)
        for response in itertools.chain(running, *waiting):
            response.finish_if_complete(aborted=True)

    def _start(self, decoder: Decoder, groups: list[list[_Response]]) -> list[_Response]:
        """Prefills each group's prompt, and draws the first token of each response."""
        prompts = [group[0].request.keyed_ids for group in groups]
        media = [group[0].request.media for group in groups]
        pasts = [self._pasts.pop(group[0].request.session or "", None) for group in groups]
        responses = list(itertools.chain(*groups))
        _extend(responses, decoder.start(prompts, [len(group) for group in groups], pasts, media))
        if self._recorder:
            for group, routes in zip(groups, self._recorder.of_prompts, strict=True):
                for response in group:
                    response.routes.append(routes)
        return responses

    def _without_finished(self, decoder: Decoder, running: list[_Response]) -> list[_Response]:
        order = compacted([not response.finish_if_complete() for response in running])
        if len(order) == len(running):
            return running
        for index in sorted(set(range(len(running))) - set(order)):
            self._remember(decoder, index, running[index])
        decoder.keep(order)
        return [running[index] for index in order]

    def _advance(self, decoder: Decoder, running: list[_Response]) -> None:
        """Draws a burst of tokens where no draw needs the host to see the one before it, and else one token."""
        tokens = upload([response.token_ids[-1] for response in running], self.device.torch_device)
        sampling, *others = {response.request.sampling for response in running}
        if others or sampling.records_sets or sampling.repetition_penalty != 1:
            logits = decoder.advance(tokens)
            self._note_routes(running, self._step_routes)
            _extend(running, logits)
            return
        room = min(response.request.max_new_tokens - len(response.token_ids) for response in running)
        seeds = [response.request.seed for response in running]
        drawn = []
        for ahead in range(min(self._burst_for(running), room)):
            positions = [response.position + ahead for response in running]
            tokens, log_probs, _ = sample(decoder.advance(tokens), sampling, seeds, positions)
            drawn.append((tokens, log_probs, self._step_routes))
        for tokens, log_probs, routes in drawn:
            self._note_routes(running, routes)
            _append(running, tokens, log_probs)

    @property
    def _step_routes(self) -> Tensor | None:
        return self._recorder.of_step if self._recorder else None

    def _note_routes(self, running: list[_Response], routes: Tensor | None) -> None:
        if self._recorder and routes is not None:
            for response, own in zip(running, self._recorder.on_host(routes), strict=True):
                if not response.has_stopped:
                    response.routes.append(own[None].copy())  # A view would keep the whole step's alive.

    def _burst_for(self, running: list[_Response]) -> int:
        """A recurrent state that has gone past the end of a turn would be of no use to the next."""
        keeps_states = self.fast_paths.scan_shapes and any(self._keeps_past(each.request) for each in running)
        return self.burst if self.fast_paths.packing and not keeps_states else 1

    def _keeps_past(self, request: Request) -> bool:
        return request.session is not None and self._config.enable_prefix_caching and not self._singly

    def _remember(self, decoder: Decoder, index: int, response: _Response) -> None:
        """Keeps the caches of as many waiting sessions as may run at once."""
        request = response.request
        if request.session is None or not self._keeps_past(request):
            return
        past = decoder.past(index, [*request.keyed_ids, *response.token_ids])
        if past:
            routes = np.concatenate(response.routes) if response.routes else None
            self._pasts[request.session] = dataclasses.replace(past, routes=routes)
        if len(self._pasts) > self._config.max_num_seqs:
            del self._pasts[next(iter(self._pasts))]

    @property
    def _capacity(self) -> int:
        return 1 if self._singly else self._config.max_num_seqs

    def _grouped(self, responses: list[_Response]) -> deque[list[_Response]]:
        """Responses to one prompt, in groups that fit the batch."""
        by_prompt = defaultdict(list)
        for response in responses:
            by_prompt[response.request.keyed_ids].append(response)
        limit = self._capacity
        groups: deque[list[_Response]] = deque()
        for own in by_prompt.values():
            groups += [own[start : start + limit] for start in range(0, len(own), limit)]
        return groups

    def _admit(self, waiting: deque[list[_Response]], running: int) -> list[list[_Response]]:
        """Takes the groups for one prefill. A prompt over the token limit goes alone."""
        admitted: list[list[_Response]] = []
        tokens = 0
        while waiting and running + len(waiting[0]) <= self._capacity:
            tokens += len(waiting[0][0].request.prompt_ids)
            if admitted and tokens > self._config.max_num_batched_tokens:
                break
            running += len(waiting[0])
            admitted.append(waiting.popleft())
        return admitted


def _extend(responses: list[_Response], logits: Tensor) -> None:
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
        draws = sample(own_logits, sampling, seeds, positions)
        if sampling.records_sets:
            for response, kept in zip(chosen, draws.kept_sets(), strict=True):
                response.kept_sets.append(kept)
        _append(chosen, draws.tokens, draws.log_probs)


def _append(responses: list[_Response], tokens: Tensor, log_probs: Tensor) -> None:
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
