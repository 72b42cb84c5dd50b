"""Matrix products, by oneDNN where that is quicker.

In fp32 torch uses MKL, which leaves AVX-512 unused on AMD's CPUs. oneDNN uses it, but with AVX2 it is the slower.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

_LARGE_WEIGHT = 2**16  # A smaller one does not repay the call.
_ROWS_AT_ONCE = 1536  # Of a weight's gradient. oneDNN first copies their part of the output's gradient.


def has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def is_large(weight: Tensor) -> bool:
    return weight.numel() >= _LARGE_WEIGHT


@functools.cache
def _onednn_is_quicker() -> bool:
    """Not by timing them: they round differently, and a run must repeat."""
    return has_onednn() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and is_large(weight) and _onednn_is_quicker()


def onednn_product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return cast(Tensor, torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], ""))


def product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, where no gradient is taken."""
    if _suits_onednn(weight) and inputs.numel():
        return onednn_product(inputs, weight, bias)
    return functional.linear(inputs, weight, bias)


def weight_gradient(grad: Tensor, inputs: Tensor, weight: Tensor, so_far: Tensor | None = None) -> Tensor:
    """`grad` and `inputs` are [tokens, features]. The result is added to `so_far`, if that is given."""
    if not (_suits_onednn(weight) and len(inputs)):
        if so_far is None:
            return grad.T @ inputs
        return so_far.addmm_(grad.T, inputs) if so_far.dtype == grad.dtype else so_far.add_(grad.T @ inputs)
    if so_far is None and len(weight) <= _ROWS_AT_ONCE:
        return onednn_product(grad.T, inputs.T)
    total = torch.zeros_like(weight) if so_far is None else so_far
    for rows, columns in zip(total.split(_ROWS_AT_ONCE), grad.split(_ROWS_AT_ONCE, dim=1), strict=True):
        rows += onednn_product(columns.T, inputs.T)
    return total


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not _suits_onednn(weight):
        return functional.linear(inputs, weight, bias)
    return cast(Tensor, _Linear.apply(inputs, weight, bias))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = ctx.saved_tensors
        [grad] = grad_outputs
        rows = grad.reshape(-1, len(weight))
        of_inputs, of_weight, of_bias = ctx.needs_input_grad
        return (
            product(grad, weight.T) if of_inputs else None,
            weight_gradient(rows, inputs.reshape(-1, weight.shape[1]), weight) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )
