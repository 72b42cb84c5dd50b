"""Faults of the machinery, after which a run can go on from its last checkpoint."""

import contextlib
import re
from collections.abc import Sequence
from pathlib import Path

from configs.errors import LockstepError, summarize, summarize_with_ending

_NO_MEMORY = re.compile(r"out of memory|can't allocate memory|std::bad_alloc|_ALLOC_FAILED|running low on memory", re.I)
# What a rank raises when another has gone, perhaps before Ray has noticed.
_BROKEN_GROUP = re.compile(r"gloo/|\bNCCL\b|Connection (closed|reset) by peer|Timed out waiting|Application timeout")


class WorkerLost(LockstepError):
    """A process or a node has died, or hangs."""


class OutOfMemory(WorkerLost):
    pass


class NodeLost(WorkerLost):
    def __init__(self, addresses: Sequence[str], first_sign: BaseException) -> None:
        super().__init__(f"Ray has lost the node(s) {', '.join(addresses)}. The first sign: {summarize(first_sign)}")
        self.addresses = addresses


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and bool(_NO_MEMORY.search(str(error))))


def fault_in(error: BaseException, what: str) -> WorkerLost | None:
    """What a worker's exception says about the machinery, if anything."""
    if is_out_of_memory(error):
        return OutOfMemory(f"Memory ran out during {what}. {summarize(error)}")
    is_of_group = type(error).__module__ == "torch.distributed" or _BROKEN_GROUP.search(str(error))
    if isinstance(error, RuntimeError) and is_of_group:
        return WorkerLost(f"Communication between the devices failed during {what}. {summarize_with_ending(error)}")
    return None


def death(error: BaseException, what: str) -> WorkerLost:
    if "running low on memory" in str(error):  # Ray's monitor.
        return OutOfMemory(f"Ray ended a worker process during {what}, because its node ran out of memory.")
    return WorkerLost(f"A worker process died during {what}. Was it killed, or is the machine out of memory?")


def kills_for_memory() -> int:
    """How many processes the kernel has ended for lack of memory: in this container, or else on this machine."""
    for file in ("/sys/fs/cgroup/memory.events", "/proc/vmstat"):
        with contextlib.suppress(OSError):
            count = re.search(r"^oom_kill (\d+)", Path(file).read_text(), re.MULTILINE)
            if count:
                return int(count[1])
    return 0
