"""The devices that a plan is made for: those of the pool, of this machine, or of a cluster that is not there."""

from dataclasses import dataclass

import psutil
import torch

from configs.replicas import PoolShape
from configs.schema import Config
from workers.cluster.cores import usable_cores
from workers.cluster.device import has_fast_bf16
from workers.cluster.pool import Pool
from workers.cluster.pools import own_pool_shapes
from workers.cluster.runtime import is_private

GIB = 2**30
_ABSENT_GPU_GIB, _ABSENT_GPUS_PER_NODE = 80, 8


@dataclass(frozen=True)
class Hardware:
    device_type: str
    dtype: str  # Of compute.
    memory: float  # Bytes on one device.
    pool: PoolShape  # The trainer's.
    is_here: bool = True

    @classmethod
    def of_pool(cls, config: Config, pool: Pool) -> "Hardware":
        device_type = pool.device_type
        sharing = pool.devices_per_node
        memory = min(pool.devices.call(lambda _: _memory(device_type, sharing)))
        return cls(device_type, pool.dtype, (config.trainer.device_memory_gb or 0) * GIB or memory, pool.shape)

    @classmethod
    def assumed(cls, config: Config) -> "Hardware":
        """Without Ray. A job that this machine cannot be meant for is taken to be for GPUs."""
        trainer, gpus = config.trainer, torch.cuda.device_count()
        is_local = trainer.nnodes == 1 and is_private(config.ray_kwargs.ray_init)
        is_large = not is_local or trainer.device_memory_gb or (trainer.n_gpus_per_node or 1) > usable_cores()
        device_type = "cuda" if trainer.device == "cuda" or (trainer.device == "auto" and (gpus or is_large)) else "cpu"
        per_node = trainer.n_gpus_per_node or (1 if device_type == "cpu" else gpus or _ABSENT_GPUS_PER_NODE)
        others = sum(own.nodes * own.devices_per_node for own in own_pool_shapes(config).values())
        can_ask = device_type == "cpu" or gpus > 0
        memory = _memory(device_type, per_node + others * is_local) if can_ask else _ABSENT_GPU_GIB * GIB
        is_bf16 = trainer.precision == "bf16" or (
            trainer.precision == "auto" and (not can_ask or has_fast_bf16(device_type))
        )
        return cls(
            device_type,
            "bfloat16" if is_bf16 else "float32",
            (trainer.device_memory_gb or 0) * GIB or memory,
            PoolShape(trainer.nnodes, per_node, "trainer"),
            is_local and (device_type == "cpu" or per_node + others <= gpus),
        )

    def pool_of(self, config: Config, section: str) -> PoolShape:
        return own_pool_shapes(config).get(section, self.pool)


def _memory(device_type: str, devices_on_node: int) -> float:
    if device_type == "cuda":
        return float(torch.cuda.get_device_properties(0).total_memory)
    return psutil.virtual_memory().total / devices_on_node
