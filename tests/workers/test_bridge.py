"""Weights on their way from the actor's pool to another."""

import dataclasses
import itertools

import pytest
import torch

from workers.training.bridge import Bridge, Inlet, Outlet, Sides
from workers.training.buckets import in_buckets


def weights(device="cpu"):
    """Of odd sizes and several dtypes. One is larger than a bucket, and one is not contiguous."""
    generator = torch.Generator().manual_seed(0)
    tensors = {
        "large": torch.randn(301, 97, generator=generator).bfloat16(),
        "transposed": torch.randn(33, 71, generator=generator).T,
        "scalar": torch.tensor(3),
        "mask": torch.rand(1001, generator=generator) > 0.5,
        "last": torch.randn(5003, generator=generator),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}


class Stream:
    def __init__(self, device):
        self._device, self._buckets = device, None

    def next(self):
        self._buckets = self._buckets or in_buckets(weights(self._device.torch_device).items(), 20_000)
        bucket = next(self._buckets, None)
        self._buckets = bucket and self._buckets
        return bucket


class Counted:
    def __init__(self, group):
        self.group, self.sent, self.received = group, 0, 0

    def alltoall_base(self, received, sent, *others):
        self.sent, self.received = self.sent + sent.nbytes, self.received + received.nbytes
        return self.group.alltoall_base(received, sent, *others)


def count_bytes(end):
    end._group = Counted(end._group)


@pytest.mark.parametrize(
    ("senders", "receivers"),
    [(1, 2), *(pytest.param(*sizes, marks=pytest.mark.extended) for sizes in [(2, 1), (2, 3), (3, 2)])],
)
def test_every_device_gets_every_bit_and_each_link_carries_an_equal_part_once(senders, receivers, cpu_pool):
    source, target = cpu_pool(senders), cpu_pool(receivers)
    bridge = Bridge(source, source.host("stream", Stream), target)
    bridge._outlets.call(count_bytes), bridge.inlets.call(count_bytes)
    for _ in range(2):
        buckets = [bridge.inlets.call(Inlet.next) for _ in bridge.crossings()]
        assert len(buckets) == 3
        for own in zip(*buckets, strict=True):
            torch.testing.assert_close(dict(itertools.chain(*own)), weights(), atol=0, rtol=0)
    size = 2 * sum(tensor.nbytes for tensor in weights().values())
    assert bridge._outlets.call(lambda end: end._group.sent) == pytest.approx([size / senders] * senders, rel=0.1)
    received = bridge.inlets.call(lambda end: end._group.received)
    assert received == pytest.approx([size / receivers] * receivers, rel=0.1)


def test_no_byte_leaves_the_device(device):
    """A rehearsal for CUDA, with `meta` as the device: NCCL takes no tensor from the host."""

    class OnMeta:
        def alltoall_base(self, received, sent, from_ranks, to_ranks, options):
            assert received.is_meta and sent.is_meta and received.is_contiguous() and sent.is_contiguous()
            assert (sum(from_ranks), sum(to_ranks)) == (len(received), len(sent))
            return self

        def wait(self):
            pass

    on_meta, sides = dataclasses.replace(device, torch_device=torch.device("meta")), Sides(4, 1)
    outlet, inlet = Outlet(on_meta, sides, Stream(on_meta)), Inlet(on_meta, sides)
    outlet._group = inlet._group = OnMeta()
    names = []
    while slots := outlet.gather_next():
        outlet.send(sides.bucket_bytes(slots))
        inlet.receive(slots)
        names += [name for name, tensor in inlet.next() if tensor.is_meta]
    assert names == list(weights())
