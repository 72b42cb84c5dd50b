"""Describes each node, and decides which devices the other checks use."""

import shutil
import subprocess
from collections import Counter

import psutil
import torch

from configs.errors import LockstepError
from trainer.doctor.checks.nodes import grouped, nodes_of
from trainer.doctor.job import Finding, Job, Status
from trainer.doctor.site import Devices, Options
from workers.cluster.processes.cores import usable_cores

_CPU_DEVICES = 2


def find_devices(job: Job) -> None:
    options = job.site.options
    with nodes_of(options) as nodes:
        for names, description in grouped(nodes.call(describe_machine)):
            job.report(Finding(Status.PASSED, f"Hardware of {names}", description))
    if nodes.described is None:
        gpus = [torch.cuda.device_count()]
        cpus = [options.devices or _CPU_DEVICES]  # Here several devices may share a core.
    else:
        gpus = [int(node["Resources"].get("GPU", 0)) for node in nodes.described]
        cpus = [int(node["Resources"].get("CPU", 0)) for node in nodes.described]
    devices = choose_devices(options, gpus, cpus)
    devices.save(job.folder)
    detail = f"{devices.per_node} {devices.type} on each of {devices.nodes} node(s)"
    job.report(Finding(Status.PASSED, "Devices in use", detail))


def choose_devices(options: Options, gpus: list[int], cpus: list[int]) -> Devices:
    """The counts are by node. A node with none, such as a head that only schedules, is left out."""
    uses_gpus = options.device == "cuda" or (options.device == "auto" and any(gpus))
    by_node = gpus if uses_gpus else cpus
    counts = [count for count in by_node if count]
    if not counts and not uses_gpus:
        raise LockstepError("The cluster has no CPUs for Ray to use. Add a node, or start one with --num-cpus.")
    if not counts:
        viewer = "Ray" if options.address else f"torch {torch.__version__}"
        raise LockstepError(f"{viewer} sees no GPU. To run on the CPU, give --device cpu.")
    default = min(counts) if uses_gpus else _CPU_DEVICES
    wanted = options.devices or default
    return Devices("cuda" if uses_gpus else "cpu", len(counts), min(wanted, *counts))


def describe_machine() -> str:
    memory = psutil.virtual_memory().total / 2**30
    parts = [f"{usable_cores()} cores ({torch.backends.cpu.get_cpu_capability()})", f"{memory:.0f} GiB of memory"]
    return ", ".join([*parts, *_describe_gpus()])


def _describe_gpus() -> list[str]:
    """From the driver, which also knows those that torch cannot use."""
    if not shutil.which("nvidia-smi"):
        return ["no NVIDIA driver"]
    query = ["nvidia-smi", "--query-gpu=name,memory.total,compute_cap,driver_version", "--format=csv,noheader"]
    done = subprocess.run(query, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        return [f"nvidia-smi ended with code {done.returncode}: {' '.join(done.stdout.split())}"]
    descriptions = []
    for line, count in Counter(done.stdout.splitlines()).items():
        name, memory, capability, driver = line.rsplit(", ", 3)
        descriptions.append(f"{count} x {name} ({memory}, compute capability {capability}, driver {driver})")
    return descriptions
