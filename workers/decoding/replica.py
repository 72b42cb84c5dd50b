"""One replica of the embedded engine, on one device.

It serves requests as they come, or decodes in *rounds*. A round is told how many requests join and how many steps to
take, so what it computes does not depend on the clock.
"""

import contextlib
import logging
import queue
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future

import torch
from torch import Tensor
from transformers import PreTrainedModel

from configs.errors import LockstepError, summarize_with_ending
from configs.schema import RolloutConfig
from configs.sections import MODEL, ROLLOUT
from workers.cluster.devices.device import Device
from workers.decoding.batch import Batch, Batching
from workers.decoding.cache import Past
from workers.decoding.decoder import Decoder
from workers.decoding.feeds import Cursor, Feeds
from workers.decoding.graphs import Capture, CudaCapture
from workers.decoding.plain import PlainDecoder
from workers.decoding.prepacked import PrepackedLayers
from workers.decoding.requests import Ending, Generation, Request, Round
from workers.decoding.responses import Response
from workers.decoding.routes import RouteRecorder
from workers.decoding.shared import SharedPromptDecoder
from workers.model.attention.interface import using_attention
from workers.model.fast_paths import FastPaths

logger = logging.getLogger("lockstep")

_CUDA_BURST = 8
_POLL_SECONDS = 0.1


class Replica:
    def __init__(self, device: Device, model: PreTrainedModel, fast_paths: FastPaths, config: RolloutConfig) -> None:
        self.device = device
        self.model = model
        self._config = config
        self.fast_paths = fast_paths
        is_cuda = device.torch_device.type == "cuda"
        self.capture: Capture | None = CudaCapture() if is_cuda and not config.enforce_eager else None
        self.burst = _CUDA_BURST if is_cuda else 1
        self._inbox: queue.SimpleQueue[Response] = queue.SimpleQueue()
        self._feeds = Feeds()
        self._aborted = threading.Event()
        self._pasts: dict[str, Past] = {}
        self._prepacked: PrepackedLayers | None = None
        self._recorder: RouteRecorder | None = None
        self._draft_tokens = 0
        self._steps = 0
        self._joining: queue.SimpleQueue[Response] = queue.SimpleQueue()
        self._joined: dict[tuple[int, int], Response] = {}  # By group and sample.
        self._in_rounds: Batch | None = None
        self._rounds_stack = contextlib.ExitStack()

    def record_routes(self) -> None:
        """Call it once, before any request that asks for them."""
        self._recorder = RouteRecorder(self.model)

    def use_drafts(self, tokens: int) -> None:
        key = f"{MODEL}.mtp.enable_rollout"
        if not self.fast_paths.packing or self.fast_paths.scan_shapes:
            raise LockstepError(
                f"{key}: the embedded engine cannot take back a wrong draft in a model with recurrent layers, or on "
                "the plain path. Remove that key."
            )
        if self.capture:
            raise LockstepError(
                f"{key}: the embedded engine checks drafts without CUDA graphs. Remove that key, or set "
                f"{ROLLOUT}.enforce_eager=true."
            )
        self._draft_tokens = tokens

    def count_steps(self) -> int:
        """The passes of the model since the last call."""
        steps, self._steps = self._steps, 0
        return steps

    def abort(self) -> None:
        """Ends the requests that are being served, each with the tokens that it has. May be called from any thread."""
        self._aborted.set()

    def submit(self, request: Request) -> Future[Generation]:
        """May be called from any thread. A call of `serve` must follow."""
        response = Response(request, feed=self._feeds.named(request.feed) if request.feed else None)
        self._inbox.put(response)
        return response.future

    def tokens_after(self, cursor: Cursor) -> Future[list[int]]:
        """From the thread that submits the request."""
        return self._feeds.after(cursor)

    def serve(self) -> None:
        """Decodes until no request is left, taking in those that arrive meanwhile. An error goes to their futures."""
        if self._inbox.empty():
            return
        self._aborted.clear()
        received = _all_in(self._inbox)
        try:
            # Requests come when they come. Only on its own does each round the same way every time.
            with self._batch(singly=self.device.deterministic) as batch:
                batch.add(received)
                while batch and not self._aborted.is_set():
                    self._go_on(batch)
                    if arrived := _all_in(self._inbox):
                        received += arrived
                        batch.add(arrived)
                for response in batch.responses:
                    response.finish_if_complete(aborted=True)
        except Exception as error:
            for response in received:
                response.fail(error)

    def join_rounds(self, request: Request) -> Future[Generation]:
        """From any one thread. A session that is run again, after its process was lost, finds its first request."""
        key = (request.group, request.sample)
        response = self._joined.get(key)
        if response is None:
            response = self._joined[key] = Response(request)
            self._joining.put(response)
        return response.future

    def run_round(self, plan: Round) -> list[Ending]:
        """Those that join are waited for. What is unfinished keeps its cache until the next round."""
        if self._in_rounds is None:
            self._in_rounds = self._rounds_stack.enter_context(self._batch(singly=False))
        batch = self._in_rounds
        endings = [_ending(response, 0) for response in batch.add(self._arrivals(plan.joining))]
        first = batch.steps
        while batch and not self._aborted.is_set() and batch.steps - first != plan.steps:
            finished = self._go_on(batch, None if plan.steps is None else plan.steps - (batch.steps - first))
            endings += [_ending(response, batch.steps - first) for response in finished]
        return endings

    def end_rounds(self) -> None:
        """Each unfinished request ends with the tokens that it has."""
        self._joined = {}
        unfinished = self._in_rounds.responses if self._in_rounds else []
        for response in (*unfinished, *_all_in(self._joining)):
            response.finish_if_complete(aborted=True)
        self._in_rounds = None
        self._rounds_stack.close()
        self._aborted.clear()

    @contextlib.contextmanager
    def decoder(self, capture: Capture | None) -> Iterator[Decoder]:
        model = self.model
        device = self.device.torch_device
        if self._prepacked is None:
            self._prepacked = PrepackedLayers(model, self.fast_paths.products_in_c)
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._prepacked.in_use())
            decoder: Decoder
            if self.fast_paths.packing:
                decoder = SharedPromptDecoder(model, device, self.fast_paths, capture, self._recorder)
            else:
                stack.enter_context(using_attention(model, self.fast_paths.own_attention))
                decoder = PlainDecoder(model, device, self.fast_paths.pads_decoding, self._recorder)
            yield stack.enter_context(contextlib.closing(decoder))

    @contextlib.contextmanager
    def _batch(self, singly: bool) -> Iterator[Batch]:
        config = self._config
        batching = Batching(
            self.device.torch_device,
            self.fast_paths,
            capacity=1 if singly else config.max_num_seqs,
            prefill_tokens=config.max_num_batched_tokens,
            burst=self.burst,
            pasts=self._pasts if config.enable_prefix_caching and not singly else None,
            recorder=self._recorder,
            draft_tokens=0 if singly else self._draft_tokens,  # Its siblings' timing would change its rounding.
        )
        with self.decoder(self._capture_if_possible if self.capture else None) as decoder:
            yield Batch(decoder, batching)

    def _go_on(self, batch: Batch, most_steps: int | None = None) -> list[Response]:
        before = batch.steps
        finished = batch.go_on(most_steps)
        self._steps += batch.steps - before
        return finished

    def _arrivals(self, count: int) -> list[Response]:
        arrived: list[Response] = []
        while len(arrived) < count and not self._aborted.is_set():
            with contextlib.suppress(queue.Empty):
                arrived.append(self._joining.get(timeout=_POLL_SECONDS))
        return arrived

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


def _all_in(inbox: "queue.SimpleQueue[Response]") -> list[Response]:
    return [inbox.get() for _ in range(inbox.qsize())]


def _ending(response: Response, step: int) -> Ending:
    request = response.request
    return Ending(step, request.group, request.sample, request.drawn + len(response.token_ids))
