"""Each collective that training uses, between all the ranks of a pool, against its known result."""

import contextlib
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from configs.schema import TrainerConfig
from trainer.doctor.job import Finding, Job, Status
from trainer.run.import_guard import WORKER_HOOK
from workers.cluster.actors import actors_of_a_run
from workers.cluster.devices.device import Device
from workers.cluster.pool import Pool
from workers.cluster.runtime import ray_runtime
from workers.cluster.waiting import patience

_LENGTH = 2**16  # Of each rank's part.
_TIMED_MEBIBYTES = {"cuda": 256, "cpu": 16}


def check_collectives(job: Job) -> None:
    options = job.site.options
    devices = job.site.devices
    patience.seconds = options.timeout / 10
    config = TrainerConfig(device=devices.type, nnodes=devices.nodes, n_gpus_per_node=devices.per_node)
    with (
        ray_runtime(options.ray_init),
        actors_of_a_run(WORKER_HOOK, {}),
        contextlib.closing(Pool(config, options.timeout / 2)) as pool,
    ):
        pool.connect()
        for subject, collective in _COLLECTIVES.items():
            wrong = [rank for rank, is_right in enumerate(pool.devices.call(collective)) if not is_right]
            detail = f"wrong on rank(s) {wrong}" if wrong else f"right on all {pool.size} ranks"
            job.report(Finding.judged(not wrong, subject, detail))
        mebibytes = _TIMED_MEBIBYTES[devices.type]
        seconds = max(pool.devices.call(_time_all_reduce, mebibytes))
        detail = f"{mebibytes} MiB in {seconds * 1000:.1f} ms; not judged"
        job.report(Finding(Status.PASSED, "Speed of an all-reduce", detail))


def _part(rank: int, place: torch.device) -> Tensor:
    """Different on every rank and along its length, and small enough for sums to be exact."""
    return (torch.arange(_LENGTH, device=place) % 251 + rank).float()


def _all_parts(device: Device, place: torch.device) -> Tensor:
    return torch.stack([_part(rank, place) for rank in range(device.world_size)])


def _all_reduce_on(device: Device, place: torch.device) -> bool:
    own = _part(device.rank, place)
    dist.all_reduce(own)
    return torch.equal(own, _all_parts(device, place).sum(0))


def _all_reduce(device: Device) -> bool:
    return _all_reduce_on(device, device.torch_device)


def _all_reduce_on_hosts(device: Device) -> bool:
    return _all_reduce_on(device, torch.device("cpu"))


def _all_gather(device: Device) -> bool:
    expected = _all_parts(device, device.torch_device).flatten()
    gathered = torch.zeros_like(expected)
    dist.all_gather_into_tensor(gathered, _part(device.rank, device.torch_device))
    return torch.equal(gathered, expected)


def _reduce_scatter(device: Device) -> bool:
    size = device.world_size
    place = device.torch_device
    own = torch.zeros(_LENGTH, device=place)
    dist.reduce_scatter_tensor(own, _all_parts(device, place).flatten() + device.rank)
    return torch.equal(own, size * _part(device.rank, place) + sum(range(size)))


def _broadcast(device: Device) -> bool:
    own = _part(device.rank, device.torch_device)
    dist.broadcast(own, src=0)
    return torch.equal(own, _part(0, device.torch_device))


def _send_to_next(device: Device) -> bool:
    before = (device.rank - 1) % device.world_size
    after = (device.rank + 1) % device.world_size
    own = _part(device.rank, device.torch_device)
    received = torch.zeros_like(own)
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, own, after), dist.P2POp(dist.irecv, received, before)]):
        work.wait()
    return torch.equal(received, _part(before, device.torch_device))


def _time_all_reduce(device: Device, mebibytes: int) -> float:
    tensor = torch.zeros(mebibytes * 2**20 // 4, device=device.torch_device)
    for _ in range(2):  # The first sets up buffers, and brings the ranks into step.
        started = time.perf_counter()
        dist.all_reduce(tensor)
        tensor[0].item()  # Waits for the device.
    return time.perf_counter() - started


_COLLECTIVES: dict[str, Callable[[Device], bool]] = {
    "All-reduce in host memory": _all_reduce_on_hosts,
    "All-reduce": _all_reduce,
    "All-gather": _all_gather,
    "Reduce-scatter": _reduce_scatter,
    "Broadcast": _broadcast,
    "Send to the next rank": _send_to_next,
}
