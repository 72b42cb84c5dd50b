"""The 1F1B schedule, over micro-batches of unequal length. With one stage it is the plain loop.

PyTorch's own schedules need one shape for all micro-batches. Here every stage packs the same rows, and so knows each
shape by itself.
"""

from collections import deque
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from workers.parallel.place import Place

# Both take a micro-batch's index. The first gives an empty tensor for its hidden states; the second runs this stage on
# what was received, and gives its hidden states, or on the last stage its loss.
MakeBuffer = Callable[[int], Tensor]
Forward = Callable[[int, Tensor | None], Tensor]


def forward_only(place: Place, count: int, make_buffer: MakeBuffer, forward: Forward) -> None:
    link = _Link(place, count, make_buffer)
    for index in range(count):
        link.to_next(forward(index, link.to_previous(None, expect=index)))


def forward_and_backward(place: Place, count: int, make_buffer: MakeBuffer, forward: Forward) -> None:
    """A stage holds the activations of at most one micro-batch for itself and for each later stage."""
    link = _Link(place, count, make_buffer)
    warm_up = min(place.stages - place.stage - 1, count)
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()

    def run_forward(index: int, received: Tensor | None) -> Tensor:
        in_flight.append((received, forward(index, None if received is None else received.requires_grad_())))
        return in_flight[-1][1]

    def run_backward(gradient: Tensor | None) -> Tensor | None:
        received, output = in_flight.popleft()
        if output.requires_grad:  # A first stage may have no adapter.
            output.backward(gradient)
        return None if received is None else received.grad

    for index in range(warm_up):
        link.to_next(run_forward(index, link.to_previous(None, expect=index)))
    received = link.to_previous(None, expect=warm_up)
    for index in range(warm_up, count):
        gradient = link.to_next(run_forward(index, received), expect=index - warm_up)
        received = link.to_previous(run_backward(gradient), expect=index + 1)
    for index in range(count - warm_up, count):
        link.to_previous(run_backward(link.to_next(None, expect=index)))


class _Link:
    """A send and a receive between two stages go as one batch, or on NCCL each would wait for the other."""

    def __init__(self, place: Place, count: int, make_buffer: MakeBuffer) -> None:
        self._place, self._count, self._make_buffer = place, count, make_buffer

    def to_next(self, hidden_states: Tensor | None, expect: int | None = None) -> Tensor | None:
        return self._exchange(self._place.stage + 1, hidden_states, expect)

    def to_previous(self, gradient: Tensor | None, expect: int | None = None) -> Tensor | None:
        return self._exchange(self._place.stage - 1, gradient, expect)

    def _exchange(self, stage: int, sent: Tensor | None, expect: int | None) -> Tensor | None:
        if not self._place.pipeline_mesh or not 0 <= stage < self._place.stages:
            return None
        peer = self._place.rank_of_stage(stage)
        group = self._place.pipeline_mesh.get_group()
        received = self._make_buffer(expect) if expect is not None and expect < self._count else None
        operations = [] if sent is None else [dist.P2POp(dist.isend, sent.detach().contiguous(), peer, group)]
        operations += [] if received is None else [dist.P2POp(dist.irecv, received, peer, group)]
        for work in dist.batch_isend_irecv(operations) if operations else ():
            work.wait()
        return received


def add_across_ends(place: Place, own: Tensor) -> None:
    """Makes a tensor on the first and the last stage the sum of the two."""
    assert place.pipeline_mesh
    peer = place.rank_of_stage(place.stages - 1 - place.stage)
    other = torch.empty_like(own)
    pairs = [(dist.isend, own), (dist.irecv, other)]
    group = place.pipeline_mesh.get_group()
    for work in dist.batch_isend_irecv([dist.P2POp(operation, tensor, peer, group) for operation, tensor in pairs]):
        work.wait()
    own += other
