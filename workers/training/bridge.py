"""Moves the actor's buckets to another pool by collectives.

A bucket is a run of bytes. Each of the actor's ranks sends an equal part of it, and each device of the other pool takes
an equal part and gathers the rest from its own pool. So the bytes cross between the pools once, on all links at a time.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from workers.cluster.devices.device import Device
from workers.cluster.devices.ray_store import RayStore, start_rendezvous
from workers.cluster.pool import Hosted, Pool
from workers.cluster.waiting import wait_all
from workers.parallel.collectives import all_gather_into
from workers.training.buckets import BucketStream, NamedTensors

_ALIGNMENT = 512  # As in torch's GPU allocator, since an embedded replica computes with these very bytes.


class Slot(NamedTuple):
    """A tensor's place in its bucket."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    span: range


class Sides(NamedTuple):
    """The sizes of the two pools. In their joint group the senders come first."""

    senders: int
    receivers: int

    def bucket_bytes(self, slots: list[Slot]) -> int:
        """Padded, so that it divides on both sides."""
        unit = _ALIGNMENT * math.lcm(self.senders, self.receivers)
        return -(-slots[-1].span.stop // unit) * unit


class _End:
    def __init__(self, device: Device, sides: Sides) -> None:
        self._device = device
        self._sides = sides

    def join(self, rank: int, rendezvous: Any) -> None:
        device = self._device
        self._store = RayStore(rendezvous, device.timeout)
        backend: Any = dist.ProcessGroupNCCL if device.torch_device.type == "cuda" else dist.ProcessGroupGloo
        self._group = backend(self._store, rank, sum(self._sides), timeout=device.timeout)

    def _bytes(self, count: int) -> Tensor:
        return torch.empty(count, dtype=torch.uint8, device=self._device.torch_device)

    def _exchange(self, received: Tensor, from_ranks: list[int], sent: Tensor, to_ranks: list[int]) -> None:
        self._group.alltoall_base(received, sent, from_ranks, to_ranks, dist.AllToAllOptions()).wait()


class Outlet(_End):
    """On each of the actor's devices."""

    def __init__(self, device: Device, sides: Sides, stream: BucketStream) -> None:
        super().__init__(device, sides)
        self._stream = stream
        self._part = self._bytes(0)

    def gather_next(self) -> list[Slot] | None:
        """Packs this rank's part of the bucket. The slots are the same on every rank, so only rank 0 tells."""
        bucket = self._stream.next()
        if not bucket:
            return None
        slots = _slots_of(bucket)
        own = _parts(self._sides.bucket_bytes(slots), self._sides.senders)[self._device.rank]
        self._part = self._bytes(len(own))
        for (_, tensor), slot in zip(bucket, slots, strict=True):
            if shared := _overlap(slot.span, own):
                source = tensor.contiguous().view(-1).view(torch.uint8)
                self._part[_within(own, shared)] = source[_within(slot.span, shared)]
        return None if self._device.rank else slots

    def send(self, size: int) -> None:
        senders, receivers = self._sides
        own = _parts(size, senders)[self._device.rank]
        to_receivers = [len(_overlap(own, theirs)) for theirs in _parts(size, receivers)]
        self._exchange(self._bytes(0), [0] * (senders + receivers), self._part, [0] * senders + to_receivers)
        self._part = self._bytes(0)


class Inlet(_End):
    """On each device of the other pool. It reads as a `BucketStream` does."""

    _bucket: NamedTensors | None = None

    def receive(self, slots: list[Slot]) -> None:
        senders, receivers = self._sides
        size = self._sides.bucket_bytes(slots)
        own = _parts(size, receivers)[self._device.rank]
        from_senders = [len(_overlap(own, theirs)) for theirs in _parts(size, senders)]
        whole = self._bytes(size)
        part = whole[own.start : own.stop]
        self._exchange(part, from_senders + [0] * receivers, self._bytes(0), [0] * (senders + receivers))
        if receivers > 1:
            all_gather_into(whole, part)
        self._bucket = [
            (name, whole[span.start : span.stop].view(dtype).view(shape)) for name, dtype, shape, span in slots
        ]

    def next(self) -> NamedTensors | None:
        """The bucket that came last, once."""
        bucket, self._bucket = self._bucket, None
        return bucket


class Bridge:
    """The driver's handle. It sees the tensors' names and shapes, and none of their bytes."""

    def __init__(self, source: Pool, stream: Hosted[BucketStream], target: Pool) -> None:
        self._sides = Sides(source.size, target.size)
        self._outlets = source.host("weight outlet", Outlet, self._sides, stream.resident)
        self.inlets = target.host("weight inlet", Inlet, self._sides)
        rendezvous = self._outlets.call_on(0, lambda _: start_rendezvous())
        ranks = range(sum(self._sides))
        joining = self._outlets.start(Outlet.join, ranks[: source.size], rendezvous)
        joining += self.inlets.start(Inlet.join, ranks[source.size :], rendezvous)
        wait_all(joining, "the joining of the actor's pool and its engine's")

    def crossings(self) -> Iterator[None]:
        """All the weights. At each turn every inlet holds the next bucket."""
        while slots := self._outlets.call(Outlet.gather_next)[0]:
            calls = self._outlets.start(Outlet.send, [self._sides.bucket_bytes(slots)] * self._sides.senders)
            calls += self.inlets.start(Inlet.receive, [slots] * self._sides.receivers)
            wait_all(calls, "the weights' way to the engine's pool")
            yield


def _slots_of(bucket: NamedTensors) -> list[Slot]:
    slots = []
    start = 0
    for name, tensor in bucket:
        slots.append(Slot(name, tensor.dtype, tensor.shape, range(start, start + tensor.nbytes)))
        start += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    return slots


def _parts(size: int, count: int) -> list[range]:
    return [range(start, start + size // count) for start in range(0, size, size // count)]


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _within(outer: range, inner: range) -> slice:
    return slice(inner.start - outer.start, inner.stop - outer.start)
