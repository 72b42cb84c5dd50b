"""The seccomp filter of the local sandbox: the system calls that would get around its limits."""

import errno
import platform
import struct

from workers.sandbox.program import SandboxOutage

# Each pair holds the numbers on x86_64 and on aarch64.
_MACHINES = ("x86_64", "aarch64")
_ARCHITECTURE = (0xC000003E, 0xC00000B7)
_CLONE = (56, 220)
_PRLIMIT = (302, 261)
_ABSENT = {
    # In a namespace of its own, a program could mount more memory. The flags of clone3 are out of a filter's sight.
    "unshare": (272, 97),
    "clone3": (435, 435),
    # Memory that belongs to no process and no folder.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "msgget": (68, 186),
    "semget": (64, 190),
    "io_uring_setup": (425, 425),
    # The user's kernel keyring is inherited across namespaces.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
}

_LOAD = 0x20
_IF_EQUAL = 0x15
_IF_ANY_BIT = 0x45
_RETURN = 0x06
_ALLOW = 0x7FFF0000
_FAIL_WITH = 0x50000  # Its low bits are the error's number.
# Offsets in what the kernel shows a filter of a call.
_NUMBER_AT = 0
_ARCHITECTURE_AT = 4
_FIRST_ARGUMENT_AT = 16
_X32_CALL = 0x40000000
_CLONE_NEWUSER = 0x10000000


def seccomp_filter() -> bytes:
    if platform.machine() not in _MACHINES:
        raise SandboxOutage(f"The local sandbox runs on {' and '.join(_MACHINES)}, not on {platform.machine()}.")
    column = _MACHINES.index(platform.machine())
    # A step is an operation, the steps to skip if true and if false, and an operand.
    allow = (_RETURN, 0, 0, _ALLOW)
    absent = (_RETURN, 0, 0, _FAIL_WITH | errno.ENOSYS)
    forbid = (_RETURN, 0, 0, _FAIL_WITH | errno.EPERM)
    first_argument = (_LOAD, 0, 0, _FIRST_ARGUMENT_AT)
    # Under another architecture, or x32, the calls have other numbers.
    steps = [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_IF_EQUAL, 1, 0, _ARCHITECTURE[column]), absent]
    steps += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_ANY_BIT, 0, 1, _X32_CALL), absent]
    for numbers in _ABSENT.values():
        steps += [(_IF_EQUAL, 0, 1, numbers[column]), absent]
    # Threads and processes, but no user namespace.
    steps += [(_IF_EQUAL, 0, 4, _CLONE[column]), first_argument, (_IF_ANY_BIT, 0, 1, _CLONE_NEWUSER), forbid, allow]
    # Only its own limits (pid 0): lowering the supervisor's would pass for an outage.
    steps += [(_IF_EQUAL, 0, 3, _PRLIMIT[column]), first_argument, (_IF_EQUAL, 1, 0, 0), forbid, allow]
    return b"".join(struct.pack("HBBI", *step) for step in steps)
