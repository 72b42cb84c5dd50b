"""One rank's actor, reference and critic on `meta`, and the passes that a PPO step asks of them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from configs.roles import sharded_roles
from configs.schema import ActorConfig, Config, Layout
from scripts.rehearsal.meta_device import META
from trainer.learning.plan import actor_terms
from workers.cluster.devices.device import Device
from workers.model.family import family_of
from workers.model.fast_paths import FastPaths
from workers.model.loading import choose_attention
from workers.model.networks import Network, PolicyNetwork, ValueNetwork
from workers.parallel.dims import ParallelDims
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import IMPORTANCE_WEIGHTS, KEPT_SETS, TokenSets
from workers.tokens.routes import ROUTES
from workers.training.building import shard_network
from workers.training.losses import ValueLoss
from workers.training.objective import Objective
from workers.training.policy_losses import LOSSES
from workers.training.router_losses import BalanceLoss, ZLoss
from workers.training.router_passes import RouterTask
from workers.training.shard import ModelShard, TrainedShard

FAST_PATHS = FastPaths(packing=True, chunked_head=True, own_attention="sdpa")
_PAD_ID = 0


def blank_model(shape: PreTrainedConfig, fast_paths: FastPaths = FAST_PATHS) -> PreTrainedModel:
    """As loading leaves it: parameters on `meta`, and buffers on the host."""
    own_attention = "eager" if family_of(shape).needs_eager_attention else None
    kind = transformers.AutoModelForImageTextToText if family_of(shape).vision else transformers.AutoModelForCausalLM
    with META:
        model = kind.from_config(copy.deepcopy(shape), attn_implementation=own_attention)
    choose_attention(model, fast_paths)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    return model.eval()


def batch_of(response_lengths: Sequence[int], prompt_length: int = 1, keeps_sets: bool = False) -> TokenBatch:
    """Every two responses share a prompt."""
    groups = [sequence // 2 for sequence in range(len(response_lengths))]
    prompts = [[group] * prompt_length for group in groups]
    responses = [[sequence] * length for sequence, length in enumerate(response_lengths)]
    masks = [[1] * length for length in response_lengths]
    batch = TokenBatch.of(prompts, responses, masks, groups)
    if not keeps_sets:
        return batch
    kept = TokenSets.of([[token, token + 1] for token in batch.tokens[batch.is_action]])
    return batch.with_columns({KEPT_SETS: kept})


def update(shard: TrainedShard, objective: Objective, passes: list[TokenBatch]) -> None:
    """Every column is all ones. The importance weights are left to the pass."""
    columns = [column for column in objective.columns if column != IMPORTANCE_WEIGHTS]
    prepared = []
    for batch in passes:
        ones = dict.fromkeys(columns, np.ones(batch.num_actions))
        prepared.append(objective.prepare(batch.with_columns(ones)))
    if shard.expert_sizes:  # All that can be asked of its routers.
        blank_routes = shard.expert_sizes.blank_routes
        prepared = [batch.with_columns({ROUTES: blank_routes(len(batch.tokens))}) for batch in prepared]
    task = RouterTask(records_routes=True, terms=[BalanceLoss(0.01), ZLoss(0.001)])
    shard.update(prepared, objective, objective.config.optim.lr, task)


@dataclass(frozen=True)
class Rank:
    config: Config
    actor: TrainedShard
    reference: ModelShard | None  # None if the actor has an adapter.
    critic: TrainedShard

    @classmethod
    def build(
        cls,
        device: Device,
        config: Config,
        policy_shape: PreTrainedConfig,
        critic_shape: PreTrainedConfig,
        layout: Layout,
        fast_paths: FastPaths = FAST_PATHS,
    ) -> "Rank":
        dims = ParallelDims(layout, device.world_size)
        shards: dict[str, Any] = {}
        for role in sharded_roles(config):
            network: Network
            if role.outputs == "values":
                backbone = family_of(critic_shape).backbone(blank_model(critic_shape, fast_paths))
                head = nn.Linear(critic_shape.get_text_config().hidden_size, 1)
                network = ValueNetwork(backbone, {}, fast_paths, head)
            else:
                model = blank_model(policy_shape, fast_paths)
                network = PolicyNetwork(model, {}, fast_paths, role.temperature, with_entropy=role.trains)
            shards[role.name] = shard_network(device, network, role, dims, _PAD_ID)
        return cls(config, shards["actor"], shards.get("reference"), shards["critic"])

    def phases(self, passes: list[TokenBatch]) -> dict[str, Callable[[], object]]:
        """Those of a step, in their order, over these micro-batches."""
        run_reference = self.reference.forward if self.reference else self.actor.forward_without_adapter
        for_critic = Objective([ValueLoss(self.config.critic.cliprange_value)], self.config.critic)
        for_actor = self.actor_objective(self.config.actor_rollout_ref.actor)
        return {
            "old log-probs": lambda: self.actor.forward(passes),
            "reference": lambda: run_reference(passes),
            "values": lambda: self.critic.forward(passes),
            "critic's update": lambda: update(self.critic, for_critic, passes),
            "actor's update": lambda: update(self.actor, for_actor, passes),
            "weight sync": lambda: list(self.actor.whole_weights(self.actor.device.dtype)),
        }

    def step(self, passes: list[TokenBatch]) -> None:
        for phase in self.phases(passes).values():
            phase()
            for shard in filter(None, (self.actor, self.reference, self.critic)):
                shard.rest()

    def actor_objective(self, actor: ActorConfig) -> Objective:
        terms = actor_terms(actor, self.config.algorithm.rollout_correction, LOSSES[actor.policy_loss.loss_mode])
        return Objective(terms, actor)
