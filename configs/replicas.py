"""How many replicas of an engine a pool holds."""

from typing import NamedTuple

from configs.errors import LockstepError
from configs.schema import RolloutConfig


class PoolShape(NamedTuple):
    nodes: int
    devices_per_node: int
    section: str  # Where its nnodes and n_gpus_per_node were set.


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
