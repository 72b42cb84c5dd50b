"""Chooses which sequences share a padded batch."""

from collections.abc import Sequence

SHORT = 64  # Padding a sequence to this length costs less than a batch of its own would.
_LEAST_FILLED = 0.7  # Of its batch's width, by any longer sequence.


def of_like_length(
    lengths: Sequence[int], max_rows: int | None = None, max_tokens: int | None = None
) -> list[list[int]]:
    """The indices of each batch, the longest first. `max_tokens` counts the padding, and one row may exceed it."""
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if batches and _has_room(len(batches[-1]), lengths[batches[-1][0]], lengths[index], max_rows, max_tokens):
            batches[-1].append(index)
        else:
            batches.append([index])
    return batches


def _has_room(rows: int, width: int, length: int, max_rows: int | None, max_tokens: int | None) -> bool:
    if rows == max_rows or (max_tokens is not None and (rows + 1) * width > max_tokens):
        return False
    return width <= SHORT or length >= _LEAST_FILLED * width
