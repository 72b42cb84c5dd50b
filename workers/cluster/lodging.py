"""Ray and the device processes of a run. A series of runs can share them, and pay for their start once."""

import contextlib
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import ray

from configs.schema import TrainerConfig
from workers.cluster.pool import Pool
from workers.cluster.runtime import ray_runtime


class Lodging:
    """With `keeps_warm`, what a run has left in order stays up for the next, until `close`."""

    def __init__(self, keeps_warm: bool = False) -> None:
        self._keeps_warm = keeps_warm
        self._ray = contextlib.ExitStack()
        self._ray_options: tuple[Mapping[str, Any], str | None] | None = None
        self._idle: dict[Hashable, Pool] = {}

    @contextlib.contextmanager
    def runtime(self, ray_init: Mapping[str, Any]) -> Iterator[None]:
        options = (ray_init, os.environ.get("RAY_ADDRESS"))
        if options != self._ray_options:
            self.close()
            self._ray.enter_context(ray_runtime(ray_init))
            self._ray_options = options
        try:
            yield
        finally:
            if not self._keeps_warm:
                self.close()

    def reserve(self, config: TrainerConfig, collective_timeout: float, imports: Sequence[str]) -> None:
        """Starts the trainer's pool ahead of the run that will ask for it. Its processes import those modules."""
        self._idle[_kind_of(config, collective_timeout)] = Pool(config, collective_timeout, imports=imports)

    @contextlib.contextmanager
    def pool(
        self,
        config: TrainerConfig,
        collective_timeout: float,
        section: str = "trainer",
        taken: int = 0,
        is_bridged: bool = False,
    ) -> Iterator[Pool]:
        """After an error its ranks may be stuck in a collective, so it is never used again."""
        kind = _kind_of(config, collective_timeout, section, is_bridged)
        pool = self._idle.pop(kind, None)
        if pool is None:
            if not self._has_room(config, taken):
                self._close_idle_pools()
            pool = Pool(config, collective_timeout, section, taken, is_bridged)
        with contextlib.ExitStack() as closing:
            closing.callback(pool.close)
            yield pool
            if self._keeps_warm and kind not in self._idle:
                pool.clear()
                self._idle[kind] = pool
                closing.pop_all()

    def close(self) -> None:
        self._ray_options = None
        with self._ray:
            self._close_idle_pools()

    def _has_room(self, config: TrainerConfig, taken: int) -> bool:
        """Beside the idle pools. Only the CPU slots of one machine are simple enough to count."""
        if config.device != "cpu" or len(ray.nodes()) > 1:
            return False
        held = taken + sum(pool.size for pool in self._idle.values())
        return bool(held + (config.n_gpus_per_node or 1) <= ray.cluster_resources()["CPU"])

    def _close_idle_pools(self) -> None:
        while self._idle:
            self._idle.popitem()[1].close()


def _kind_of(
    config: TrainerConfig, collective_timeout: float, section: str = "trainer", is_bridged: bool = False
) -> Hashable:
    """Pools of one kind can stand in for each other."""
    per_node = config.n_gpus_per_node or (1 if config.device == "cpu" else None)
    size = (section, config.nnodes, per_node)
    return (size, config.device, config.precision, config.deterministic, collective_timeout, is_bridged)
