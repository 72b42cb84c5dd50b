"""Decoding with the model's own forward and cache, for models that cannot be packed.

Prompts that start together are padded on the left and share a cache. Where a model fails the check of that, each
response is a batch of its own.
"""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from configs.errors import LockstepError
from workers.decoding.cache import Past
from workers.decoding.routes import RouteRecorder
from workers.media.refs import Media
from workers.model.family import family_of
from workers.tokens.padding import of_like_length
from workers.tokens.upload import upload

# What models and versions of transformers call their cache, in the output and as an argument.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class _Batch:
    responses: list[int]  # For each row, its place among the decoder's.
    tokens: Tensor  # [rows, columns]
    padding: list[int]  # For each row.
    cached: int = 0  # Columns.
    cache: dict[str, Any] = field(default_factory=dict)
    routes: Tensor | None = None  # Of the columns that its latest pass read, if they are recorded.

    def select(self, rows: list[int]) -> None:
        """A row may be taken several times."""
        if rows == list(range(len(self.tokens))):
            return
        index = upload(rows, self.tokens.device)
        self.tokens = self.tokens[index]
        self.padding = [self.padding[row] for row in rows]
        for cache in self.cache.values():
            cache.reorder_cache(index)

    def drop_common_padding(self) -> None:
        """A cache cannot lose its first columns, so the rows are then read again."""
        if common := min(self.padding):
            self.tokens = self.tokens[:, common:]
            self.padding = [own - common for own in self.padding]
            self.cached = 0
            self.cache = {}


class PlainDecoder:
    def __init__(
        self, model: PreTrainedModel, device: torch.device, pads: bool, recorder: RouteRecorder | None = None
    ) -> None:
        self._recorder = recorder
        self._model = model
        self._device = device
        self._pads = pads
        self._max_width = family_of(model.config).position_limit or math.inf
        self._batches: list[_Batch] = []

    def start(
        self,
        prompts: Sequence[Sequence[int]],
        counts: Sequence[int],
        pasts: Sequence[Past | None],
        media: Sequence[Media] = (),
    ) -> Tensor:
        if any(media):
            raise LockstepError("The embedded engine reads images only with packed sequences. Use vllm or sglang.")
        known = sum(len(batch.responses) for batch in self._batches)
        prompt_of_response = np.repeat(np.arange(len(prompts)), counts)
        logits: dict[int, Tensor] = {}
        routes: dict[int, Tensor] = {}
        for together in of_like_length([len(prompt) for prompt in prompts], None if self._pads else 1):
            batch = self._padded([prompts[index] for index in together])
            logits.update(zip(together, self._next_logits(batch), strict=True))
            if batch.routes is not None:
                routes.update(zip(together, batch.routes, strict=True))
            own = np.flatnonzero(np.isin(prompt_of_response, together)).tolist()
            if self._pads:
                batch.select([together.index(prompt_of_response[response]) for response in own])
                batch.responses = [known + response for response in own]
                self._batches.append(batch)
            else:
                for response in own:
                    batch.responses = [known + response]
                    self._batches.append(copy.deepcopy(batch))
        if self._recorder:
            unpadded = [routes[index][-len(prompt) :] for index, prompt in enumerate(prompts)]
            self._recorder.of_prompts = list(map(self._recorder.on_host, unpadded))
        return torch.stack([logits[index] for index in prompt_of_response.tolist()])

    def advance(self, tokens: Tensor) -> Tensor:
        logits = []
        responses = []
        for batch in self._batches:
            batch.tokens = torch.cat([batch.tokens, tokens[upload(batch.responses, self._device), None]], dim=1)
            if batch.tokens.shape[1] > self._max_width:  # Some models hold a mask of just that size.
                batch.drop_common_padding()
            logits.append(self._next_logits(batch))
            responses += batch.responses
        order = upload(np.argsort(responses), self._device)
        if self._recorder:
            self._recorder.of_step = torch.cat([cast(Tensor, batch.routes)[:, -1] for batch in self._batches])[order]
        return torch.cat(logits)[order]

    def keep(self, order: Sequence[int]) -> None:
        new_places = {old: new for new, old in enumerate(order)}
        self._batches = [batch for batch in self._batches if not new_places.keys().isdisjoint(batch.responses)]
        for batch in self._batches:
            rows = [row for row, response in enumerate(batch.responses) if response in new_places]
            batch.select(rows)
            batch.responses = [new_places[batch.responses[row]] for row in rows]

    def past(self, response: int, tokens: Sequence[int]) -> Past | None:
        """Recurrent layers cannot be relied on to continue their cache by several tokens at once."""
        return None

    def close(self) -> None:
        self._batches = []

    def _padded(self, prompts: list[Sequence[int]]) -> _Batch:
        width = max(map(len, prompts))
        rows = [[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]
        return _Batch([], upload(rows, self._device), [width - len(prompt) for prompt in prompts])

    def _next_logits(self, batch: _Batch) -> Tensor:
        if not self._recorder:
            return self._forward(batch)
        unread = batch.tokens[:, batch.cached :]
        logits, batch.routes = self._recorder.run(functools.partial(self._forward, batch), unread)
        return logits

    def _forward(self, batch: _Batch) -> Tensor:
        width = batch.tokens.shape[1]
        positions = torch.arange(width, device=self._device) - upload(batch.padding, self._device)[:, None]
        mask = {"attention_mask": (positions >= 0).long()} if any(batch.padding) else {}
        output = self._model(
            input_ids=batch.tokens[:, batch.cached :],
            position_ids=positions[:, batch.cached :].clamp(min=0),
            use_cache=True,
            logits_to_keep=1,
            **mask,
            **batch.cache,
        )
        # A model that returns no cache reads the whole sequence again.
        names = [name for name in _CACHE_NAMES if name in output.keys()]  # noqa: SIM118
        if names:
            batch.cache = {names[0]: output[names[0]]}
            batch.cached = width
        return cast(Tensor, output.logits[:, -1].float())
