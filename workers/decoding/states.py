"""The states of recurrent layers in slots, and the ways in which a pass of the decoder reads and writes them."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from workers.model.recurrence.scans import Scan
from workers.model.recurrence.tree import TreeRecurrence
from workers.tokens.arrays import Ints
from workers.tokens.upload import upload


class SlotStates:
    """For each scan of each layer, a tensor of [slots, ...]. Slots in use are always the first ones."""

    def __init__(self) -> None:
        self.scans: list[Tensor] = []
        self.size = 0  # The tensors stay where they are until this changes.

    def reserve(self, slots: int) -> None:
        if slots <= self.size:
            return
        self.size = max(slots, self.size * 5 // 4)
        for index, old in enumerate(self.scans):
            self.scans[index] = old.new_zeros(self.size, *old.shape[1:])
            self.scans[index][: len(old)] = old

    def write(self, scan: int, first_slot: int, states: Tensor) -> None:
        if scan == len(self.scans):
            self.scans.append(states.new_zeros(self.size, *states.shape[1:]))
        self.scans[scan][first_slot : first_slot + len(states)] = states

    def copy_from(self, other: "SlotStates", slots: Ints, first_slot: int) -> None:
        self.reserve(first_slot + len(slots))
        if other.scans:
            index = upload(slots, other.scans[0].device)
            for scan, states in enumerate(other.scans):
                self.write(scan, first_slot, states[index])

    def keep(self, order: Sequence[int]) -> None:
        """Slot i takes the states of slot order[i]."""
        moves = [(new, old) for new, old in enumerate(order) if new != old]
        if moves and self.scans:
            targets, sources = upload(moves, self.scans[0].device).T
            for states in self.scans:
                states[targets] = states[sources]


class PrefillRecurrence:
    """Runs over new prompts, and leaves the states after each in its slot. Without `pasts` they start from zero."""

    def __init__(
        self, tree: TreeRecurrence, slots: SlotStates, first_slot: int, pasts: Sequence[list[Tensor]] = ()
    ) -> None:
        self._tree = tree
        self._slots = slots
        self._first_slot = first_slot
        self._pasts = pasts
        self._scan = 0

    def recur(self, scan: Scan) -> Tensor:
        first_states = torch.stack([past[self._scan] for past in self._pasts]) if self._pasts else None
        outputs, last_states = self._tree.recur_to_ends(scan, first_states)
        self._slots.write(self._scan, self._first_slot, last_states)
        self._scan += 1
        return outputs


class StepRecurrence:
    """One new token for every response. In a graph, states move on only if `advances`, on the device, is not 0."""

    def __init__(self, slots: SlotStates, advances: Tensor | None, may_fuse: bool) -> None:
        self._states = iter(slots.scans)
        self._advances = advances
        self._may_fuse = may_fuse

    def recur(self, scan: Scan) -> Tensor:
        states = next(self._states)[: len(scan.inputs[0])]
        outputs, advanced = replace(scan, may_fuse=self._may_fuse).step(states)
        if self._advances is None:
            states.copy_(advanced)
        else:
            torch.where(self._advances.bool(), advanced, states, out=states)
        return outputs
