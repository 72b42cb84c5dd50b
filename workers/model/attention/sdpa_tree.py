"""Attention over a prefix tree by `scaled_dot_product_attention` alone, for a device whose own kernel fails.

Each node's queries attend to a copy of the keys on their path. Shared tokens still run once. Copies and masks are
made for one tile of queries at a time, and again in the backward pass, so memory stays linear in length.
"""

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from workers.model.attention.blocks import attend_along_path
from workers.model.attention.softmax import Softmax
from workers.tokens.prefix_tree import PrefixTree
from workers.tokens.upload import upload

QUERY_TILE = 1024


class SdpaTreeAttention:
    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        # So that the gradient of a key that many tiles read adds up in fp32.
        key = key.float()
        value = value.float()
        outputs = []
        for node in self._tree.nodes():
            for tile, both_ways in self._tree.pieces(node, QUERY_TILE):
                arguments = (query, key, value, tile, both_ways, softmax)
                outputs.append(checkpoint(self._attend_tile, *arguments, use_reentrant=False))
        return torch.cat(outputs, dim=2)

    def _attend_tile(
        self, query: Tensor, key: Tensor, value: Tensor, tile: slice, both_ways: bool, softmax: Softmax
    ) -> Tensor:
        count = tile.stop - tile.start
        path = np.flatnonzero(self._tree.subtree_ends[: tile.stop] >= tile.stop)  # It ends with the tile's own tokens.
        if softmax.window is not None:
            path = path[-(count + softmax.window - 1) :]
        index = upload(path, query.device)
        keys = key.index_select(2, index).to(query.dtype)
        values = value.index_select(2, index).to(query.dtype)
        return attend_along_path(query[:, :, tile], keys, values, softmax, both_ways)
