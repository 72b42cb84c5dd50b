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
from workers.model.vision.kinds import Vision
from workers.model.vision.packed import PackedPictures, with_pictures
from workers.tokens.arrays import Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import CANDIDATES, KEPT_SETS, TokenSets
from workers.tokens.prefix_tree import PrefixTree, build_tree
from workers.tokens.upload import upload


@dataclass(frozen=True)
class Sources:
    places: Ints  # For each action, the packed token whose hidden state predicts it.

    def among(self, states: Tensor) -> Tensor:
        return states[upload(self.places, states.device)]


@dataclass(frozen=True)
class PackedBatch:
    tokens: Tensor
    rows: int  # More than one only on the plain path, where the tokens are padded rows of one length.
    positions: Tensor  # [tokens], or [axes, tokens].
    attention: PackedAttention
    recurrence: PackedRecurrence
    sources: Sources
    targets: Tensor  # [actions, 1 + candidates]: each one's id, and then its candidates.
    kept: TokenSets | None
    places: Ints  # For each token of the batch, its packed token or -1. It orders the columns of input tokens.
    pictures: PackedPictures | None = None  # None for a model that is given none.

    @property
    def token_rows(self) -> Tensor:
        return self.tokens.view(self.rows, -1)


def tree_attention(tree: PrefixTree, device: torch.device, uses_kernel: bool) -> PackedAttention:
    if not uses_kernel:
        return SdpaTreeAttention(tree)
    return TiledTreeAttention(tree) if device.type == "cpu" else FlexTreeAttention(tree, device)


def pack(
    batch: TokenBatch, pad_id: int, device: torch.device, fast_paths: FastPaths, vision: Vision | None = None
) -> PackedBatch:
    """A batch with no actions becomes one pad token without loss, so its device still joins the pass's collectives."""
    with_actions = np.flatnonzero(batch.action_counts).tolist()
    inputs = [batch.inputs(sequence) for sequence in with_actions] or [np.array([pad_id])]
    if not fast_paths.packing:
        width = max(map(len, inputs))
        inputs = [np.pad(each, (0, width - len(each)), constant_values=pad_id) for each in inputs]
    tree = build_tree(inputs, fast_paths.packing and fast_paths.sharing)
    tree, positions, pictures = with_pictures(tree, vision, [batch.media_of(each) for each in with_actions])
    sources = [tree.paths[row][batch.action_positions(sequence) - 1] for row, sequence in enumerate(with_actions)]
    return PackedBatch(
        tokens=upload(tree.tokens, device),
        rows=1 if fast_paths.packing else len(inputs),
        positions=upload(positions, device),
        attention=tree_attention(tree, device, fast_paths.tree_kernel),
        recurrence=TreeRecurrence(tree.paths, device, fast_paths.fused_scans),
        sources=Sources(np.concatenate([np.empty(0, np.int64), *sources])),
        targets=upload(_targets(batch), device),
        kept=batch.columns.get(KEPT_SETS),
        places=batch.places_in(dict(zip(with_actions, tree.paths, strict=False))),
        pictures=pictures,
    )


def _targets(batch: TokenBatch) -> Ints:
    actions = batch.tokens[batch.is_action].reshape(-1, 1)  # A new axis has a stride of 0, which takes another graph.
    return np.hstack([actions, batch.columns[CANDIDATES]]) if CANDIDATES in batch.columns else actions
