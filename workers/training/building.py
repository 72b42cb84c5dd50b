"""Builds a role's shard on its device."""

from configs.roles import RoleSpec
from configs.schema import ShardingConfig
from workers.cluster.devices.device import Device
from workers.model.fast_paths import FastPaths
from workers.model.loading import load_critic, load_policy
from workers.model.lora.injection import add_adapter
from workers.model.networks import Network, ValueNetwork
from workers.parallel.dims import ParallelDims
from workers.training.shard import ModelShard, TrainedShard


def build_shard(device: Device, spec: RoleSpec, dims: ParallelDims, fast_paths: FastPaths, pad_id: int) -> ModelShard:
    return shard_network(device, _load_network(spec, fast_paths), spec, dims, pad_id)


def shard_network(device: Device, network: Network, spec: RoleSpec, dims: ParallelDims, pad_id: int) -> ModelShard:
    """A `TrainedShard` if the role trains."""
    if spec.update is None:
        return ModelShard(device, network.requires_grad_(False), dims, spec.sharding, pad_id)
    if spec.model.uses_lora:
        head = network.score if isinstance(network, ValueNetwork) else None
        network.adapter = add_adapter(network.model, spec.model, spec.model_section, spec.seed, head)
    if network.vision and spec.model.freeze_vision_tower:
        for part in network.family.tower_parts(network.model):
            part.requires_grad_(False)
    assert isinstance(spec.sharding, ShardingConfig), "a role that trains says where its optimizer's state rests"
    return TrainedShard(device, network, dims, spec.sharding, pad_id, spec.update.optim, spec.model)


def _load_network(spec: RoleSpec, fast_paths: FastPaths) -> Network:
    if spec.outputs == "values":
        return load_critic(spec.model, fast_paths)
    return load_policy(spec.model, fast_paths, spec.temperature, with_entropy=spec.trains)
