"""Attention over a prefix tree on CUDA, through `flex_attention`."""

import functools
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from workers.prefix_tree import PrefixTree
from workers.upload import upload

BLOCK = 128
_NO_WINDOW = 2**30


class FlexTreeLayout:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._masks: dict[int | None, BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._masks:
            self._masks[window] = block_mask(self._tree, window, self._device)
        length = query.shape[2]
        padded = [functional.pad(tensor, (0, 0, 0, -length % BLOCK)) for tensor in (query, key, value)]
        output = _kernel()(*padded, block_mask=self._masks[window], scale=scale, enable_gqa=True)
        return output[:, :, :length]


@functools.cache
def _kernel() -> Callable[..., Tensor]:
    # With fullgraph, running out of recompilations is an error, not a quiet fall-back to quadratic memory.
    return cast(Callable[..., Tensor], torch.compile(flex_attention, dynamic=True, fullgraph=True))


def block_mask(tree: PrefixTree, window: int | None, device: torch.device) -> BlockMask:
    """The mask for the tree rounded up to whole blocks, built from each block's extremes and not from token pairs."""
    size = len(tree.tokens)
    filler = np.arange(size, size + -size % BLOCK)  # Each sees only itself.
    ends = upload(np.concatenate([tree.subtree_ends, filler + 1]), device)
    positions = upload(np.concatenate([tree.positions, filler]), device)
    reach = positions + (window or _NO_WINDOW)  # The first position that no longer sees each token.

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < reach[key])

    starts = torch.arange(0, len(ends), BLOCK, device=device)
    first_end, last_end = ends.view(-1, BLOCK).aminmax(dim=1)
    least_reach, most_reach = reach.view(-1, BLOCK).aminmax(dim=1)
    lowest, highest = positions.view(-1, BLOCK).aminmax(dim=1)
    query_starts = starts[:, None]
    some = (starts <= query_starts) & (query_starts < last_end) & (lowest[:, None] < most_reach)
    full = (starts < query_starts) & (query_starts + BLOCK <= first_end) & (highest[:, None] < least_reach)
    return BlockMask.from_kv_blocks(*_listed(some & ~full), *_listed(full), BLOCK_SIZE=BLOCK, mask_mod=visible)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    chosen = blocks[None, None].int()
    return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()
