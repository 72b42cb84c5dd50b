"""AdamW's state, for the code that saves it or moves it between a device and the host."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

MOMENTS = ("exp_avg", "exp_avg_sq")


def make_missing_state(optimizer: torch.optim.Optimizer, zeros_like: Callable[[Tensor], Tensor]) -> None:
    """AdamW would make it in its first step. The weights must be on their device."""
    for group in optimizer.param_groups:
        for weight in group["params"]:
            if not (state := optimizer.state[weight]):
                state["step"] = torch.zeros((), device=weight.device)
                state |= {kind: zeros_like(weight) for kind in MOMENTS}


def replace_state(optimizer: torch.optim.Optimizer, tensors: Mapping[tuple[Tensor, str], Tensor]) -> None:
    """`tensors` are by weight and kind."""
    for (weight, kind), tensor in tensors.items():
        optimizer.state[weight][kind] = tensor
