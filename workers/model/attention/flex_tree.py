"""Attention over a prefix tree on CUDA, through `flex_attention`."""

import functools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from workers.model.attention.softmax import Softmax, after_sinks, capped
from workers.tokens.prefix_tree import PrefixTree
from workers.tokens.upload import upload

BLOCK = 128
# Each shape of heads takes a graph with gradients and one without. Adapters and Inductor's own guards add more.
RECOMPILE_LIMIT = 64
_NO_WINDOW = 2**30
# What the kernels keep in shared memory, in vectors of one token of one head. `scripts/rehearse_gpu` checks both.
_VECTORS_OF_DEFAULT_TILES = 256
_TILES_HELD = 5


class FlexTreeAttention:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree = tree
        self._device = device
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        window = softmax.window
        if window not in self._masks:
            self._masks[window] = block_mask(self._tree, window, self._device)
        padded = [_padded(tensor) for tensor in (query, key, value)]
        options = kernel_options(max(query.shape[3], value.shape[3]), query.dtype, shared_memory(self._device))
        with torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT):
            result = _kernel()(
                *padded,
                score_mod=None if softmax.cap is None else _capping(softmax.cap, self._device),
                block_mask=self._masks[window],
                scale=softmax.scale,
                enable_gqa=True,
                kernel_options=options,
                return_aux=None if softmax.sinks is None else AuxRequest(lse=True),
            )
        if softmax.sinks is not None:
            output, extras = result
            result = after_sinks(output, extras.lse, softmax.sinks[:, None])
        return cast(Tensor, result[:, :, : query.shape[2]])


@functools.cache
def _capping(cap: float, device: torch.device) -> Callable[..., Tensor]:
    limit = torch.full((), cap, dtype=torch.float32, device=device)  # A float would be traced as a symbol.

    def cap_logit(logit: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return capped(logit, limit)

    return cap_logit


def _padded_length(length: int) -> int:
    """Whole blocks, and at least two: a size of 1 would take a graph of its own."""
    return max(length + -length % BLOCK, 2 * BLOCK)


def _padded(tensor: Tensor) -> Tensor:
    """Always a contiguous copy, since other strides would take a graph of their own."""
    batch, heads, length, size = tensor.shape
    return torch.cat([tensor, tensor.new_zeros(batch, heads, _padded_length(length) - length, size)], dim=2)


@functools.cache
def shared_memory(device: torch.device) -> float:
    """The bytes that one block of threads may have."""
    if device.type != "cuda":
        return math.inf
    properties: Any = torch.cuda.get_device_properties(device)  # Its type stub lacks this field.
    return int(properties.shared_memory_per_block_optin)


def kernel_options(head_size: int, dtype: torch.dtype, shared_bytes: float) -> dict[str, int] | None:
    """Smaller tiles where Inductor's own would not fit. It picks those by the GPU's generation, not by its memory."""
    vectors_that_fit = shared_bytes / (2 ** math.ceil(math.log2(head_size)) * dtype.itemsize)
    if vectors_that_fit >= _VECTORS_OF_DEFAULT_TILES:
        return None
    tile_size = 32 if vectors_that_fit >= 32 * _TILES_HELD else 16
    tiles = ["fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2"]
    return dict.fromkeys(tiles, tile_size) | {"fwd_num_stages": 2, "bwd_num_stages": 1}


@functools.cache
def _kernel() -> Callable[..., Any]:
    # With fullgraph, running out of recompilations is an error, not a quiet fall-back to quadratic memory.
    return cast(Callable[..., Any], torch.compile(flex_attention, dynamic=True, fullgraph=True))


def block_mask(tree: PrefixTree, window: int | None, device: torch.device) -> BlockMask:
    """The mask for the padded tree, built from each block's extremes and not from token pairs."""
    size = len(tree.tokens)
    filler = np.arange(size, _padded_length(size))  # Each sees only itself.
    ends = upload(np.concatenate([tree.subtree_ends, filler + 1]), device)
    positions = upload(np.concatenate([tree.positions, filler]), device)
    reach = positions + (window or _NO_WINDOW)  # The first position that no longer sees each token.
    first_viewers = np.arange(len(ends))
    for run in tree.two_way:
        first_viewers[run.start : run.stop] = run.start
    seen_from = upload(first_viewers, device)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (query < ends[key]) & (positions[query] < reach[key]) & (seen_from[key] <= query)

    starts = torch.arange(0, len(ends), BLOCK, device=device)
    first_end, last_end = ends.view(-1, BLOCK).aminmax(dim=1)
    least_reach, most_reach = reach.view(-1, BLOCK).aminmax(dim=1)
    lowest, highest = positions.view(-1, BLOCK).aminmax(dim=1)
    query_starts = starts[:, None]
    is_reached = seen_from.view(-1, BLOCK).amin(dim=1) < query_starts + BLOCK
    some = is_reached & (query_starts < last_end) & (lowest[:, None] < most_reach)
    full = (starts < query_starts) & (query_starts + BLOCK <= first_end) & (highest[:, None] < least_reach)
    return BlockMask.from_kv_blocks(*_listed(some & ~full), *_listed(full), BLOCK_SIZE=BLOCK, mask_mod=visible)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    chosen = blocks[None, None].int()
    return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()
