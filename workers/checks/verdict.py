"""What a check on a device found."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from configs.errors import LockstepError, summarize_with_ending
from workers.cluster.devices.device import Device
from workers.cluster.faults import is_out_of_memory
from workers.model.fast_paths import FastPaths


class Part(Enum):
    """Each with its name, and with what runs in its place if it fails."""

    TREE_KERNEL = "tree attention", "SDPA per tree node"
    SDPA_PER_NODE = "SDPA per tree node", "one sequence a pass"
    STEP_ATTENTION = "the C kernel for a decoding step's attention", "the kernels of torch"
    STEP_PRODUCTS = "the C kernel for a decoding step's products", "those of oneDNN"
    RECURRENT_KERNELS = "the kernels of recurrent layers", "the torch code of transformers"
    RECURRENT_TORCH = "the torch code of recurrent layers", "one sequence a pass"
    FUSED_HEAD = "the fused head", "the same chunks, not compiled"
    CHUNKED_HEAD = "the chunked head", "the model's own head, one sequence a pass"
    COMPILED_LAYERS = "compiled layers", "the same layers, not compiled"
    PINNED_OFFLOAD = "pinned offloading", "copies that the host waits for"
    DEVICE_NOISE = "sampling noise on the device", "the same noise, made on the host"
    DECODER = "the embedded decoder", "the model's own forward, one sequence at a time"
    GRAPHS = "decoding with CUDA graphs", "the same steps without graphs"

    def __init__(self, title: str, fall_back: str) -> None:
        self.title = title
        self.fall_back = fall_back


# The field of `FastPaths` that a failed part turns off.
_SWITCHES = {
    Part.TREE_KERNEL: "tree_kernel",
    Part.STEP_ATTENTION: "attention_in_c",
    Part.STEP_PRODUCTS: "products_in_c",
    Part.RECURRENT_KERNELS: "fused_scans",
    Part.FUSED_HEAD: "fused_head",
    Part.COMPILED_LAYERS: "compiled_layers",
    Part.PINNED_OFFLOAD: "pinned_offload",
    Part.DEVICE_NOISE: "device_noise",
    Part.CHUNKED_HEAD: "chunked_head",
}


@dataclass(frozen=True)
class Verdict:
    part: Part
    device_kind: str
    error: float  # The largest relative one. NaN if the part did not run.
    problem: str = ""  # Empty if the part can be trusted.

    def __str__(self) -> str:
        outcome = f"{self.problem}. The run goes on with {self.part.fall_back}" if self.problem else "it passed"
        return f"The start-up check of {self.part.title} on {self.device_kind}: {outcome}."


def failed_parts(verdicts: Iterable[Verdict]) -> set[Part]:
    return {verdict.part for verdict in verdicts if verdict.problem}


def without_parts(fast_paths: FastPaths, failed: Collection[Part]) -> FastPaths:
    """With the fall-back of each failed part."""
    switched_off: dict[str, Any] = {switch: False for part, switch in _SWITCHES.items() if part in failed}
    fast_paths = dataclasses.replace(fast_paths, **switched_off)
    if any(part in failed for part in (Part.SDPA_PER_NODE, Part.RECURRENT_TORCH, Part.CHUNKED_HEAD, Part.DECODER)):
        fast_paths = dataclasses.replace(fast_paths, packing=False, why_not="a check failed")
    return fast_paths


def judge(part: Part, device: Device, limit: float, errors: Callable[[], Iterable[float]]) -> Verdict:
    """`errors` runs the part, and gives its relative errors against plain code."""
    try:
        worst = float(torch.tensor(list(errors())).max())  # Unlike Python's max, it keeps a NaN.
    except Exception as error:  # Compilers and kernels fail in many ways.
        if is_out_of_memory(error) or isinstance(error, LockstepError):
            raise
        return Verdict(part, device.kind, math.nan, f"it raised {summarize_with_ending(error).rstrip('.')}")
    if worst <= limit:
        return Verdict(part, device.kind, worst)
    return Verdict(part, device.kind, worst, f"it differs from plain code by {worst:.2g}, and the limit is {limit:g}")


def kernel_limit(dtype: torch.dtype) -> float:
    """On the same inputs, a sound kernel differs from fp64 by a few roundings."""
    return 1e-3 if dtype == torch.float32 else 2e-2


def relative_error(ours: Tensor, exact: Tensor) -> float:
    return float((ours.detach().double() - exact.detach()).norm() / exact.detach().norm())
