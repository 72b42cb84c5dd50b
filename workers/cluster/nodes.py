"""Finds out that a run has lost a node, and waits for another."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from configs.errors import LockstepError
from configs.replicas import PoolShape
from workers.cluster.faults import NodeLost
from workers.cluster.pool import describe_nodes, describe_pool, request_devices
from workers.cluster.waiting import patience, reporting

logger = logging.getLogger("lockstep")

_VERDICT_SECONDS = 120.0  # With its defaults, Ray gives up a silent node in about a minute.
_GRACE_SECONDS = 2.0  # To place pools where there is room.


@contextlib.contextmanager
def noticing_loss(nodes: Sequence[str]) -> Iterator[None]:
    """A lost node can show as any error, such as a reward's timeout, and before Ray knows of it."""
    try:
        yield
    except Exception as error:
        with reporting("the check that the run's nodes are alive"):
            addresses = _lost_among(nodes)
        if not addresses:
            raise
        raise NodeLost(addresses, error) from None


def _lost_among(nodes: Sequence[str]) -> list[str]:
    """Their addresses, once each node has either answered or been given up by Ray."""
    here = ray.get_runtime_context().get_node_id()
    silent = {node: _probe(node) for node in nodes if node != here}
    deadline = time.monotonic() + _VERDICT_SECONDS
    lost: dict[str, str] = {}
    while silent and time.monotonic() < deadline:
        time.sleep(0.5)
        dead = (each for each in ray.nodes() if each["NodeID"] in nodes and not each["Alive"])
        lost = {each["NodeID"]: each["NodeManagerAddress"] for each in dead}
        silent = {node: call for node, call in silent.items() if node not in lost and not _has_answered(call)}
    return sorted(lost.values())


def _probe(node: str) -> "ray.ObjectRef[None]":
    """A task of its own, since the run's processes may have died on a node that is well."""
    task: Any = ray.remote(lambda: None)
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    call: ray.ObjectRef[None] = task.options(num_cpus=0, scheduling_strategy=there).remote()
    return call


def _has_answered(call: "ray.ObjectRef[None]") -> bool:
    try:
        ray.get(call, timeout=0)
    except RayError:  # Not yet, or never.
        return False
    return True


def wait_for_room(pools: Sequence[PoolShape], device_type: str, lost: Sequence[str], timeout: float) -> None:
    """Until Ray can hold these pools again. It asks for their devices meanwhile, which an autoscaler acts on."""
    started = time.monotonic()
    pause = _GRACE_SECONDS
    with contextlib.ExitStack() as stack:
        requests = []
        for shape in pools:
            group = request_devices(shape, device_type)
            stack.callback(ray.util.remove_placement_group, group)
            requests.append(group.ready())
        while ray.wait(requests, num_returns=len(requests), timeout=pause)[1]:
            waited = time.monotonic() - started
            needed = ", and ".join(describe_pool(shape, device_type) for shape in pools)
            state = f"The run needs {needed}. Ray has {describe_nodes(device_type)}."
            replacement = f"a node in place of {', '.join(lost)}"
            if waited >= timeout:
                raise LockstepError(
                    f"Waited trainer.node_timeout={timeout:g} s for {replacement}, and none came. {state} "
                    "Add a node or raise that limit, and start the run again."
                )
            logger.info(
                "Waiting for %s, for %.0f of %g s (trainer.node_timeout). %s", replacement, waited, timeout, state
            )
            pause = min(patience.seconds, timeout - waited)
