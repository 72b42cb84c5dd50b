"""The two parts of a layer of experts."""

from typing import NamedTuple

from torch import nn


class ExpertBlock(NamedTuple):
    layer: int
    router: nn.Module
    experts: nn.Module  # Called with hidden states, the chosen experts and their weights. It may be an adapter.

    @property
    def stacked(self) -> nn.Module:
        """The module of `transformers` that holds the experts' weights, beneath any adapter."""
        stacked: nn.Module = getattr(self.experts, "base_layer", self.experts)
        return stacked

    @property
    def can_be_split(self) -> bool:
        """Whether each of its weights has one slice per expert."""
        return all(weight.dim() > 1 and len(weight) == self.stacked.num_experts for weight in self.stacked.parameters())

    @property
    def can_be_replayed(self) -> bool:
        """A linear layer only scores the experts, and leaves the choice to other code."""
        return not isinstance(self.router, nn.Linear)
