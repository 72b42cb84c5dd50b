"""Cuts sequences into micro-batches within the limits, and spreads them evenly over the ranks."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain

import numpy as np

from configs.schema import PassLimits
from workers.tokens.arrays import Ints
from workers.tokens.batch import TokenBatch
from workers.tokens.padding import of_like_length


@dataclass
class Bundle:
    sequences: list[int] = field(default_factory=list)
    tokens: int = 0  # At most: it leaves out sharing between groups, and between pieces of a split group.


@dataclass(frozen=True)
class _Member:
    index: int
    tokens: int
    shared: int  # With the sequence before it in its group.


def plan_passes(
    batch: TokenBatch, sequences: Ints, limits: PassLimits, world_size: int, shares: bool = True
) -> list[list[Bundle]]:
    """For each rank, its micro-batches. All ranks get the same number; some may be empty.

    A group stays whole where it fits, since splitting it computes its prompt again. A sequence over the token budget
    gets a micro-batch of its own. Sequences without actions are left out.
    """
    groups = _sorted_groups(batch, sequences)
    if not groups:
        return [[] for _ in range(world_size)]
    if not shares:
        groups = [[_Member(member.index, member.tokens, 0)] for member in chain.from_iterable(groups)]
    members = list(chain.from_iterable(groups))
    total = sum(member.tokens - member.shared for member in members)
    max_tokens = limits.tokens or int(batch.offsets[-1])
    max_sequences = limits.sequences or len(batch)
    # Finer pieces balance better but repeat more prompts, so try a few sizes.
    piece_sizes = [max_tokens]
    if world_size > 1:
        prompt = max(member.shared for member in members)  # Every piece needs its own copy.
        sizes = [prompt + total // (world_size * parts) for parts in (1, 2, 4, 8)]
        piece_sizes += [size for size in sizes if size < max_tokens]
    plans = []
    for size in piece_sizes:
        pieces = list(_pieces(groups, size, max_sequences))
        plans.append(_pack(pieces, max_tokens, max_sequences, world_size))
    return min(plans, key=_duration)


def plan_padded_passes(batch: TokenBatch, sequences: Ints, limits: PassLimits, world_size: int) -> list[list[Bundle]]:
    """The same for a model that cannot be packed. Padding counts against the limit, but not in a bundle's tokens."""
    sequences = sequences[batch.action_counts[sequences] > 0]
    lengths = batch.order.lengths[sequences]
    parts = of_like_length(lengths.tolist(), limits.sequences, limits.tokens)

    def size(part: list[int]) -> int:
        return int(len(part) * lengths[part].max(initial=0))

    while len(parts) % world_size:  # No rank should idle while another has rows to spare.
        largest = max(parts, key=lambda part: (len(part) > 1, size(part)))
        half = (len(largest) + 1) // 2
        parts.append(largest[half:])
        del largest[half:]
    parts.sort(key=size, reverse=True)
    bundles = [Bundle(sequences[part].tolist(), int(lengths[part].sum())) for part in parts]
    return [bundles[rank::world_size] for rank in range(world_size)]


def _sorted_groups(batch: TokenBatch, sequences: Ints) -> list[list[_Member]]:
    """The sequences that have actions, each group's in depth-first order."""
    sequences = sequences[batch.action_counts[sequences] > 0]
    order = batch.order.select(sequences)
    groups: dict[int, list[_Member]] = {group: [] for group in batch.groups[sequences].tolist()}
    for place, shared in zip(np.argsort(order.ranks).tolist(), order.shared.tolist(), strict=True):
        index = int(sequences[place])
        groups[int(batch.groups[index])].append(_Member(index, int(order.lengths[place]), shared))
    return list(groups.values())


def _pieces(groups: list[list[_Member]], max_tokens: int, max_sequences: int) -> Iterator[Bundle]:
    for first, *rest in groups:
        piece = Bundle([first.index], first.tokens)
        for member in rest:
            own = member.tokens - member.shared
            # Where the shared part alone is over the limit, a split would repeat it and save next to nothing.
            limit = max_tokens if member.shared < max_tokens else member.shared + max_tokens
            if piece.tokens + own <= limit and len(piece.sequences) < max_sequences:
                piece.sequences.append(member.index)
                piece.tokens += own
            else:
                yield piece
                piece = Bundle([member.index], member.tokens)
        yield piece


def _pack(pieces: list[Bundle], max_tokens: int, max_sequences: int, world_size: int) -> list[list[Bundle]]:
    """Largest piece first, each into the lightest micro-batch with room for it."""
    needed = max(
        sum(min(piece.tokens, max_tokens) for piece in pieces) / max_tokens,
        sum(len(piece.sequences) for piece in pieces) / max_sequences,
    )
    count = math.ceil(needed / world_size) * world_size
    bundles = [Bundle() for _ in range(len(pieces) + world_size)]
    tokens, sequences = np.zeros((2, len(bundles)), np.int64)
    for piece in sorted(pieces, key=lambda piece: -piece.tokens):
        fits = tokens[:count] + piece.tokens <= max_tokens
        fits &= sequences[:count] + len(piece.sequences) <= max_sequences
        candidates = np.flatnonzero(fits | (sequences[:count] == 0))
        if len(candidates):
            chosen = int(candidates[tokens[candidates].argmin()])
        else:
            chosen = count
            count += world_size
        bundles[chosen].sequences += piece.sequences
        bundles[chosen].tokens += piece.tokens
        tokens[chosen] = bundles[chosen].tokens
        sequences[chosen] = len(bundles[chosen].sequences)
    # Ranks wait for each other in every layer, so each pass takes micro-batches of about the same size.
    ordered = sorted(bundles[:count], key=lambda bundle: -bundle.tokens)
    return [ordered[rank::world_size] for rank in range(world_size)]


def _duration(plan: list[list[Bundle]]) -> int:
    duration = 0
    for together in zip(*plan, strict=True):
        duration += max(bundle.tokens for bundle in together)
    return duration
