"""The terms of a loss that arise at the routers of a mixture of experts.

As in Megatron, each is a mean over the tokens of a mini-batch, and the layers' terms add up.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from configs.schema import UpdateConfig
from workers.model.experts.routing import RouterScores


@dataclass(frozen=True)
class RouterTerm(ABC):
    coefficient: float
    name: ClassVar[str]  # Under which its mean over the layers is logged.
    reads_loads: ClassVar[bool] = False

    @abstractmethod
    def losses(self, scores: RouterScores, loads: Tensor) -> Tensor:
        """One for each token. `loads` are the experts' shares of the layer's choices in the whole mini-batch."""


class BalanceLoss(RouterTerm):
    """It is 1 if the load is even. With the loads known ahead, its product of two means is a sum over tokens."""

    name = "moe_aux_loss"
    reads_loads = True

    def losses(self, scores: RouterScores, loads: Tensor) -> Tensor:
        return len(loads) * (scores.probabilities * loads).sum(-1)


class ZLoss(RouterTerm):
    name = "moe_z_loss"

    def losses(self, scores: RouterScores, loads: Tensor) -> Tensor:
        return scores.logits.logsumexp(-1).square()


def router_terms(config: UpdateConfig) -> list[RouterTerm]:
    terms = [BalanceLoss(config.moe_aux_loss_coeff), ZLoss(config.moe_z_loss_coeff)]
    return [term for term in terms if term.coefficient]
