"""The one attention function that Lockstep registers with `transformers`.

The model reads a single row of packed tokens. A layout, passed along with them, says which token sees which.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AttentionInterface, PreTrainedModel

PACKED_ATTENTION = "lockstep"

# Added to the scores of hidden keys. It is finite so that a query that sees nothing in one block of keys gets a
# log-sum-exp of about this, and so no weight when blocks are merged, where -inf would give NaN.
HIDDEN = -1e30


class AttentionLayout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        """Called once per layer. Inputs and output are [1, heads, tokens, head size]."""


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """The model without its head. For a few classes `base_model` is the whole model."""
    if model.base_model is model and model.get_output_embeddings() is not None:
        return next(child for child in model.children() if isinstance(child, PreTrainedModel))
    return cast(PreTrainedModel, model.base_model)


@contextlib.contextmanager
def using_attention(model: PreTrainedModel, name: str | None) -> Iterator[None]:
    before = model.config._attn_implementation
    model.config._attn_implementation = name
    try:
        yield
    finally:
        model.config._attn_implementation = before


def packed_hidden_states(
    backbone: PreTrainedModel, tokens: Tensor, positions: Tensor, layout: AttentionLayout
) -> Tensor:
    output = backbone(input_ids=tokens[None], position_ids=positions[None], use_cache=False, lockstep_layout=layout)
    return cast(Tensor, output[0][0])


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
    # Scores must never be rounded to bf16: large offsets, such as Qwen2's biases give, would swamp their differences.
    queries, keys = query.flatten(0, 1), key.flatten(0, 1)
    if query.dtype == torch.float32:
        products = torch.bmm(queries, keys.mT)
    else:
        products = torch.bmm(queries, keys.mT, out_dtype=torch.float32)  # It needs no fp32 copy of the cache.
    scores = products.unflatten(0, query.shape[:2]) * scale + bias
    return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)


def attend_along_path(query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
    """The keys are consecutive tokens of one sequence, and the queries are the last of them."""
    places = torch.arange(key.shape[2], device=key.device)
    distances = places[-query.shape[2] :, None] - places
    visible = (distances >= 0) & (distances < (window or len(places)))
    # Not enable_gqa: with a mask, only the GPU kernel that keeps every score has it.
    repeats = query.shape[1] // key.shape[1]
    keys, values = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    return functional.scaled_dot_product_attention(query, keys, values, visible, scale=scale)


def merge_block(output: Tensor, lse: Tensor, block_output: Tensor, block_lse: Tensor) -> None:
    """Extends fp32 `output` and `lse`, in place, by attention over further keys."""
    output.lerp_(block_output.float(), torch.sigmoid(block_lse - lse)[..., None])
    lse.copy_(torch.logaddexp(lse, block_lse))


def bias_of(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, HIDDEN).to(dtype)


def _window_of(layer: Any) -> int | None:
    # Read from the config, as the model's own mask is: some models never pass their window to this function.
    layer_types = getattr(layer.config, "layer_types", None)
    if layer_types and layer_types[layer.layer_idx] != "sliding_attention":
        return None
    return getattr(layer.config, "sliding_window", None) or None


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    lockstep_layout: AttentionLayout,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    # Their effect can be too small for the start-up check to see.
    for option in ("softcap", "s_aux", "position_bias"):
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention uses {option}")
    if attention_mask is not None:
        raise NotImplementedError("it builds its own attention mask")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    output = lockstep_layout.attend(query.to(value.dtype), key.to(value.dtype), value, scale, _window_of(module))
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
