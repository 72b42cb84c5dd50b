"""Finds a model's repeated blocks."""

from collections.abc import Iterator

from torch import nn


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost module lists."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (layer for layer in child if not isinstance(layer, nn.ModuleList | nn.Embedding))
        else:
            yield from layers_of(child)
