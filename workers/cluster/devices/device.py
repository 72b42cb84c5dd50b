"""One device of a pool, as the objects on it see it."""

import os
import sys
from dataclasses import dataclass, field
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from configs.schema.trainer import Precision

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    dtype: torch.dtype  # Of compute.
    mesh: DeviceMesh
    timeout: timedelta = timedelta(minutes=10)  # Of collectives.
    deterministic: bool = False
    meshes: dict[object, DeviceMesh] = field(default_factory=dict)  # Those of layouts, once made.

    @property
    def rank(self) -> int:
        return self.mesh.get_local_rank()

    @property
    def world_size(self) -> int:
        return self.mesh.size()

    @property
    def kind(self) -> str:
        """Devices of one kind run the same kernels."""
        if self.torch_device.type == "cuda":
            return torch.cuda.get_device_name()
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"

    def release_memory(self) -> None:
        if self.torch_device.type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()


def interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(each.address == address for each in addresses)), None)


def use_interface_of(address: str) -> None:
    """gloo would take the address of the host's name, which is often a loopback one."""
    if name := interface_of(address):
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, name)


def join_group(store: dist.Store, rank: int, world_size: int, device_type: str, timeout: timedelta) -> DeviceMesh:
    if isinstance(store, dist.FileStore):  # All ranks are on this node.
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, LOOPBACK_INTERFACE)
    if device_type == "cuda":
        torch.cuda.set_device(0)  # Ray shows each worker only its own GPU.
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)
    return init_device_mesh(device_type, (world_size,))


def has_fast_bf16(device_type: str) -> bool:
    """Without instructions for it, bf16 is many times slower than fp32."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def agree_on_dtype(precision: Precision, device_type: str) -> torch.dtype:
    """`auto` is bf16 only if every device of the group has it."""
    wants_bf16 = precision == "bf16" or (precision == "auto" and has_fast_bf16(device_type))
    use_bf16 = torch.tensor(int(wants_bf16))
    dist.all_reduce(use_bf16, dist.ReduceOp.MIN)
    return torch.bfloat16 if use_bf16 else torch.float32
