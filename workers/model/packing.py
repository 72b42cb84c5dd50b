"""One micro-batch as the model reads it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workers.model.attention.flex_tree import FlexTreeAttention
from workers.model.attention.interface import PackedAttention
from workers.model.attention.sdpa_tree import SdpaTreeAttention
from workers.model.attention.tiled_tree import TiledTreeAttention
from workers.model.fast_paths import FastPaths
from workers.model.recurrence.interface import PackedRecurrence
from workers.model.recurrence.tree import TreeRecurrence
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import KEPT_SETS, TokenSets
from workers.tokens.prefix_tree import PrefixTree, build_tree
from workers.tokens.upload import upload


@dataclass(frozen=True)
class PackedBatch:
    tokens: Tensor
    positions: Tensor
    attention: PackedAttention
    recurrence: PackedRecurrence
    sources: Tensor  # For each action, the packed token whose hidden state predicts it.
    targets: Tensor  # For each action, its id.
    kept: TokenSets | None


def tree_attention(tree: PrefixTree, device: torch.device, uses_kernel: bool) -> PackedAttention:
    if not uses_kernel:
        return SdpaTreeAttention(tree)
    return TiledTreeAttention(tree) if device.type == "cpu" else FlexTreeAttention(tree, device)


def pack(batch: TokenBatch, pad_id: int, device: torch.device, fast_paths: FastPaths) -> PackedBatch:
    """A batch with no actions becomes one pad token without loss, so its device still joins the pass's collectives."""
    inputs = [batch.inputs(sequence) for sequence in range(len(batch))]
    tree = build_tree(inputs if batch.num_actions else [np.array([pad_id])], fast_paths.sharing)
    with_actions = np.flatnonzero(batch.action_counts).tolist()
    sources = [tree.paths[sequence][batch.action_positions(sequence) - 1] for sequence in with_actions]
    return PackedBatch(
        tokens=upload(tree.tokens, device),
        positions=upload(tree.positions, device),
        attention=tree_attention(tree, device, fast_paths.tree_kernel),
        recurrence=TreeRecurrence(tree.paths, device, fast_paths.fused_scans),
        sources=upload(np.concatenate([np.empty(0, np.int64), *sources]), device),
        targets=upload(batch.tokens[batch.is_action], device),
        kept=batch.columns.get(KEPT_SETS),
    )
