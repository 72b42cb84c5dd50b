"""The Triton kernels that Inductor generates for tree attention on a given GPU, found on `meta` tensors.

Inductor has no public way to do this without the GPU, so this file patches private parts of the pinned torch.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import choices, ir
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.triton_utils import config_of, signature_to_meta
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.select_algorithm import TritonTemplateKernel
from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic
from torch._inductor.virtualized import V

from scripts.rehearsal.compiling import compiled_by
from scripts.rehearsal.dense import USUAL, Variant
from workers.model.attention import flex_tree
from workers.tokens.prefix_tree import PrefixTree

# By compute capability: what one block of threads may have, from the CUDA programming guide.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@dataclass
class Kernel:
    name: str
    signature: dict[str, str]
    alignments: Any  # Without them Triton does not load ahead, and needs as little as a third of the shared memory.
    sizes: dict[str, int]  # The arguments that are not tensors.
    grid: tuple[int, ...]
    warps: int
    stages: int
    function: Any = None


def tree_kernels(
    tree: PrefixTree,
    shapes: Sequence[Sequence[int]],
    dtype: torch.dtype,
    capability: int,
    window: int | None = None,
    variant: Variant = USUAL,
) -> tuple[Kernel, Kernel]:
    """The forward and the backward kernel. `shapes` are those of the query, the key and the value."""
    inputs = [torch.empty(shape, dtype=dtype, device="meta", requires_grad=True) for shape in shapes]
    query, key, value = inputs
    value = value[..., : variant.value_size or None]
    backend = aot_autograd(fw_compiler=_lower, bw_compiler=_lower_backward, decompositions=select_decomp_table())
    with compiled_by(backend), _posing_as(capability), _collecting() as kernels:
        attention = flex_tree.FlexTreeAttention(tree, torch.device("meta"))
        attention.attend(query, key, value, variant.softmax(query, window)).sum().backward()
    forward, backward = kernels
    return forward, backward


def _lower(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    fake_mode = torch._guards.detect_fake_mode(inputs)
    assert fake_mode
    lowering = GraphLowering(graph, inputs, shape_env=fake_mode.shape_env)
    with V.set_graph_handler(lowering), V.set_fake_mode(fake_mode):
        lowering.run(*inputs)
    return make_boxed_func(graph.forward)


def _lower_backward(graph: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """Nothing reads the gradients, and torch's stand-in for the kernel would go through a cap score by score."""
    _lower(graph, inputs)
    outputs: Any = graph.graph.output_node().args[0]
    return make_boxed_func(lambda *_: [None] * len(outputs))


@contextlib.contextmanager
def _posing_as(capability: int) -> Iterator[None]:
    with (
        patch("torch.cuda.get_device_capability", lambda *_: divmod(capability, 10)),
        patch.object(flex_tree, "shared_memory", lambda _: SHARED_KIB[capability] * 1024),
        patch.object(choices.InductorChoices, "get_config_heuristics", lambda *_: CUDAConfigHeuristic()),
        patch("torch._inductor.graph.should_assume_input_aligned", lambda _: True),
        patch.object(ir.Reduction, "num_splits", lambda *_: (ir.ReductionHint.DEFAULT, 1)),
    ):
        yield


@contextlib.contextmanager
def _collecting() -> Iterator[list[Kernel]]:
    kernels: list[Kernel] = []
    real_load = PyCodeCache.load

    def plain_decorator(template: Any) -> str:
        """Inductor's own would ask the driver about the GPU."""
        kernels.append(_described(template))
        return "@triton.jit"

    def load(*args: Any, **kwargs: Any) -> Any:
        module = real_load(*args, **kwargs)
        kernels[-1].function = getattr(module, kernels[-1].name)
        return module

    with patch.object(TritonTemplateKernel, "jit_lines", plain_decorator), patch.object(PyCodeCache, "load", load):
        yield kernels


def _described(template: Any) -> Kernel:
    names, _, arguments, _ = template.args.python_argdefs()
    value_of = V.graph.sizevars.optimization_hint
    return Kernel(
        name=template.kernel_name,
        signature=signature_to_meta(arguments, size_dtype=template.index_dtype, argdefs=names, is_template=True),
        alignments=config_of(arguments),
        sizes={name: value_of(size) for size, name in template.args.sizevars.items()},
        grid=template.grid_fn(*map(value_of, template.call_sizes), template.meta),
        warps=template.num_warps,
        stages=template.num_stages,
    )
