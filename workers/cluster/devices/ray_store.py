"""PyTorch's rendezvous through Ray, which asks for its token. A `TCPStore` would answer anyone, for the whole run."""

from datetime import timedelta
from typing import Any

import ray
import torch.distributed as dist
from ray.actor import ActorHandle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from workers.cluster.devices.rendezvous_keys import RendezvousKeys

_MAX_WAITING_CALLS = 100_000


def start_rendezvous() -> "ActorHandle[Any]":
    """On this node. It ends with this process."""
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    actor: Any = ray.remote(RendezvousKeys)
    options = {"num_cpus": 0, "max_concurrency": _MAX_WAITING_CALLS, "scheduling_strategy": here}
    handle: ActorHandle[Any] = actor.options(**options).remote()
    return handle


class RayStore(dist.Store):
    """PyTorch does not keep a Python store alive, so its owner must."""

    def __init__(self, actor: Any, timeout: timedelta) -> None:
        super().__init__()
        self._actor = actor
        self._timeout = timeout

    def set(self, key: str, value: Any) -> None:
        self._call("set", key, value)

    def get(self, key: str) -> bytes:
        return self._values([key], self._timeout)[0]

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._values(keys, timeout or self._timeout)

    def check(self, keys: list[str]) -> bool:
        return self._call("get", keys, 0) is not None

    def add(self, key: str, value: int) -> int:
        return int(self._call("add", key, value))

    def compare_set(self, key: str, expected_value: Any, desired_value: Any) -> bytes:
        return bytes(self._call("compare_set", key, expected_value, desired_value))

    def deleteKey(self, key: str) -> bool:  # The name that PyTorch looks for.
        return bool(self._call("delete", key))

    def clone(self) -> "RayStore":
        return self

    def _values(self, keys: list[str], timeout: timedelta) -> list[bytes]:
        values: list[bytes] | None = self._call("get", keys, timeout.total_seconds())
        if values is None:
            raise dist.DistStoreError(f"Timed out waiting {timeout.total_seconds():g} s for a rank to set {keys}.")
        return values

    def _call(self, method: str, *arguments: Any) -> Any:
        # Not ray.get, which warns in every async actor, even on a thread of its own.
        return getattr(self._actor, method).remote(*arguments).future().result(2 * self._timeout.total_seconds())
