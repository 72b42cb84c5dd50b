"""The Ray actor that owns one device and hosts every object that shares it.

Only its own process imports torch, so a driver can start it before having done so.
"""

import asyncio
import functools
import gc
import importlib
import socket
import sys
import traceback
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workers.cluster.devices.group import GroupSpec, Rendezvous
from workers.cluster.processes.threads import in_thread
from workers.cluster.runtime import scratch_folder

if TYPE_CHECKING:
    from workers.cluster.devices.device import Device


@dataclass(frozen=True)
class Resident:
    """As an argument, stands for the object of that name on the same device."""

    name: str


class DeviceHost:
    """All compute runs in order on one thread, which leaves the event loop free to take generation requests."""

    def __init__(self, rank: int, spec: GroupSpec, imports: Sequence[str] = ()) -> None:
        """`imports` are modules that its calls will need. It has time for them before the first one comes."""
        for module in ("workers.cluster.devices.joining", *imports):
            importlib.import_module(module)
        gc.freeze()  # Or each collection would go through all that was imported.
        self._rank = rank
        self._spec = spec
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="compute")
        self._residents: dict[str, Any] = {}

    async def open_rendezvous(self) -> Rendezvous:
        from workers.cluster.devices.ray_store import start_rendezvous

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
        from workers.cluster.devices.joining import forget_the_run

        device = self._residents["device"]
        self._residents = {"device": device}
        await self.run(forget_the_run, device)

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

    def _join(self, rendezvous: Rendezvous) -> "Device":
        from workers.cluster.devices.joining import join, open_store

        self._store = open_store(rendezvous, self._spec)  # torch would not keep a store written in Python alive.
        return join(self._store, self._rank, self._spec)
