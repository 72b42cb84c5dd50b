"""Runs a program that cannot outlive the call, or this process."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from workers.cluster.processes.threads import in_thread

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_TAIL_BYTES = 4000


class Ended(NamedTuple):
    exit_code: int
    last_output: str


async def run_process(words: Sequence[str], folder: Path, variables: Mapping[str, str], given: bytes) -> Ended:
    """Whether it returns or is cancelled, no descendant of the program is left."""
    watched, lifeline = os.pipe()
    ending = None
    try:
        with tempfile.TemporaryFile() as stdin:  # Unlike a pipe, it does not wait for a reader.
            stdin.write(given)
            stdin.seek(0)
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", _SUPERVISOR, str(watched), *words],
                cwd=folder,
                env=variables,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[watched],
                start_new_session=True,  # The supervisor must outlive this process's group, to clean up.
            )
        ending = asyncio.wrap_future(in_thread(lambda: _until_ended(process)))
        ended: Ended = await asyncio.shield(ending)
        return ended
    finally:
        os.write(lifeline, b".")  # A fork of this process may hold the pipe open.
        os.close(lifeline)
        os.close(watched)
        if ending:
            await asyncio.wait([ending])


def _until_ended(process: "subprocess.Popen[bytes]") -> Ended:
    assert process.stdout
    tail = b""
    with contextlib.closing(process.stdout):
        while data := os.read(process.stdout.fileno(), 2**16):
            tail = (tail + data)[-_TAIL_BYTES:]
    return Ended(process.wait(), tail.decode(errors="replace").strip())
