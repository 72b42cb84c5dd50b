"""One replica of the embedded engine: a continuous-batching loop on the actor's device."""

import itertools
import math
import queue
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from configs.errors import LockstepError
from configs.schema import RolloutConfig
from workers.cluster.device import Device
from workers.decoding.cache import compacted
from workers.decoding.plain import PlainDecoder
from workers.decoding.requests import FinishReason, Generation, Request, Sampling
from workers.decoding.sampler import penalize_repeats, sample
from workers.decoding.shared import SharedPromptDecoder
from workers.training.shard import ModelShard

_ARRIVAL_SECONDS = 600


class Decoder(Protocol):
    """Holds the caches of a list of responses. Logits are fp32, one row per response."""

    def start(self, prompts: Sequence[Sequence[int]], counts: Sequence[int]) -> Tensor:
        """Appends counts[i] responses to prompts[i], and returns their first logits."""

    def advance(self, tokens: Sequence[int]) -> Tensor:
        """Feeds every response its latest token."""

    def keep(self, order: Sequence[int]) -> None:
        """Keeps only these responses, in this order."""


@dataclass
class _Response:
    request: Request
    future: Future[Generation] = field(default_factory=Future)
    token_ids: list[int] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)

    def finish_if_complete(self, aborted: bool = False) -> bool:
        reason: FinishReason
        if self.token_ids and self.token_ids[-1] in self.request.sampling.stop_ids:
            reason = "stop"
        elif len(self.token_ids) >= self.request.max_new_tokens:
            reason = "length"
        elif aborted:
            reason = "abort"
        else:
            return False
        self.future.set_result(Generation(self.token_ids, self.log_probs, reason))
        return True


class Replica:
    def __init__(self, device: Device, actor: ModelShard, config: RolloutConfig) -> None:
        self._device, self._actor, self._config = device, actor, config
        self._model = actor.skeleton.to(device.torch_device)
        self._inbox: queue.SimpleQueue[_Response] = queue.SimpleQueue()
        self._aborted = threading.Event()

    def load_weights(self) -> None:
        """Takes the actor's weights. Where they are whole and of the compute precision, their memory is shared."""
        parameters = dict(self._model.named_parameters())
        for name, weight in self._actor.whole_weights(self._device.dtype):
            parameters[name].data = weight
        self._actor.rest()

    def release(self) -> None:
        for parameter in self._model.parameters():
            parameter.data = parameter.new_empty(0)
        self._device.release_memory()

    def submit(self, request: Request) -> Future[Generation]:
        """May be called from any thread."""
        response = _Response(request)
        self._inbox.put(response)
        return response.future

    def abort(self) -> None:
        """Ends the requests that are being served, each with the tokens that it has. May be called from any thread."""
        self._aborted.set()

    @torch.no_grad()
    def serve(self, expected: int) -> None:
        """Answers the next `expected` requests.

        Rounding depends on what shares a batch. So decoding starts when all have come, and admits them in a fixed
        order: the order of arrival changes nothing.
        """
        self._aborted.clear()
        arrived = sorted(
            self._receive(expected), key=lambda response: (response.request.group, response.request.sample)
        )
        waiting = self._grouped([response for response in arrived if not response.finish_if_complete()])
        decoder_class = SharedPromptDecoder if self._actor.fast_paths().packing else PlainDecoder
        decoder: Decoder = decoder_class(self._model, self._device.torch_device)
        running: list[_Response] = []
        while (waiting or running) and not self._aborted.is_set():
            if admitted := self._admit(waiting, len(running)):
                prompts = [group[0].request.prompt_ids for group in admitted]
                extended = [response for group in admitted for response in group]
                _extend(extended, decoder.start(prompts, [len(group) for group in admitted]))
                running += extended
            else:
                _extend(running, decoder.advance([response.token_ids[-1] for response in running]))
            order = compacted([not response.finish_if_complete() for response in running])
            if len(order) < len(running):
                decoder.keep(order)
                running = [running[index] for index in order]
        for response in itertools.chain(running, *waiting):
            response.finish_if_complete(aborted=True)

    def _receive(self, expected: int) -> list[_Response]:
        arrived: list[_Response] = []
        try:
            while len(arrived) < expected:
                arrived.append(self._inbox.get(timeout=_ARRIVAL_SECONDS))
        except queue.Empty:
            raise LockstepError(
                f"Replica {self._device.rank} got {len(arrived)} of its {expected} requests, "
                f"and then none for {_ARRIVAL_SECONDS} s. An agent worker is stuck."
            ) from None
        return arrived

    def _grouped(self, responses: list[_Response]) -> deque[list[_Response]]:
        """Responses to one prompt, in groups that fit the batch."""
        by_prompt = defaultdict(list)
        for response in responses:
            by_prompt[response.request.prompt_ids].append(response)
        limit = self._config.max_num_seqs
        return deque(group[at : at + limit] for group in by_prompt.values() for at in range(0, len(group), limit))

    def _admit(self, waiting: deque[list[_Response]], running: int) -> list[list[_Response]]:
        """Takes the groups for one prefill. A prompt over the token limit goes alone."""
        admitted: list[list[_Response]] = []
        tokens = 0
        while waiting and running + len(waiting[0]) <= self._config.max_num_seqs:
            tokens += len(waiting[0][0].request.prompt_ids)
            if admitted and tokens > self._config.max_num_batched_tokens:
                break
            running += len(waiting[0])
            admitted.append(waiting.popleft())
        return admitted


def _extend(responses: list[_Response], logits: Tensor) -> None:
    """Samples one more token for each response."""
    by_sampling: dict[Sampling, list[int]] = defaultdict(list)
    for row, response in enumerate(responses):
        request = response.request
        by_sampling[request.sampling].append(row)
        if request.sampling.repetition_penalty != 1:
            seen = [*request.prompt_ids, *response.token_ids]
            penalize_repeats(logits[row], seen, request.sampling.repetition_penalty)
    for sampling, rows in by_sampling.items():
        chosen = [responses[row] for row in rows]
        seeds = [response.request.seed for response in chosen]
        positions = [len(response.request.prompt_ids) + len(response.token_ids) for response in chosen]
        tokens, log_probs = sample(logits if len(by_sampling) == 1 else logits[rows], sampling, seeds, positions)
        for response, token, log_prob in zip(chosen, tokens.tolist(), log_probs.tolist(), strict=True):
            if not math.isfinite(log_prob):
                raise LockstepError(
                    "The model's logits are not finite. If training has begun, it has diverged: "
                    "lower actor_rollout_ref.actor.optim.lr. Otherwise check the weights."
                )
            response.token_ids.append(token)
            response.log_probs.append(log_prob)
