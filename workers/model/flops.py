"""The floating-point operations that a batch needs."""

from dataclasses import dataclass

from transformers import PreTrainedModel

from workers.model.family import family_of
from workers.tokens.arrays import Ints
from workers.tokens.batch import TokenBatch


@dataclass(frozen=True)
class Work:
    """Of one forward pass, with the tokens that a group's sequences share counted once."""

    tokens: int
    unshared_tokens: int
    pairs: int  # Of a token and one that it may attend to.
    actions: int

    @classmethod
    def of(cls, batch: TokenBatch, sequences: Ints) -> "Work":
        order = batch.order.select(sequences)
        unshared = int(order.lengths.sum())
        pairs = int((order.lengths * (order.lengths + 1)).sum() - (order.shared * (order.shared + 1)).sum()) // 2
        return cls(unshared - int(order.shared.sum()), unshared, pairs, int(batch.action_counts[sequences].sum()))


@dataclass(frozen=True)
class Cost:
    """Of a model's matrix products. Sliding windows, adapters and a vision tower are left out."""

    per_token: float
    per_pair: float
    per_action: float

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Cost":
        family = family_of(model.config)
        layers = family.layers(family.decoder(model))
        weights: float = 0
        for layer in layers:
            for name, weight in layer.named_parameters():
                if weight.dim() > 1 and "lora_" not in name:
                    share = family.visited_share if family.is_of_experts(name) else 1
                    weights += weight.numel() * share
        head = family.head(model)
        per_action = 0 if head is None else 2 * head.weight.numel()
        attention_layers = len(layers) - family.layers_without_attention
        per_pair = 2 * attention_layers * family.heads * (family.head_size + family.value_size)
        per_token = 2 * weights + 2 * family.state_matrices.numbers * sum(kind.PRODUCTS for kind in family.scans)
        return cls(per_token, per_pair, per_action)

    def forward(self, work: Work) -> float:
        return self.per_token * work.tokens + self.per_pair * work.pairs + self.per_action * work.actions
