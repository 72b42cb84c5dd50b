"""Counts what the host asks of `meta`: the operations that would launch a kernel, and those that would wait for one."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._pytree import tree_leaves

from scripts.rehearsal.cuda_stand_ins import makes_the_host_wait
from scripts.rehearsal.meta_device import Watching, without_kernels
from scripts.rehearsal.placement import place_in_workers

aten = torch.ops.aten
_WITHOUT_A_KERNEL = (aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view, aten.set_)


class Counting(Watching):
    """An operation counts as one launch, and so does a replayed CUDA graph. Compiled graphs are counted apart."""

    def __init__(self) -> None:
        super().__init__()
        self.launches = 0
        self.compiled_calls = 0
        self.waits: Counter[str] = Counter()  # By place.
        self._is_in_a_graph = False

    @contextlib.contextmanager
    def from_zero(self) -> Iterator[None]:
        self.launches = self.compiled_calls = 0
        self.waits = Counter()
        with self, patch.multiple(torch, tensor=self._noting(torch.tensor), as_tensor=self._noting(torch.as_tensor)):
            yield

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        if any(isinstance(each, Tensor) and each.is_meta for each in tree_leaves((args, result))):
            if makes_the_host_wait(function, args) or _is_a_blocking_copy(function, args, kwargs, result):
                self.waits[place_in_workers()] += 1
            elif not (self._is_in_a_graph or function.is_view or function.overloadpacket in _WITHOUT_A_KERNEL):
                self.launches += 1
        return result

    def backend(self, graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
        """For `torch.compile`. Only Inductor knows how many kernels a graph becomes."""

        def counted(forward_or_backward: Callable[..., Any], _: object = None) -> Callable[..., Any]:
            def call(*inputs: Any) -> Any:
                self.compiled_calls += 1
                with patch.object(self, "_is_in_a_graph", True):
                    return forward_or_backward(*inputs)

            return call

        if graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
            return counted(without_kernels(graph, example_inputs))
        split = aot_autograd(fw_compiler=lambda part, _: make_boxed_func(counted(part)))
        return split(graph, example_inputs)

    def capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        def replay() -> Tensor:
            self.launches += 1
            with patch.object(self, "_is_in_a_graph", True):
                return run()

        return replay

    def _noting(self, make: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """On a GPU, a tensor of the host's numbers is a copy from pageable memory. `meta` dispatches none."""

        def noted(values: Any, *args: Any, **kwargs: Any) -> Tensor:
            made = make(values, *args, **kwargs)
            if made.is_meta and not isinstance(values, Tensor):
                self.waits[place_in_workers()] += 1
            return made

        return noted


def _is_a_blocking_copy(function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> bool:
    """In either direction."""
    if function is aten._to_copy.default:
        return bool(args[0].device != result.device and not kwargs.get("non_blocking"))
    if function is aten.copy_.default:
        return bool(args[0].device != args[1].device and not (any(args[2:]) or kwargs.get("non_blocking")))
    return False
