"""The Ray actor that owns one device and hosts every object that shares it."""

import asyncio
import contextlib
import functools
import gc
import socket
import sys
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeAlias

import ray
import torch
import torch.distributed as dist
from ray.actor import ActorHandle

from configs.schema.trainer import Precision
from workers.cluster.devices.allocator import prefer_expandable_segments
from workers.cluster.devices.device import Device, agree_on_dtype, join_group, use_interface_of
from workers.cluster.devices.ray_store import RayStore, start_rendezvous
from workers.cluster.processes.cores import usable_cores
from workers.cluster.processes.threads import in_thread
from workers.cluster.runtime import scratch_folder

Rendezvous: TypeAlias = "Path | ActorHandle[Any]"


@dataclass(frozen=True)
class GroupSpec:
    world_size: int
    devices_per_node: int
    device_type: str
    precision: Precision
    timeout: timedelta
    deterministic: bool
    is_bridged: bool = False  # Whether it joins a pool that may be on other nodes.


@dataclass(frozen=True)
class Resident:
    """As an argument, stands for the object of that name on the same device."""

    name: str


class DeviceHost:
    """All compute runs in order on one thread, which leaves the event loop free to take generation requests."""

    def __init__(self, rank: int, spec: GroupSpec) -> None:
        self._rank = rank
        self._spec = spec
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="compute")
        self._store: RayStore | None = None
        self._residents: dict[str, Any] = {}

    async def open_rendezvous(self) -> Rendezvous:
        if self._spec.world_size == self._spec.devices_per_node:  # On one node a file will do.
            return scratch_folder() / f"rendezvous-{uuid.uuid4().hex}"
        return start_rendezvous()

    async def join(self, rendezvous: Rendezvous) -> None:
        self._residents["device"] = await self.run(self._join, rendezvous)

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.wrap_future(self._thread.submit(functools.partial(function, *self._resolved(args))))

    async def host(self, name: str, factory: Callable[..., Any], *args: Any) -> None:
        self._residents[name] = await self.run(factory, *args)

    async def clear(self) -> None:
        device = self._residents["device"]
        self._residents = {"device": device}
        await self.run(_forget_the_run, device)

    async def run_now(self, function: Callable[..., None], *args: Any) -> None:
        function(*self._resolved(args))

    async def run_aside(self, function: Callable[..., Any], *args: Any) -> Any:
        return await asyncio.wrap_future(in_thread(functools.partial(function, *self._resolved(args))))

    async def whereabouts(self) -> str:
        """What the compute thread is running."""
        [thread] = self._thread._threads
        frame = traceback.extract_stack(sys._current_frames()[thread.ident or 0])[-1]
        file = "/".join(Path(frame.filename).parts[-2:])
        return f"on {socket.gethostname()}, in {frame.name} at {file}:{frame.lineno}"

    async def submit(
        self,
        queue: Callable[[Any, Any], Future[Any]],
        work: Callable[[Any], None] | None,
        resident: Resident,
        argument: Any,
    ) -> Any:
        """`queue` is thread-safe, and returns a future that `work`, or a later call, fulfils on the compute thread."""
        future = queue(self._residents[resident.name], argument)
        if work:
            self._thread.submit(work, self._residents[resident.name])
        return await asyncio.wrap_future(future)

    def _resolved(self, args: tuple[Any, ...]) -> list[Any]:
        return [self._residents[arg.name] if isinstance(arg, Resident) else arg for arg in args]

    def _join(self, rendezvous: Rendezvous) -> Device:
        spec = self._spec
        torch.set_num_threads(max(1, usable_cores() // spec.devices_per_node))
        store: dist.Store
        if spec.is_bridged or not isinstance(rendezvous, Path):  # NCCL picks its interface once in a process.
            use_interface_of(ray.util.get_node_ip_address())
        if isinstance(rendezvous, Path):
            store = dist.FileStore(str(rendezvous), spec.world_size)
        else:
            self._store = RayStore(rendezvous, spec.timeout)
            store = self._store
        mesh = join_group(store, self._rank, spec.world_size, spec.device_type, spec.timeout)
        if spec.device_type == "cuda":
            prefer_expandable_segments()
        return Device(
            torch.device(spec.device_type),
            agree_on_dtype(spec.precision, spec.device_type),
            mesh,
            spec.timeout,
            spec.deterministic,
        )


def _forget_the_run(device: Device) -> None:
    """The next run gets the memory, its own peaks, and the compiler's whole allowance of graphs."""
    torch.compiler.reset()
    gc.collect()
    device.release_memory()
    if device.torch_device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    with contextlib.suppress(OSError):  # Only Linux can reset the peak of resident memory.
        Path("/proc/self/clear_refs").write_text("5")
