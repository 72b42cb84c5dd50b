"""The devices that a plan is made for: those of the pool, of this machine, or of a cluster that is not there."""

import math
from dataclasses import dataclass

import psutil
import torch

from configs.replicas import PoolShape
from configs.roles import EngineSpec, RoleSpec, own_pools, roles_of
from configs.schema import Config, TrainerConfig
from workers.cluster.devices.device import has_fast_bf16
from workers.cluster.pool import Pool
from workers.cluster.processes.cores import usable_cores
from workers.cluster.processes.memory import free_host_memory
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
    free: float = math.inf  # A CPU device's share of what other programs and a container's limit leave.

    @classmethod
    def of_pool(cls, config: TrainerConfig, pool: Pool) -> "Hardware":
        device_type = pool.device_type
        sharing = pool.devices_per_node
        memory = min(pool.devices.call(lambda _: _memory(device_type, sharing)))
        free = min(pool.devices.call(lambda _: _free(device_type, sharing)))
        return cls(device_type, pool.dtype, _stated_memory(config) or memory, pool.shape, free=free)

    @classmethod
    def assumed(cls, config: Config) -> "Hardware":
        """Without Ray. A job that this machine cannot be meant for is taken to be for GPUs."""
        trainer = config.trainer
        gpus = torch.cuda.device_count()
        is_local = trainer.nnodes == 1 and is_private(config.ray_kwargs.ray_init)
        device_type = _assumed_device_type(trainer, is_local, gpus)
        is_cpu = device_type == "cpu"
        default_per_node = 1 if is_cpu else gpus or _ABSENT_GPUS_PER_NODE
        pool = PoolShape(trainer.nnodes, trainer.n_gpus_per_node or default_per_node, "trainer")
        on_node = pool.devices_per_node
        if is_local:
            on_node += sum(other.size for other in own_pools(roles_of(config)))

        can_ask = is_cpu or gpus > 0
        memory = _memory(device_type, on_node) if can_ask else _ABSENT_GPU_GIB * GIB
        if trainer.precision == "auto":
            is_bf16 = not can_ask or has_fast_bf16(device_type)
        else:
            is_bf16 = trainer.precision == "bf16"
        dtype = "bfloat16" if is_bf16 else "float32"
        is_here = is_local and (is_cpu or on_node <= gpus)
        return cls(device_type, dtype, _stated_memory(trainer) or memory, pool, is_here, _free(device_type, on_node))

    def pool_of(self, holder: RoleSpec | EngineSpec) -> PoolShape:
        return holder.pool or self.pool


def _assumed_device_type(trainer: TrainerConfig, is_local: bool, gpus: int) -> str:
    if trainer.device != "auto":
        return trainer.device
    is_large = not is_local or trainer.device_memory_gb or (trainer.n_gpus_per_node or 1) > usable_cores()
    return "cuda" if gpus or is_large else "cpu"


def _stated_memory(trainer: TrainerConfig) -> float:
    return (trainer.device_memory_gb or 0) * GIB


def _free(device_type: str, devices_on_node: int) -> float:
    return free_host_memory() / devices_on_node if device_type == "cpu" else math.inf


def _memory(device_type: str, devices_on_node: int) -> float:
    if device_type == "cuda":
        return float(torch.cuda.get_device_properties(0).total_memory)
    return psutil.virtual_memory().total / devices_on_node
