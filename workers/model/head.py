"""The output head: log-probs and entropy in chunks, so that no [tokens, vocabulary] tensor exists for a batch."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from workers.batch import TokenSets
from workers.model.products import Product, can_prepack, prepacked
from workers.upload import upload

# Logits per chunk. The CPU's chunk stays under the size at which each allocation maps fresh pages.
CHUNK_LOGITS = {"cpu": 2**23 - 2**16, "cuda": 2**28}
_EXCLUDED = -1e9  # Finite, so that p log p is 0 and not NaN.


@dataclass(frozen=True)
class OutputHead:
    """A model's last linear layer, and the scale and cap that its forward puts on the result."""

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None
    product: Product | None = None  # A quicker way to apply the weight and bias.

    @classmethod
    def of(cls, model: PreTrainedModel) -> "OutputHead":
        config, layer = model.config.get_text_config(), cast(nn.Linear, model.get_output_embeddings())
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(layer.weight, layer.bias, scale, getattr(config, "final_logit_softcapping", None))

    def logits(self, hidden: Tensor) -> Tensor:
        hidden = hidden.to(self.weight.dtype)
        logits = (self.product(hidden) if self.product else functional.linear(hidden, self.weight, self.bias)).float()
        if self.scale != 1:
            logits *= self.scale
        return logits if self.cap is None else torch.tanh(logits / self.cap) * self.cap

    def log_probs(
        self, hidden: Tensor, targets: Tensor, temperature: float, with_entropy: bool, kept: TokenSets | None = None
    ) -> tuple[Tensor, Tensor]:
        """The targets' log-probs, and each position's entropy (zeros unless asked for)."""
        # Dividing by the temperature after the cap is the same as dividing both the scale and the cap.
        cap = None if self.cap is None else self.cap / temperature
        hidden = hidden.to(self.weight.dtype)
        outputs = _ChunkedLogProbs.apply(
            hidden, self.weight, self.bias, self.scale / temperature, cap, targets, with_entropy, kept
        )
        return cast(tuple[Tensor, Tensor], outputs)


def restrict(logits: Tensor, kept: TokenSets | None, first_action: int = 0) -> Tensor:
    """Leaves no probability outside each action's set. The rows are consecutive actions."""
    if kept is None:
        return logits
    offsets = kept.offsets[first_action : first_action + len(logits) + 1]
    sizes = upload(np.diff(offsets), logits.device)
    ids = upload(kept.ids[offsets[0] : offsets[-1]], logits.device)
    excluded = (sizes > 0)[:, None].repeat(1, logits.shape[1])
    excluded[torch.repeat_interleave(sizes, output_size=len(ids)), ids] = False
    return logits.masked_fill(excluded, _EXCLUDED)


def _chunks(hidden: Tensor, weight: Tensor) -> list[slice]:
    rows = max(1, CHUNK_LOGITS[hidden.device.type] // len(weight))
    return [slice(start, start + rows) for start in range(0, len(hidden), rows)]


class _ChunkedLogProbs(torch.autograd.Function):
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
        kept: TokenSets | None,
    ) -> tuple[Tensor, Tensor]:
        # The copy pays for itself within a few chunks.
        ctx.product = prepacked(weight, bias) if can_prepack(weight) and len(_chunks(hidden, weight)) > 2 else None
        head = OutputHead(weight, bias, scale, cap, ctx.product)
        chosen, entropy = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(2))
        for chunk in _chunks(hidden, weight):
            log_probs = restrict(head.logits(hidden[chunk]), kept, chunk.start).log_softmax(-1)
            chosen[chunk] = log_probs.gather(1, targets[chunk, None])[:, 0]
            if with_entropy:
                entropy[chunk] = -log_probs.exp().mul_(log_probs).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.scale, ctx.cap, ctx.kept = scale, cap, kept
        ctx.set_materialize_grads(False)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        grad_chosen, grad_entropy = grad_outputs
        grad_chosen = torch.zeros_like(entropy) if grad_chosen is None else grad_chosen
        head, ctx.product = OutputHead(weight, bias, ctx.scale, ctx.cap, ctx.product), None
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        for chunk in _chunks(hidden, weight):
            whole = head.logits(hidden[chunk])
            logits = restrict(whole, ctx.kept, chunk.start)
            # d log p(target) = onehot - p, and d entropy = -p (log p + entropy).
            factor = grad_chosen[chunk, None]
            if grad_entropy is not None:
                factor = factor + grad_entropy[chunk, None] * (logits.log_softmax(-1) + entropy[chunk, None])
            grad = logits.softmax(-1).mul_(-factor).scatter_add_(1, targets[chunk, None], grad_chosen[chunk, None])
            if head.cap is not None:
                grad *= 1 - (whole / head.cap).square()
            if head.scale != 1:
                grad *= head.scale
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            grad = grad.to(weight.dtype)
            grad_hidden[chunk] = grad @ weight
            if weight.dtype == torch.float32:
                grad_weight.addmm_(grad.T, hidden[chunk])
            else:
                grad_weight += grad.T @ hidden[chunk]
        return grad_hidden, grad_weight, grad_bias, None, None, None, None, None
