"""Where a picture lies in a sequence of tokens.

Different pictures have the same placeholder tokens. So whatever shares or reuses tokens compares their `keyed` form.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from workers.media.picture import Picture


class PlaceholderError(ValueError):
    """Pictures do not fit their text, their ids or a limit."""


@dataclass(frozen=True)
class PictureLayout:
    """How a picture of some size becomes tokens."""

    processor: str  # The image processor's class and settings, as JSON. Every role makes its pixels with these.
    tokens: int  # Its placeholders.
    grid: tuple[int, int] = (0, 0)  # Their rows and columns, for a model whose positions have axes.


@dataclass(frozen=True)
class MediaRef:
    picture: Picture
    layout: PictureLayout
    start: int  # The place of its first placeholder.
    stop: int  # The place after its last. Other tokens may lie between, such as those that number its tiles.


Media = tuple[MediaRef, ...]  # A sequence's, in order.


def keyed(ids: Sequence[int] | NDArray[np.integer], media: Media) -> NDArray[np.int64]:
    """With a negative number, which follows from the picture, in place of each picture's first placeholder.

    Two sequences then agree up to a picture only if they have the same one, and never part inside it.
    """
    array = np.array(ids, np.int64)
    for ref in media:
        if ref.start < len(array):
            array[ref.start] = -1 - int(ref.picture.name[:15], 16)
    return array
