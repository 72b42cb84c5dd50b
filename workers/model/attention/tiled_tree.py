"""Attention over a prefix tree on the CPU: one flash-attention call per node, merged by log-sum-exp.

In depth-first order everything that sees a node is one slice that starts at the node, so the call needs no mask and
no copy of keys. Only a sliding window needs masks, and those are made for one small tile at a time.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from workers.model.attention.blocks import HIDDEN, attend_block, bias_of, merge_block
from workers.tokens.prefix_tree import PrefixTree

WINDOW_TILE = 512


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice
    window: int | None  # None: the queries start at the first key and see the keys causally.


class TiledTreeAttention:
    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._positions = torch.from_numpy(tree.positions)
        self._tiles: dict[int | None, list[_Tile]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None) -> Tensor:
        if window not in self._tiles:
            self._tiles[window] = list(_tiles(self._tree, window))
        # In fp32 whatever the precision: on tiles this small the bf16 kernel is the slower one.
        inputs = (tensor.float() for tensor in (query, key, value))
        return cast(Tensor, _TiledAttention.apply(*inputs, scale, self._tiles[window], self._positions).to(value.dtype))


def _tiles(tree: PrefixTree, window: int | None) -> Iterator[_Tile]:
    positions = tree.positions
    for node in tree.nodes():
        start = node.start
        end = node.stop
        subtree_end = int(tree.subtree_ends[start])
        if window is None or positions[start:subtree_end].max() - positions[start] < window:
            yield _Tile(slice(start, subtree_end), slice(start, end), None)
            continue
        for first_key in range(start, end, WINDOW_TILE):
            keys = slice(first_key, min(first_key + WINDOW_TILE, end))
            for first_query in range(first_key, subtree_end, WINDOW_TILE):
                queries = slice(first_query, min(first_query + WINDOW_TILE, subtree_end))
                if positions[queries].min() - positions[keys.stop - 1] < window:
                    yield _Tile(queries, keys, window)


def _bias(tile: _Tile, positions: Tensor) -> Tensor | None:
    if tile.window is None:
        return None
    distances = positions[tile.queries, None] - positions[tile.keys]
    return bias_of((distances >= 0) & (distances < tile.window), torch.float32)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, tiles: list[_Tile], positions: Tensor
    ) -> Tensor:
        output = torch.zeros_like(query)
        lse = torch.full(query.shape[:-1], HIDDEN)
        for tile in tiles:
            queries = tile.queries
            keys = tile.keys
            bias = _bias(tile, positions)
            block = attend_block(query[:, :, queries], key[:, :, keys], value[:, :, keys], scale, bias, bias is None)
            merge_block(output[:, :, queries], lse[:, :, queries], *block)
        ctx.save_for_backward(query, key, value, output, lse, positions)
        ctx.scale = scale
        ctx.tiles = tiles
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, positions = ctx.saved_tensors
        grads = [torch.zeros_like(tensor) for tensor in (query, key, value)]
        for tile in ctx.tiles:
            queries = tile.queries
            keys = tile.keys
            bias = _bias(tile, positions)
            # Given the merged output and log-sum-exp, the kernel returns this tile's exact share of each gradient.
            shares = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                grad_outputs[0][:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                output[:, :, queries],
                lse[:, :, queries],
                dropout_p=0.0,
                is_causal=bias is None,
                attn_mask=bias,
                scale=ctx.scale,
            )
            for grad, span, share in zip(grads, (queries, keys, keys), shares, strict=True):
                grad[:, :, span].add_(share)
        return *grads, None, None, None
