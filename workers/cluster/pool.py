"""A placement group of devices, and typed handles on the objects that live on them."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from configs.errors import LockstepError
from configs.schema import TrainerConfig
from workers.cluster.device import Device
from workers.cluster.host import DeviceHost, GroupSpec, Resident
from workers.cluster.waiting import wait_all

logger = logging.getLogger("lockstep")

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")
T = TypeVar("T")

# Every request of a step is an open call, and the engine starts only when all have come.
UNBOUNDED_CALLS = 10_000_000


@dataclass(frozen=True)
class Hosted(Generic[T]):
    """One object on each device. Functions run there with that object as their first argument."""

    name: str
    hosts: Sequence[Any]

    @property
    def size(self) -> int:
        return len(self.hosts)

    @property
    def resident(self) -> Any:
        """Pass this as an argument to give a function the object on its own device."""
        return Resident(self.name)

    def call(self, function: Callable[Concatenate[T, P], R], *args: P.args, **_: P.kwargs) -> list[R]:
        calls = [host.run.remote(function, self.resident, *args) for host in self.hosts]
        return wait_all(calls, self._describe(function))

    def scatter(
        self, function: Callable[Concatenate[T, A, P], R], per_rank: Sequence[A], *args: P.args, **_: P.kwargs
    ) -> list[R]:
        return wait_all(self.start(function, per_rank, *args), self._describe(function))

    def start(self, function: Callable[..., R], per_rank: Sequence[Any], *args: Any) -> list["ray.ObjectRef[R]"]:
        """`scatter` without the wait."""
        pairs = zip(self.hosts, per_rank, strict=True)
        return [host.run.remote(function, self.resident, own, *args) for host, own in pairs]

    def interrupt(self, function: Callable[[T], None]) -> None:
        """Runs a thread-safe function at once, beside whatever the devices are computing."""
        wait_all([host.run_now.remote(function, self.resident) for host in self.hosts], self._describe(function))

    async def submit(self, rank: int, function: Callable[[T, A], Future[R]], argument: A) -> R:
        result: R = await self.hosts[rank].submit.remote(function, self.resident, argument)
        return result

    def _describe(self, function: Callable[..., Any]) -> str:
        return f"the {self.name}'s {function.__name__}"


class Pool:
    """Its processes start at once and import in the background; `connect` waits for them."""

    def __init__(self, config: TrainerConfig, collective_timeout: float) -> None:
        self.device_type, self.devices_per_node = _choose_devices(config)
        self.size = config.nnodes * self.devices_per_node
        resource = "GPU" if self.device_type == "cuda" else "CPU"
        self._group = _place(config, resource, self.devices_per_node)
        timeout = timedelta(seconds=collective_timeout)
        spec = GroupSpec(self.size, self.devices_per_node, self.device_type, config.precision, timeout)
        actor: Any = ray.remote(DeviceHost)
        hosts = [
            actor.options(
                num_cpus=int(resource == "CPU"),
                num_gpus=int(resource == "GPU"),
                max_concurrency=UNBOUNDED_CALLS,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank // self.devices_per_node),
            ).remote(rank, spec)
            for rank in range(self.size)
        ]
        self.devices: Hosted[Device] = Hosted("device", hosts)

    def connect(self) -> str:
        """Returns the name of the compute dtype."""
        hosts = self.devices.hosts
        [rendezvous] = wait_all([hosts[0].open_rendezvous.remote()], "the start of the devices")
        wait_all([host.join.remote(rendezvous) for host in hosts], "the start of the devices")
        dtype = self.devices.call(lambda device: str(device.dtype).removeprefix("torch."))[0]
        logger.info("Using %d %s device(s), computing in %s.", self.size, self.device_type, dtype)
        return dtype

    def host(self, name: str, factory: Callable[Concatenate[Device, P], T], *args: P.args, **_: P.kwargs) -> Hosted[T]:
        hosts = self.devices.hosts
        wait_all([host.host.remote(name, factory, self.devices.resident, *args) for host in hosts], f"loading {name}")
        return Hosted(name, hosts)

    def close(self) -> None:
        ray.util.remove_placement_group(self._group)


def _per_node(resource: str) -> list[int]:
    return sorted((int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]), reverse=True)


def _choose_devices(config: TrainerConfig) -> tuple[str, int]:
    gpus = [count for count in _per_node("GPU")[: config.nnodes] if count]
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return "cpu", config.n_gpus_per_node or 1
    return "cuda", config.n_gpus_per_node or min(gpus, default=1)


def _place(config: TrainerConfig, resource: str, per_node: int) -> PlacementGroup:
    needed = (
        f"The pool needs {config.nnodes} node(s) with {per_node} {resource}(s) each "
        "(trainer.nnodes, trainer.n_gpus_per_node)"
    )
    available = _per_node(resource)
    if sum(count >= per_node for count in available) < config.nnodes:
        other = "set trainer.device=cpu" if resource == "GPU" else "raise ray_kwargs.ray_init.num_cpus"
        raise LockstepError(
            f"{needed}, but Ray has {len(available)} node(s) with {', '.join(map(str, available))} {resource}(s). "
            f"Ask for fewer, or {other}."
        )
    group = ray.util.placement_group([{resource: per_node}] * config.nnodes, strategy="STRICT_SPREAD")
    if not group.wait(config.placement_timeout):
        ray.util.remove_placement_group(group)
        free = ray.available_resources().get(resource, 0)
        raise LockstepError(
            f"{needed}, but after {config.placement_timeout:g} s only {free:g} {resource}(s) are free. "
            "End the jobs that hold them, or raise trainer.placement_timeout."
        )
    return group
