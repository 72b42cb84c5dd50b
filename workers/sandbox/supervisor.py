"""Process 1 of the local sandbox: starts the program, holds it to its limits and reports how it ended.

It is passed to the sandbox's interpreter as source, so it imports only the standard library, and little of that, since
it starts once for each program. The request comes on stdin and the report goes to stdout. The program can reach
neither, nor signal process 1, so a missing report always means that the sandbox failed. When this process ends, the
kernel ends all others in the sandbox.
"""

# Importing pathlib, contextlib or signal would slow every start.
# ruff: noqa: PTH101, PTH108, PTH123, PTH208, SIM105

import _signal  # type: ignore[import-not-found]
import ctypes
import marshal
import os
import resource
import select
import sys
import time

_WRITABLE = ("/tmp", "/dev/shm")
_PROGRAM = "/tmp/main.py"
_INPUT = "/tmp/stdin"
_CHECK_SECONDS = 0.02
_LONGEST_CHECK_SECONDS = 1.0  # After a longer gap, the whole sandbox has stood still.
_PR_SET_DUMPABLE = 4
_BYTES_PER_FILE = 1024  # What the kernel spends on an empty one.
# Places among the fields of /proc/PID/stat that follow the command's name.
_STATE = 0
_OWN_TICKS = slice(11, 13)
_CHILDRENS_TICKS = slice(13, 15)
_NICENESS = 16
_RESIDENT_PAGES = 21
_SCHEDULING_POLICY = 38


def main() -> None:
    if os.getpid() != 1:
        sys.exit("the supervisor is not in a sandbox")
    request = marshal.loads(sys.stdin.buffer.read())
    _shield(request["user"])
    for path, content in ((_PROGRAM, request["code"]), (_INPUT, request["stdin"])):
        with open(path, "wb") as file:
            file.write(content)
    read_stdout, write_stdout = os.pipe()
    read_stderr, write_stderr = os.pipe()
    streams = [os.open(_INPUT, os.O_RDONLY), write_stdout, write_stderr]
    os.unlink(_INPUT)
    program = _start(streams, request["processes"], request["memory"])
    outputs = {read_stdout: bytearray(), read_stderr: bytearray()}
    limit = request["output"]
    clock = _Clock(request["cpu"], request["wall"], request["patience"])
    outcome, note = _watch(program, outputs, request["lifeline"], clock, request["memory"], limit)
    try:
        os.kill(-1, _signal.SIGKILL)  # Only reaches this sandbox.
    except ProcessLookupError:
        pass
    stdout = bytes(outputs[read_stdout][:limit])
    stderr = bytes(outputs[read_stderr][:limit])
    sys.stdout.buffer.write(marshal.dumps((outcome, stdout, stderr + note)))
    sys.stdout.buffer.flush()


def _shield(user: int | None) -> None:
    for folder in _WRITABLE:
        os.chmod(folder, 0o1777)
    if user is not None:
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
    _signal.signal(_signal.SIGINT, _signal.SIG_DFL)  # Process 1 gets only the signals that it handles.
    if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0)):  # Hides this process's memory and pipes.
        sys.exit("the supervisor cannot be hidden from the program")


def _start(streams: list[int], processes: int, memory: int) -> int:
    problems, report_problem = os.pipe()  # Closed by a successful exec.
    program = _fork_under_a_proven_limit()
    if program == 0:
        try:
            _become_program(streams, report_problem, processes, memory)
        except BaseException as error:
            os.write(report_problem, repr(error).encode())
        finally:
            os._exit(1)
    for descriptor in (*streams, report_problem):
        os.close(descriptor)
    if problem := os.read(problems, 1000):
        sys.exit(f"the program could not be started: {problem.decode()}")
    return program


def _fork_under_a_proven_limit() -> int:
    """The kernel must count this process, and none outside the sandbox."""
    hard = resource.getrlimit(resource.RLIMIT_NPROC)[1]
    resource.setrlimit(resource.RLIMIT_NPROC, (1, hard))
    try:
        if os.fork() == 0:
            os._exit(0)
        sys.exit("the kernel does not enforce a limit on processes here")
    except BlockingIOError:
        resource.setrlimit(resource.RLIMIT_NPROC, (2, hard))
    try:
        return os.fork()
    except BlockingIOError:
        sys.exit("the machine is out of processes, or its kernel (before Linux 5.14) cannot count them per sandbox")


def _become_program(streams: list[int], keep: int, processes: int, memory: int) -> None:
    os.setsid()  # Its process group must not hold anything outside the sandbox.
    os.chdir("/tmp")
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        if descriptor > 2 and descriptor != keep:
            os.closerange(descriptor, descriptor + 1)
    for kind, value in (
        (resource.RLIMIT_NPROC, processes + 1),
        (resource.RLIMIT_NOFILE, 256),
        (resource.RLIMIT_CORE, 1),  # Unlike 0, this also keeps a crash from the machine's crash reporter.
        (resource.RLIMIT_FSIZE, memory),
        (resource.RLIMIT_AS, memory),
    ):
        hard = resource.getrlimit(kind)[1]
        limit = value if hard == resource.RLIM_INFINITY else min(value, hard)
        resource.setrlimit(kind, (limit, limit))
    os.execv(sys.executable, [sys.executable, _PROGRAM])


class _Clock:
    """A program is charged for the time in which it runs or sleeps, and not for its wait for a core."""

    def __init__(self, cpu: float, wall: float, patience: float) -> None:
        self._cpu = cpu
        self._wall = wall
        self._asleep = 0.0
        self.checked = time.monotonic()
        self._deadline = self.checked + wall + patience

    def overrun(self, cpu_seconds: float, has_ended: bool) -> str | None:
        now = time.monotonic()
        if not _wants_a_core():
            self._asleep += min(now - self.checked, _LONGEST_CHECK_SECONDS)
        self.checked = now
        if cpu_seconds > self._cpu:
            return "timeout"
        if has_ended:
            return None
        if cpu_seconds + self._asleep > self._wall:
            return "timeout"
        return "starved" if now > self._deadline else None


def _watch(
    program: int, outputs: dict[int, bytearray], lifeline: int, clock: _Clock, memory: int, output: int
) -> tuple[str, bytes]:
    """The outcome, which may also be `starved` or `killed`, and a note for the end of stderr."""
    events = select.poll()
    open_pipes = set(outputs)
    for descriptor in (lifeline, *outputs):
        events.register(descriptor, select.POLLIN)
    status = None
    while True:
        ready = events.poll(_milliseconds_to_wait(status is not None, bool(open_pipes)))
        for descriptor, _ in ready:
            if descriptor == lifeline:
                sys.exit("its owner has gone")
            if chunk := os.read(descriptor, 2**16):
                outputs[descriptor] += chunk
            else:
                events.unregister(descriptor)
                open_pipes.remove(descriptor)
        if sum(map(len, outputs.values())) > output:
            return "output_limit", b""
        if status is None:
            ended, its_status = os.waitpid(-1, os.WNOHANG)  # Also collects orphans.
            if ended == program:
                status = its_status
        elif not ready:
            return _outcome_of(status), b""
        if time.monotonic() - clock.checked >= _CHECK_SECONDS:
            seconds, size = _usage()
            if size > memory:
                return "failed", b"\nKilled: its processes and files together passed the memory limit.\n"
            if overrun := clock.overrun(seconds, status is not None):
                return overrun, b""


def _milliseconds_to_wait(has_ended: bool, has_open_pipes: bool) -> float:
    if has_ended:
        return 0
    if has_open_pipes:
        return 1000 * _CHECK_SECONDS
    return 1  # Closed pipes nearly always mean that the exit is about to follow.


def _outcome_of(status: int) -> str:
    if status == 0:
        return "finished"
    return "killed" if status == _signal.SIGKILL else "failed"


def _pids() -> list[str]:
    return [name for name in os.listdir("/proc") if name.isdigit()]


def _stat_fields(folder: str) -> list[bytes]:
    with open(f"{folder}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def _wants_a_core() -> bool:
    """Whether a thread is ready to run, or waits for the disk. One that lowered its own priority chose to wait."""
    our_priority = (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0))
    for pid in _pids():
        if pid == "1":
            continue
        try:
            for thread in os.listdir(f"/proc/{pid}/task"):
                fields = _stat_fields(f"/proc/{pid}/task/{thread}")
                priority = (int(fields[_NICENESS]), int(fields[_SCHEDULING_POLICY]))
                if fields[_STATE] in (b"R", b"D") and priority == our_priority:
                    return True
        except (OSError, IndexError):  # It has just ended.
            continue
    return False


def _usage() -> tuple[float, int]:
    """CPU seconds and bytes of the whole program. The kernel's own limits hold only for one process or file."""
    ticks = 0
    pages = 0
    for pid in _pids():
        try:
            fields = _stat_fields(f"/proc/{pid}")
            resident_pages = int(fields[_RESIDENT_PAGES])
        except (OSError, IndexError):  # It has just ended.
            continue
        ticks += sum(map(int, fields[_CHILDRENS_TICKS]))
        if pid != "1":
            ticks += sum(map(int, fields[_OWN_TICKS]))
            pages += resident_pages
    size = pages * resource.getpagesize()
    for disk in map(os.statvfs, _WRITABLE):
        size += (disk.f_blocks - disk.f_bfree) * disk.f_frsize
        size += (disk.f_files - disk.f_ffree) * _BYTES_PER_FILE
    return ticks / os.sysconf("SC_CLK_TCK"), size


if __name__ == "__main__":
    main()
