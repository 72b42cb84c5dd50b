"""Inputs for attention, and the fp64 results that an attention must give on them."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from scripts.rehearsal.findings import Finding, within
from workers.checks.attention import dense_attention, visibility
from workers.checks.verdict import relative_error
from workers.model.attention.interface import PackedAttention
from workers.model.attention.softmax import Softmax
from workers.tokens.prefix_tree import PrefixTree, build_tree

HEADS, KV_HEADS = 4, 2
# Qwen2's projection biases give a few channels such offsets. They cancel in the softmax, unless scores were rounded.
QUERY_OFFSET, KEY_OFFSET, OFFSET_CHANNELS = 30, 150, 4
# For the output and the gradients of the query, key, value and sinks. In bf16 a fused kernel rounds the scores'
# gradient before it multiplies the keys, so their offset leaves an error in the query's.
LIMITS = {torch.float32: (1e-5, 1e-5, 1e-5, 1e-5, 1e-5), torch.bfloat16: (0.01, 0.2, 0.02, 0.01, 0.02)}


class Variant(NamedTuple):
    """What a layer's attention has beyond the usual."""

    has_cap: bool = False
    has_sinks: bool = False
    value_size: int = 0

    def __str__(self) -> str:
        parts = {", a cap": self.has_cap, ", sinks": self.has_sinks, f", values of {self.value_size}": self.value_size}
        return "".join(words for words, applies in parts.items() if applies)

    def softmax(self, query: Tensor, window: int | None) -> Softmax:
        """With a cap small enough, and sinks large enough, to matter."""
        sinks = torch.linspace(1, 6, query.shape[1]).to(query).requires_grad_(query.requires_grad)
        return Softmax(query.shape[3] ** -0.5, window, 1.5 if self.has_cap else None, sinks if self.has_sinks else None)


USUAL, CAPPED, WITH_SINKS = Variant(), Variant(has_cap=True), Variant(has_sinks=True)


def branching_tree() -> PrefixTree:
    """Two responses to a prompt of over two blocks, and a lone sequence. It ends inside a block."""
    return build_tree([np.r_[0:270, 1000:1040], np.r_[0:270, 2000:2030], np.r_[3000:3020]])


def attention_inputs(tokens: int, head_size: int, dtype: torch.dtype, variant: Variant = USUAL) -> list[Tensor]:
    """The query, key and value. In bf16 they have a real model's offsets, unless those would hide a cap or sinks."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, tokens, head_size) for heads in (HEADS, KV_HEADS, KV_HEADS))
    if dtype == torch.bfloat16 and not variant.has_cap and not variant.has_sinks:
        query[..., :OFFSET_CHANNELS] += QUERY_OFFSET
        key[..., :OFFSET_CHANNELS] += KEY_OFFSET
    return [each.to(dtype) for each in (query, key, value[..., : variant.value_size or None].contiguous())]


def exact_attention(tree: PrefixTree, softmax: Softmax, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return dense_attention(query, key, value, softmax, visibility(tree, softmax.window))


def against_dense(
    subject: str,
    attention: PackedAttention,
    tree: PrefixTree,
    window: int | None,
    head_size: int,
    dtype: torch.dtype,
    variant: Variant = USUAL,
) -> Iterator[Finding]:
    inputs = [each.requires_grad_() for each in attention_inputs(len(tree.tokens), head_size, dtype, variant)]
    query, key, value = inputs
    softmax = variant.softmax(query, window)
    output = attention.attend(query, key, value, softmax)
    exact_inputs = [each.detach().double().requires_grad_() for each in inputs]
    exact_softmax = softmax
    if softmax.sinks is not None:
        inputs.append(softmax.sinks)
        exact_inputs.append(softmax.sinks.detach().double().requires_grad_())
        exact_softmax = replace(softmax, sinks=exact_inputs[3])
    exact_output = exact_attention(tree, exact_softmax, *exact_inputs[:3])
    direction = torch.randn_like(output)
    results = [output, *torch.autograd.grad(output, inputs, direction)]
    exact_results = [exact_output, *torch.autograd.grad(exact_output, exact_inputs, direction.double())]
    names = ["output", "query's gradient", "key's gradient", "value's gradient", "sinks' gradient"]
    for ours, exact, name, limit in zip(results, exact_results, names, LIMITS[dtype], strict=False):
        yield within(f"{subject}{variant}, {name}", relative_error(ours, exact), limit)
