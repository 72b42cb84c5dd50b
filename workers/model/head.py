"""The output head: log-probs and entropy in chunks, so that no [tokens, vocabulary] tensor exists for a batch."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from workers.cluster.devices.products import product, weight_gradient
from workers.model.attention.flex_tree import RECOMPILE_LIMIT
from workers.model.family import family_of
from workers.tokens.columns import TokenSets
from workers.tokens.upload import upload

CHUNK_LOGITS = {"cpu": 2**26, "cuda": 2**28}  # Of one matrix product.
STRIP_LOGITS = {"cpu": 2**18, "cuda": 2**28}  # Of one softmax. A CPU's stay in its cache.
# The first chunks' products are kept for the backward pass. Compiled passes make no fp32 copies, which leaves room.
_KEPT_WHEN_FUSED = 3
Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_EXCLUDED = -1e9  # Finite, so that p log p is 0 and not NaN.


class HeadOutputs(NamedTuple):
    """Each has an entry for each position."""

    log_probs: Tensor  # Of its targets.
    entropy: Tensor  # Zeros unless it is asked for.
    top_log_probs: Tensor  # Of its likeliest tokens: one fewer than it has targets.
    top_ids: Tensor


@dataclass(frozen=True)
class OutputHead:
    """A model's last linear layer, and the scale and cap that its forward puts on the result."""

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None
    product: Callable[[Tensor], Tensor] | None = None  # A quicker way to apply the weight and bias.
    is_fused: bool = False  # Whether `log_probs` compiles its passes over a chunk's logits into one.
    banned_ids: tuple[int, ...] = ()  # `log_probs` gives them no probability, as the engine does.

    @classmethod
    def of(cls, model: PreTrainedModel, is_fused: bool = False) -> "OutputHead":
        family = family_of(model.config)
        layer = cast(nn.Linear, family.head(model))
        return cls(layer.weight, layer.bias, family.logit_scale, family.logit_cap, is_fused=is_fused)

    def logits(self, hidden: Tensor) -> Tensor:
        return _transformed(self.products(hidden), self.scale, self.cap)

    def products(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight.dtype)
        return self.product(hidden) if self.product else product(hidden, self.weight, self.bias)

    def log_probs(
        self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool, kept: TokenSets | None = None
    ) -> HeadOutputs:
        """`targets` is [positions, any number]."""
        # Dividing by the temperature after the cap is the same as dividing both the scale and the cap.
        cap = None if self.cap is None else self.cap / temperature
        hidden = hidden.to(self.weight.dtype)
        allowed = _Allowed(kept, self.banned_ids)
        is_fused = self.is_fused and targets.shape[1] == 1  # The start-up check has seen only that form compiled.
        outputs = _ChunkedLogProbs.apply(
            hidden, self.weight, self.bias, self.scale / temperature, cap, targets, with_entropy, allowed, is_fused
        )
        return HeadOutputs(*outputs)


def outputs_of(log_probs: Tensor, targets: Tensor, with_entropy: bool) -> HeadOutputs:
    """From the log-probs of the whole vocabulary."""
    chosen = log_probs.gather(1, targets)
    entropy = -(log_probs.exp() * log_probs).sum(-1) if with_entropy else chosen.new_zeros(len(chosen))
    if targets.shape[1] == 1:
        return HeadOutputs(chosen, entropy, chosen.detach()[:, 1:], targets[:, 1:])
    return HeadOutputs(chosen, entropy, *log_probs.detach().topk(targets.shape[1] - 1))


def restrict(logits: Tensor, kept: TokenSets | None) -> Tensor:
    """Leaves no probability outside each action's set."""
    return _without(logits, _Allowed(kept).excluded(logits, 0))


@dataclass(frozen=True)
class _Allowed:
    kept: TokenSets | None
    banned_ids: tuple[int, ...] = ()

    def excluded(self, logits: Tensor, first_action: int) -> Tensor | None:
        """The logits are those of consecutive actions."""
        excluded = None if self.kept is None else _outside(self.kept, logits, first_action)
        if not self.banned_ids:
            return excluded
        if excluded is None:
            excluded = logits.new_zeros((1, logits.shape[1]), dtype=torch.bool)
        return excluded.index_fill_(1, upload(self.banned_ids, logits.device), True)


def _outside(kept: TokenSets, logits: Tensor, first_action: int) -> Tensor:
    offsets = kept.offsets[first_action : first_action + len(logits) + 1]
    sizes = upload(np.diff(offsets), logits.device)
    ids = upload(kept.ids[offsets[0] : offsets[-1]], logits.device)
    excluded = (sizes > 0)[:, None].repeat(1, logits.shape[1])
    excluded[torch.repeat_interleave(sizes, output_size=len(ids)), ids] = excluded.new_zeros(())
    return excluded


def _without(logits: Tensor, excluded: Tensor | None) -> Tensor:
    return logits if excluded is None else logits.masked_fill(excluded, _EXCLUDED)


def _transformed(products: Tensor, scale: float, cap: float | None) -> Tensor:
    logits = products.float()
    if scale != 1:
        logits = logits * scale
    return logits if cap is None else torch.tanh(logits / cap) * cap


def _chunk_outputs(
    products: Tensor, scale: float, cap: float | None, excluded: Tensor | None, targets: Tensor, with_entropy: bool
) -> HeadOutputs:
    return outputs_of(_without(_transformed(products, scale, cap), excluded).log_softmax(-1), targets, with_entropy)


def _chunk_gradient(
    products: Tensor,
    scale: float,
    cap: float | None,
    excluded: Tensor | None,
    targets: Tensor,
    entropy: Tensor,
    grad_chosen: Tensor,
    grad_entropy: Tensor | None,
) -> Tensor:
    whole = _transformed(products, scale, cap)
    logits = _without(whole, excluded)
    # d log p(target) = onehot - p, and d entropy = -p (log p + entropy).
    factor = grad_chosen.sum(1, keepdim=True)
    if grad_entropy is not None:
        factor = factor + grad_entropy[:, None] * (logits.log_softmax(-1) + entropy[:, None])
    grad = logits.softmax(-1).mul_(-factor).scatter_add_(1, targets, grad_chosen)
    if cap is not None:
        grad *= 1 - (whole / cap).square()
    if scale != 1:
        grad *= scale
    return grad.to(products.dtype)


_compiled = functools.cache(torch.compile)


def fuses_on(device: torch.device) -> bool:
    """On a CPU, the passes over a chunk's logits are a few percent of an update."""
    return device.type != "cpu"


def _fused(function: Kernel, is_fused: bool) -> Kernel:
    if not is_fused:
        return function
    # A run takes up to 6 of the 8 graphs that Dynamo allows, and past its limit the function runs uncompiled.
    with_more_graphs = torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)
    return cast(Kernel, with_more_graphs(_compiled(function, dynamic=True)))


def _kind(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "cuda"


def chunk_length(device: torch.device, vocabulary: int) -> int:
    return max(1, CHUNK_LOGITS[_kind(device)] // vocabulary)


def _slices(start: int, stop: int, length: int) -> list[slice]:
    return [slice(first, min(first + length, stop)) for first in range(start, stop, length)]


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    return _slices(0, len(hidden), chunk_length(hidden.device, len(weight)))


def _strips(chunk: slice, products: Tensor) -> list[tuple[slice, Tensor]]:
    """Each strip's place among all actions, and its part of the products."""
    length = max(1, STRIP_LOGITS[_kind(products.device)] // products.shape[1])
    if length >= len(products):
        return [(chunk, products)]
    return list(zip(_slices(chunk.start, chunk.stop, length), products.split(length), strict=True))


class _ChunkedLogProbs(torch.autograd.Function):
    """A loss may depend on whole sequences, so no chunk's gradient is known until all have been through the head."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        scale: float,
        cap: float | None,
        targets: Tensor,
        with_entropy: bool,
        allowed: _Allowed,
        is_fused: bool,
    ) -> tuple[Tensor, ...]:
        of_strip = _fused(_chunk_outputs, is_fused)
        chosen = torch.zeros_like(targets, dtype=torch.float32)
        entropy = chosen.new_zeros(len(chosen))
        outputs = (chosen, entropy, torch.zeros_like(chosen[:, 1:]), torch.zeros_like(targets[:, 1:]))

        def fill(chunk: slice) -> Tensor:
            products = product(hidden[chunk], weight, bias)
            for strip, own in _strips(chunk, products):
                parts = of_strip(own, scale, cap, allowed.excluded(own, strip.start), targets[strip], with_entropy)
                for whole, part in zip(outputs, parts, strict=True):
                    whole[strip] = part
            return products

        chunks = _chunks(hidden, weight)
        kept = _KEPT_WHEN_FUSED if is_fused else 1
        for chunk in chunks[kept:]:
            fill(chunk)
        ctx.products = [fill(chunk) for chunk in chunks[:kept]]
        ctx.mark_non_differentiable(*outputs[2:])
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.scale = scale
        ctx.cap = cap
        ctx.allowed = allowed
        ctx.is_fused = is_fused
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        grad_chosen, grad_entropy, *_ = grad_outputs
        if grad_chosen is None:
            grad_chosen = torch.zeros_like(targets, dtype=torch.float32)
        of_strip = _fused(_chunk_gradient, ctx.is_fused)

        def gradient_of(chunk: slice) -> Tensor:
            products: Tensor = ctx.products.pop(0) if ctx.products else product(hidden[chunk], weight, bias)
            for strip, own in _strips(chunk, products):
                excluded = ctx.allowed.excluded(own, strip.start)
                of_entropy = None if grad_entropy is None else grad_entropy[strip]
                grad = of_strip(
                    own, ctx.scale, ctx.cap, excluded, targets[strip], entropy[strip], grad_chosen[strip], of_entropy
                )
                if own is products:
                    return grad
                own.copy_(grad)  # A chunk's gradient takes the place of its products.
            return products

        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for chunk in _chunks(hidden, weight):
            grad = gradient_of(chunk)
            grad_hidden[chunk] = product(grad, weight.T)
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
            if grad_weight is not None:
                weight_gradient(grad, hidden[chunk], weight, grad_weight)
            del grad  # Before the next chunk's products are made.
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None, None
