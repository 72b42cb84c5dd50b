"""What a worker sets for its whole process: the allocator's options and the limit on open files."""

import os
import platform
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from configs.schema import RolloutConfig
from rollout.engines.servers.plugins.lockstep_transport import Sender
from rollout.engines.servers.sync import _Feeder
from workers.cluster.devices.allocator import prefer_expandable_segments
from workers.cluster.devices.group import GroupSpec
from workers.cluster.devices.host import DeviceHost
from workers.cluster.devices.host_allocator import allocator_variables
from workers.cluster.devices.joining import forget_the_run


@pytest.fixture
def settings(monkeypatch):
    """Each string that torch's allocator is given. It must accept them, also where it has no getter, as in 2.11."""
    given, set_settings = [], torch._C._accelerator_setAllocatorSettings
    monkeypatch.setattr(
        torch._C, "_accelerator_setAllocatorSettings", lambda text: given.append(text) or set_settings(text)
    )
    monkeypatch.delattr(torch._C, "_accelerator_getAllocatorSettings", raising=False)
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF", raising=False)
    yield given
    set_settings("expandable_segments:False")


@pytest.mark.parametrize(
    ("users", "expected"),
    [
        ("", "expandable_segments:True"),
        ("max_split_size_mb:64", "max_split_size_mb:64,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_expandable_segments_are_on_unless_the_user_chose_and_children_do_not_inherit_them(
    variable, users, expected, settings, monkeypatch
):
    monkeypatch.setenv(variable, users)
    environment = dict(os.environ)
    prefer_expandable_segments()
    assert settings == [expected] and os.environ == environment


@pytest.mark.parametrize(("transport", "is_expandable"), [("ipc", False), ("folder", True)])
def test_only_a_bucket_for_cuda_ipc_is_allocated_without_them(
    transport, is_expandable, settings, device, tmp_path, monkeypatch
):
    def allocate(*args, **options):
        raise MemoryError(settings[-1])

    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "max_split_size_mb:64")
    prefer_expandable_segments()
    feeder = _Feeder(device, SimpleNamespace(config=RolloutConfig()), transport)
    feeder._sender = Sender(transport, tmp_path / "channel", 60)
    stream = SimpleNamespace(next=lambda: [("weight", torch.ones(2))])
    monkeypatch.setattr(torch, "empty", allocate)
    with pytest.raises(MemoryError, match=f"^max_split_size_mb:64,expandable_segments:{is_expandable}$"):
        feeder.offer_next(stream, {0})
    assert settings[-1] == "max_split_size_mb:64,expandable_segments:True"


@pytest.mark.parametrize(("device_type", "expected"), [("cuda", ["expandable_segments:True"]), ("cpu", [])])
def test_a_gpus_process_turns_them_on_when_it_joins_its_pool(device_type, expected, settings, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTORCH_ALLOC_CONF", raising=False)
    for name in ("join_group", "agree_on_dtype", "torch.set_num_threads", "_add_up_in_one_order"):
        monkeypatch.setattr(f"workers.cluster.devices.joining.{name}", lambda *_: None)
    DeviceHost(0, GroupSpec(1, 1, device_type, "fp32", timedelta(minutes=1), False))._join(tmp_path / "store")
    assert settings == expected


def test_in_a_worker_the_soft_limit_on_open_files_rises_to_the_hard_one():
    program = """
import resource, socket
from trainer.run.import_guard import prepare_worker
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 300))
prepare_worker()
print(len([socket.socket() for _ in range(250)]), *resource.getrlimit(resource.RLIMIT_NOFILE))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["250", "300", "300"]


@pytest.mark.skipif(sys.platform != "linux", reason="Slurm runs on Linux")
def test_the_slurm_script_starts_ray_with_the_hard_limit(tmp_path):
    """`srun` is a script that gives each step a low limit, and `python` one that reports it in place of Ray."""
    programs = {
        "srun": 'while [[ $1 == --* ]]; do shift; done; ulimit -Sn 64; ulimit -Hn 300; exec "$@"',
        "python": '[ "$1" = -c ] && echo 1 || echo "limit $(ulimit -Sn)"',
        "mktemp": f"echo {tmp_path}",
    }
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "1", "SLURMD_NODENAME": "node", "HOME": str(tmp_path)}
    environment = {**job, "PATH": f"{tmp_path}:{os.environ['PATH']}", "LOCKSTEP_PYTHON": str(tmp_path / "python")}
    script = Path(__file__).parents[2] / "scripts/cluster/slurm.sbatch"
    done = subprocess.run(["bash", script], env=environment, capture_output=True, text=True, timeout=120)
    assert done.stdout == "limit 300\n", done.stderr


def test_on_a_cpu_the_gradient_of_a_shared_row_has_the_same_bits_each_time(cpu_pool):
    def distinct_gradients(device):
        """Large enough for torch to use several threads."""
        threads = torch.get_num_threads()
        torch.set_num_threads(2)
        states, direction, places = torch.randn(8, 576, requires_grad=True), torch.randn(1024, 576), torch.arange(1024)
        gradients = [torch.autograd.grad(states[places % 8], states, direction)[0] for _ in range(30)]
        torch.set_num_threads(threads)
        return len({each.numpy().tobytes() for each in gradients})

    assert cpu_pool(1).devices.call(distinct_gradients) == [1]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the options are glibc's")
def test_on_a_cpu_a_large_tensor_takes_the_pages_of_a_freed_one(cpu_pool):
    def freed_and_kept(device):
        resident = psutil.Process().memory_info
        tensor = torch.ones(2**28, dtype=torch.uint8)
        with_it = resident().rss
        del tensor
        without_it = resident().rss
        forget_the_run(device)
        return with_it - without_it, without_it - resident().rss

    [(at_once, after_the_run)] = cpu_pool(1).devices.call(freed_and_kept)
    assert at_once < 2**24 and after_the_run > 2**27


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the options are glibc's")
def test_on_a_cpu_the_gaps_that_temporaries_leave_are_used_again(cpu_pool):
    def heap_over_tensors(device):
        layers = torch.nn.ModuleList(torch.nn.Linear(256, 256) for _ in range(64))
        before = psutil.Process().memory_info().rss
        for _ in range(4):
            states = torch.ones(2048, 256)
            for layer in layers:
                states = states + torch.nn.functional.silu(layer(states)) * 0.01
            states.sum().backward()
        saved = 2 * len(layers) * states.nbytes  # Each layer's input and output.
        return (psutil.Process().memory_info().rss - before) / saved

    [ratio] = cpu_pool(1).devices.call(heap_over_tensors)
    assert 1 < ratio < 1.9  # With gradients and temporaries it is 1.6, and with glibc's caches of small chunks 2.3.


def test_the_users_options_of_glibc_come_last(monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    assert allocator_variables({})["GLIBC_TUNABLES"].endswith("hugetlb=1:glibc.malloc.hugetlb=0")
    assert allocator_variables({"GLIBC_TUNABLES": "of.the.job=1"})["GLIBC_TUNABLES"].endswith("hugetlb=1:of.the.job=1")
