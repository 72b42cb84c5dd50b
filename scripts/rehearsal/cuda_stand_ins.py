"""What the CUDA branches ask of CUDA itself, done on CPU tensors as its documentation says."""

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from scripts.rehearsal.meta_device import Watching
from workers.decoding import step
from workers.model.attention.blocks import attend_block_by_products
from workers.training import ferry

_HOST_READS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.masked_select)


class OffTheCpu(Tensor):
    """For code that asks a tensor where it is."""

    is_cpu = False


@contextlib.contextmanager
def decoding_by_products() -> Iterator[None]:
    """cuBLAS multiplies bf16 inputs exactly, sums in fp32, and rounds only to the type of the result."""

    def bmm(left: Tensor, right: Tensor, out_dtype: torch.dtype) -> Tensor:
        return torch.bmm(left.float(), right.float()).to(out_dtype)

    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        patch.object(step, "attend_block", attend_block_by_products),
    ):
        library.impl("bmm.dtype", bmm, "CPU")
        yield


def makes_the_host_wait(function: Any, args: Sequence[Any]) -> bool:
    if function is torch.ops.aten.index.Tensor:  # With a mask, the result's shape depends on the values.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return function.overloadpacket in _HOST_READS


class _Graph(Watching):
    """A replay runs none of the Python. It repeats the captured operations, from and into the same memory."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Any, Sequence[Any], dict[str, Any], Any]] = []

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if makes_the_host_wait(function, args):
            raise RuntimeError(f"{function} makes the host wait, which is not permitted in a capture")
        result = function(*args, **kwargs)
        if not function.is_view:
            self._calls.append((function, args, kwargs, result))
        return result

    def replay(self) -> None:
        for function, args, kwargs, result in self._calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, Tensor) and not old.is_set_to(new):
                    old.copy_(new)


@contextlib.contextmanager
def recorded_graphs() -> Iterator[None]:
    """Lets `CudaCapture` run. Streams do nothing, since the CPU has already finished what it was given."""
    idle = ["Stream", "current_stream", "synchronize", "get_sync_debug_mode", "set_sync_debug_mode"]
    with patch.multiple(
        torch.cuda,
        CUDAGraph=_Graph,
        graph=lambda graph, **_: graph,
        stream=contextlib.nullcontext,
        **{name: Mock() for name in idle},
    ):
        yield


class LateStream(Watching):
    """A copy is made only when the host waits for it. Until then its target holds NaN."""

    def __init__(self) -> None:
        super().__init__()
        self._queued: deque[tuple[Tensor, Tensor]] = deque()
        self.copies_made = 0
        self._follows_compute = False

    @property
    def bytes_under_way(self) -> int:
        return sum(target.nbytes for target, _ in self._queued)

    def wait_stream(self, other: object) -> None:
        self._follows_compute = True

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is not torch.ops.aten.copy_.default:
            return function(*args, **kwargs)
        target, source = args[:2]
        if self._follows_compute:  # Or it may have read its source too early.
            self._queued.append((target, source))
        return target.fill_(torch.nan)

    def record_event(self) -> Mock:
        self._follows_compute = False
        last = self.copies_made + len(self._queued)

        def synchronize() -> None:
            while self.copies_made < last:
                target, source = self._queued.popleft()
                target.copy_(source)
                self.copies_made += 1

        return Mock(synchronize=synchronize)


@contextlib.contextmanager
def late_copies() -> Iterator[LateStream]:
    """A CPU device offloads, as a GPU does."""
    stream = LateStream()
    with (
        patch.multiple(ferry, offloads_from=lambda _: True, stream_for=lambda _: stream),
        patch.multiple(torch.cuda, stream=lambda own: own, current_stream=Mock()),
    ):
        yield stream
