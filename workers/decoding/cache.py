"""Keys and values in slots, one slot per prompt or per response."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from workers.tokens.arrays import Ints
from workers.tokens.upload import upload

_LENGTH_STEP = 64


@dataclass(frozen=True)
class Past:
    """The keys, values and recurrent states of a finished turn, for the session's next one."""

    tokens: Ints
    layers: list[Tensor]  # Each [key or value, heads, length, head size].
    states: list[Tensor]  # After the last token. Unlike keys and values, they cannot be cut back.
    routes: Ints | None = None  # Of its tokens, if a replica has added them.

    def usable_for(self, prompt: Sequence[int]) -> int:
        """How many tokens it spares. The last one must run in any case, for its logits."""
        length = min(len(self.tokens), len(prompt) - 1)
        differences = np.flatnonzero(self.tokens[:length] != np.array(prompt[:length]))
        known = int(differences[0]) if len(differences) else length
        return 0 if self.states and known < len(self.tokens) else known


class SlotCache:
    """Per layer, a tensor of [key or value, slots, heads, length, head size]. It grows on demand.

    Slots in use are always the first ones, so attention reads a plain slice.
    """

    def __init__(self) -> None:
        self._layers: list[Tensor] = []
        self._slots = 0
        self._length = 0

    @property
    def size(self) -> tuple[int, int]:
        """The tensors stay where they are until this changes."""
        return self._slots, self._length

    def reserve(self, slots: int, length: int) -> None:
        if slots > self._slots:
            self._slots = max(slots, self._slots * 5 // 4)
        if length > self._length:
            self._length = max(length + _LENGTH_STEP, self._length * 5 // 4)
        for index, old in enumerate(self._layers):
            _, old_slots, heads, old_length, size = old.shape
            if (old_slots, old_length) != (self._slots, self._length):
                self._layers[index] = old.new_zeros(2, self._slots, heads, self._length, size)
                self._layers[index][:, :old_slots, :, :old_length] = old

    def write(self, layer: int, slots: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        """Stores [tokens, heads, head size], each token at its slot and offset."""
        if layer == len(self._layers):
            # Zeros, because unused places are masked by adding to their logits, which would not hide a NaN.
            self._layers.append(key.new_zeros(2, self._slots, key.shape[1], self._length, key.shape[2]))
        keys, values = self._layers[layer]
        keys[slots, :, offsets] = key
        values[slots, :, offsets] = value

    def read(self, layer: int, slots: int, length: int) -> tuple[Tensor, Tensor]:
        keys, values = self._layers[layer][:, :slots, :, :length]
        return keys, values

    def whole(self, layer: int) -> Tensor:
        return self._layers[layer]

    def entries(self, slot: int, length: int) -> list[Tensor]:
        """Per layer, a view of [key or value, heads, length, head size]."""
        return [layer[:, slot, :, :length] for layer in self._layers]

    def keep(self, order: Sequence[int], length: int) -> None:
        """Slot i takes the first `length` entries of slot order[i]."""
        moves = [(new, old) for new, old in enumerate(order) if new != old]
        if moves and length:
            targets, sources = upload(moves, self._layers[0].device).T
            for layer in self._layers:
                layer[:, targets, :, :length] = layer[:, sources, :, :length]


def compacted(in_use: Sequence[bool]) -> list[int]:
    """The slots in use, in the order that moves fewest of them: the last ones fill the gaps."""
    count = sum(in_use)
    order = list(range(count))
    gaps = [slot for slot in order if not in_use[slot]]
    fillers = [slot for slot in range(count, len(in_use)) if in_use[slot]]
    for gap, filler in zip(gaps, fillers, strict=True):
        order[gap] = filler
    return order
