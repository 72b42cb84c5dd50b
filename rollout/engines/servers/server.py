"""The Ray actor that launches one server and owns it. All requests go through it, so loopback is enough."""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from configs.errors import LockstepError
from configs.secrets import secret_values, watch
from rollout.engines.servers.command import DIALECTS, require_engine, server_command
from rollout.engines.servers.connection import Connection, ServerFault, Unresponsive
from rollout.engines.servers.dialect import Call, ServerSpec
from rollout.engines.servers.interpreter import require_our_nccl
from rollout.engines.servers.process import ServerProcess, reserve_port
from workers.cluster.faults import WorkerLost
from workers.cluster.processes.cores import usable_cores
from workers.cluster.runtime import scratch_folder
from workers.decoding.requests import Generation, Request

T = TypeVar("T")
_RESTARTS_PER_REQUEST = 2  # More would suggest that the request is what kills it.


class Server:
    """When its process is lost, requests wait here while the fleet brings a new one up, and are then sent again."""

    async def launch(self, spec: ServerSpec, log: Path, key: str, gpus: Sequence[str], devices_on_node: int) -> None:
        watch([*secret_values(spec.config), *secret_values(spec.model)])
        require_engine(spec.config, spec.section)
        if spec.config.checkpoint_engine.backend == "nccl":
            require_our_nccl(spec.config, spec.section)
        self._reservation = reserve_port()
        self._spec = spec
        self._log = log
        self._key = key
        self._gpus = gpus
        self._threads = max(1, usable_cores() // devices_on_node)
        self._losses: asyncio.Queue[str | None] = asyncio.Queue()
        self._in_flight: set[asyncio.Task[Any]] = set()
        self._given_up = ""  # Why, if it was lost and could not be restarted.
        self._last_words = ""
        self._usable = asyncio.Event()
        self._usable.set()
        self._start()

    async def address(self) -> tuple[str, str]:
        """Its URL on its own node, and its key."""
        return self._url, self._key

    async def next_loss(self) -> str | None:
        """Waits until the process is lost, and says how. None once it is stopped."""
        return await self._losses.get()

    async def relaunch(self) -> None:
        await self._connection.close()
        await asyncio.to_thread(self._process.kill)
        self._start()

    async def resume(self, failure: str = "") -> None:
        self._given_up = failure
        self._usable.set()

    async def until_usable(self) -> None:
        if self._process.exit_code is not None and not self._given_up:
            self._lose(ServerFault("has died"))
        await self._usable.wait()
        if self._given_up:
            raise WorkerLost(self._given_up)

    async def startup_status(self) -> str | None:
        """None when it is ready, and until then the last line of its log."""
        with self._reporting_faults():
            if self._process.exit_code is not None:
                raise ServerFault("did not start")
            if await self._connection.is_healthy():
                return None
            words = self._process.log_tail(1)
            if words != self._last_words:
                self._heard(words)
            limit = self._spec.config.server_timeout
            if time.monotonic() - self._last_spoke > limit:
                raise ServerFault(f"logged nothing for {limit:g} s ({self._spec.section}.server_timeout)")
            return self._last_words

    async def generate(self, request: Request, weight_version: str | None) -> Generation:
        return await self._across_restarts(lambda: self._connection.generate(request, weight_version))

    async def classify(self, ids: list[int]) -> list[float]:
        return await self._across_restarts(lambda: self._connection.classify(ids))

    async def control(self, calls: Sequence[Call]) -> None:
        with self._reporting_faults():
            await self._connection.control(calls)

    async def stop(self) -> None:
        if hasattr(self, "_connection"):
            self._losses.put_nowait(None)
            await self._connection.close()
            await asyncio.to_thread(self._process.stop)
            self._reservation.close()

    def _start(self) -> None:
        spec = self._spec
        dialect = DIALECTS[self._spec.config.name]
        port = self._reservation.getsockname()[1]
        command, environment = server_command(spec, port, Path(tempfile.mkdtemp(dir=scratch_folder())), self._threads)
        environment |= {dialect.key_variable: self._key, "CUDA_VISIBLE_DEVICES": ",".join(self._gpus)}
        self._process = ServerProcess(command, environment, self._log)
        self._url = f"http://127.0.0.1:{port}"
        self._connection = Connection(self._url, self._key, dialect, spec)
        self._heard("")

    def _heard(self, words: str) -> None:
        self._last_words = words
        self._last_spoke = time.monotonic()

    async def _across_restarts(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        for _ in range(_RESTARTS_PER_REQUEST + 1):
            await self.until_usable()
            task = asyncio.create_task(self._unless_lost(attempt))
            self._in_flight.add(task)
            try:
                await asyncio.wait([task])
            finally:
                self._in_flight.discard(task)
                task.cancel()
            if not task.cancelled():
                return task.result()
        raise WorkerLost(self._described(ServerFault(f"was lost {_RESTARTS_PER_REQUEST + 1} times during one request")))

    async def _unless_lost(self, attempt: Callable[[], Coroutine[Any, Any, T]]) -> T:
        with self._reporting_faults():
            try:
                return await attempt()
            except ServerFault as fault:
                # A server whose engine has died answers with errors for a moment.
                if not isinstance(fault, Unresponsive) and await self._connection.is_healthy():
                    raise
                self._lose(fault)
                raise asyncio.CancelledError from None

    def _lose(self, fault: ServerFault) -> None:
        if self._usable.is_set():
            self._usable.clear()
            self._losses.put_nowait(self._described(fault))
            for task in self._in_flight:
                task.cancel()

    @contextlib.contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except ServerFault as fault:
            kind = WorkerLost if isinstance(fault, Unresponsive) else LockstepError
            raise kind(self._described(fault)) from None

    def _described(self, fault: ServerFault) -> str:
        process = self._process
        ended = "" if process.exit_code is None else f" It exited with code {process.exit_code}."
        return f"The {self._spec.config.name} server {fault}.{ended} The end of {process.log}:\n{process.log_tail(25)}"
