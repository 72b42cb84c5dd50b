"""Makes `meta` a device that the trainer can run on: it has shapes and no memory, and it is not the CPU."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # Registers the collectives for meta tensors.
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_init, _fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

from workers.cluster.devices.device import Device

META = torch.device("meta")
aten = torch.ops.aten


class Watching(TorchDispatchMode):
    """Sees each operation on plain tensors, also in compiled functions and in the backward pass."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # It comes back as plain operations and collectives.
        return self.run(function, args, kwargs or {})

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class _MetaDevice(Watching):
    """Whatever the host reads from it is zero."""

    def __init__(self) -> None:
        super().__init__()
        self._layouts: dict[Hashable, tuple[torch.Size, tuple[int, ...], torch.dtype]] = {}

    def run(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if function is aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        if function is aten._to_copy.default and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        if function is aten.copy_.default and args[0].is_cpu and args[1].is_meta:
            return args[0].zero_()
        if function is aten.nonzero.default and args[0].is_meta:
            return args[0].new_empty((0, args[0].dim()), dtype=torch.int64)
        if function.namespace != "aten" or function.is_view or function._schema.is_mutable:
            return function(*args, **kwargs)
        return self._new_tensor(function, args, kwargs)

    def _new_tensor(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """torch works out most results' shapes in slow Python, and every layer would repeat that."""
        call = (function, _described(args), _described(list(kwargs.items())))
        if call in self._layouts:
            shape, strides, dtype = self._layouts[call]
            return torch.empty_strided(shape, strides, dtype=dtype, device=META)
        result = function(*args, **kwargs)
        if type(result) is Tensor and result.is_meta:
            self._layouts[call] = (result.shape, result.stride(), result.dtype)
        return result


def _described(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype, argument.device
    if isinstance(argument, list | tuple):
        return tuple(map(_described, argument))
    return repr(argument)


@contextlib.contextmanager
def meta_device(rank: int = 0, world_size: int = 1) -> Iterator[Device]:
    """One rank of a pool whose collectives move nothing. A process can be only one: DTensor caches meshes."""
    warnings.filterwarnings("ignore", "Set timeout")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    with (
        patch.object(torch, "meta", torch.cpu, create=True),  # FSDP finds a device's streams under its name.
        patch.object(torch.cpu.Stream, "record_event", lambda _: torch.cpu.Event()),
        patch.object(torch.accelerator, "current_stream", torch.cpu.current_stream),
        patch.object(_fully_shard, "_get_device_from_mesh", lambda _: META),
        patch.object(_fsdp_init, "_move_states_to_device", lambda *_: None),  # It cannot. The trainer moves them too.
        patch.object(FSDPParamGroup, "_validate_no_meta_params", lambda _: None),
        patch.object(dist, "batch_isend_irecv", lambda _: []),
        patch("torch.optim.adam._device_dtype_check_for_fused", lambda *_: None),
    ):
        device = Device(META, torch.bfloat16, init_device_mesh("meta", (world_size,)))
        with _MetaDevice():
            yield device
    dist.destroy_process_group()


def without_kernels(graph: torch.fx.GraphModule, example_inputs: list[Tensor]) -> Callable[..., Any]:
    """A backend for `torch.compile`. It runs a graph as it is, or a stand-in if the graph is tree attention."""
    if not graph.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        return graph.forward
    names = [node.name.lower() for node in graph.graph.find_nodes(op="placeholder")]

    gives_lse = len(graph.graph.output_node().all_input_nodes) == 2

    def stand_in(*inputs: Any) -> list[Tensor]:
        query, key, value = (inputs[names.index(f"l_{name}_")] for name in ("query", "key", "value"))
        torch.cat([each.flatten() for each in inputs if isinstance(each, Tensor) and each.dim()])  # One reads them all.
        output = query[..., :1] + key[:, :1, :, :1] + value[:, :1]
        return [output, output.float().sum(-1)] if gives_lse else [output]

    return stand_in
