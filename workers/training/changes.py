"""Which of the actor's weights an engine must be sent again after an update."""

import re
from collections.abc import Collection, Iterable
from enum import Enum


class Extent(Enum):
    ALL = "all"
    CHANGED = "changed"
    # With the rest of their attention or MLP. A server fuses, packs or quantizes some of those together.
    CHANGED_BLOCKS = "changed blocks"


def weights_to_send(names: Iterable[str], changed: Collection[str], extent: Extent) -> set[str]:
    if extent is Extent.ALL:
        return set(names)
    if extent is Extent.CHANGED:
        return set(changed)
    blocks = tuple({_block_of(name) for name in changed})
    return {name for name in names if name.startswith(blocks)}


def _block_of(name: str) -> str:
    """Such as `model.layers.3.mlp.`. A linear layer that is in no such block may be fused with any of its layer's."""
    match = re.match(r".*?\.\d+\.([^.]+\.(?=[^.]+\.))?", name)
    return match[0] if match else ""
