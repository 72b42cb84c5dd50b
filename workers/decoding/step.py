"""New tokens for every response, usually one: its inputs as one array, and the attention that reads them."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.decoding.cache import SlotCache
from workers.decoding.cpu_kernels import attention_kernel
from workers.model.attention.blocks import attend_block, bias_of, merge_block, widened
from workers.model.attention.softmax import Softmax, after_sinks
from workers.tokens.arrays import Ints


class StepShape(NamedTuple):
    """Any of them may be larger than it needs to be. Spare responses write to unused slots, and nothing reads them."""

    responses: int
    prompts: int
    seats: int  # Responses to one prompt.
    own_width: int
    prompt_width: int


@dataclass(frozen=True)
class Step:
    prompt_slots: Ints  # Per response, like the next.
    own_lengths: Ints
    prompt_lengths: Ints  # Per prompt slot, like the next.
    next_positions: Ints  # Of a response's first token. It is less than the length if a picture has axes.

    @property
    def shape(self) -> StepShape:
        return StepShape(
            responses=len(self.prompt_slots),
            prompts=len(self.prompt_lengths),
            seats=int(np.bincount(self.prompt_slots).max()),
            own_width=int(self.own_lengths.max()) + 1,
            prompt_width=int(self.prompt_lengths.max()),
        )

    def indices(self, shape: StepShape) -> Ints:
        """What `StepAttention` reads. The last is 1, unless the step is a trial."""
        slots = self.prompt_slots
        count = len(slots)
        by_slot = np.argsort(slots, kind="stable")
        per_response = np.zeros((3, shape.responses), np.int64)
        per_response[0, :count] = slots
        per_response[1, :count] = self.own_lengths
        per_response[2, by_slot] = np.arange(count) - np.searchsorted(slots[by_slot], slots[by_slot])
        seated = np.zeros((shape.prompts, shape.seats), np.int64)  # Spare seats repeat response 0.
        seated[slots, per_response[2, :count]] = np.arange(count)
        spare = shape.prompts - len(self.prompt_lengths)
        per_prompt = np.pad([self.prompt_lengths, self.next_positions], [(0, 0), (0, spare)])
        return np.concatenate([per_response.ravel(), seated.ravel(), per_prompt.ravel(), [1]])


def as_trial(indices: Tensor) -> Tensor:
    """A copy with which a step may run any number of times, since it leaves recurrent states as they are."""
    return torch.cat([indices[:-1], indices.new_zeros(1)])


class StepAttention:
    """A token attends to its own response and to its prompt separately, and merges the two.

    All the queries that read one prompt form one block, so the prompt's keys are read once per group.
    """

    def __init__(
        self,
        shape: StepShape,
        indices: Tensor,
        prompts: SlotCache,
        responses: SlotCache,
        width: int = 1,
        uses_kernel: bool = False,
    ) -> None:
        """`width` is the new tokens of each response, which lie next to one another. The kernel is the CPU's."""
        self._uses_kernel = uses_kernel
        self._width = width
        self._shape = shape
        self._prompts = prompts
        self._responses = responses
        self._layer = 0
        per_response, seated, self._prompt_lengths, next_positions, self.advances = indices.split(
            [3 * shape.responses, shape.prompts * shape.seats, shape.prompts, shape.prompts, 1]
        )
        self._slots, own_lengths, self._seats = per_response.view(3, -1)
        self._seated = seated.view(shape.prompts, -1)
        self._own_slots = torch.arange(shape.responses * width, device=indices.device) // width
        self._places = own_lengths[:, None] + torch.arange(width, device=indices.device)  # In their responses.
        self.positions = (next_positions[self._slots, None] + self._places).flatten()
        self._biases: dict[tuple[int | None, int], tuple[Tensor, Tensor]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        layer = self._layer
        self._layer += 1
        values = widened(value, key)[0].transpose(0, 1)
        self._responses.write(layer, self._own_slots, self._places.flatten(), key[0].transpose(0, 1), values)
        kernel = attention_kernel(key.shape[3], key.dtype) if self._uses_kernel else None
        if kernel:
            caches = self._responses.whole(layer), self._prompts.whole(layer)
            output = kernel.attend(query[0].transpose(0, 1), self._kernels_places, *caches, softmax)[None]
        else:
            output = self._attend_by_blocks(layer, query, key.shape[1], softmax)
        return output.to(query.dtype).transpose(1, 2)[..., : value.shape[3]]

    @functools.cached_property
    def _kernels_places(self) -> Tensor:
        slots = self._slots[self._own_slots]
        return torch.stack([self._own_slots, self._places.flatten(), slots, self._prompt_lengths[slots]], dim=1)

    def _attend_by_blocks(self, layer: int, query: Tensor, kv_heads: int, softmax: Softmax) -> Tensor:
        """The output is [1, tokens, heads, head size]."""
        window = softmax.window
        width = self._width
        responses, prompts, seats, own_width, prompt_width = self._shape
        _, heads, _, size = query.shape
        repeats = heads // kv_heads
        if (window, repeats) not in self._biases:
            self._biases[window, repeats] = self._make_biases(window, repeats, query.dtype)
        own_bias, prompt_bias = self._biases[window, repeats]

        by_token = query[0].transpose(0, 1).reshape(responses, width, kv_heads, repeats, size)
        queries = by_token.transpose(1, 2).flatten(2, 3)
        output, lse = attend_block(queries, *self._responses.read(layer, responses, own_width), softmax, own_bias)

        grouped = queries[self._seated].transpose(1, 2).reshape(prompts, kv_heads, -1, size)
        shared = attend_block(grouped, *self._prompts.read(layer, prompts, prompt_width), softmax, prompt_bias)
        output = output.float()
        by_response = [part.unflatten(2, (seats, -1))[self._slots, :, self._seats] for part in shared]
        merge_block(output, lse, *by_response)
        output = output.unflatten(2, (width, repeats))
        if softmax.sinks is not None:
            output = after_sinks(output, lse.unflatten(2, (width, repeats)), softmax.sinks.view(kv_heads, 1, repeats))
        return output.to(query.dtype).transpose(1, 2).reshape(1, responses * width, heads, size)

    def _make_biases(self, window: int | None, repeats: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        shape = self._shape
        device = self._own_slots.device
        own_distances = self._places[:, :, None] - torch.arange(shape.own_width, device=device)
        to_prompt_end = self._prompt_lengths[:, None, None] - torch.arange(shape.prompt_width, device=device)
        sees_own = own_distances >= 0
        sees_prompt = to_prompt_end > 0
        if window is not None:
            sees_own &= own_distances < window
            within = to_prompt_end + self._places[self._seated].flatten(1)[:, :, None] < window
            sees_prompt = (sees_prompt & within).repeat_interleave(repeats, dim=1)
        if self._width > 1:
            sees_own = sees_own.repeat_interleave(repeats, dim=1)
        return bias_of(sees_own, dtype)[:, None], bias_of(sees_prompt, dtype)[:, None]
