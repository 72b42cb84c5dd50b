"""Places the servers on a pool's devices, starts them and stops them."""

import contextlib
import dataclasses
import itertools
import logging
import secrets
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from configs.errors import LockstepError
from configs.replicas import PoolShape, count_replicas
from configs.schema import RolloutConfig
from configs.sections import ROLLOUT
from rollout.engines.servers.command import DIALECTS, users_flags
from rollout.engines.servers.dialect import Call, ServerSpec
from rollout.engines.servers.followers import Follower
from rollout.engines.servers.part import ServerPart, Site
from rollout.engines.servers.server import Server
from workers.cluster.actors import start_actor
from workers.cluster.devices.device import Device
from workers.cluster.pool import UNBOUNDED_CALLS, Pool
from workers.cluster.waiting import wait_all
from workers.model.files import changes_for_servers

logger = logging.getLogger("lockstep")

_PROGRESS_SECONDS = 20


def place_servers(config: RolloutConfig, section: str, pool: PoolShape) -> list[range]:
    """The pool's ranks whose devices each server shares."""
    per_server = DIALECTS[config.name].devices_per_server(config)
    per_node = pool.devices_per_node
    used = count_replicas(config, section, pool) * config.devices_per_replica // pool.nodes
    if used < per_node:
        logger.warning(
            f"Replicas of {config.devices_per_replica} devices ({section}) leave {per_node - used} per node idle, "
            f"of {per_node} ({pool.section}.n_gpus_per_node)."
        )
    firsts = [rank for rank in range(pool.size) if rank % per_node < used][::per_server]
    return [range(first, first + per_server) for first in firsts]


def choose_transport(backend: str, device_type: str, devices_per_node: int) -> str:
    usable = ["gloo", "folder"] if device_type == "cpu" else ["ipc", "folder"]
    if device_type != "cpu" and devices_per_node > 1:
        usable.append("nccl")
    if backend not in ("auto", *usable):
        raise LockstepError(
            f"{ROLLOUT}.checkpoint_engine.backend={backend} cannot work on {devices_per_node} "
            f"{device_type} device(s) per node. Use auto, {' or '.join(usable)}."
        )
    return usable[0] if backend == "auto" else backend


class _Whereabouts(NamedTuple):
    node: str
    address: str
    gpus: list[str]


def _whereabouts(device: Device) -> _Whereabouts:
    context = ray.get_runtime_context()
    return _Whereabouts(context.get_node_id(), ray.util.get_node_ip_address(), context.get_accelerator_ids()["GPU"])


def _start_on(node: str, actor_class: type) -> Any:
    beside = NodeAffinitySchedulingStrategy(node, soft=False)
    return start_actor(actor_class, num_cpus=0, max_concurrency=UNBOUNDED_CALLS, scheduling_strategy=beside)


class Fleet:
    def __init__(self, pool: Pool, spec: ServerSpec, logs: Path) -> None:
        self.pool = pool
        self.spec = dataclasses.replace(spec, config_changes=changes_for_servers(spec.model, spec.section))
        self.dialect = DIALECTS[spec.config.name]
        self.logs = logs
        self.ranks = place_servers(spec.config, spec.section, pool.shape)
        self.transport = choose_transport(
            spec.config.checkpoint_engine.backend, pool.device_type, pool.devices_per_node
        )
        users_flags(spec.config, spec.section)  # Refuses reserved ones now, before anything starts.
        self.servers: list[Any] = []
        self.asleep = False
        self._closing = threading.Event()
        self._watcher = threading.Thread(target=self._revive_lost_servers, name="server watcher", daemon=True)
        self.refill: Callable[[int], None] = lambda index: None  # Gives a restarted server what its files do not.

    @property
    def data_ranks_per_server(self) -> int:
        config = self.spec.config
        return len(self.ranks[0]) * config.data_parallel_size // config.devices_per_replica

    @property
    def sequences_per_server(self) -> int:
        return self.spec.config.max_num_seqs * self.data_ranks_per_server

    def start(self) -> None:
        """Call before the roles load: a server sizes its cache by the memory that is free."""
        places = self.pool.devices.call(_whereabouts)
        key = secrets.token_urlsafe(32)
        name = self.spec.config.name
        launches = []
        logger.info("Starting %d %s server(s). Their logs are in %s.", len(self.ranks), name, self.logs)
        for index, ranks in enumerate(self.ranks):
            (node, site), *others = self._sites(f"{name}-{index}", [places[rank] for rank in ranks])
            followers = [Follower(_start_on(other, ServerPart), own) for other, own in others]
            self.servers.append(_start_on(node, Server))
            launches.append(self.servers[index].launch.remote(self.spec, site, key, followers))
        wait_all(launches, "the servers' launch")
        self._wait_until_ready(self.servers)
        self._watcher.start()

    def wait_until_usable(self) -> None:
        """One that has died since its last request is restarted now."""
        wait_all([server.until_usable.remote() for server in self.servers], "a server's restart")

    def sleep(self) -> None:
        self.wait_until_usable()
        if self.spec.config.free_cache_engine and not self.asleep:
            self.tell_all(self._sleep_calls)
            self.asleep = True

    def wake(self) -> None:
        """For a frozen model. A policy wakes through its weight sync."""
        self.wait_until_usable()
        if self.asleep:
            self.tell_all(self.dialect.wake())
            self.asleep = False

    def tell_all(self, calls: Sequence[Call]) -> None:
        self.tell(dict.fromkeys(range(len(self.servers)), calls))

    def tell(self, calls: Mapping[int, Sequence[Call]]) -> None:
        """By the server's index."""
        pending = [self.servers[index].control.remote(own) for index, own in calls.items()]
        of_first_server = next(iter(calls.values()))
        wait_all(pending, f"the servers' {of_first_server[-1].route}")

    def close(self) -> None:
        self._closing.set()
        for call in [server.stop.remote() for server in self.servers]:
            with contextlib.suppress(LockstepError):  # A dead actor's server has ended with it.
                wait_all([call], "the servers' stop")
        if self._watcher.is_alive():
            self._watcher.join(_PROGRESS_SECONDS)

    @property
    def _sleep_calls(self) -> list[Call]:
        return self.dialect.sleep(keep_weights=self.spec.task != "policy")

    def _sites(self, name: str, places: Sequence[_Whereabouts]) -> list[tuple[str, Site]]:
        """Of one server's parts, each with the id of its node."""
        sites: list[tuple[str, Site]] = []
        for (node, address), own in itertools.groupby(places, key=lambda place: (place.node, place.address)):
            gpus = [gpu for place in own for gpu in place.gpus]
            log = self.logs / (f"{name}-node{len(sites)}.log" if sites else f"{name}.log")
            sites.append((node, Site(address, gpus, self.pool.devices_per_node, log)))
        return sites

    def _revive_lost_servers(self) -> None:
        """On a thread of its own, while the driver waits for the requests that the server holds."""
        waiting = {server.next_loss.remote(): index for index, server in enumerate(self.servers)}
        with contextlib.suppress(RayError):  # The driver meets a dead actor by itself.
            while True:
                [call], _ = ray.wait(list(waiting))
                loss = ray.get(call)
                if not loss or self._closing.is_set():
                    return
                index = waiting.pop(call)
                failure = ""
                logger.warning("%s\nRestarting that server. Its requests will be sent again.", loss)
                try:
                    self._revive(index)
                except Exception as error:
                    failure = f"A lost {self.spec.config.name} server could not be restarted. {error}"
                self.servers[index].resume.remote(failure)
                waiting[self.servers[index].next_loss.remote()] = index

    def _revive(self, index: int) -> None:
        wait_all([self.servers[index].relaunch.remote()], "a server's restart")
        self._wait_until_ready([self.servers[index]])
        if self.asleep:
            self.tell({index: self._sleep_calls})
        self.refill(index)

    def _wait_until_ready(self, servers: Sequence[Any]) -> None:
        started = reported = time.monotonic()
        while True:
            statuses = wait_all([server.startup_status.remote() for server in servers], "the servers' start")
            starting = [status for status in statuses if status is not None]
            if not starting:
                logger.info("The servers are ready after %.0f s.", time.monotonic() - started)
                return
            if time.monotonic() - reported > _PROGRESS_SECONDS:
                reported = time.monotonic()
                logger.info("%d still starting after %.0f s: %.160s", len(starting), reported - started, starting[0])
            time.sleep(0.5)
