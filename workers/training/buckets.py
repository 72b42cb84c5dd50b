"""Streams a sharded model's weights in buckets, under the names that its checkpoint files use."""

import itertools
import re
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from workers.training.shard import ModelShard

NamedTensors = list[tuple[str, Tensor]]


def weight_buckets(
    shard: ModelShard, dtype: torch.dtype, bucket_bytes: float, repeat_tied: bool = False
) -> Iterator[NamedTensors]:
    """Every rank must take them all. A tensor over the size is a bucket of its own."""
    bucket: NamedTensors = []
    size = 0
    for name, tensor in _checkpoint_tensors(shard, dtype, repeat_tied):
        if bucket and size + tensor.nbytes > bucket_bytes:
            yield bucket
            bucket, size = [], 0
        bucket.append((name, tensor))
        size += tensor.nbytes
    yield bucket


def _checkpoint_tensors(shard: ModelShard, dtype: torch.dtype, repeat_tied: bool) -> Iterator[tuple[str, Tensor]]:
    # transformers holds some weights in another form than the files, such as all experts in one tensor.
    for _, layer in itertools.groupby(shard.whole_weights(dtype, repeat_tied), key=lambda item: _layer_of(item[0])):
        yield from revert_weight_conversion(shard.skeleton, dict(layer)).items()
    stored = shard.skeleton.state_dict().keys()
    buffers = {name: buffer for name, buffer in shard.network.model.named_buffers() if name in stored}
    yield from revert_weight_conversion(shard.skeleton, buffers).items()


def _layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name
