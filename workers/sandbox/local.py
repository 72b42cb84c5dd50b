"""Runs each program in a bubblewrap sandbox of its own on this machine."""

import asyncio
import contextlib
import functools
import marshal
import os
import re
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple

from configs.errors import summarize
from configs.schema.reward import SandboxFusionConfig
from workers.cluster.processes.cores import usable_cores
from workers.sandbox.program import Execution, SandboxOutage, Slots, utf8
from workers.sandbox.syscalls import seccomp_filter
from workers.sandbox.view import program_view

_NOBODY = 65534
_GRACE_SECONDS = 60.0
_PATIENCE_SECONDS = 120.0  # With a program that waits for a core.
# Ray kills a worker's direct children, and a bwrap killed while it starts leaves its other half waiting for ever.
# So bwrap is a grandchild, and is ended from within: the supervisor exits when its lifeline to the owner closes.
_AS_GRANDCHILD = ("/bin/sh", "-c", '"$@"; exit $?', "sh")
_RELIEF = "Lower reward.sandbox_fusion.max_concurrent, or use a Sandbox Fusion service."
_ISOLATION = ("--unshare-all", "--unshare-user", "--as-pid-1", "--hostname", "sandbox", "--cap-drop", "ALL")


class _Attempt(NamedTuple):
    execution: Execution
    was_killed: bool  # By a signal that the machine may have sent, or the program itself.


class LocalSandbox:
    def __init__(self, config: SandboxFusionConfig, processes: int = 1) -> None:
        self.concurrency = min(config.max_concurrent, max(1, usable_cores() // processes))
        self._config = config
        self._slots = Slots(self.concurrency)
        self._wall_seconds = 2.5 * config.run_timeout + 2  # run_timeout is CPU time. A program may also sleep.
        self._threads = ThreadPoolExecutor(self.concurrency, "sandbox")  # They go on while the event loop is busy.

    async def run(self, code: str, stdin: str = "") -> Execution:
        """A program that may have been killed from outside runs again. Only what happens twice is its own doing."""
        for _ in range(2):
            kills_before = _out_of_memory_kills()
            execution, was_killed = await self._attempt(code, stdin)
            # The victim may have been one of its children.
            lacked_memory = execution.outcome != "finished" and _out_of_memory_kills() > kills_before
            if not was_killed and not lacked_memory:
                break
        if lacked_memory:
            raise SandboxOutage(f"The machine ran out of memory, and killed processes while a program ran. {_RELIEF}")
        return execution

    async def _attempt(self, code: str, stdin: str) -> _Attempt:
        async with self._slots.take():
            try:
                return await self._execute_on_a_thread(code, stdin)
            except subprocess.TimeoutExpired:
                raise SandboxOutage("bubblewrap failed: it did not answer") from None
            except OSError as error:
                raise SandboxOutage(f"bubblewrap failed: {summarize(error)}") from None

    async def _execute_on_a_thread(self, code: str, stdin: str) -> _Attempt:
        """A cancellation cuts the lifeline, and waits for the sandbox to end."""
        our_end, lifeline = socket.socketpair()
        with our_end:
            work = asyncio.wrap_future(self._threads.submit(self._execute, code, stdin, lifeline))
            try:
                return await asyncio.shield(work)
            except asyncio.CancelledError:
                with contextlib.suppress(OSError, SandboxOutage):
                    our_end.shutdown(socket.SHUT_RDWR)
                    await work
                raise

    def _execute(self, code: str, stdin: str, lifeline: socket.socket) -> _Attempt:
        with lifeline:
            leave_root = _can_leave_root()
            request = {
                "code": utf8(code),
                "stdin": utf8(stdin),
                "user": _NOBODY if leave_root else None,
                "lifeline": lifeline.fileno(),
                "cpu": self._config.run_timeout,
                "wall": self._wall_seconds,
                "patience": _PATIENCE_SECONDS,
                "memory": self._config.memory_limit_mb * 2**20,
                "processes": self._config.max_processes,
                "output": self._config.max_output_kb * 1024,
            }
            with _launch(lifeline, leave_root) as process:
                try:
                    limit = self._wall_seconds + _PATIENCE_SECONDS + _GRACE_SECONDS
                    report, errors = process.communicate(marshal.dumps(request), limit)
                except BaseException:
                    os.killpg(process.pid, signal.SIGKILL)
                    raise
        if process.returncode != 0 or not report:
            reason = errors.decode(errors="replace").strip()[-500:]
            raise SandboxOutage(f"bubblewrap failed with exit code {process.returncode}: {reason}")
        outcome, stdout, stderr = marshal.loads(report)
        if outcome == "starved":
            raise SandboxOutage(f"The machine is too busy: a program did not get its CPU time. {_RELIEF}")
        was_killed = outcome == "killed"
        if was_killed:
            outcome = "failed"
        execution = Execution(outcome, stdout.decode(errors="replace"), stderr.decode(errors="replace"))
        return _Attempt(execution, was_killed)


def _out_of_memory_kills() -> int:
    """The kernel's count, for the machine and all its containers. Some sandboxed kernels keep none."""
    with contextlib.suppress(OSError):
        if count := re.search(r"^oom_kill (\d+)", Path("/proc/vmstat").read_text(), re.MULTILINE):
            return int(count[1])
    return 0


def _launch(lifeline: socket.socket, leave_root: bool) -> "subprocess.Popen[bytes]":
    bwrap = shutil.which("bwrap")
    if bwrap is None:
        raise SandboxOutage("bubblewrap's command, bwrap, is not on PATH.")
    view = program_view()
    with contextlib.ExitStack() as files:
        rules, write_rules = _pipe(files)
        info, write_info = _pipe(files)  # bwrap tells us its child's id.
        gate, open_gate = _pipe(files)  # That child waits until we have mapped its users.
        write_rules.write(seccomp_filter())
        write_rules.close()
        options = [*_ISOLATION, *view.mounts, "--seccomp", str(rules.fileno())]
        passed = [rules]
        if leave_root:
            options += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]
            options += ["--info-fd", str(write_info.fileno()), "--userns-block-fd", str(gate.fileno())]
            passed += [write_info, gate, info]  # With a reader of its own, bwrap is not cut short by our death.
        process = subprocess.Popen(
            [*_AS_GRANDCHILD, bwrap, *options, view.python, "-I", "-S", "-c", _supervisor_source()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[lifeline.fileno(), *(file.fileno() for file in passed)],
            cwd="/",
            env=view.environment,
            start_new_session=True,
        )
        if leave_root:
            write_info.close()
            try:
                _map_all_users(info)
                open_gate.write(b"\n")
            except OSError:
                with process:
                    os.killpg(process.pid, signal.SIGKILL)
                raise
    return process


def _pipe(files: contextlib.ExitStack) -> tuple[BinaryIO, BinaryIO]:
    readable, writable = os.pipe()
    return files.enter_context(os.fdopen(readable, "rb", 0)), files.enter_context(os.fdopen(writable, "wb", 0))


def _can_leave_root() -> bool:
    """The kernel does not limit root's processes, so root's programs run as nobody, where there is such an id."""
    if os.getuid() != 0:
        return False
    return any(first <= _NOBODY < first + count for first, count in _id_ranges("uid_map"))


def _map_all_users(info: BinaryIO) -> None:
    """On its own bwrap would map only the caller into the sandbox, which leaves no other user to become."""
    for line in info:
        if child := re.search(rb'"child-pid": (\d+)', line):
            for name in ("uid_map", "gid_map"):
                ranges = "".join(f"{first} {first} {count}\n" for first, count in _id_ranges(name))
                Path(f"/proc/{int(child[1])}/{name}").write_text(ranges)
            return


def _id_ranges(name: str) -> list[tuple[int, int]]:
    lines = Path("/proc/self", name).read_text().splitlines()
    return [(int(first), int(count)) for first, _, count in map(str.split, lines)]


@functools.cache
def _supervisor_source() -> str:
    return Path(__file__).with_name("supervisor.py").read_text()
