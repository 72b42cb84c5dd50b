"""How many replicas of an engine a pool holds."""

from typing import NamedTuple

from configs.errors import LockstepError
from configs.schema import Config, PoolConfig, RolloutConfig


class PoolShape(NamedTuple):
    nodes: int
    devices_per_node: int
    section: str  # Where its nnodes and n_gpus_per_node were set.


def known_shape(config: Config, own: PoolConfig | None = None, section: str = "") -> PoolShape | None:
    """Of a role's pool, by default the trainer's. None if only Ray can tell how many GPUs a node has."""
    if own and own.enable_resource_pool:
        return PoolShape(own.nnodes, own.n_gpus_per_node, section)
    per_node = config.trainer.n_gpus_per_node or (1 if config.trainer.device == "cpu" else None)
    return PoolShape(config.trainer.nnodes, per_node, "trainer") if per_node else None


def replicas_per_node(config: RolloutConfig, section: str, pool: PoolShape) -> int:
    """A replica stays within a node."""
    replicas = pool.devices_per_node // config.devices_per_replica
    if not replicas * pool.nodes:
        raise LockstepError(
            f"One {config.name} replica needs {config.devices_per_replica} devices (tensor_model_parallel_size x "
            f"data_parallel_size x pipeline_model_parallel_size under {section}), but the pool has "
            f"{pool.devices_per_node} on each of {pool.nodes} node(s) ({pool.section}.n_gpus_per_node, "
            f"{pool.section}.nnodes). Lower those sizes, or use more devices."
        )
    return replicas
