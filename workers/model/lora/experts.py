"""An adapter on experts whose weights are stacked in a few tensors, and so are no linear layers."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.lora.adapter import changed_experts


class AdaptedExperts(nn.Module):
    """It runs the experts' own forward on the changed weights. Its members have the names of those of peft's layers."""

    def __init__(self, base_layer: nn.Module, transposed: Mapping[str, bool], rank: int, alpha: float) -> None:
        """`transposed` names the weights to adapt. The new matrices are on meta."""
        super().__init__()
        self.lora_A = nn.ModuleDict()
        self.lora_B = nn.ModuleDict()
        self.base_layer = base_layer
        self._transposed = transposed
        self._rank = rank
        self._full_scale = alpha / rank
        self._scale = self._full_scale
        for name, is_transposed in transposed.items():
            count, outputs, inputs = base_layer.get_parameter(name).shape
            if is_transposed:
                outputs, inputs = inputs, outputs
            self.lora_A[name] = nn.Linear(inputs, count * rank, bias=False, device="meta")
            self.lora_B[name] = nn.Linear(count * rank, outputs, bias=False, device="meta")

    def set_scale(self, adapter_name: str, factor: float) -> None:
        self._scale = self._full_scale * factor

    def changed(self, weights: Mapping[str, Tensor], experts: slice = slice(None)) -> dict[str, Tensor]:
        """Those of the weights that it adapts. They may be of only some of the experts."""
        if not self._scale:
            return {}
        changed = {}
        for name, is_transposed in self._transposed.items():
            first = self.lora_A[name].get_parameter("weight").unflatten(0, (-1, self._rank))[experts].flatten(0, 1)
            second = self.lora_B[name].get_parameter("weight").unflatten(1, (self._rank, -1))[..., experts].flatten(1)
            changed[name] = changed_experts(weights[name], first, second, self._scale, is_transposed)
        return changed

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        changed = self.changed(dict(self.base_layer.named_parameters()))
        return torch.func.functional_call(self.base_layer, changed, args, kwargs)
