"""Linear layers for products of few tokens on a CPU, without gradients.

BLAS copies a weight into its own layout in every product, which costs as much as multiplying dozens of tokens by it.
These keep a copy in the layout of their kernel instead.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.cluster.devices.device import has_fast_bf16
from workers.cluster.devices.products import has_onednn, is_large, onednn_product, product
from workers.decoding.cpu_kernels import product_kernel
from workers.model.family import family_of

_FEW_TOKENS = 256
_TYPICAL_TOKENS = 64


def _can_prepack(weight: Tensor) -> bool:
    is_fast = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and has_fast_bf16("cpu"))
    return weight.is_cpu and is_fast and is_large(weight) and has_onednn()


def _prepacked(weight: Tensor, bias: Tensor | None, uses_kernel: bool) -> Callable[[Tensor], Tensor]:
    kernel = product_kernel(weight.dtype) if uses_kernel else None
    if kernel:
        return kernel.linear(weight, bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)
    return functools.partial(onednn_product, weight=packed, bias=bias)


class _Fused:
    """Layers that are usually given the same tensor. The first to get it computes the outputs of all."""

    def __init__(self, layers: Sequence[nn.Linear], uses_kernel: bool) -> None:
        self.layers = layers
        self._widths = [len(layer.weight) for layer in layers]
        bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
        weight = layers[0].weight if len(layers) == 1 else torch.cat([layer.weight for layer in layers])
        self._product = _prepacked(weight.detach(), bias, uses_kernel)
        self._inputs: Tensor | None = None

    def forward(self, index: int, inputs: Tensor) -> Tensor:
        if inputs.numel() > _FEW_TOKENS * inputs.shape[-1]:
            return product(inputs, self.layers[index].weight, self.layers[index].bias)
        if len(self._widths) == 1:
            return self._product(inputs)
        if inputs is not self._inputs:
            self._inputs = inputs
            self._outputs = self._product(inputs).split_with_sizes(self._widths, -1)
        return self._outputs[index].contiguous()


def _linear_groups(parent: nn.Module, with_one_input: list[tuple[str, ...]]) -> list[list[nn.Linear]]:
    """Each of its own linear layers is in one group."""
    own = {name: child for name, child in parent.named_children() if type(child) is nn.Linear}
    groups = []
    for names in with_one_input:
        if all(name in own for name in names):
            forms = {(own[name].weight.shape[1:], own[name].bias is None) for name in names}
            if len(forms) == 1:
                groups.append([own.pop(name) for name in names])
    return groups + [[layer] for layer in own.values()]


class PrepackedLayers:
    """Of a model's weights as they are now."""

    def __init__(self, model: PreTrainedModel, uses_kernel: bool) -> None:
        with_one_input = family_of(model.config).layers_with_one_input
        self._groups: list[_Fused] = []
        for parent in model.modules():
            groups = _linear_groups(parent, with_one_input)
            self._groups += [_Fused(group, uses_kernel) for group in groups if _can_prepack(group[0].weight)]

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for group in self._groups:
                for index, layer in enumerate(group.layers):
                    vars(layer)["forward"] = functools.partial(group.forward, index)
                    undo.callback(delattr, layer, "forward")
            yield
