"""Runs a function on every node of the cluster, or here if there is none."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from trainer.doctor.site import Options
from trainer.run.import_guard import WORKER_HOOK
from workers.cluster.actors import actors_of_a_run, worker_options
from workers.cluster.runtime import ray_runtime
from workers.cluster.waiting import wait_all

R = TypeVar("R")


class Nodes:
    """`described` are Ray's records, or None for this machine alone."""

    def __init__(self, described: list[dict[str, Any]] | None) -> None:
        self.described = described

    def call(self, function: Callable[..., R], *args: Any) -> dict[str, R]:
        """By the node's name. It claims no resources, so it also runs on a cluster that is busy."""
        if self.described is None:
            return {"this machine": function(*args)}
        task: Any = ray.remote(num_cpus=0, max_retries=0, **worker_options())(function)
        calls = {}
        for number, node in enumerate(self.described, 1):
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            name = f"node {number} ({node['NodeManagerAddress']})"
            calls[name] = task.options(scheduling_strategy=there).remote(*args)
        return dict(zip(calls, wait_all(list(calls.values()), f"the nodes' {function.__name__}"), strict=True))


@contextlib.contextmanager
def nodes_of(options: Options) -> Iterator[Nodes]:
    if not options.address:
        yield Nodes(None)
        return
    with ray_runtime(options.ray_init), actors_of_a_run(WORKER_HOOK, {}):
        alive = [node for node in ray.nodes() if node["Alive"]]
        yield Nodes(sorted(alive, key=lambda node: (node["NodeManagerAddress"], node["NodeID"])))


def grouped(results: dict[str, R]) -> list[tuple[str, R]]:
    """Each different result once, with the nodes that gave it. A large cluster then takes few lines."""
    groups = []
    for result in dict.fromkeys(results.values()):
        names = [name for name, own in results.items() if own == result]
        is_unanimous = len(names) == len(results) > 1
        groups.append((f"all {len(names)} nodes" if is_unanimous else ", ".join(names), result))
    return groups
