"""Finds the parts of a model."""

from collections.abc import Iterator

from torch import nn

_OF_TEXT = ("language_model", "lm_head")


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost module lists."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (layer for layer in child if not isinstance(layer, nn.ModuleList | nn.Embedding))
        else:
            yield from layers_of(child)


def fused_experts_of(model: nn.Module) -> dict[str, bool]:
    """The weights that hold all of a layer's experts, by name: whether they are [experts, in, out]."""
    found = {}
    for module_name, module in model.named_modules():
        if "Experts" in type(module).__name__:
            for name, weight in module.named_parameters(module_name, recurse=False):
                if weight.dim() == 3:
                    found[name] = getattr(module, "is_transposed", False)
    return found


def towers_of(model: nn.Module) -> tuple[str, ...]:
    """How the names start of the parts that no text passes through, such as a vision tower and its projector."""
    for name, module in model.named_modules():
        if hasattr(module, "language_model"):
            prefix = f"{name}." if name else ""
            return tuple(f"{prefix}{own}." for own, _ in module.named_children() if own not in _OF_TEXT)
    return ()
