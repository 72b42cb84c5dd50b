"""Both ends of the weight transports. The server's interpreter imports this too, so it needs only torch.

A bucket is one flat byte tensor. Each trainer rank offers it to one server worker and describes it in a JSON ticket.
The ticket reaches that worker over HTTP, and the worker fetches the bucket with it.
"""

import base64
import functools
import math
import pickle
import uuid
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Any, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing import reductions

_ALIGNMENT = 16
_DEVICE_ARGUMENT = 6  # Of rebuild_cuda_tensor.


class Ticket(TypedDict):
    transport: str
    address: str  # The bucket's file, the pair's rendezvous file, or a CUDA IPC handle.
    size: int
    tensors: list[tuple[str, str, list[int], int]]  # Name, dtype, shape and offset.
    timeout: float


class Sender:
    """`channel` is a path of its own, on a disk that its receiver sees."""

    def __init__(self, transport: str, channel: Path, timeout: float) -> None:
        self._transport = transport
        self._channel = channel
        self._timeout = timeout
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="weights")
        self._sending: Future[None] | None = None
        self._bucket: Tensor | None = None

    def offer(self, tensors: Sequence[tuple[str, Tensor]]) -> Ticket:
        bucket, layout = _flatten(tensors)
        self._bucket = bucket
        address = str(self._channel)
        if self._transport == "ipc":
            handle = (_gpu_of(bucket.device), reductions.reduce_tensor(bucket)[1])
            address = base64.b64encode(pickle.dumps(handle)).decode()
        elif self._transport == "folder":
            # A new file each time: a later pipeline stage may read its bucket after the server has answered.
            address = f"{self._channel}-{uuid.uuid4().hex}"
            bucket.cpu().numpy().tofile(address)
        else:  # A send waits for the receiver, which starts only when it has this ticket.
            self._sending = self._thread.submit(_broadcast, bucket, self._transport, address, 0, self._timeout)
        return Ticket(
            transport=self._transport, address=address, size=len(bucket), tensors=layout, timeout=self._timeout
        )

    def release(self) -> None:
        """Call once the server has answered. torch keeps a bucket shared by CUDA IPC until its receiver lets go."""
        if self._sending is not None:
            self._sending.result()
        self._sending = self._bucket = None


def receive(ticket: Ticket, device: torch.device) -> list[tuple[str, Tensor]]:
    """The tensors are the receiver's own: an engine may hold on to them after the sender has moved on."""
    transport, address = ticket["transport"], ticket["address"]
    if transport == "ipc":
        gpu, arguments = pickle.loads(base64.b64decode(address))
        if gpu != _gpu_of(device):
            raise RuntimeError(f"the weights are on GPU {gpu}, but this worker is on GPU {_gpu_of(device)}")
        arguments = list(arguments)
        arguments[_DEVICE_ARGUMENT] = device.index  # The two processes number their GPUs differently.
        bucket = reductions.rebuild_cuda_tensor(*arguments).clone()
        _synchronize(device)
    elif transport == "folder":
        bucket = torch.from_file(address, size=ticket["size"], dtype=torch.uint8).to(device, copy=True)
        Path(address).unlink()
    else:
        bucket = torch.empty(ticket["size"], dtype=torch.uint8, device=device)
        _broadcast(bucket, transport, address, 1, ticket["timeout"])
    return [(name, _view(bucket, getattr(torch, dtype), shape, at)) for name, dtype, shape, at in ticket["tensors"]]


def _flatten(tensors: Sequence[tuple[str, Tensor]]) -> tuple[Tensor, list[tuple[str, str, list[int], int]]]:
    layout = []
    size = 0
    for name, tensor in tensors:
        layout.append((name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape), size))
        size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    bucket = torch.empty(size, dtype=torch.uint8, device=tensors[0][1].device)
    for (_, tensor), (_, _, shape, offset) in zip(tensors, layout, strict=True):
        _view(bucket, tensor.dtype, shape, offset).copy_(tensor)
    _synchronize(bucket.device)
    return bucket, layout


def _view(bucket: Tensor, dtype: torch.dtype, shape: list[int], offset: int) -> Tensor:
    return bucket[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _broadcast(bucket: Tensor, backend: str, rendezvous: str, rank: int, timeout: float) -> None:
    _pair(backend, rendezvous, rank, timeout).broadcast([bucket]).wait()
    _synchronize(bucket.device)


@functools.cache
def _pair(backend: str, rendezvous: str, rank: int, timeout: float) -> Any:
    """A group of sender and receiver, apart from the groups that each has. Pairs let pipeline stages load in turn."""
    store = dist.FileStore(rendezvous, 2)
    limit = timedelta(seconds=timeout)
    store.set_timeout(limit)
    group: Any = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
    return group(store, rank, 2, timeout=limit)


def _gpu_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
