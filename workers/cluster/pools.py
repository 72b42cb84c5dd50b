"""A run's pools: the trainer's, and one for each role that asks for its own."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from typing import Any

from configs.components import served_models
from configs.replicas import PoolShape
from configs.schema import Config, PoolConfig
from configs.sections import CRITIC, REFERENCE, ROLLOUT
from workers.cluster.pool import Pool
from workers.threads import in_thread


def own_pool_shapes(config: Config) -> dict[str, PoolShape]:
    """By section, for the roles that this run has."""
    roles = config.actor_rollout_ref
    trains = not config.trainer.val_only
    sections: dict[str, PoolConfig] = {
        ROLLOUT: roles.rollout,
        **({REFERENCE: roles.ref} if trains and config.uses_reference else {}),
        **({CRITIC: config.critic} if trains and config.uses_critic else {}),
        **dict(served_models(config.reward)),
    }
    return {
        key: PoolShape(own.nnodes, own.n_gpus_per_node, key)
        for key, own in sections.items()
        if own.enable_resource_pool
    }


class Pools:
    """Their processes start at once and import in the background; `connect` waits for them."""

    def __init__(self, config: Config, stack: contextlib.ExitStack) -> None:
        timeout = config.actor_rollout_ref.nccl_timeout
        self.trainer = Pool(config.trainer, timeout)
        self._own: dict[str, Pool] = {}
        stack.callback(self.trainer.close)
        for key, shape in own_pool_shapes(config).items():
            sized = dataclasses.replace(config.trainer, nnodes=shape.nodes, n_gpus_per_node=shape.devices_per_node)
            self._own[key] = Pool(sized, timeout, key, taken=sum(pool.size for pool in self.all))
            stack.callback(self._own[key].close)

    @property
    def all(self) -> list[Pool]:
        return [self.trainer, *self._own.values()]

    @property
    def nodes(self) -> list[str]:
        return list(dict.fromkeys(node for pool in self.all for node in pool.nodes))

    def of(self, section: str) -> Pool:
        return self._own.get(section, self.trainer)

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
    for thread in wait([in_thread(functools.partial(run_jobs_of, pool)) for pool in pools], None, FIRST_EXCEPTION).done:
        thread.result()
    return results
