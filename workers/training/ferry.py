"""Copies tensors between a device and host memory, on a stream of their own, while the device computes."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

Arrival = Callable[[], None]  # Returns when the copies are done.


def offloads_from(device_type: str) -> bool:
    """A CPU device's memory is host memory already."""
    return device_type != "cpu"


def stream_for(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None


class Ferry:
    """Without a stream, the host's memory is pageable and each copy is done when it returns."""

    def __init__(self, device: torch.device, is_pinned: bool) -> None:
        self._device = device
        self._stream = stream_for(device) if is_pinned else None

    @classmethod
    def to(cls, device: torch.device, is_pinned: bool) -> "Ferry | None":
        return cls(device, is_pinned) if offloads_from(device.type) else None

    def blank_on_host(self, tensor: Tensor) -> Tensor:
        own = _local(tensor)
        blank = torch.empty(own.shape, dtype=own.dtype, pin_memory=self._stream is not None and own.is_cuda)
        return _placed_like(tensor, blank)

    def zeros_on_host(self, tensor: Tensor) -> Tensor:
        zeros = self.blank_on_host(tensor)
        _local(zeros).zero_()
        return zeros

    def blank_on_device(self, tensor: Tensor) -> Tensor:
        return _placed_like(tensor, torch.empty_like(_local(tensor), device=self._device))

    def send(self, pairs: Iterable[tuple[Tensor, Tensor]]) -> Arrival:
        """Each is a target and its source. Until they have arrived, neither may be freed or used otherwise.

        The host waits for them, and not the current stream: FSDP reads weights on streams of its own.
        """
        stream = self._stream
        if stream:  # What is queued may still write a source, or use the memory that a target was given.
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            for target, source in pairs:
                _local(target).copy_(_local(source), non_blocking=stream is not None)
        return stream.record_event().synchronize if stream else lambda: None


def _local(tensor: Tensor) -> Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def _placed_like(tensor: Tensor, own: Tensor) -> Tensor:
    """`DTensor.from_local` would move it to the mesh's device."""
    return DTensor(own, tensor._spec, requires_grad=False) if isinstance(tensor, DTensor) else own
