"""A server's process on one node. A server that spans nodes has a part on each, and only the first takes requests."""

import asyncio
import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from configs.secrets import secret_values, watch
from rollout.engines.servers.command import DIALECTS, require_engine, server_command
from rollout.engines.servers.dialect import ServerSpec, Span
from rollout.engines.servers.interpreter import require_our_nccl
from rollout.engines.servers.process import ServerProcess, reserve_port
from workers.cluster.processes.cores import usable_cores
from workers.cluster.runtime import scratch_folder

_POLL_SECONDS = 0.1


class Site(NamedTuple):
    """Where a part runs."""

    address: str  # Of its node.
    gpus: Sequence[str]
    devices_on_node: int
    log: Path


class ServerPart:
    """The first lives in the server's own actor. Each of the others is an actor on its node."""

    def __init__(self) -> None:
        self._process: ServerProcess | None = None

    async def prepare(self, spec: ServerSpec, site: Site, key: str) -> None:
        watch([*secret_values(spec.config), *secret_values(spec.model)])
        require_engine(spec.config, spec.section)
        if spec.config.checkpoint_engine.backend == "nccl":
            require_our_nccl(spec.config, spec.section)
        self._spec = spec
        self._site = site
        self._key = key
        self._reservation = reserve_port()

    @property
    def port(self) -> int:
        return int(self._reservation.getsockname()[1])

    @property
    def process(self) -> ServerProcess:
        assert self._process, "it has been started"
        return self._process

    async def start(self, span: Span | None) -> None:
        spec = dataclasses.replace(self._spec, span=span)
        threads = max(1, usable_cores() // self._site.devices_on_node)
        command, environment = server_command(spec, self.port, Path(tempfile.mkdtemp(dir=scratch_folder())), threads)
        environment[DIALECTS[spec.config.name].key_variable] = self._key
        environment["CUDA_VISIBLE_DEVICES"] = ",".join(self._site.gpus)
        self._process = ServerProcess(command, environment, self._site.log)

    async def last_line(self) -> str:
        return self.process.log_tail(1)

    async def report(self) -> str:
        """For an error's text."""
        process = self.process
        ended = "" if process.exit_code is None else f"It exited with code {process.exit_code}. "
        return f"{ended}The end of {process.log}:\n{process.log_tail(25)}"

    async def until_ended(self) -> None:
        process = self.process
        while process.exit_code is None:
            await asyncio.sleep(_POLL_SECONDS)

    async def kill(self) -> None:
        await asyncio.to_thread(self.process.kill)

    async def stop(self) -> None:
        if self._process:
            await asyncio.to_thread(self._process.stop)
            self._reservation.close()
