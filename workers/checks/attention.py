"""Compares the attention kernels with dense attention in fp64, on the device and in its precision."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workers.checks.verdict import Part, Verdict, judge, kernel_limit, relative_error
from workers.cluster.devices.device import Device
from workers.decoding.cache import SlotCache
from workers.decoding.step import Step, StepAttention
from workers.model.attention.blocks import attend_block, bias_of, widened
from workers.model.attention.softmax import Softmax
from workers.model.fast_paths import AttentionShape
from workers.model.packing import tree_attention
from workers.tokens.prefix_tree import PrefixTree, build_tree

# What Qwen2's biases add to a channel. It cancels in the softmax, unless the logits were rounded before it.
_QUERY_OFFSET = 30.0
_KEY_OFFSET = 150.0
_WINDOW = 150
_CAP = 1.5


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
        value = widened(value, key)
        visible = (torch.arange(length, device=device.torch_device) < length - 5)[None]
        softmax = replace(_softmax(device, shape), sinks=None)
        ours, _ = attend_block(query, key, value, softmax, bias_of(visible, device.dtype)[None, None])
        yield relative_error(ours, dense_attention(query, key, value, softmax, visible))


def step_errors(device: Device, shapes: Sequence[AttentionShape]) -> Iterator[float]:
    """Of a response's last token, whose window ends within the prompt."""
    prompt, length = 130, 200
    places = torch.arange(length)
    step = Step(*(np.array([each]) for each in (0, length - 1 - prompt, prompt, prompt)))
    for shape in shapes:
        softmax = _softmax(device, shape)
        query, key, value = _inputs(device, shape, length, has_offsets=True)
        caches = SlotCache(), SlotCache()
        for cache, own in zip(caches, (places[:prompt], places[prompt:]), strict=True):
            cache.reserve(1, len(own))
            stored = (each[0].transpose(0, 1)[own] for each in (key, widened(value, key)))
            cache.write(0, torch.zeros_like(own), own - own[0], *stored)
        attention = StepAttention(step.shape, torch.from_numpy(step.indices(step.shape)), *caches, uses_kernel=True)
        ours = attention.attend(query[:, :, -1:], key[:, :, -1:], value[:, :, -1:], softmax)
        visible = places >= length - (softmax.window or length)
        yield relative_error(ours, dense_attention(query[:, :, -1:], key, value, softmax, visible[None]))


def dense_attention(query: Tensor, key: Tensor, value: Tensor, softmax: Softmax, visible: Tensor) -> Tensor:
    repeats = query.shape[1] // key.shape[1]
    keys = key.double().repeat_interleave(repeats, dim=1)
    values = value.double().repeat_interleave(repeats, dim=1)
    logits = query.double() @ keys.mT * softmax.scale
    if softmax.cap is not None:
        logits = torch.tanh(logits / softmax.cap) * softmax.cap
    logits = logits.masked_fill(~visible, -torch.inf)
    if softmax.sinks is not None:
        sinks = softmax.sinks.double()[:, None, None].expand_as(logits[..., :1])
        logits = torch.cat([logits, sinks], dim=-1)
    return logits.softmax(-1)[..., : key.shape[2]] @ values


def visibility(tree: PrefixTree, window: int | None) -> Tensor:
    """Who sees whom, from each sequence's own path."""
    visible = np.zeros((len(tree.tokens), len(tree.tokens)), np.bool_)
    for path in tree.paths:
        for position, token in enumerate(path):
            first = 0 if window is None else max(0, position + 1 - window)
            visible[token, path[first : position + 1]] = True
    for run in tree.two_way:
        for token in run:
            visible[token, token : run.stop] = True
    return torch.from_numpy(visible)


def _tree_errors(device: Device, shapes: Sequence[AttentionShape], uses_kernel: bool, trains: bool) -> Iterator[float]:
    # Two responses to one prompt, and a stranger. Some blocks of 128 tokens are seen whole, some in part, some not.
    tree = build_tree([np.r_[0:200, 300:360], np.r_[0:200, 400:450], np.r_[500:520]])
    attention = tree_attention(tree, device.torch_device, uses_kernel)
    for shape in shapes:
        softmax = _softmax(device, shape)
        visible = visibility(tree, softmax.window).to(device.torch_device)
        with torch.no_grad():
            inputs = _inputs(device, shape, len(tree.tokens), has_offsets=True)
            error = relative_error(attention.attend(*inputs, softmax), dense_attention(*inputs, softmax, visible))
        yield error
        if not trains:
            continue
        # Without the offsets, which magnify the rounding of any flash kernel's backward pass.
        query, key, value = _inputs(device, shape, len(tree.tokens), has_offsets=False)
        leaves = [each.requires_grad_() for each in (query, key, value, softmax.sinks) if each is not None]
        ours = attention.attend(query, key, value, softmax)
        exact = dense_attention(query, key, value, softmax, visible)
        direction = query.detach().flip(2)[..., : value.shape[3]]
        if shape.has_sinks:  # Along a random direction, a sink's gradient is a sum of terms that nearly cancel.
            direction = direction + exact.detach().to(direction.dtype)
        yield relative_error(ours, exact)
        exact_gradients = torch.autograd.grad(exact, leaves, direction.double())
        yield from map(relative_error, torch.autograd.grad(ours, leaves, direction), exact_gradients)


def _softmax(device: Device, shape: AttentionShape) -> Softmax:
    """With a cap small enough, and sinks large enough, to matter."""
    sinks = torch.linspace(1, 6, shape.heads).to(device.torch_device, device.dtype)
    return Softmax(
        scale=shape.head_size**-0.5,
        window=_WINDOW if shape.has_window else None,
        cap=_CAP if shape.has_cap else None,
        sinks=sinks if shape.has_sinks else None,
    )


def _inputs(device: Device, shape: AttentionShape, length: int, has_offsets: bool) -> tuple[Tensor, Tensor, Tensor]:
    """With tokens outermost in memory, as a model's projections leave them."""
    generator = torch.Generator().manual_seed(0)

    def drawn(heads: int, size: int, offset: float) -> Tensor:
        values = torch.randn(1, length, heads, size, generator=generator)
        if has_offsets and not shape.has_cap and not shape.has_sinks:  # They would hide both.
            values[..., 0] += offset
        return values.to(device.torch_device, device.dtype).transpose(1, 2)

    query = drawn(shape.heads, shape.head_size, _QUERY_OFFSET)
    key = drawn(shape.key_heads, shape.head_size, _KEY_OFFSET)
    return query, key, drawn(shape.key_heads, shape.value_size or shape.head_size, 0.0)
