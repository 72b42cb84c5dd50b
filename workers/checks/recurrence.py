"""Compares recurrence over a tree, on the device and in its precision, with torch code in fp32 on each sequence."""

import importlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from workers.checks.verdict import Part, Verdict, judge, kernel_limit, relative_error
from workers.cluster.devices.device import Device
from workers.model.fast_paths import ScanShape
from workers.model.recurrence.scans import Convolution, GatedDelta, Mamba2, Scan
from workers.model.recurrence.tree import TreeRecurrence
from workers.tokens.prefix_tree import build_tree
from workers.tokens.upload import upload

# A prompt of over two chunks, a node that is shorter than a convolution, nested branches, and a second root.
_SEQUENCES = [np.r_[0:140, 200:202, 300:330], np.r_[0:140, 200:202, 400:405], np.r_[0:140, 500:510], np.r_[600:620]]
_DECAY_PER_TOKEN = 0.02  # So slow that a node's last token still reads its parent's state.


def shape_of(scan: Scan) -> ScanShape:
    sizes = tuple(tuple(each.shape[1:]) for each in scan.inputs)
    shape = ScanShape(scan.code.__name__, scan.FUNCTION, sizes)
    if isinstance(scan, Convolution):
        return shape._replace(span=scan.weight.shape[1], has_bias=scan.bias is not None, activation=scan.activation)
    return shape._replace(span=scan.chunk_size) if isinstance(scan, Mamba2) else shape


def check_recurrence(device: Device, shapes: Sequence[ScanShape], trains: bool = True) -> list[Verdict]:
    """The torch code is checked only if the kernels fail."""
    limit = kernel_limit(device.dtype)
    fused = judge(Part.RECURRENT_KERNELS, device, limit, lambda: _errors(device, shapes, True, trains))
    if not fused.problem:
        return [fused]
    return [fused, judge(Part.RECURRENT_TORCH, device, limit, lambda: _errors(device, shapes, False, trains))]


def _errors(device: Device, shapes: Sequence[ScanShape], may_fuse: bool, trains: bool) -> Iterator[float]:
    tree = build_tree(_SEQUENCES)
    recurrence = TreeRecurrence(tree.paths, device.torch_device, may_fuse)
    paths = [upload(path, device.torch_device) for path in tree.paths]
    for shape in shapes:
        scan = replace(drawn_scan(device, shape, len(tree.tokens)), may_fuse=may_fuse)
        leaves = [each.requires_grad_(trains) for each in (*scan.inputs, *scan.weights.values())]
        outputs, states = recurrence.recur_to_ends(scan)
        ours = outputs[torch.cat(paths)]
        exact = torch.cat([_alone(scan, path) for path in paths])
        yield relative_error(ours, exact)
        if trains:
            direction = exact.detach().to(ours.dtype)  # Along a random one, a weight's gradient would nearly cancel.
            exact_gradients = torch.autograd.grad(exact, leaves, direction.float())
            yield from map(relative_error, torch.autograd.grad(ours, leaves, direction), exact_gradients)
        else:
            yield _step_error(scan, paths, states)


def _step_error(scan: Scan, paths: list[Tensor], states: Tensor) -> float:
    """Of two more tokens for each sequence, one at a time."""
    added = torch.arange(2 * len(paths), device=states.device).view(2, -1)
    for tokens in added:
        outputs, states = replace(scan, inputs=tuple(each[tokens] for each in scan.inputs)).step(states)
    exact = [_alone(scan, torch.cat([path, own]))[-1] for path, own in zip(paths, added.T, strict=True)]
    return relative_error(outputs, torch.stack(exact))


def _alone(scan: Scan, path: Tensor) -> Tensor:
    weights = {name: weight.float() for name, weight in scan.weights.items()}
    plain = replace(scan.with_tensors(scan.inputs, weights), may_fuse=False)
    inputs = [each.float()[path][None] for each in scan.inputs]
    outputs, _ = plain.run(inputs, scan.zero_state().float(), path.new_full((1,), len(path)))
    return outputs[0]


def drawn_scan(device: Device, shape: ScanShape, tokens: int) -> Scan:
    """With each tensor in the dtype that a layer gives it."""
    generator = torch.Generator().manual_seed(0)

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device.torch_device, device.dtype)

    code = importlib.import_module(shape.file)
    inputs = [normal(tokens, *size) for size in shape.inputs]
    if shape.function == Convolution.FUNCTION:
        [[channels]] = shape.inputs
        bias = normal(channels) if shape.has_bias else None
        return Convolution(code, tuple(inputs), normal(channels, shape.span), bias, shape.activation)
    if shape.function == GatedDelta.FUNCTION:
        query, key, value, decay, rate = inputs
        log_decay = -_DECAY_PER_TOKEN * decay.float().sigmoid()
        return GatedDelta(code, (query, key, value, log_decay, rate.sigmoid()), normalizes=True)
    values, steps, keys, queries = inputs
    heads = values.shape[1]
    decay_rates = -_DECAY_PER_TOKEN * (1 + normal(heads).float().sigmoid())
    return Mamba2(code, (values, steps.float().sigmoid(), keys, queries), decay_rates, normal(heads), shape.span)
