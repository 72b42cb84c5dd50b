"""Gives a model's linear layers, norms and MLPs their kernels for a CPU.

A module is replaced only if its code is the same as that of the module which the kernel was written for.
"""

import functools
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from workers.cluster.devices.products import linear, product, weight_gradient


def use_cpu_kernels(model: nn.Module) -> None:
    for module in model.modules():
        if _is_plain_linear(module):
            module.forward = functools.partial(_linear, module)
        elif _has_code_of(module, LlamaRMSNorm):
            module.forward = functools.partial(_rms_norm, module)
        elif takes_mlp_kernel(module):
            module.forward = functools.partial(_swiglu, module)


def takes_mlp_kernel(module: nn.Module) -> bool:
    return _has_code_of(module, LlamaMLP) and _is_plain_swiglu(module)


def _is_plain_linear(module: nn.Module) -> bool:
    """An adapter changes its type, and tensor parallelism its forward."""
    return type(module) is nn.Linear and "forward" not in vars(module)


def _has_code_of(module: nn.Module, model_class: type[nn.Module]) -> bool:
    """`transformers` copies a class into each model that uses it."""
    codes = [getattr(kind.forward, "__code__", None) for kind in (type(module), model_class)]
    ours, theirs = (code and (code.co_code, code.co_names, code.co_consts) for code in codes)
    return ours == theirs and "forward" not in vars(module)


def _is_plain_swiglu(mlp: Any) -> bool:
    layers = (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    are_plain = all(_is_plain_linear(layer) and layer.bias is None for layer in layers)
    return are_plain and type(mlp.act_fn) in (nn.SiLU, SiLUActivation)


def _linear(module: Any, inputs: Tensor) -> Tensor:
    return linear(inputs, module.weight, module.bias)


def _rms_norm(module: Any, states: Tensor) -> Tensor:
    return cast(Tensor, _RMSNorm.apply(states, module.weight, module.variance_epsilon))


def _swiglu(mlp: Any, states: Tensor) -> Tensor:
    return cast(Tensor, _GatedProduct.apply(mlp.gate_proj(states), mlp.up_proj(states), mlp.down_proj.weight))


class _RMSNorm(torch.autograd.Function):
    """It saves only its input."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(len(weight)).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)
        return (states * scale).to(states.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, scale = (each.float() for each in ctx.saved_tensors)
        grad = grad_outputs[0].float().contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        # The CPU has a fused kernel only for a layer norm. Given a mean of 0, it differs by that mean's gradient alone.
        of_states, of_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, states.contiguous(), weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return of_states.add_((grad @ weight)[..., None] * scale / len(weight)), of_weight, None


class _GatedProduct(torch.autograd.Function):
    """`linear(silu(gate) * up, weight)`. It saves two of the four wide tensors, which are most of a layer's memory."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return product(nn.functional.silu(gate).mul_(up), weight)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        [grad] = grad_outputs
        opened = nn.functional.silu(gate)
        of_weight = None
        if ctx.needs_input_grad[2]:
            of_weight = weight_gradient(grad.flatten(0, -2), (opened * up).flatten(0, -2), weight)
        of_gated = product(grad, weight.T)
        of_up = opened.mul_(of_gated)
        of_gate = torch.ops.aten.silu_backward.grad_input(of_gated.mul_(up), gate, grad_input=of_gated)
        return of_gate, of_up, of_weight
