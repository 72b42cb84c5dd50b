"""The shape of a pool, and how many replicas of an engine it holds."""

from typing import NamedTuple

from configs.errors import LockstepError
from configs.schema import DistillationConfig, PoolConfig, RolloutConfig, TrainerConfig


class PoolShape(NamedTuple):
    nodes: int
    devices_per_node: int
    section: str  # Where its nnodes and n_gpus_per_node were set.
    owner: str = ""  # Tells apart the parts of one section's devices.

    @property
    def size(self) -> int:
        return self.nodes * self.devices_per_node


def own_pool(config: PoolConfig, section: str) -> PoolShape | None:
    """None if that section shares the trainer's pool."""
    return PoolShape(config.nnodes, config.n_gpus_per_node, section) if config.enable_resource_pool else None


def teachers_pool(config: DistillationConfig, section: str) -> PoolShape | None:
    """Of one teacher: the teachers' whole pool, or its own part of that. None if they share the trainer's."""
    if not (config.nnodes and config.n_gpus_per_node):
        return None
    teacher = config.teachers[section]
    size = teacher.num_replicas * teacher.devices_per_replica
    if not size:
        return PoolShape(config.nnodes, config.n_gpus_per_node, "distillation")
    per_node = min(size, config.n_gpus_per_node)
    return PoolShape(size // per_node, per_node, "distillation", section)


def known_shape(trainer: TrainerConfig) -> PoolShape | None:
    """Of the trainer's pool. None if only Ray can tell how many GPUs a node has."""
    if trainer.n_gpus_per_node:
        return PoolShape(trainer.nnodes, trainer.n_gpus_per_node, "trainer")
    if trainer.device == "cpu":
        return PoolShape(trainer.nnodes, 1, "trainer")
    return None


def count_replicas(config: RolloutConfig, section: str, pool: PoolShape) -> int:
    """A replica stays within a node, or else takes whole nodes."""
    size = config.devices_per_replica
    if problem := misfit(config, pool):
        raise LockstepError(
            f"One {config.name} replica needs {size} devices (tensor_model_parallel_size x data_parallel_size x "
            f"pipeline_model_parallel_size under {section}), but the pool has {pool.devices_per_node} on each of "
            f"{pool.nodes} node(s) ({pool.section}.n_gpus_per_node, {pool.section}.nnodes). {problem}"
        )
    return pool.nodes * (pool.devices_per_node // size) or pool.size // size


def misfit(config: RolloutConfig, pool: PoolShape) -> str | None:
    """What to change, if the pool cannot hold such replicas."""
    size = config.devices_per_replica
    per_node = pool.devices_per_node
    if size > pool.size:
        return "Lower those sizes, or use more devices."
    if size <= per_node:
        return None
    if size % per_node:
        return f"A replica that spans nodes takes them whole, so make that product a multiple of {per_node}."
    if pool.size % size:
        return f"It takes {size // per_node} nodes, so make {pool.section}.nnodes a multiple of that."
    tensor = config.tensor_model_parallel_size
    groups = {
        "tensor_model_parallel_size": tensor,
        "tensor_model_parallel_size x pipeline_model_parallel_size": tensor * config.pipeline_model_parallel_size,
    }
    for name, group in groups.items():
        if per_node % group and group % per_node:
            return (
                f"Groups of {group} would lie unevenly on them, so make {name} a divisor or a multiple of {per_node}."
            )
    return None
