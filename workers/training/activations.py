"""Keeps what a layer saves for its backward pass in pinned host memory, and not on the device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_Saved = Tensor | tuple[Tensor, torch.device]


def offloading(layer: nn.Module) -> Callable[..., Any]:
    """A `forward` to replace the layer's. If that one is checkpointed, only the layer's input is saved."""
    forward = layer.forward

    def run(*args: Any, **kwargs: Any) -> Any:
        weights = {_storage(weight) for weight in layer.parameters()}  # FSDP has gathered them, and will again.

        def to_host(tensor: Tensor) -> _Saved:
            if tensor.is_cpu or _storage(tensor) in weights:
                return tensor.detach()
            on_host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
            return on_host.copy_(tensor.detach(), non_blocking=True), tensor.device

        with torch.autograd.graph.saved_tensors_hooks(to_host, _to_device):
            return forward(*args, **kwargs)

    return run


def _to_device(saved: _Saved) -> Tensor:
    return saved if isinstance(saved, Tensor) else saved[0].to(saved[1], non_blocking=True)


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).untyped_storage()
