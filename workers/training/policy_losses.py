"""Policy losses. Each gives a loss per action, alone or with diagnostics per action.

A micro-batch holds whole sequences, and a loss looks no further than an action's own. So no split can change it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from configs.schema import ActorConfig
from configs.sections import ACTOR
from configs.user_code import code_in_use
from workers.tokens.upload import upload

LOSS_KEY = f"{ACTOR}.policy_loss.loss_mode"
Diagnosed = tuple[Tensor, dict[str, Tensor]]


@dataclass(frozen=True)
class Actions:
    """The first four have one entry per action."""

    log_probs: Tensor  # The only one with a gradient.
    old_log_probs: Tensor
    advantages: Tensor
    sequences: Tensor  # Numbered from 0.
    lengths: Tensor  # Per sequence, in actions.

    @property
    def log_ratio(self) -> Tensor:
        return (self.log_probs - self.old_log_probs).clamp(-20, 20)

    def sequence_sum(self, per_action: Tensor) -> Tensor:
        """For each action, the sum over its sequence."""
        sums = per_action.new_zeros(len(self.lengths), dtype=torch.float64)
        return sums.index_add(0, self.sequences, per_action.double())[self.sequences].to(per_action.dtype)

    def sequence_mean(self, per_action: Tensor) -> Tensor:
        return self.sequence_sum(per_action) / self.lengths[self.sequences]

    def per_action(self, per_sequence: ArrayLike) -> Tensor:
        """For each action, its sequence's number. True and False become 1 and 0."""
        return upload(per_sequence, self.log_probs.device, self.log_probs.dtype)[self.sequences]


def vanilla(actions: Actions, config: ActorConfig) -> Diagnosed:
    loss, clipped = _pessimistic(actions.log_ratio.exp(), actions.advantages, config)
    bound = -actions.advantages * config.clip_ratio_c
    dual_clipped = (actions.advantages < 0) & (loss > bound)
    return torch.where(dual_clipped, bound, loss), {"pg_clipfrac": clipped, "pg_clipfrac_lower": dual_clipped}


def gspo(actions: Actions, config: ActorConfig) -> Diagnosed:
    log_probs = actions.log_probs
    of_sequence = actions.sequence_mean(log_probs.detach() - actions.old_log_probs)
    ratio = (log_probs - log_probs.detach() + of_sequence).clamp(max=10).exp()
    loss, clipped = _pessimistic(ratio, actions.advantages, config)
    return loss, {"pg_clipfrac": clipped}


def cispo(actions: Actions, config: ActorConfig) -> Diagnosed:
    ratio = actions.log_ratio.detach().exp()
    clipped = ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    return -clipped * actions.advantages * actions.log_probs, {"pg_clipfrac": clipped != ratio}


def sapo(actions: Actions, config: ActorConfig) -> Tensor:
    tau = torch.where(actions.advantages > 0, config.tau_pos, config.tau_neg)
    return -actions.advantages * 4 / tau * torch.sigmoid(tau * actions.log_ratio.expm1())


def geo_mean(actions: Actions, config: ActorConfig) -> Diagnosed:
    gap = actions.log_probs - actions.old_log_probs
    advantages = actions.advantages
    upper = gap.clamp(max=config.clip_ratio_high)
    lower = gap.clamp(min=-config.clip_ratio_low)
    clipped = torch.where(advantages > 0, upper, torch.where(advantages < 0, lower, 0))
    loss = -actions.sequence_mean(advantages) * actions.sequence_mean(clipped).exp()
    was_clipped = clipped != gap
    return loss, {"pg_clipfrac": was_clipped & (advantages > 0), "pg_clipfrac_lower": was_clipped & (advantages < 0)}


def gpg(actions: Actions, config: ActorConfig) -> Tensor:
    return -actions.advantages * actions.log_probs


def dppo_tv(actions: Actions, config: ActorConfig) -> Diagnosed:
    total_variation = (actions.log_probs.detach().exp() - actions.old_log_probs.exp()).abs()
    return _within_divergence(total_variation, actions, config)


def dppo_kl(actions: Actions, config: ActorConfig) -> Diagnosed:
    new = actions.log_probs.detach()
    old = actions.old_log_probs
    rest_new = -new.expm1()
    rest_old = -old.expm1()
    binary_kl = old.exp() * (old - new) + rest_old * ((rest_old + 1e-8) / (rest_new + 1e-8)).log()
    return _within_divergence(binary_kl, actions, config)


Loss = Callable[[Actions, ActorConfig], Tensor | Diagnosed]
# Under each of these an action of zero advantage has neither loss nor gradient.
LOSSES: dict[str, Loss] = {
    each.__name__: each for each in (vanilla, gspo, cispo, sapo, geo_mean, gpg, dppo_tv, dppo_kl)
}
# Their formulas take a mean per sequence, whatever loss_agg_mode is.
PER_SEQUENCE = ("gspo", "sapo", "geo_mean")


def loss_called(name: str) -> Loss:
    return LOSSES.get(name) or code_in_use().function(name, LOSS_KEY)


@dataclass(frozen=True)
class LossByName:
    """A loss that can travel to the ranks, each of which imports the user's file itself."""

    name: str

    def __call__(self, actions: Actions, config: ActorConfig, /, **asked: Any) -> Tensor | Diagnosed:
        return loss_called(self.name)(actions, config, **asked)


def _pessimistic(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> tuple[Tensor, Tensor]:
    """The worse of the clipped and the unclipped loss, and where that is the clipped one."""
    unclipped = -advantages * ratio
    clipped = -advantages * ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    return torch.where(clipped > unclipped, clipped, unclipped), clipped > unclipped


def _within_divergence(divergence: Tensor, actions: Actions, config: ActorConfig) -> Diagnosed:
    """No loss where the probability has moved too far in the advantage's direction."""
    advantages = actions.advantages
    log_ratio = actions.log_ratio.detach()
    limit = torch.where(advantages > 0, config.clip_ratio_high, config.clip_ratio_low)
    too_far = (advantages * log_ratio > 0) & (divergence > limit)
    ratio = log_ratio.exp()
    loss = -advantages * ratio.clamp(max=config.clip_ratio_c) * actions.log_probs
    return torch.where(too_far, 0, loss), {
        "pg_clipfrac": too_far,
        "pg_clipfrac_lower": (ratio > config.clip_ratio_c) & ~too_far,
    }
