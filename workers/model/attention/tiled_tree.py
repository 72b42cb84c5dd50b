"""Attention over a prefix tree on the CPU: one flash-attention call per node, merged by log-sum-exp.

In depth-first order everything that sees a node is one slice that starts at the node, so the call needs no mask and
no copy of keys. Only a sliding window needs masks, and those are made for one small tile at a time. The kernel has no
cap on logits, so a layer with one multiplies such tiles out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from workers.model.attention.blocks import HIDDEN, attend_block, bias_of, for_each_head, merge_block, widened
from workers.model.attention.softmax import Softmax, after_sinks
from workers.tokens.prefix_tree import PrefixTree

WINDOW_TILE = 512
CAPPED_TILE = 256


@dataclass(frozen=True)
class _Tile:
    queries: slice
    keys: slice
    window: int | None  # None: the queries start at the first key and see the keys causally.
    looks_ahead: bool = False  # Each query sees only the keys after it, which no other tile gives it.


class TiledTreeAttention:
    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._positions = torch.from_numpy(tree.positions)
        self._tiles: dict[tuple[int | None, bool], list[_Tile]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        kind = (softmax.window, softmax.cap is not None)
        if kind not in self._tiles:
            self._tiles[kind] = list(_tiles(self._tree, *kind))
        # In fp32 whatever the precision: on tiles this small the bf16 kernel is the slower one.
        inputs = (tensor.float() for tensor in (query, key, widened(value, key)))
        sinks = None if softmax.sinks is None else softmax.sinks.float()[:, None]
        output = _TiledAttention.apply(*inputs, sinks, softmax, self._tiles[kind], self._positions)
        return cast(Tensor, output[..., : value.shape[3]].to(value.dtype))


def _tiles(tree: PrefixTree, window: int | None, is_capped: bool) -> Iterator[_Tile]:
    positions = tree.positions
    reach = window or len(positions)
    size = CAPPED_TILE if is_capped else WINDOW_TILE
    for node in tree.nodes():
        start = node.start
        end = node.stop
        subtree_end = int(tree.subtree_ends[start])
        if not is_capped and positions[start:subtree_end].max() - positions[start] < reach:
            yield _Tile(slice(start, subtree_end), slice(start, end), None)
            continue
        for first_key in range(start, end, size):
            keys = slice(first_key, min(first_key + size, end))
            for first_query in range(first_key, subtree_end, size):
                queries = slice(first_query, min(first_query + size, subtree_end))
                if positions[queries].min() - positions[keys.stop - 1] < reach:
                    yield _Tile(queries, keys, reach)
    for run in tree.two_way:
        yield _Tile(slice(run.start, run.stop), slice(run.start, run.stop), reach, looks_ahead=True)


def _bias(tile: _Tile, positions: Tensor) -> Tensor | None:
    if tile.window is None:
        return None
    distances = positions[tile.queries, None] - positions[tile.keys]
    visible = distances < 0 if tile.looks_ahead else (distances >= 0) & (distances < tile.window)
    return bias_of(visible, torch.float32)


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        softmax: Softmax,
        tiles: list[_Tile],
        positions: Tensor,
    ) -> Tensor:
        output = torch.zeros_like(query)
        lse = torch.full(query.shape[:-1], HIDDEN)
        # Only the kernel lets several heads read one key.
        keys, values = (each if softmax.cap is None else for_each_head(each, query) for each in (key, value))
        for tile in tiles:
            queries = tile.queries
            bias = _bias(tile, positions)
            block = attend_block(
                query[:, :, queries], keys[:, :, tile.keys], values[:, :, tile.keys], softmax, bias, bias is None
            )
            merge_block(output[:, :, queries], lse[:, :, queries], *block)
        if sinks is not None:
            output = after_sinks(output, lse, sinks)
            lse = torch.logaddexp(lse, sinks)
        ctx.save_for_backward(query, key, value, sinks, output, lse, positions)
        ctx.softmax = Softmax(softmax.scale, cap=softmax.cap)
        ctx.tiles = tiles
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, lse, positions = ctx.saved_tensors
        [grad_output] = grad_outputs
        # The kernel's backward pass gives each key head to one thread, and there may be fewer of them than threads.
        keys, values = (for_each_head(each, query) for each in (key, value))
        grads = [torch.zeros_like(tensor) for tensor in (query, keys, values)]
        gradients_of = _kernel_gradients if ctx.softmax.cap is None else _capped_gradients
        for tile in ctx.tiles:
            queries = tile.queries
            # Given the merged output and log-sum-exp, sinks included, these are the tile's exact shares.
            shares = gradients_of(
                grad_output[:, :, queries],
                query[:, :, queries],
                keys[:, :, tile.keys],
                values[:, :, tile.keys],
                output[:, :, queries],
                lse[:, :, queries],
                ctx.softmax,
                _bias(tile, positions),
            )
            for grad, span, share in zip(grads, (queries, tile.keys, tile.keys), shares, strict=True):
                grad[:, :, span].add_(share)
        grads[1:] = [grad.unflatten(1, (key.shape[1], -1)).sum(2) for grad in grads[1:]]
        grad_sinks = None
        if sinks is not None:
            grad_sinks = -((sinks - lse).exp() * (grad_output * output).sum(-1)).sum((0, 2))[:, None]
        return *grads, grad_sinks, None, None, None


def _kernel_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, softmax: Softmax, bias: Any
) -> tuple[Tensor, Tensor, Tensor]:
    shares = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad, query, key, value, output, lse, dropout_p=0.0, is_causal=bias is None, attn_mask=bias, scale=softmax.scale
    )
    return cast(tuple[Tensor, Tensor, Tensor], shares)


def _capped_gradients(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, lse: Tensor, softmax: Softmax, bias: Any
) -> tuple[Tensor, Tensor, Tensor]:
    assert softmax.cap is not None
    squashed = (query @ key.mT * softmax.scale / softmax.cap).tanh_()
    weights = (squashed * softmax.cap).add_(bias).sub_(lse[..., None]).exp_()
    grad_logits = (grad @ value.mT).sub_((grad * output).sum(-1, keepdim=True)).mul_(weights)
    grad_products = grad_logits.mul_(1 - squashed.square()).mul_(softmax.scale)
    return grad_products @ key, grad_products.mT @ query, weights.mT @ grad
