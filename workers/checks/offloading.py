"""Sends a tensor to pinned host memory and back while the device is busy, as offloading does."""

from collections.abc import Iterator

import torch

from workers.checks.verdict import Part, Verdict, judge, relative_error
from workers.cluster.devices.device import Device
from workers.training.ferry import Ferry

_NUMBERS = 2**22
_ROUNDS = 50  # Of work that is still queued when a copy starts.


def check_offloading(device: Device) -> list[Verdict]:
    return [judge(Part.PINNED_OFFLOAD, device, 0.0, lambda: _errors(device.torch_device))]


def _errors(device: torch.device) -> Iterator[float]:
    ferry = Ferry(device, is_pinned=True)
    expected = torch.arange(_NUMBERS, dtype=torch.float32)
    source = (expected - _ROUNDS).to(device)
    on_host = ferry.blank_on_host(source).zero_()
    for _ in range(_ROUNDS):
        source += 1
    ferry.send([(on_host, source)])()
    yield relative_error(on_host, expected)
    back = ferry.blank_on_device(on_host).zero_()
    ferry.send([(back, on_host)])()
    yield relative_error(back.cpu(), expected)
