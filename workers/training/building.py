"""Builds a role's shard on its device."""

from dataclasses import dataclass

from configs.schema import Config
from configs.sections import MODEL
from workers.cluster.device import Device
from workers.model.fast_paths import FastPaths
from workers.model.loading import load_critic, load_policy
from workers.model.lora.injection import add_adapter
from workers.training.shard import ModelShard, TrainedShard


@dataclass(frozen=True)
class RoleSpec:
    """What a device needs to build a role."""

    config: Config
    max_length: int
    pad_id: int


def build_actor(device: Device, spec: RoleSpec, fast_paths: FastPaths) -> TrainedShard:
    roles = spec.config.actor_rollout_ref
    model, actor = roles.model, roles.actor
    network = load_policy(model, fast_paths, roles.rollout.log_prob_temperature, with_entropy=True)
    if model.uses_lora:
        network.adapter = add_adapter(network.model, model, MODEL, spec.config.trainer.seed, None)
    recompute = model.enable_gradient_checkpointing
    return TrainedShard(device, network, actor.layout, actor.fsdp_config, spec.pad_id, actor.optim, recompute)


def build_reference(device: Device, spec: RoleSpec, fast_paths: FastPaths) -> ModelShard:
    roles = spec.config.actor_rollout_ref
    network = load_policy(roles.model, fast_paths, roles.rollout.log_prob_temperature, with_entropy=False)
    return ModelShard(device, network.requires_grad_(False), roles.ref.layout, roles.ref.fsdp_config, spec.pad_id)


def build_critic(device: Device, spec: RoleSpec, fast_paths: FastPaths) -> TrainedShard:
    critic = spec.config.critic
    network = load_critic(critic.model, fast_paths)
    if critic.model.uses_lora:
        network.adapter = add_adapter(
            network.model, critic.model, "critic.model", spec.config.trainer.seed, network.score
        )
    recompute = critic.model.enable_gradient_checkpointing
    return TrainedShard(device, network, critic.layout, critic.fsdp, spec.pad_id, critic.optim, recompute)
