"""How a layer turns the products of its queries and keys into weights."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Softmax:
    scale: float
    window: int | None = None
    cap: float | None = None  # A logit becomes cap * tanh(logit / cap), after the scale and before any mask.
    sinks: Tensor | None = None  # For each head, a logit that takes its share of the weight and has no value.


def capped(logits: Tensor, cap: Tensor | float | None) -> Tensor:
    return logits if cap is None else torch.tanh(logits / cap) * cap


def after_sinks(output: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """`output` and its log-sum-exp must be over all of a query's keys, since a sink counts once."""
    return (output * torch.sigmoid(lse - sinks.float())[..., None]).to(output.dtype)
