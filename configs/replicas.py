"""The shape of a pool, and how many replicas of an engine it holds."""

from typing import NamedTuple

from configs.errors import LockstepError
from configs.schema import PoolConfig, RolloutConfig, TrainerConfig


class PoolShape(NamedTuple):
    nodes: int
    devices_per_node: int
    section: str  # Where its nnodes and n_gpus_per_node were set.

    @property
    def size(self) -> int:
        return self.nodes * self.devices_per_node


def own_pool(config: PoolConfig, section: str) -> PoolShape | None:
    """None if that section shares the trainer's pool."""
    return PoolShape(config.nnodes, config.n_gpus_per_node, section) if config.enable_resource_pool else None


def known_shape(trainer: TrainerConfig) -> PoolShape | None:
    """Of the trainer's pool. None if only Ray can tell how many GPUs a node has."""
    if trainer.n_gpus_per_node:
        return PoolShape(trainer.nnodes, trainer.n_gpus_per_node, "trainer")
    if trainer.device == "cpu":
        return PoolShape(trainer.nnodes, 1, "trainer")
    return None


def replicas_per_node(config: RolloutConfig, section: str, pool: PoolShape) -> int:
    """A replica stays within a node."""
    replicas = pool.devices_per_node // config.devices_per_replica
    if replicas == 0 or pool.nodes == 0:
        raise LockstepError(
            f"One {config.name} replica needs {config.devices_per_replica} devices (tensor_model_parallel_size x "
            f"data_parallel_size x pipeline_model_parallel_size under {section}), but the pool has "
            f"{pool.devices_per_node} on each of {pool.nodes} node(s) ({pool.section}.n_gpus_per_node, "
            f"{pool.section}.nnodes). A replica must fit in one node. Lower those sizes, or use more devices."
        )
    return replicas
