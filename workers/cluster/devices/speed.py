"""The rate at which a device does floating-point operations."""

import time

import torch

from workers.cluster.devices.device import Device
from workers.cluster.devices.products import product

# The makers' dense bf16 figures, which MFU is quoted against. The first name that matches counts.
_GPU_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_rate(device: Device) -> float:
    """In FLOP/s: the published figure of a known GPU, or else a quick measurement."""
    if device.torch_device.type == "cuda" and device.dtype == torch.bfloat16:
        name = torch.cuda.get_device_name()
        for model, rate in _GPU_TFLOPS.items():
            if model in name:
                return rate * 1e12
    return product_rate(device.torch_device, device.dtype, seconds=0.05)


def product_rate(device: torch.device, dtype: torch.dtype, seconds: float, size: int | None = None) -> float:
    """The best FLOP/s of a square matrix product in that time."""
    if size is None:
        size = 8192 if device.type == "cuda" else 768
    matrix = torch.full((size, size), 0.01, dtype=dtype, device=device)
    best = 0.0
    deadline = None
    while deadline is None or time.perf_counter() < deadline:
        started = time.perf_counter()
        float(product(matrix, matrix)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
        if deadline is None:  # The first product sets the library up.
            deadline = time.perf_counter() + seconds
    return best
