"""The Ray actor that launches one server and owns it. All requests go through it, so loopback is enough."""

import asyncio
import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from configs.errors import LockstepError
from rollout.servers.command import DIALECTS, server_command, server_python
from rollout.servers.connection import Connection, ServerFault
from rollout.servers.dialect import Call, ServerSpec
from rollout.servers.process import ServerProcess, free_port
from workers.cluster.cores import usable_cores
from workers.cluster.runtime import scratch_folder
from workers.decoding.requests import Generation, Request


class Server:
    async def launch(self, spec: ServerSpec, log: Path, key: str, gpus: Sequence[str], devices_on_node: int) -> None:
        self._spec, dialect, port = spec, DIALECTS[spec.config.name], free_port()
        _require_engine(server_python(spec.config), spec.config.name, f"{spec.section}.server_python")
        scratch = Path(tempfile.mkdtemp(dir=scratch_folder()))
        command, environment = server_command(spec, port, scratch, max(1, usable_cores() // devices_on_node))
        environment |= {dialect.key_variable: key, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}
        self._process = ServerProcess(command, environment, log)
        self._connection = Connection(f"http://127.0.0.1:{port}", key, dialect, spec)
        self._last_words, self._last_spoke = "", time.monotonic()

    async def startup_status(self) -> str | None:
        """None when it is ready, and until then the last line of its log."""
        with self._reporting_faults():
            if self._process.exit_code is not None:
                raise ServerFault("did not start")
            if await self._connection.is_healthy():
                return None
            if (words := self._process.log_tail(1)) != self._last_words:
                self._last_words, self._last_spoke = words, time.monotonic()
            if time.monotonic() - self._last_spoke > (limit := self._spec.config.server_timeout):
                raise ServerFault(f"logged nothing for {limit:g} s ({self._spec.section}.server_timeout)")
            return self._last_words

    async def generate(self, request: Request, weight_version: str | None) -> Generation:
        with self._reporting_faults():
            return await self._connection.generate(request, weight_version)

    async def classify(self, ids: list[int]) -> list[float]:
        with self._reporting_faults():
            return await self._connection.classify(ids)

    async def control(self, calls: Sequence[Call]) -> None:
        with self._reporting_faults():
            await self._connection.control(calls)

    async def stop(self) -> None:
        if hasattr(self, "_connection"):
            await self._connection.close()
            await asyncio.to_thread(self._process.stop)

    @contextlib.contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        try:
            yield
        except ServerFault as fault:
            process = self._process
            ended = "" if process.exit_code is None else f" It exited with code {process.exit_code}."
            raise LockstepError(
                f"The {self._spec.config.name} server {fault}.{ended} The end of {process.log}:\n{process.log_tail(25)}"
            ) from None


def _require_engine(python: str, engine: str, key: str) -> None:
    probe = f"import importlib.util, sys; sys.exit(not importlib.util.find_spec('{engine}'))"
    try:
        missing = subprocess.run([python, "-c", probe], cwd="/", timeout=120).returncode
    except (OSError, subprocess.TimeoutExpired) as error:
        raise LockstepError(f"{key}: cannot run {python}. {error}") from None
    if missing:
        raise LockstepError(
            f"{engine} is not installed for {python}. Run `scripts/install_engine {engine}` (with --cpu to test "
            f"without a GPU), and set {key} to the path that it prints."
        )
