"""Cuts rows into micro-batches within the limits, and spreads them evenly over the ranks."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from configs.schema import PassLimits
from workers.arrays import Ints
from workers.batch import TokenBatch
from workers.prefix_tree import depth_first


@dataclass
class Bundle:
    rows: list[int] = field(default_factory=list)
    tokens: int = 0  # At most: it leaves out sharing between groups, and between pieces of a split group.


@dataclass(frozen=True)
class _Row:
    index: int
    tokens: int
    shared: int  # With the row before it in its group.


def plan_passes(
    batch: TokenBatch, rows: Ints, limits: PassLimits, world_size: int, shares: bool = True
) -> list[list[Bundle]]:
    """For each rank, its micro-batches. All ranks get the same number; some may be empty.

    A group stays whole where it fits, since splitting it computes its prompt again. A row over the token budget
    gets a micro-batch of its own. Rows without actions are left out.
    """
    groups = sorted_groups(batch, rows)
    if not shares:
        groups = [[_Row(row.index, row.tokens, 0)] for group in groups for row in group]
    if not groups:
        return [[] for _ in range(world_size)]
    total = sum(row.tokens - row.shared for group in groups for row in group)
    max_tokens = limits.tokens or int(batch.offsets[-1])
    max_rows = limits.rows or len(batch)
    # Finer pieces balance better but repeat more prompts, so try a few sizes.
    piece_sizes = [max_tokens]
    if world_size > 1:
        prompt = max(row.shared for group in groups for row in group)  # Every piece needs its own copy.
        sizes = [prompt + total // (world_size * parts) for parts in (1, 2, 4, 8)]
        piece_sizes += [size for size in sizes if size < max_tokens]
    plans = [_pack(list(_pieces(groups, size, max_rows)), max_tokens, max_rows, world_size) for size in piece_sizes]
    return min(plans, key=_duration)


def sorted_groups(batch: TokenBatch, rows: Ints) -> list[list[_Row]]:
    """The rows that have actions, each group's in depth-first order."""
    members = defaultdict(list)
    for row in rows[batch.action_counts[rows] > 0].tolist():
        members[int(batch.groups[row])].append(row)
    groups = []
    for group in members.values():
        inputs = [batch.inputs(row) for row in group]
        groups.append([_Row(group[index], len(inputs[index]), shared) for index, shared in depth_first(inputs)])
    return groups


def _pieces(groups: list[list[_Row]], max_tokens: int, max_rows: int) -> Iterator[Bundle]:
    for first, *rest in groups:
        piece = Bundle([first.index], first.tokens)
        for row in rest:
            own = row.tokens - row.shared
            # Where the shared part alone is over the limit, a split would repeat it and save next to nothing.
            limit = max_tokens if row.shared < max_tokens else row.shared + max_tokens
            if piece.tokens + own <= limit and len(piece.rows) < max_rows:
                piece.rows.append(row.index)
                piece.tokens += own
            else:
                yield piece
                piece = Bundle([row.index], row.tokens)
        yield piece


def _pack(pieces: list[Bundle], max_tokens: int, max_rows: int, world_size: int) -> list[list[Bundle]]:
    """Largest piece first, each into the lightest micro-batch with room for it."""
    needed = max(
        sum(min(piece.tokens, max_tokens) for piece in pieces) / max_tokens,
        sum(len(piece.rows) for piece in pieces) / max_rows,
    )
    count = math.ceil(needed / world_size) * world_size
    bundles = [Bundle() for _ in range(len(pieces) + world_size)]
    tokens, rows = np.zeros((2, len(bundles)), np.int64)
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        fits = (tokens[:count] + piece.tokens <= max_tokens) & (rows[:count] + len(piece.rows) <= max_rows)
        candidates = np.flatnonzero(fits | (rows[:count] == 0))
        if len(candidates):
            chosen = int(candidates[tokens[candidates].argmin()])
        else:
            chosen, count = count, count + world_size
        bundles[chosen].rows += piece.rows
        bundles[chosen].tokens += piece.tokens
        tokens[chosen] = bundles[chosen].tokens
        rows[chosen] = len(bundles[chosen].rows)
    # Ranks wait for each other in every layer, so each pass takes micro-batches of about the same size.
    ordered = sorted(bundles[:count], key=lambda bundle: -bundle.tokens)
    return [ordered[rank::world_size] for rank in range(world_size)]


def _duration(plan: list[list[Bundle]]) -> int:
    return sum(max(bundle.tokens for bundle in together) for together in zip(*plan, strict=True))
