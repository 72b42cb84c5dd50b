"""A placement group of devices, and typed handles on the objects that live on them."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, Generic, Literal, ParamSpec, TypeVar

import ray
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from configs.errors import LockstepError
from configs.replicas import PoolShape
from configs.schema import TrainerConfig
from workers.cluster.actors import end_actors, enter_folder, worker_options
from workers.cluster.devices.group import GroupSpec
from workers.cluster.devices.host import DeviceHost, Resident
from workers.cluster.waiting import result_of, wait_all

if TYPE_CHECKING:
    from workers.cluster.devices.device import Device

logger = logging.getLogger("lockstep")

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")
T = TypeVar("T", covariant=True)
DeviceType = Literal["cpu", "cuda"]

# Every request of a step is an open call, and the engine starts only when all have come.
UNBOUNDED_CALLS = 10_000_000
_ANSWER_SECONDS = 3.0
_START = "the start of the devices"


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
        return wait_all(calls, self._describe(function), self._describe_ranks)

    def call_on(self, rank: int, function: Callable[Concatenate[T, P], R], *args: P.args, **_: P.kwargs) -> R:
        """For a function that needs no other rank."""
        call = self.hosts[rank].run.remote(function, self.resident, *args)
        result: R = wait_all([call], self._describe(function), lambda _: self._describe_ranks([rank]))[0]
        return result

    def scatter(
        self, function: Callable[Concatenate[T, A, P], R], per_rank: Sequence[A], *args: P.args, **_: P.kwargs
    ) -> list[R]:
        return wait_all(self.start(function, per_rank, *args), self._describe(function), self._describe_ranks)

    def start(self, function: Callable[..., R], per_rank: Sequence[Any], *args: Any) -> list["ray.ObjectRef[R]"]:
        """`scatter` without the wait."""
        pairs = zip(self.hosts, per_rank, strict=True)
        return [host.run.remote(function, self.resident, own, *args) for host, own in pairs]

    def start_aside(self, function: Callable[[T], R]) -> list[Future[R]]:
        """On a thread of its own, so the devices go on computing. It must use no collective."""
        return [host.run_aside.remote(function, self.resident).future() for host in self.hosts]

    def interrupt(self, function: Callable[[T], None]) -> None:
        """Runs a thread-safe function at once, beside whatever the devices are computing."""
        wait_all([host.run_now.remote(function, self.resident) for host in self.hosts], self._describe(function))

    def signal(self, function: Callable[[T], None]) -> None:
        """`interrupt` without the wait."""
        for host in self.hosts:
            host.run_now.remote(function, self.resident)

    async def ask(self, rank: int, function: Callable[[T, A], R], argument: A) -> R:
        """`call` on one device."""
        result: R = await result_of(self.hosts[rank].run.remote(function, self.resident, argument))
        return result

    async def submit(
        self, rank: int, queue: Callable[[T, A], Future[R]], work: Callable[[T], None] | None, argument: A
    ) -> R:
        result: R = await result_of(self.hosts[rank].submit.remote(queue, work, self.resident, argument))
        return result

    def _describe(self, function: Callable[..., Any]) -> str:
        return f"the {self.name}'s {function.__name__}"

    def _describe_ranks(self, late: list[int]) -> str:
        """One that holds the others up is somewhere else than they are, or does not answer."""
        calls = {self.hosts[rank].whereabouts.remote(): rank for rank in late}
        ranks = defaultdict(list)
        answered = ray.wait(list(calls), num_returns=len(calls), timeout=_ANSWER_SECONDS)[0]
        for call, rank in calls.items():
            place = ray.get(call) if call in answered else "no answer"
            ranks[place].append(str(rank))
        return "; ".join(f"rank {', '.join(own)} ({place})" for place, own in ranks.items())


class Pool:
    """Its processes start at once and import in the background; `connect` waits for them.

    `section` is where its nnodes and n_gpus_per_node were set, and `taken` counts the devices of the run's other pools.
    """

    def __init__(
        self,
        config: TrainerConfig,
        collective_timeout: float,
        section: str = "trainer",
        taken: int = 0,
        is_bridged: bool = False,
        imports: Sequence[str] = (),
    ) -> None:
        self.device_type, self.devices_per_node = _choose_devices(config)
        self.shape = PoolShape(config.nnodes, self.devices_per_node, section)
        self.size = config.nnodes * self.devices_per_node
        self.dtype = ""
        self.first_rank_by_kind: dict[str, int] = {}
        resource = _resource_of(self.device_type)
        self._group = _place(self.shape, self.device_type, taken, config.placement_timeout)
        timeout = timedelta(seconds=collective_timeout)
        spec = GroupSpec(
            self.size,
            self.devices_per_node,
            self.device_type,
            config.precision,
            timeout,
            config.deterministic,
            is_bridged,
        )
        actor: Any = ray.remote(DeviceHost)
        hosts = [
            actor.options(
                **worker_options(computes_on_cpu=resource == "CPU"),
                num_cpus=int(resource == "CPU"),
                num_gpus=int(resource == "GPU"),
                max_concurrency=UNBOUNDED_CALLS,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank // self.devices_per_node),
            ).remote(rank, spec, imports)
            for rank in range(self.size)
        ]
        self.devices: Hosted[Device] = Hosted("device", hosts)

    @property
    def nodes(self) -> list[str]:
        return list(ray.util.placement_group_table(self._group)["bundles_to_node_id"].values())

    @functools.cached_property
    def peak_rate(self) -> float:
        """The FLOP/s of all the devices. CPUs are measured at first use, since starting processes keep them busy."""
        from workers.cluster.devices.speed import peak_rate  # A pool starts before the driver has imported torch.

        return sum(self.devices.call(peak_rate))

    def connect(self) -> None:
        """Also learns the name of the compute dtype, and the devices' kinds."""
        if self.dtype:  # An earlier run has used it, perhaps from another folder.
            wait_all([host.run.remote(enter_folder, Path.cwd()) for host in self.devices.hosts], _START)
        else:
            self._join()
        purpose = "" if self.shape.section == "trainer" else f" for {self.shape.section}"
        logger.info("Using %d %s device(s)%s, computing in %s.", self.size, self.device_type, purpose, self.dtype)

    def _join(self) -> None:
        hosts = self.devices.hosts
        [rendezvous] = wait_all([hosts[0].open_rendezvous.remote()], _START)
        wait_all([host.join.remote(rendezvous) for host in hosts], _START)
        self.dtype = self.devices.call(lambda device: str(device.dtype).removeprefix("torch."))[0]
        if self.device_type == "cuda":
            _ = self.peak_rate  # While there is memory for a measurement.
        for rank, kind in enumerate(self.devices.call(lambda device: device.kind)):
            self.first_rank_by_kind.setdefault(kind, rank)

    def host(
        self, name: str, factory: "Callable[Concatenate[Device, P], T]", *args: P.args, **_: P.kwargs
    ) -> Hosted[T]:
        hosts = self.devices.hosts
        wait_all([host.host.remote(name, factory, self.devices.resident, *args) for host in hosts], f"loading {name}")
        return Hosted(name, hosts)

    def clear(self) -> None:
        """Frees all that it hosts, for another run."""
        wait_all([host.clear.remote() for host in self.devices.hosts], "the clearing of the devices")

    def close(self) -> None:
        end_actors(list(self.devices.hosts))
        ray.util.remove_placement_group(self._group)


def _per_node(resource: str) -> list[int]:
    return sorted((int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]), reverse=True)


def count_nodes() -> int:
    return len(_per_node("CPU"))


def _choose_devices(config: TrainerConfig) -> tuple[DeviceType, int]:
    gpus = [count for count in _per_node("GPU")[: config.nnodes] if count]
    if config.device == "cpu" or (config.device == "auto" and not gpus):
        return "cpu", config.n_gpus_per_node or 1
    return "cuda", config.n_gpus_per_node or min(gpus, default=1)


def _resource_of(device_type: str) -> str:
    return "GPU" if device_type == "cuda" else "CPU"


def describe_pool(shape: PoolShape, device_type: str) -> str:
    nodes, per_node, section, _ = shape
    keys = f"{section}.nnodes, {section}.n_gpus_per_node"
    return f"{nodes} node(s) with {per_node} {_resource_of(device_type)}(s) each ({keys})"


def describe_nodes(device_type: str) -> str:
    resource = _resource_of(device_type)
    available = _per_node(resource)
    return f"{len(available)} node(s) with {', '.join(map(str, available))} {resource}(s)"


def request_devices(shape: PoolShape, device_type: str) -> PlacementGroup:
    bundle: dict[str, float] = {_resource_of(device_type): shape.devices_per_node}
    return ray.util.placement_group([bundle] * shape.nodes, strategy="STRICT_SPREAD")


def _place(shape: PoolShape, device_type: str, taken: int, timeout: float) -> PlacementGroup:
    nodes, per_node, *_ = shape
    resource = _resource_of(device_type)
    needed = f"The pool needs {describe_pool(shape, device_type)}"
    available = _per_node(resource)
    if sum(count >= per_node for count in available) < nodes or nodes * per_node + taken > sum(available):
        others = f", and the run's other pools take {taken} (trainer.n_gpus_per_node)" if taken else ""
        other_fix = "set trainer.device=cpu" if resource == "GPU" else "raise ray_kwargs.ray_init.num_cpus"
        raise LockstepError(
            f"{needed}, but Ray has {describe_nodes(device_type)}{others}. Ask for fewer, or {other_fix}."
        )
    group = request_devices(shape, device_type)
    if not group.wait(timeout):
        ray.util.remove_placement_group(group)
        free = ray.available_resources().get(resource, 0)
        raise LockstepError(
            f"{needed}, but after {timeout:g} s only {free:g} {resource}(s) are free. "
            "End the jobs that hold them, or raise trainer.placement_timeout."
        )
    return group
