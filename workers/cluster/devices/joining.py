"""Makes this process a device of its pool, and readies it for another run."""

import contextlib
import gc
from pathlib import Path

import ray
import torch
import torch.distributed as dist

from workers.cluster.devices.allocator import prefer_expandable_segments
from workers.cluster.devices.device import Device, agree_on_dtype, join_group, use_interface_of
from workers.cluster.devices.group import GroupSpec, Rendezvous
from workers.cluster.devices.host_allocator import return_freed_memory
from workers.cluster.devices.ray_store import RayStore
from workers.cluster.processes.cores import usable_cores


def open_store(rendezvous: Rendezvous, spec: GroupSpec) -> dist.Store:
    if isinstance(rendezvous, Path):
        return dist.FileStore(str(rendezvous), spec.world_size)
    return RayStore(rendezvous, spec.timeout)


def join(store: dist.Store, rank: int, spec: GroupSpec) -> Device:
    torch.set_num_threads(max(1, usable_cores() // spec.devices_per_node))
    if spec.is_bridged or isinstance(store, RayStore):  # NCCL picks its interface once in a process.
        use_interface_of(ray.util.get_node_ip_address())
    mesh = join_group(store, rank, spec.world_size, spec.device_type, spec.timeout)
    if spec.device_type == "cuda":
        prefer_expandable_segments()
    else:
        _add_up_in_one_order()
    return Device(
        torch.device(spec.device_type),
        agree_on_dtype(spec.precision, spec.device_type),
        mesh,
        spec.timeout,
        spec.deterministic,
    )


def _add_up_in_one_order() -> None:
    """Otherwise threads race to add the gradients of a row that was indexed twice, such as a shared prompt's last."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def forget_the_run(device: Device) -> None:
    """The next run gets the memory, its own peaks, and the compiler's whole allowance of graphs."""
    torch.compiler.reset()
    gc.collect()
    device.release_memory()
    return_freed_memory()
    if device.torch_device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):  # Only Linux can reset the peak of resident memory.
        Path("/proc/self/clear_refs").write_text("5")
