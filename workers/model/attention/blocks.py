"""Attention over a block of keys, and the merging of blocks."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from workers.model.attention.softmax import Softmax, after_sinks, capped

# Added to the logits of hidden keys. It is finite so that a query that sees nothing in one block of keys gets a
# log-sum-exp of about this, and so no weight when blocks are merged, where -inf would give NaN.
HIDDEN = -1e30
_QUERIES_AT_ONCE = 256  # Where every logit is held.


def attend_block(
    query: Tensor, key: Tensor, value: Tensor, softmax: Softmax, bias: Tensor | None, causal: bool = False
) -> tuple[Tensor, Tensor]:
    """Attention over some of a query's keys, and the log-sum-exp that `merge_block` needs to join it to the rest.

    The window must be in the bias, and the sinks are left to the caller.
    """
    if query.device.type == "cpu" and softmax.cap is None:
        return cast(
            tuple[Tensor, Tensor],
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                query, key, value, is_causal=causal, attn_mask=bias, scale=softmax.scale
            ),
        )
    assert bias is not None and not causal, "only the CPU's kernel knows what is causal"
    if query.device.type == "cpu":  # It has no product of bf16 with an fp32 result.
        return attend_block_by_products(query.float(), key.float(), value.float(), softmax, bias)
    return attend_block_by_products(query, key, value, softmax, bias)


def attend_block_by_products(
    query: Tensor, key: Tensor, value: Tensor, softmax: Softmax, bias: Tensor
) -> tuple[Tensor, Tensor]:
    # Logits must never be rounded to bf16: large offsets, such as Qwen2's biases give, would swamp their differences.
    queries = query.flatten(0, 1)
    keys = key.flatten(0, 1)
    if query.dtype == torch.float32:
        products = torch.bmm(queries, keys.mT)
    else:
        products = torch.bmm(queries, keys.mT, out_dtype=torch.float32)  # It needs no fp32 copy of the cache.
    logits = capped(products.unflatten(0, query.shape[:2]) * softmax.scale, softmax.cap) + bias
    return logits.softmax(-1).to(value.dtype) @ value, logits.logsumexp(-1)


def attend_along_path(query: Tensor, key: Tensor, value: Tensor, softmax: Softmax, both_ways: bool = False) -> Tensor:
    """The keys are consecutive tokens of one sequence, and the queries are the last of them.

    With `both_ways` the queries all see one another. A window only limits how far back they see.
    """
    places = torch.arange(key.shape[2], device=key.device)
    distances = places[-query.shape[2] :, None] - places
    visible = ((distances >= 0) | both_ways) & (distances < (softmax.window or len(places)))
    # Not enable_gqa: with a mask, only the GPU kernel that keeps every logit has it.
    keys = for_each_head(key, query)
    values = for_each_head(value, query)
    if softmax.cap is None and softmax.sinks is None:
        return functional.scaled_dot_product_attention(query, keys, values, visible, scale=softmax.scale)
    keys = keys.float()
    outputs = []
    for queries, seen in zip(query.split(_QUERIES_AT_ONCE, dim=2), visible.split(_QUERIES_AT_ONCE), strict=True):
        output, lse = attend_block_by_products(queries.float(), keys, values, softmax, bias_of(seen, torch.float32))
        outputs.append(output if softmax.sinks is None else after_sinks(output, lse, softmax.sinks[:, None]))
    return torch.cat(outputs, dim=2)


def for_each_head(key_or_value: Tensor, query: Tensor) -> Tensor:
    return key_or_value.repeat_interleave(query.shape[1] // key_or_value.shape[1], dim=1)


def widened(value: Tensor, key: Tensor) -> Tensor:
    """Latent attention's values are narrower than its keys, which the CPU's kernel and the cache do not allow."""
    missing = key.shape[-1] - value.shape[-1]
    return functional.pad(value, (0, missing)) if missing else value


def merge_block(output: Tensor, lse: Tensor, block_output: Tensor, block_lse: Tensor) -> None:
    """Extends fp32 `output` and `lse`, in place, by attention over further keys."""
    output.lerp_(block_output.float(), torch.sigmoid(block_lse - lse)[..., None])
    lse.copy_(torch.logaddexp(lse, block_lse))


def bias_of(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, HIDDEN).to(dtype)
