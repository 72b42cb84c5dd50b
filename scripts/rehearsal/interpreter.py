"""Runs tree attention through the kernels that a GPU would get, in Triton's interpreter, against dense attention."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from torch._inductor.runtime import triton_helpers
from torch.nn.attention.flex_attention import AuxOutput, BlockMask
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from scripts.rehearsal.dense import CAPPED, HEADS, KV_HEADS, USUAL, WITH_SINKS, Variant, against_dense, branching_tree
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.lowering import Kernel, tree_kernels
from workers.model.attention import flex_tree
from workers.tokens.prefix_tree import build_tree


class Case(NamedTuple):
    capability: int
    head_size: int
    dtype: torch.dtype
    window: int | None = None
    is_short: bool = False  # Under one block, so that most of it is padding.
    variant: Variant = USUAL
    two_way: tuple[range, ...] = ()  # The tokens of images that attend to each other.


QUICK = [Case(90, 128, torch.bfloat16, window=280)]
WHOLE = [
    *QUICK,
    Case(90, 64, torch.float32, window=280),
    Case(80, 96, torch.float32, is_short=True),
    Case(86, 256, torch.bfloat16),  # With the smaller tiles.
    Case(90, 64, torch.float32, window=280, variant=Variant(has_cap=True, has_sinks=True)),
    Case(90, 128, torch.bfloat16, variant=CAPPED),
    Case(90, 64, torch.bfloat16, window=280, variant=WITH_SINKS),
    Case(90, 192, torch.bfloat16, variant=Variant(value_size=128)),
    Case(90, 64, torch.float32, window=100, two_way=(range(5, 9), range(20, 265))),
]


def rehearse(quick: bool) -> Iterator[Finding]:
    for case in QUICK if quick else WHOLE:
        yield from check(case)


def check(case: Case) -> list[Finding]:
    tree = build_tree([np.r_[0:9, 100:105], np.r_[0:9, 200:203]]) if case.is_short else branching_tree()
    tree = dataclasses.replace(tree, two_way=case.two_way)
    shapes = [(1, heads, len(tree.tokens), case.head_size) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    kernels = tree_kernels(tree, shapes, case.dtype, case.capability, case.window, case.variant)

    def interpreted(query: Tensor, key: Tensor, value: Tensor, block_mask: BlockMask, **options: Any) -> Any:
        captured = _captured_by(options["score_mod"]) + _captured_by(block_mask.mask_mod)
        output, lse = _Interpreted.apply(query, key, value, block_mask, captured, *kernels)
        return (output, AuxOutput(lse=lse)) if options["return_aux"] else output

    attention = flex_tree.FlexTreeAttention(tree, torch.device("cpu"))
    subject = f"sm_{case.capability}, heads of {case.head_size}, {str(case.dtype).removeprefix('torch.')}"
    subject += ", images" if case.two_way else ""
    with patch.object(flex_tree, "_kernel", lambda: interpreted), _with_bf16(), _with_tanh():
        return list(against_dense(subject, attention, tree, case.window, case.head_size, case.dtype, case.variant))


def _captured_by(function: Any) -> list[Tensor]:
    """In the order of their names. A kernel takes them in the order of their use, which must be the same."""
    return [cell.cell_contents for cell in function.__closure__] if function else []


class _Interpreted(torch.autograd.Function):
    """Launches the two kernels, as the code that Inductor puts around them does. Their log-sum-exp is to base 2."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: BlockMask,
        captured: list[Tensor],
        forward: Kernel,
        backward: Kernel,
    ) -> tuple[Tensor, Tensor]:
        lse = torch.full(query.shape[:-1], torch.nan)
        output = query.new_full((*lse.shape, value.shape[3]), torch.nan)
        _launch(forward, mask, captured, output, Q=query, K=key, V=value, LSE=lse, MAX=lse.clone())
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.mask, ctx.captured, ctx.kernel = mask, captured, backward
        return output, lse * math.log(2)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        direction, grad_lse = grad_outputs
        delta = (output.float() * direction.float()).sum(-1) - grad_lse
        grad_query, grad_key, grad_value = (torch.full_like(each, torch.nan) for each in (query, key, value))
        inputs = {"Q": query, "K": key, "V": value, "LSE": lse, "DELTA": delta, "DO": direction.contiguous()}
        _launch(ctx.kernel, ctx.mask, ctx.captured, grad_key, **inputs, DQ=grad_query, DV=grad_value)
        return grad_query, grad_key, grad_value, None, None, None, None


def _launch(kernel: Kernel, mask: BlockMask, captured: list[Tensor], result: Tensor, **tensors: Tensor) -> None:
    for kind in ("kv", "q", "full_kv", "full_q"):
        tensors[f"{kind.upper()}_NUM_BLKS"] = getattr(mask, f"{kind}_num_blocks")
        tensors[f"{kind.upper()}_IDX"] = getattr(mask, f"{kind}_indices")
    arguments: dict[str, Any] = {f"arg_{name}": each.detach() for name, each in tensors.items()}
    arguments |= kernel.sizes | {"out_ptr0": result}
    arguments |= zip([name for name in kernel.signature if name not in arguments], captured, strict=True)
    kernel.function[kernel.grid](**{name: arguments[name] for name in kernel.signature})


@contextlib.contextmanager
def _with_bf16() -> Iterator[None]:
    """The interpreter holds bf16 as integers, and would multiply those. A GPU rounds to nearest, and sums in fp32."""
    real_cast, real_dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def cast(builder: Any, source: Any, target_type: Any) -> Any:
        if target_type.scalar != tl.bfloat16:
            return real_cast(builder, _widened(source), target_type)
        rounded = torch.tensor(_widened(source).data).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(builder: Any, left: Any, right: Any, *rest: Any) -> Any:
        return real_dot(builder, _widened(left), _widened(right), *rest)

    with patch.object(InterpreterBuilder, "cast_impl", cast), patch.object(InterpreterBuilder, "create_dot", dot):
        yield


def _with_tanh() -> contextlib.AbstractContextManager[Any]:
    """The interpreter has none of CUDA's own library."""

    def tanh(values: Any) -> Any:
        return tl.tensor(TensorHandle(np.tanh(values.handle.data), values.handle.dtype), values.type)

    return patch.object(triton_helpers.libdevice, "tanh", tanh)


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
