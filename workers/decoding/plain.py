"""Decoding with the model's own forward and cache, one sequence at a time, for models that cannot be packed."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedModel

from workers.decoding.cache import Past

# What models and versions of transformers call their cache, in the output and as an argument.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


@dataclass
class _Sequence:
    tokens: list[int]
    cached: int = 0
    cache: dict[str, Any] = field(default_factory=dict)


class PlainDecoder:
    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._sequences: list[_Sequence] = []

    def start(self, prompts: Sequence[Sequence[int]], counts: Sequence[int], pasts: Sequence[Past | None]) -> Tensor:
        logits = []
        for prompt, count in zip(prompts, counts, strict=True):
            sequence = _Sequence(list(prompt))
            logits += [self._next_logits(sequence)] * count
            self._sequences += [sequence, *(copy.deepcopy(sequence) for _ in range(count - 1))]
        return torch.stack(logits)

    def advance(self, tokens: Tensor) -> Tensor:
        for sequence, token in zip(self._sequences, tokens.tolist(), strict=True):
            sequence.tokens.append(token)
        return torch.stack([self._next_logits(sequence) for sequence in self._sequences])

    def keep(self, order: Sequence[int]) -> None:
        self._sequences = [self._sequences[index] for index in order]

    def past(self, response: int, tokens: Sequence[int]) -> Past | None:
        """Recurrent layers cannot be relied on to continue their cache by several tokens at once."""
        return None

    def close(self) -> None:
        self._sequences = []

    def _next_logits(self, sequence: _Sequence) -> Tensor:
        unread = torch.tensor([sequence.tokens[sequence.cached :]], device=self._device)
        positions = torch.arange(sequence.cached, len(sequence.tokens), device=self._device)[None]
        output = self._model(
            input_ids=unread, position_ids=positions, use_cache=True, logits_to_keep=1, **sequence.cache
        )
        # A model that returns no cache reads the whole sequence again.
        names = [name for name in _CACHE_NAMES if name in output.keys()]  # noqa: SIM118
        if names:
            sequence.cache = {names[0]: output[names[0]]}
            sequence.cached = len(sequence.tokens)
        return cast(Tensor, output.logits[0, -1].float())
