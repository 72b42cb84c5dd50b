"""Inputs for attention, and the fp64 results that a attention must give on them."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from scripts.rehearsal.findings import Finding, within
from workers.checks.attention import dense_attention, visibility
from workers.checks.verdict import relative_error
from workers.model.attention.interface import PackedAttention
from workers.tokens.prefix_tree import PrefixTree, build_tree

HEADS, KV_HEADS = 4, 2
# Qwen2's projection biases give a few channels such offsets. They cancel in the softmax, unless scores were rounded.
QUERY_OFFSET, KEY_OFFSET, OFFSET_CHANNELS = 30, 150, 4
# For the output and the gradients of the query, key and value. In bf16 a fused kernel rounds the scores' gradient
# before it multiplies the keys, so their offset leaves an error in the query's.
LIMITS = {torch.float32: (1e-5, 1e-5, 1e-5, 1e-5), torch.bfloat16: (0.01, 0.2, 0.02, 0.01)}


def branching_tree() -> PrefixTree:
    """Two responses to a prompt of over two blocks, and a lone sequence. It ends inside a block."""
    return build_tree([np.r_[0:270, 1000:1040], np.r_[0:270, 2000:2030], np.r_[3000:3020]])


def attention_inputs(tokens: int, head_size: int, dtype: torch.dtype) -> list[Tensor]:
    """The query, key and value. In bf16 they have a real model's offsets."""
    torch.manual_seed(0)
    query, key, value = (torch.randn(1, heads, tokens, head_size) for heads in (HEADS, KV_HEADS, KV_HEADS))
    if dtype == torch.bfloat16:
        query[..., :OFFSET_CHANNELS] += QUERY_OFFSET
        key[..., :OFFSET_CHANNELS] += KEY_OFFSET
    return [each.to(dtype) for each in (query, key, value)]


def exact_attention(tree: PrefixTree, window: int | None, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return dense_attention(query, key, value, query.shape[-1] ** -0.5, visibility(tree, window))


def against_dense(
    subject: str, attention: PackedAttention, tree: PrefixTree, window: int | None, head_size: int, dtype: torch.dtype
) -> Iterator[Finding]:
    inputs = [each.requires_grad_() for each in attention_inputs(len(tree.tokens), head_size, dtype)]
    exact_inputs = [each.detach().double().requires_grad_() for each in inputs]
    query, key, value = inputs
    output = attention.attend(query, key, value, head_size**-0.5, window)
    exact_output = exact_attention(tree, window, *exact_inputs)
    direction = torch.randn_like(output)
    results = [output, *torch.autograd.grad(output, inputs, direction)]
    exact_results = [exact_output, *torch.autograd.grad(exact_output, exact_inputs, direction.double())]
    names = ["output", "query's gradient", "key's gradient", "value's gradient"]
    for name, ours, exact, limit in zip(names, results, exact_results, LIMITS[dtype], strict=True):
        yield within(f"{subject}, {name}", relative_error(ours, exact), limit)
