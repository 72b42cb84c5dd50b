"""Two Ray nodes, each with its own network, processes and working folder. No route leads beyond them."""

import contextlib
import itertools
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from tests.support.command import Finished, Running
from tests.support.sessions import overrides

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
_ISOLATE = ["unshare", "--net", "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
_RAY = Path(sys.executable).with_name("ray")
_SUBMIT = [_RAY, "job", "submit", "--address=http://127.0.0.1:8265", "--", sys.executable]


class Cluster:
    def __init__(self, folder, cpus, stack):
        self.work, home = folder / "work", folder / "home"
        self.work.mkdir(exist_ok=True), home.mkdir()
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # Or Ray would ask cloud metadata addresses.
        ray_folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "GLOO_", "NCCL_"))
        } | {
            "HOME": str(home),
            "PYTHONPATH": str(Path(__file__).parents[2]),
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
            "RAY_enable_worker_prestart": "0",
            "OMP_WAIT_POLICY": "PASSIVE",
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
        }
        self._stack, self._cpus, self._ray_folder = stack, cpus, ray_folder
        self._nodes, self._links = [_start_node(stack) for _ in ADDRESSES], itertools.count()
        self._run(0, "ip", "link", "add", "eth0", "address", "02:00:00:00:00:01", "type", "bridge")
        self._bring_up(0, ADDRESSES[0])
        self._bring_up(1, ADDRESSES[1])

    def kill_node(self, node, silently=False):
        """`silently`: as in a power cut, its peers are not told that their connections have ended."""
        if silently:
            self._run(node, "ip", "link", "set", "eth0", "down")
        os.kill(self._nodes[node], signal.SIGKILL)

    def add_node(self):
        """Like the second one, at the next address."""
        self._nodes.append(_start_node(self._stack))
        self._bring_up(len(self._nodes) - 1, f"10.77.0.{len(self._nodes)}")

    def _bring_up(self, node, address):
        role = ["--head", "--port=6379", f"--temp-dir={self._ray_folder}"]
        if node:
            role, link = [f"--address={ADDRESSES[0]}:6379"], f"link{next(self._links)}"
            near, far = ["name", link, "netns", str(self._nodes[0])], ["name", "eth0", "netns", str(self._nodes[node])]
            subprocess.run(["ip", "link", "add", *near, "type", "veth", "peer", *far], check=True)
            self._run(0, "ip", "link", "set", link, "master", "eth0", "up")
            self._run(node, "mount", "-t", "tmpfs", "empty", self.work)
        self._run(node, "sh", "-c", f"ip link set lo up && ip address add {address}/24 dev eth0 && ip link set eth0 up")
        for folder in (self._ray_folder, "/dev/shm"):  # The servers take ranks that share memory for one node's.
            self._run(node, "mount", "-t", "tmpfs", "own", folder)
        sizes = [f"--num-cpus={self._cpus[min(node, 1)]}", "--num-gpus=0", "--object-store-memory=200000000"]
        self._run(node, _RAY, "start", f"--node-ip-address={address}", *role, *sizes)

    def submit(self, settings):
        return self.submit_python("-m", "trainer.main_ppo_sync", *overrides(settings))

    def submit_python(self, *words):
        return self._run(0, *_SUBMIT, *words, check=False)

    def start(self, settings, launcher=("-m", "trainer.main_ppo_sync")):
        """`submit` without the wait."""
        log = self._stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
        command = self._on(0, *_SUBMIT, *launcher, *overrides(settings))
        process = subprocess.Popen(command, env=self._environment, stdout=log, stderr=log)
        self._stack.enter_context(process), self._stack.callback(process.kill)
        return Running(process, log, mark="of a cluster")

    def _on(self, node, *command):
        enter = ["nsenter", f"--target={self._nodes[node]}", "--net", "--mount", "--pid", "env", f"--chdir={self.work}"]
        return [*enter, *map(str, command)]

    def _run(self, node, *command, check=True):
        with tempfile.TemporaryFile("w+") as output:  # Not a pipe, which Ray's daemons would hold open.
            done = subprocess.run(
                self._on(node, *command), env=self._environment, stdout=output, stderr=output, timeout=1500
            )
            output.seek(0)
            finished = Finished(done.returncode, output.read())
        assert not check or finished.code == 0, finished.output
        return finished


def _start_node(stack):
    """The pid of a namespace's first process. Killing its parent ends everything in it."""
    first = ["bash", "-c", "echo up; while :; do sleep 3600 & wait; done"]
    holder = stack.enter_context(subprocess.Popen([*_ISOLATE, *first], stdout=subprocess.PIPE))
    stack.callback(holder.kill)
    holder.stdout.readline()
    return psutil.Process(holder.pid).children()[0].pid


@contextlib.contextmanager
def two_nodes(folder, cpus):
    probe = [*_ISOLATE, "ip", "link", "add", "one", "type", "veth", "peer", "name", "two"]
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])) or subprocess.run(probe).returncode:
        pytest.skip("needs iproute2, and the right to make namespaces")
    with contextlib.ExitStack() as stack:
        yield Cluster(folder, cpus, stack)
