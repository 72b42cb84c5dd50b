"""Attention over a block of keys, and the merging of blocks."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

# Added to the logits of hidden keys. It is finite so that a query that sees nothing in one block of keys gets a
# log-sum-exp of about this, and so no weight when blocks are merged, where -inf would give NaN.
HIDDEN = -1e30


def attend_block(
    query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor | None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """Attention over some of a query's keys, and the log-sum-exp that `merge_block` needs to join it to the rest."""
    if query.device.type == "cpu":
        return cast(
            tuple[Tensor, Tensor],
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, is_causal=causal, attn_mask=bias, scale=scale
            ),
        )
    assert bias is not None and not causal, "off the CPU only decoding attends by blocks"
    return attend_block_by_products(query, key, value, scale, bias)


def attend_block_by_products(
    query: Tensor, key: Tensor, value: Tensor, scale: float, bias: Tensor
) -> tuple[Tensor, Tensor]:
    # Logits must never be rounded to bf16: large offsets, such as Qwen2's biases give, would swamp their differences.
    queries = query.flatten(0, 1)
    keys = key.flatten(0, 1)
    if query.dtype == torch.float32:
        products = torch.bmm(queries, keys.mT)
    else:
        products = torch.bmm(queries, keys.mT, out_dtype=torch.float32)  # It needs no fp32 copy of the cache.
    logits = products.unflatten(0, query.shape[:2]) * scale + bias
    return logits.softmax(-1).to(value.dtype) @ value, logits.logsumexp(-1)


def attend_along_path(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    """The keys are consecutive tokens of one sequence, and the queries are the last of them."""
    places = torch.arange(key.shape[2], device=key.device)
    distances = places[-query.shape[2] :, None] - places
    visible = (distances >= 0) & (distances < (window or len(places)))
    # Not enable_gqa: with a mask, only the GPU kernel that keeps every logit has it.
    repeats = query.shape[1] // key.shape[1]
    keys = key.repeat_interleave(repeats, dim=1)
    values = value.repeat_interleave(repeats, dim=1)
    return functional.scaled_dot_product_attention(query, keys, values, visible, scale=scale)


def merge_block(output: Tensor, lse: Tensor, block_output: Tensor, block_lse: Tensor) -> None:
    """Extends fp32 `output` and `lse`, in place, by attention over further keys."""
    output.lerp_(block_output.float(), torch.sigmoid(block_lse - lse)[..., None])
    lse.copy_(torch.logaddexp(lse, block_lse))


def bias_of(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, HIDDEN).to(dtype)
