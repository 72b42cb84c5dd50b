"""What every sandbox offers, and what comes back from it."""

import asyncio
from dataclasses import dataclass
from typing import Literal, Protocol

PIPE_BYTES = 2**16


@dataclass(frozen=True)
class Execution:
    outcome: Literal["finished", "failed", "timeout", "output_limit"]  # "finished" is exit code 0.
    stdout: str
    stderr: str
    may_have_stalled: bool = False  # Its time ran out with a full pipe of output, which the sandbox was not reading.


class SandboxOutage(Exception):
    """The sandbox itself failed, so nothing is known about the program."""


class Sandbox(Protocol):
    concurrency: int

    async def run(self, code: str, stdin: str = "") -> Execution:
        """Runs Python source once a slot is free. The wait does not count against the program."""


class Slots:
    """A concurrency limit that may serve one event loop after another, which a semaphore cannot."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._loop: asyncio.AbstractEventLoop | None = None

    def take(self) -> asyncio.Semaphore:
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop = loop
            self._semaphore = asyncio.Semaphore(self._count)
        return self._semaphore


def utf8(text: str) -> bytes:
    """A lone surrogate in a program must not become the sandbox's failure."""
    return text.encode(errors="replace")
