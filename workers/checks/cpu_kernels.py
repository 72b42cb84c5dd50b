"""Compares the CPU's kernels for a decoding step with plain code in fp64."""

from collections.abc import Iterator, Sequence

import torch
from torch.nn import functional

from workers.checks.attention import step_errors
from workers.checks.verdict import Part, Verdict, judge, kernel_limit, relative_error
from workers.cluster.devices.device import Device
from workers.decoding.cpu_kernels import ProductKernel, attention_kernel, product_kernel
from workers.model.fast_paths import AttentionShape


def check_cpu_kernels(device: Device, shapes: Sequence[AttentionShape]) -> list[Verdict]:
    """There is no verdict where there is no such kernel."""
    if device.torch_device.type != "cpu":
        return []
    verdicts = []
    limit = kernel_limit(device.dtype)
    if attended := [shape for shape in shapes if attention_kernel(shape.head_size, device.dtype)]:
        verdicts.append(judge(Part.STEP_ATTENTION, device, limit, lambda: step_errors(device, attended)))
    if products := product_kernel(device.dtype):
        verdicts.append(judge(Part.STEP_PRODUCTS, device, limit, lambda: _product_errors(products)))
    return verdicts


def _product_errors(kernel: ProductKernel) -> Iterator[float]:
    """With each size of tile, and a last panel that is not full."""
    generator = torch.Generator().manual_seed(0)
    inputs, weight, bias = (torch.randn(shape, generator=generator) for shape in [(20, 70), (200, 70), (200,)])
    exact = functional.linear(inputs.double(), weight.double(), bias.double())
    linear = kernel.linear(weight, bias)
    for tokens in (*range(1, 7), len(inputs)):
        yield relative_error(linear(inputs[:tokens]), exact[:tokens])
