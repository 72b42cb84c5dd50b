"""Compares the sampling noise that a device makes with the host's."""

from collections.abc import Iterator

import numpy as np
import torch

from workers.checks.verdict import Part, Verdict, judge, relative_error
from workers.cluster.devices.device import Device
from workers.decoding import noise

_LIMIT = 1e-7  # Two logarithms in fp64 rarely round to different numbers in fp32.
_RESPONSES = 64
_WIDTH = 850  # For a vocabulary of 152,000.


def check_noise(device: Device) -> list[Verdict]:
    """A CPU uses the host's."""
    return [] if device.torch_device.type == "cpu" else [noise_verdict(device)]


def noise_verdict(device: Device) -> Verdict:
    def errors() -> Iterator[float]:
        keys = np.random.default_rng(0).integers(2**64, size=_RESPONSES, dtype=np.uint64)
        ours = noise.noise_by_torch(keys, _WIDTH, device.torch_device)
        yield relative_error(ours.cpu(), torch.from_numpy(noise.noise_by_numpy(keys, _WIDTH)))

    return judge(Part.DEVICE_NOISE, device, _LIMIT, errors)
