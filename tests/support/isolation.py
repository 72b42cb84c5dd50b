"""Runs a command in a network namespace that has only loopback, and reads where it tried to go."""

import re
import shutil
import subprocess

import pytest

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def only_loopback(trace):
    """The words to put before the command."""
    isolate = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not all(map(shutil.which, ["unshare", "ip", "strace"])) or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs strace, ip, and the right to make a network namespace")
    return [*isolate, "strace", "--follow-forks", "--seccomp-bpf", "--trace=connect,bind", f"--output={trace}"]


def traced_addresses(trace):
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert addresses
    return addresses
