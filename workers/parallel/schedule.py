"""The 1F1B schedule, over micro-batches of unequal length. With one stage it is the plain loop.

PyTorch's own schedules need one shape for all micro-batches. Here every stage packs the same sequences, and so knows
each shape by itself.
"""

from collections import deque
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from workers.parallel.dims import ParallelDims

# Both take a micro-batch's index. The first gives an empty tensor for its hidden states; the second runs this stage on
# what was received, and gives its hidden states, or on the last stage its loss.
MakeBuffer = Callable[[int], Tensor]
Forward = Callable[[int, Tensor | None], Tensor]


def forward_only(dims: ParallelDims, count: int, make_buffer: MakeBuffer, forward: Forward) -> None:
    link = _Link(dims, count, make_buffer)
    for index in range(count):
        link.to_next(forward(index, link.to_previous(None, expect=index)))


def forward_and_backward(
    dims: ParallelDims, count: int, make_buffer: MakeBuffer, forward: Forward, before_backward: Callable[[bool], None]
) -> None:
    """A stage holds the activations of at most one micro-batch for itself and for each later stage.

    `before_backward` is told whether the pass is the last.
    """
    link = _Link(dims, count, make_buffer)
    warm_up = min(dims.pipeline - dims.stage - 1, count)
    in_flight: deque[tuple[int, Tensor | None, Tensor]] = deque()

    def run_forward(index: int, received: Tensor | None) -> Tensor:
        if received is not None:
            received.requires_grad_()
        output = forward(index, received)
        in_flight.append((index, received, output))
        return output

    def run_backward(gradient: Tensor | None) -> Tensor | None:
        index, received, output = in_flight.popleft()
        before_backward(index == count - 1)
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
    """A send and a receive between two stages go as one batch, or on NCCL each would wait for the other.

    `expect` is the index of the micro-batch whose tensor comes back.
    """

    def __init__(self, dims: ParallelDims, count: int, make_buffer: MakeBuffer) -> None:
        self._dims = dims
        self._count = count
        self._make_buffer = make_buffer

    def to_next(self, hidden_states: Tensor | None, expect: int | None = None) -> Tensor | None:
        return self._exchange(self._dims.stage + 1, hidden_states, expect)

    def to_previous(self, gradient: Tensor | None, expect: int | None = None) -> Tensor | None:
        return self._exchange(self._dims.stage - 1, gradient, expect)

    def _exchange(self, stage: int, sent: Tensor | None, expect: int | None) -> Tensor | None:
        if not 0 <= stage < self._dims.pipeline:
            return None
        peer = self._dims.rank_of_stage(stage)
        group = self._dims.pipeline_group
        operations = []
        received = None
        if sent is not None:
            operations.append(dist.P2POp(dist.isend, sent.detach().contiguous(), peer, group))
        if expect is not None and expect < self._count:
            received = self._make_buffer(expect)
            operations.append(dist.P2POp(dist.irecv, received, peer, group))
        if operations:
            for work in dist.batch_isend_irecv(operations):
                work.wait()
        return received
