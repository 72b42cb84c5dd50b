"""Compiles tree attention, forward and backward, down to each GPU's machine code, and checks its shared memory.

Triton keeps what it compiles in its own cache, so only a changed kernel costs time again.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from scripts.rehearsal.dense import CAPPED, USUAL, WITH_SINKS, Variant
from scripts.rehearsal.findings import Finding
from scripts.rehearsal.lowering import SHARED_KIB, Kernel, tree_kernels
from workers.tokens.prefix_tree import build_tree

_TOKENS = 600
_WARP_SIZE = 32


class Case(NamedTuple):
    capability: int
    head_size: int
    dtype: torch.dtype = torch.bfloat16
    variant: Variant = USUAL


QUICK = [Case(86, 256)]
WHOLE = [Case(*each) for each in itertools.product(SHARED_KIB, (64, 128, 256))]
# On the target with the least memory: fp32, a head that is no power of two, and the smallest tiles.
WHOLE += [Case(86, size, torch.float32) for size in (64, 128, 256)] + [Case(86, 96), Case(86, 512)]
# The heads of Gemma 2, gpt-oss and DeepSeek V3.
WHOLE += [Case(capability, 256, variant=CAPPED) for capability in SHARED_KIB]
WHOLE += [Case(capability, 64, variant=WITH_SINKS) for capability in SHARED_KIB]
WHOLE += [Case(capability, 192, variant=Variant(value_size=128)) for capability in SHARED_KIB]


def rehearse(quick: bool) -> Iterator[Finding]:
    return map(check, QUICK if quick else WHOLE)


def check(case: Case) -> Finding:
    shapes = [(1, heads, _TOKENS, case.head_size) for heads in (8, 4, 4)]
    kernels = tree_kernels(build_tree([np.arange(_TOKENS)]), shapes, case.dtype, case.capability, variant=case.variant)
    forward, backward = (_shared_kib(kernel, case.capability) for kernel in kernels)
    limit = SHARED_KIB[case.capability]
    return Finding(
        f"sm_{case.capability}, heads of {case.head_size}, {str(case.dtype).removeprefix('torch.')}{case.variant}",
        f"forward {forward:.0f} KiB, backward {backward:.0f} KiB, limit {limit} KiB",
        max(forward, backward) > limit,
    )


def _shared_kib(kernel: Kernel, capability: int) -> float:
    """It must fit as it is: only later versions of Inductor try again with one stage."""
    source = triton.compiler.ASTSource(kernel.function, kernel.signature, attrs=kernel.alignments)
    target = GPUTarget("cuda", capability, _WARP_SIZE)
    compiled = triton.compile(source, target, {"num_warps": kernel.warps, "num_stages": kernel.stages})
    return float(compiled.metadata.shared) / 1024
