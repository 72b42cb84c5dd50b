"""Streams a sharded model's weights in buckets: to another process on the same device, or to another pool."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import ray
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.cluster.devices.device import Device
from workers.cluster.pool import Hosted
from workers.training.shard import ModelShard

NamedTensors = list[tuple[str, Tensor]]
# Name, dtype, shape and bytes. Ray's object store holds NumPy arrays without a further copy.
StoredBucket = list[tuple[str, torch.dtype, torch.Size, NDArray[np.uint8]]]


def in_buckets(tensors: Iterable[tuple[str, Tensor]], bucket_bytes: float) -> Iterator[NamedTensors]:
    """A tensor over the size is a bucket of its own."""
    bucket: NamedTensors = []
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > bucket_bytes:
            yield bucket
            bucket = []
            size = 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    yield bucket


class BucketStream:
    """The actor's weights, again and again. Every rank must take every bucket."""

    def __init__(
        self, device: Device, actor: ModelShard, dtype: str, bucket_bytes: float, as_files: bool, repeat_tied: bool
    ) -> None:
        def buckets() -> Iterator[NamedTensors]:
            tensors = actor.whole_weights(getattr(torch, dtype), repeat_tied)
            if as_files:
                tensors = actor.network.origin.in_file_form(actor.skeleton, tensors)
            return in_buckets(tensors, bucket_bytes)

        self._rank = device.rank
        self._start = buckets
        self._buckets: Iterator[NamedTensors] | None = None

    def next(self) -> NamedTensors | None:
        """None after the last bucket. The call after that starts again."""
        if self._buckets is None:
            self._buckets = self._start()
        bucket = next(self._buckets, None)
        if bucket is None:
            self._buckets = None
        return bucket

    def store_next(self) -> "list[ray.ObjectRef[StoredBucket]]":
        bucket = self.next()
        if bucket is None or self._rank > 0:
            return []
        stored = [
            (name, t.dtype, t.shape, t.cpu().contiguous().view(-1).view(torch.uint8).numpy()) for name, t in bucket
        ]
        return [ray.put(stored)]


def stored_buckets(stream: Hosted[BucketStream]) -> Iterator[Any]:
    """For the driver, which sees only references. A device that is passed one gets the bucket."""
    while references := stream.call(BucketStream.store_next)[0]:
        yield references[0]


def restore(bucket: StoredBucket, device: torch.device) -> NamedTensors:
    return [(name, torch.tensor(data, device=device).view(dtype).view(shape)) for name, dtype, shape, data in bucket]
