"""One rank's share of a micro-batch, among the context- and tensor-parallel ranks that work on it together.

Through the layers a rank holds a run of the packed tokens. For the head it takes a run of the actions instead, so all
do the same work there, whoever holds the prompt. Then each gets all the outputs, and computes the whole loss.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from workers.model.networks import Outputs
from workers.model.packing import PackedBatch, Sources
from workers.parallel.collectives import exchanged_rows, gathered_rows, resized
from workers.parallel.context import HeadTrade, SplitAttention, SplitRecurrence
from workers.parallel.dims import ParallelDims
from workers.tokens.arrays import Ints
from workers.tokens.upload import upload


class Share:
    def __init__(self, whole: PackedBatch, dims: ParallelDims, is_sequence_parallel: bool) -> None:
        """With sequence parallelism the tensor-parallel ranks divide the tokens too. Without, they hold the same."""
        meshes = dims.meshes
        self._ranks = meshes.of_pass
        self._holders = meshes.of_pass if is_sequence_parallel else meshes.context
        self._actions = len(whole.targets)
        self._actions_each = max(-(-self._actions // _size(self._ranks)), 1)
        self.size = len(whole.tokens) + -len(whole.tokens) % _size(self._holders)  # With filler.
        self.tokens = _own_run(self.size, self._holders)
        # Of the ranks that hold the same tokens, one counts them.
        self.counts_tokens = is_sequence_parallel or _rank(meshes.tensor) == 0
        self.packed = whole
        if self._holders:
            self.packed = self._with_own_tokens(whole, meshes.context)
        if self._ranks:
            self.packed = self._with_own_actions(self.packed)

    def whole_outputs(self, own: Outputs) -> Outputs:
        """A gradient flows back only into this rank's own actions, since every rank has the same loss."""
        if not self._ranks:
            return own
        actions = self._actions_of(_rank(self._ranks))
        outputs = {}
        for column, part in own.items():
            every = gathered_rows(resized(part.detach(), 0, self._actions_each), self._ranks)[: self._actions]
            outputs[column] = torch.cat([every[: actions.start], part, every[actions.stop :]])
        return outputs

    def _with_own_tokens(self, whole: PackedBatch, context: DeviceMesh | None) -> PackedBatch:
        tokens = len(whole.tokens)
        in_blocks = HeadTrade(context, tokens, self.size)
        positions = resized(whole.positions, whole.positions.dim() - 1, self.size)
        return dataclasses.replace(
            whole,
            pictures=whole.pictures.among(self.tokens) if whole.pictures else None,
            tokens=resized(whole.tokens, 0, self.size)[self.tokens],
            positions=positions[..., _own_run(self.size, context)],  # Attention reads them.
            attention=SplitAttention(whole.attention, in_blocks),
            recurrence=SplitRecurrence(whole.recurrence, in_blocks, HeadTrade(self._holders, tokens, self.size)),
        )

    def _with_own_actions(self, packed: PackedBatch) -> PackedBatch:
        rank = _rank(self._ranks)
        own = self._actions_of(rank)
        places = packed.sources.places
        sources = Sources(places[own])
        if self._holders:
            step = _size(self._ranks) // self._holders.size()
            wanted = [places[self._actions_of(holder)] for holder in range(rank % step, _size(self._ranks), step)]
            sources = _ScatteredSources(places[own], wanted, self.tokens, self._holders)
        kept = None if packed.kept is None else packed.kept[own]
        return dataclasses.replace(packed, sources=sources, targets=packed.targets[own], kept=kept)

    def _actions_of(self, rank: int) -> slice:
        return slice(rank * self._actions_each, (rank + 1) * self._actions_each)


@dataclasses.dataclass(frozen=True)
class _ScatteredSources(Sources):
    """An action's source may be a token of another rank."""

    wanted: Sequence[Ints]  # The `places` of each rank of the mesh.
    held: slice
    mesh: DeviceMesh

    def among(self, states: Tensor) -> Tensor:
        held = self.held
        sent = [each[(held.start <= each) & (each < held.stop)] - held.start for each in self.wanted]
        holders = self.places // len(states)
        received = np.bincount(holders, minlength=self.mesh.size()).tolist()
        rows = states[upload(np.concatenate(sent), states.device)]
        rows = exchanged_rows(rows, len(holders), [len(each) for each in sent], received, self.mesh)
        return rows[upload(holders.argsort(stable=True).argsort(), states.device)]


def _size(mesh: DeviceMesh | None) -> int:
    return mesh.size() if mesh else 1


def _rank(mesh: DeviceMesh | None) -> int:
    return mesh.get_local_rank() if mesh else 0


def _own_run(size: int, mesh: DeviceMesh | None) -> slice:
    each = size // _size(mesh)
    return slice(_rank(mesh) * each, (_rank(mesh) + 1) * each)
