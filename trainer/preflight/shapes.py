"""A model's sizes, from its config alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from configs.schema import ModelConfig
from workers.model.cpu_layers import takes_mlp_kernel
from workers.model.family import StateMatrices, family_of
from workers.model.loading import blank_model
from workers.model.vision.kinds import TowerSizes

_DEFAULTS = ModelConfig()


@dataclass(frozen=True)
class ModelShape:
    layers: int
    in_layers: int  # Parameters, like the next two.
    embedding: int
    head: int  # With the last norm, and only that if it is tied.
    per_lora_rank: int  # The parameters that an adapter on all linear layers and experts has for each unit of rank.
    width: int
    mlp_width: int  # Of all the experts that one token visits.
    query_width: int
    key_width: int
    vocabulary: int
    stored_bytes: int  # Per parameter, in its files.
    heads: int
    is_eager: bool  # Whether its own attention, which the plain path uses, keeps a logit for each pair of tokens.
    packs: bool  # As far as can be told before the start-up check.
    splits_attention: bool  # Whether its plan for TP does, which sequence parallelism needs.
    latent_width: int
    attention_layers: int
    states: StateMatrices
    in_experts: int  # Those of `in_layers` that tokens are routed to.
    expert_layers: int
    experts: int  # In a layer. 0 for a dense model, like the next.
    chosen_experts: int  # By a token, in a layer.
    tower: TowerSizes
    takes_mlp_kernel: bool  # On a CPU, where it saves two of its four wide tensors.

    @classmethod
    def of(cls, config: Any, settings: ModelConfig = _DEFAULTS) -> "ModelShape":
        family = family_of(config)
        model: Any = blank_model(config, settings)
        layers = nn.ModuleList(family.layers(model))
        depth = len(family.layers(family.decoder(model)))  # A tower's blocks count only for their weights.
        embedding = family.embeddings(model).weight.numel()
        in_layers = _count(layers)
        heads = family.heads or 1
        per_lora_rank = sum(sum(each.weight.shape) for each in layers.modules() if isinstance(each, nn.Linear))
        for name in family.fused_experts(model):
            count, rows, columns = model.get_parameter(name).shape
            per_lora_rank += count * (rows + columns)
        experts = {name: each.numel() for name, each in model.named_parameters() if family.is_of_experts(name)}
        sizes = family.expert_sizes
        is_eager = family.needs_eager_attention or model.config._attn_implementation == "eager"
        takes_our_attention = model.is_backend_compatible() or not is_eager
        return cls(
            max(depth, 1),
            in_layers,
            embedding,
            _count(model) - in_layers - embedding,
            per_lora_rank,
            family.width,
            family.mlp_width,
            heads * family.head_size,
            (family.key_heads or 1) * family.head_size,
            family.vocabulary_size,
            (config.dtype or torch.float32).itemsize,
            heads,
            is_eager,
            takes_our_attention and not family.unpackable_layer_kinds,
            family.tensor_plan_splits_attention,
            family.latent_width,
            depth - family.layers_without_attention,
            family.state_matrices,
            sum(experts.values()),
            len({name.partition(".experts")[0] for name in experts}),
            sizes.experts if sizes else 0,
            sizes.chosen if sizes else 0,
            family.vision.sizes if family.vision else TowerSizes(),
            not sizes and any(map(takes_mlp_kernel, family.decoder(model).modules())),
        )

    @property
    def parameters(self) -> int:
        return self.in_layers + self.embedding + self.head

    @property
    def is_tied(self) -> bool:
        return self.head < self.embedding

    def beside_layers(self, stages: int, has_head: bool) -> int:
        """The other parameters, on the stage that has most."""
        parts = (self.embedding, self.head if has_head else 0)
        return sum(parts) if stages == 1 else max(parts)

    @property
    def per_layer(self) -> float:
        """In one that has experts, if any has."""
        return (self.in_layers - self.in_experts) / self.layers + self.experts_per_layer

    @property
    def visited_per_layer(self) -> float:
        """By one token, on average."""
        unvisited = self.in_experts * (1 - self.chosen_experts / self.experts) if self.experts else 0
        return (self.in_layers - unvisited) / self.layers

    @property
    def experts_per_layer(self) -> float:
        return self.in_experts / max(self.expert_layers, 1)

    def attention_scores(self, tokens: float, length: float) -> float:
        """How many a layer holds at once for padded rows of this length. Only eager attention holds any."""
        return self.heads * tokens * length if self.is_eager else 0

    @property
    def scanned_per_token(self) -> float:
        """Numbers in fp32 that a recurrent layer saves for its backward pass, fitted to transformers' torch code."""
        _, heads, keys, values, chunk = self.states
        return heads * (10 * (keys + values) + 3 * chunk + keys * values / chunk)

    def in_tower_per_token(self, trains: bool, recomputes: bool) -> float:
        """Numbers that the tower holds at once for each placeholder of a pass."""
        depth, width, mlp_width, patches = self.tower
        of_a_block = 8 * width + 3 * mlp_width
        saved = depth * (width if recomputes else of_a_block) + of_a_block if trains else 0
        return patches * (saved + of_a_block)

    @property
    def cached_per_token(self) -> int:
        """Numbers in the embedded engine's cache of keys and values."""
        return 2 * self.attention_layers * self.key_width

    @property
    def served_per_token(self) -> int:
        """Numbers in a server's cache, which does not expand latent attention's."""
        return self.attention_layers * self.latent_width or self.cached_per_token


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
