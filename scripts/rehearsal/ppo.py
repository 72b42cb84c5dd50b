"""One rank's actor, reference and critic on `meta`, and the passes that a PPO step asks of them."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from configs.schema import Config, Layout
from scripts.rehearsal.meta_device import META
from workers.batch import TokenBatch, TokenSets
from workers.cluster.device import Device
from workers.model.attention import PACKED_ATTENTION, backbone_of
from workers.model.fast_paths import FastPaths
from workers.model.lora.injection import add_adapter
from workers.model.networks import PolicyNetwork, ValueNetwork
from workers.training.losses import Objective, PolicyObjective, ValueObjective
from workers.training.shard import ModelShard, TrainedShard

FAST_PATHS = FastPaths(packing=True, chunked_head=True, own_attention="sdpa")
_PAD_ID = 0

Passes = list[tuple[TokenBatch, Objective]]


def blank_model(shape: PreTrainedConfig, fast_paths: FastPaths = FAST_PATHS) -> PreTrainedModel:
    """As loading leaves it: parameters on `meta`, and buffers on the host."""
    attention = PACKED_ATTENTION if fast_paths.packing else fast_paths.own_attention
    with META:
        model = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(shape), attn_implementation=attention)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros_like(buffer, device="cpu")
    return model.eval()


def batch_of(response_lengths: Sequence[int], prompt_length: int = 1, keeps_sets: bool = False) -> TokenBatch:
    """Every two responses share a prompt."""
    groups = [row // 2 for row in range(len(response_lengths))]
    prompts = [[group] * prompt_length for group in groups]
    responses = [[row] * length for row, length in enumerate(response_lengths)]
    masks = [[1] * length for length in response_lengths]
    kept = TokenSets.of([[token, token + 1] for response in responses for token in response]) if keeps_sets else None
    return TokenBatch.from_rows(prompts, responses, masks, groups, kept)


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
        roles = config.actor_rollout_ref
        temperature = roles.rollout.log_prob_temperature

        def new_policy(with_entropy: bool) -> PolicyNetwork:
            return PolicyNetwork(blank_model(policy_shape, fast_paths), {}, fast_paths, temperature, with_entropy)

        policy = new_policy(with_entropy=True)
        reference = None
        if roles.model.uses_lora:
            policy.adapter = add_adapter(policy.model, roles.model, "model", config.trainer.seed, None)
        else:
            frozen = new_policy(with_entropy=False).requires_grad_(False)
            reference = ModelShard(device, frozen, layout, roles.ref.fsdp_config, _PAD_ID)
        recomputes = roles.model.enable_gradient_checkpointing
        actor = TrainedShard(device, policy, layout, roles.actor.fsdp_config, _PAD_ID, roles.actor.optim, recomputes)
        score = nn.Linear(critic_shape.hidden_size, 1)
        values = ValueNetwork(backbone_of(blank_model(critic_shape, fast_paths)), {}, fast_paths, score)
        critic = TrainedShard(device, values, layout, config.critic.fsdp, _PAD_ID, config.critic.optim, recomputes)
        return cls(config, actor, reference, critic)

    def phases(self, passes: list[TokenBatch]) -> dict[str, Callable[[], object]]:
        """Those of a step, in their order, over these micro-batches."""
        score_reference = self.reference.forward if self.reference else self.actor.forward_without_adapter
        for_critic: Passes = [(batch, self._value_objective(batch)) for batch in passes]
        for_actor: Passes = [(batch, self.policy_objective(batch)) for batch in passes]
        return {
            "old log-probs": lambda: self.actor.forward(passes),
            "reference": lambda: score_reference(passes),
            "values": lambda: self.critic.forward(passes),
            "critic's update": lambda: self.critic.update(for_critic, self.config.critic.optim.lr),
            "actor's update": lambda: self.actor.update(for_actor, self.config.actor_rollout_ref.actor.optim.lr),
            "weight sync": lambda: list(self.actor.whole_weights(self.actor.device.dtype)),
        }

    def step(self, passes: list[TokenBatch]) -> None:
        for phase in self.phases(passes).values():
            phase()
            for shard in filter(None, (self.actor, self.reference, self.critic)):
                shard.rest()

    def _value_objective(self, batch: TokenBatch) -> ValueObjective:
        ones = np.ones(batch.num_actions)
        return ValueObjective(ones, self.config.critic, returns=ones, old_values=ones)

    def policy_objective(self, batch: TokenBatch) -> PolicyObjective:
        ones = np.ones(batch.num_actions)
        correction = self.config.algorithm.rollout_correction
        return PolicyObjective(
            ones,
            self.config.actor_rollout_ref.actor,
            advantages=ones,
            old_log_probs=ones,
            ref_log_probs=ones,
            rows=np.repeat(np.arange(len(batch)), batch.action_counts),
            policy_scale=ones,
            correction=correction if correction.weighs else None,
            rollout_log_probs=ones,
        )
