"""Compares the attention kernels with dense attention in fp64, on the device and in its precision."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from workers.checks.verdict import Part, Verdict, judge, kernel_limit, relative_error
from workers.cluster.devices.device import Device
from workers.model.attention.blocks import attend_block, bias_of
from workers.model.fast_paths import AttentionShape
from workers.model.packing import tree_attention
from workers.tokens.prefix_tree import PrefixTree, build_tree

# What Qwen2's biases add to a channel. It cancels in the softmax, unless the logits were rounded before it.
_QUERY_OFFSET = 30.0
_KEY_OFFSET = 150.0
_WINDOW = 150


def check_tree_attention(device: Device, shapes: Sequence[AttentionShape], trains: bool = True) -> list[Verdict]:
    """The device's own kernel and, if that fails, what would replace it."""

    def verdict_on(part: Part) -> Verdict:
        uses_kernel = part is Part.TREE_KERNEL
        return judge(
            part, device, kernel_limit(device.dtype), lambda: _tree_errors(device, shapes, uses_kernel, trains)
        )

    kernel = verdict_on(Part.TREE_KERNEL)
    if kernel.problem:
        return [kernel, verdict_on(Part.SDPA_PER_NODE)]
    return [kernel]


def block_errors(device: Device, shapes: Sequence[AttentionShape]) -> Iterator[float]:
    """Of the attention of a decoding step."""
    length = 48
    for shape in shapes:
        query, key, value = _inputs(device, shape._replace(heads=shape.key_heads), length, has_offsets=True)
        visible = (torch.arange(length, device=device.torch_device) < length - 5)[None]
        scale = shape.head_size**-0.5
        ours, _ = attend_block(query, key, value, scale, bias_of(visible, device.dtype)[None, None])
        yield relative_error(ours, dense_attention(query, key, value, scale, visible))


def dense_attention(query: Tensor, key: Tensor, value: Tensor, scale: float, visible: Tensor) -> Tensor:
    repeats = query.shape[1] // key.shape[1]
    keys = key.double().repeat_interleave(repeats, dim=1)
    values = value.double().repeat_interleave(repeats, dim=1)
    logits = query.double() @ keys.mT * scale
    return logits.masked_fill(~visible, -torch.inf).softmax(-1) @ values


def visibility(tree: PrefixTree, window: int | None) -> Tensor:
    """Who sees whom, from each sequence's own path."""
    visible = np.zeros((len(tree.tokens), len(tree.tokens)), np.bool_)
    for path in tree.paths:
        for position, token in enumerate(path):
            first = 0 if window is None else max(0, position + 1 - window)
            visible[token, path[first : position + 1]] = True
    return torch.from_numpy(visible)


def _tree_errors(device: Device, shapes: Sequence[AttentionShape], uses_kernel: bool, trains: bool) -> Iterator[float]:
    # Two responses to one prompt, and a stranger. Some blocks of 128 tokens are seen whole, some in part, some not.
    tree = build_tree([np.r_[0:200, 300:360], np.r_[0:200, 400:450], np.r_[500:520]])
    attention = tree_attention(tree, device.torch_device, uses_kernel)
    for shape in shapes:
        window = _WINDOW if shape.has_window else None
        visible = visibility(tree, window).to(device.torch_device)
        scale = shape.head_size**-0.5
        with torch.no_grad():
            inputs = _inputs(device, shape, len(tree.tokens), has_offsets=True)
            error = relative_error(attention.attend(*inputs, scale, window), dense_attention(*inputs, scale, visible))
        yield error
        if not trains:
            continue
        # Without the offsets, which magnify the rounding of any flash kernel's backward pass.
        query, key, value = _inputs(device, shape, len(tree.tokens), has_offsets=False)
        leaves = [each.requires_grad_() for each in (query, key, value)]
        ours = attention.attend(query, key, value, scale, window)
        exact = dense_attention(query, key, value, scale, visible)
        direction = query.detach().flip(2)
        yield relative_error(ours, exact)
        exact_gradients = torch.autograd.grad(exact, leaves, direction.double())
        yield from map(relative_error, torch.autograd.grad(ours, leaves, direction), exact_gradients)


def _inputs(device: Device, shape: AttentionShape, length: int, has_offsets: bool) -> tuple[Tensor, Tensor, Tensor]:
    """With tokens outermost in memory, as a model's projections leave them."""
    generator = torch.Generator().manual_seed(0)

    def drawn(heads: int, offset: float) -> Tensor:
        values = torch.randn(1, length, heads, shape.head_size, generator=generator)
        if has_offsets:
            values[..., 0] += offset
        return values.to(device.torch_device, device.dtype).transpose(1, 2)

    return drawn(shape.heads, _QUERY_OFFSET), drawn(shape.key_heads, _KEY_OFFSET), drawn(shape.key_heads, 0.0)
