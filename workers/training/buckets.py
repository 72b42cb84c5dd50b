"""Streams a sharded model's weights in buckets."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from workers.cluster.devices.device import Device
from workers.training.changes import Extent
from workers.training.shard import ModelShard

NamedTensors = list[tuple[str, Tensor]]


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
            tensors = actor.whole_weights(getattr(torch, dtype), repeat_tied, extent=self._extent)
            if as_files:
                tensors = actor.network.origin.in_file_form(actor.skeleton, tensors)
            return in_buckets(tensors, bucket_bytes)

        self._start = buckets
        self._buckets: Iterator[NamedTensors] | None = None
        self._extent = Extent.ALL

    def limit_to(self, extent: Extent) -> None:
        """From its next start on."""
        self._extent = extent

    def next(self) -> NamedTensors | None:
        """None after the last bucket. The call after that starts again."""
        if self._buckets is None:
            self._buckets = self._start()
        bucket = next(self._buckets, None)
        if bucket is None:
            self._buckets = None
        return bucket
