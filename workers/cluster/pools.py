"""A run's pools: the trainer's, and one for each role that asks for its own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

from configs.replicas import PoolShape
from configs.roles import RoleSpec, own_pools
from configs.schema import TrainerConfig
from workers.cluster.lodging import Lodging
from workers.cluster.pool import Pool, count_nodes
from workers.cluster.processes.threads import in_thread


class Pools:
    """Their processes start at once and import in the background; `connect` waits for them."""

    def __init__(
        self,
        config: TrainerConfig,
        roles: Sequence[RoleSpec],
        collective_timeout: float,
        stack: contextlib.ExitStack,
        lodging: Lodging,
    ) -> None:
        # Weights go by collectives to an engine on its own pool, which on a cluster may be on other nodes.
        sent_to = {role.engine.pool for role in roles if role.trains and role.engine and count_nodes() > 1} - {None}
        self.trainer = stack.enter_context(lodging.pool(config, collective_timeout, is_bridged=bool(sent_to)))
        self._own: dict[PoolShape, Pool] = {}
        for shape in own_pools(roles):
            sized = dataclasses.replace(config, nnodes=shape.nodes, n_gpus_per_node=shape.devices_per_node)
            taken = sum(pool.size for pool in self.all)
            pool = lodging.pool(sized, collective_timeout, shape.section, taken, is_bridged=shape in sent_to)
            self._own[shape] = stack.enter_context(pool)

    @property
    def all(self) -> list[Pool]:
        return [self.trainer, *self._own.values()]

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(node for pool in self.all for node in pool.nodes))

    def of(self, shape: PoolShape | None) -> Pool:
        """Takes the `pool` of a role or an engine."""
        return self._own[shape] if shape else self.trainer

    def of_trained(self, roles: Sequence[RoleSpec]) -> set[Pool]:
        return {self.of(role.pool) for role in roles if role.trains}

    def connect(self) -> None:
        for pool in self.all:
            pool.connect()


def at_once(jobs: Sequence[tuple[Pool, Callable[[], Any]]]) -> list[Any]:
    """The jobs' results. Those of one pool run in their order, and different pools at the same time."""
    results: list[Any] = [None] * len(jobs)

    def run_jobs_of(pool: Pool) -> None:
        for index, (own, job) in enumerate(jobs):
            if own is pool:
                results[index] = job()

    pools = list(dict.fromkeys(pool for pool, _ in jobs))
    if len(pools) == 1:
        run_jobs_of(pools[0])
        return results
    threads = [in_thread(functools.partial(run_jobs_of, pool)) for pool in pools]
    for thread in wait(threads, return_when=FIRST_EXCEPTION).done:
        thread.result()
    return results
