"""Copies from the host to a device."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor


def upload(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """From pinned memory, because a copy from any other makes the host wait for all the work queued on a GPU."""
    tensor = torch.tensor(values, dtype=dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
