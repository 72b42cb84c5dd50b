"""Lets a pass see which experts its tokens go to, choose them itself, and add a loss at each router.

The routers stay the model's own code. Only the result of their `topk` is replaced, so the weights of the replayed
experts come from the live scores, in the model's own way, and the routers go on learning.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from configs.errors import LockstepError
from workers.model.family import family_of
from workers.tokens.routes import ExpertSizes

_TOP_K = (torch.topk, Tensor.topk)
_SIGMOID = (torch.sigmoid, Tensor.sigmoid, nn.functional.sigmoid)
_SOFTMAX = (torch.softmax, Tensor.softmax, nn.functional.softmax)
_MASKED_FILL = (torch.masked_fill, Tensor.masked_fill)


class RouterScores(NamedTuple):
    layer: int
    logits: Tensor  # [tokens, experts], in fp32.
    are_sigmoids: bool  # Whether the router scores each expert by itself, and not by a softmax.

    @property
    def probabilities(self) -> Tensor:
        logits = nn.functional.logsigmoid(self.logits) if self.are_sigmoids else self.logits
        return logits.softmax(-1)


@dataclass
class Routing:
    """One forward pass's."""

    replayed: Tensor | None = None  # [tokens, layers, chosen]. Where it is -1, the router chooses.
    loss_at: Callable[[RouterScores], Tensor] | None = None  # The backward pass adds its gradient.
    chosen: dict[int, Tensor] = field(default_factory=dict)  # By layer. The pass fills it.


class Routers:
    """Of the layers that a model holds now. Outside `during`, they run as they did."""

    def __init__(self, model: PreTrainedModel, sizes: ExpertSizes) -> None:
        self.sizes = sizes
        self._routing: Routing | None = None
        self._scores: RouterScores | None = None  # From a router, until its experts are called.
        for block in family_of(model.config).expert_blocks(model):
            block.router.forward = functools.partial(self._route, block.layer, block.router.forward)
            block.experts.register_forward_pre_hook(functools.partial(self._before_experts, block.layer))

    @contextlib.contextmanager
    def during(self, routing: Routing | None) -> Iterator[None]:
        before = self._routing
        self._routing = routing
        try:
            yield
        finally:
            self._routing = before

    def checkpoint_contexts(self) -> tuple[Any, Any]:
        """A layer is recomputed under the routing of its own pass, though a pipeline has begun others since."""
        return contextlib.nullcontext(), self.during(self._routing)

    def routes_of(self, routing: Routing, tokens: int, device: torch.device) -> Tensor:
        """What its pass chose, as [tokens, layers, chosen]. It is -1 for the layers that chose nothing."""
        blank = torch.full((tokens, self.sizes.chosen), -1, device=device)
        return torch.stack([routing.chosen.get(layer, blank) for layer in range(self.sizes.depth)], 1).int()

    def _route(self, layer: int, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        routing = self._routing
        if routing is None or (routing.replayed is None and routing.loss_at is None):
            return forward(*args, **kwargs)
        replayed = None if routing.replayed is None else routing.replayed[:, layer]
        with _WatchedRouter(self.sizes, replayed) as watched:
            output = forward(*args, **kwargs)
        if replayed is not None and watched.choices != 1:
            raise LockstepError(
                "This model's routers do not choose their experts by one top-k, so their routes cannot be replayed. "
                "Set actor_rollout_ref.actor.router_replay.mode=disabled."
            )
        if routing.loss_at:
            returned = output[0] if isinstance(output, tuple) else output
            logits = returned if watched.logits is None else watched.logits
            if logits.shape[-1] != self.sizes.experts or not logits.is_floating_point():
                raise LockstepError(
                    "This model's routers do not return their logits. Set moe_aux_loss_coeff and moe_z_loss_coeff to 0."
                )
            self._scores = RouterScores(layer, logits.flatten(0, -2).float(), watched.has_sigmoid)
        return output

    def _before_experts(self, layer: int, experts: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        routing = self._routing
        if routing is None:
            return inputs
        hidden_states, chosen, weights = inputs
        routing.chosen[layer] = chosen
        if routing.loss_at and self._scores:
            weights = _WithLoss.apply(weights, routing.loss_at(self._scores))
            self._scores = None
        return hidden_states, chosen, weights


class _WatchedRouter(TorchFunctionMode):
    """Sees each operation of one call of a router."""

    def __init__(self, sizes: ExpertSizes, replayed: Tensor | None) -> None:
        super().__init__()
        self.choices = 0
        self.has_sigmoid = False
        self.logits: Tensor | None = None  # What it turned into scores for all experts. Some return only the scores.
        self._has_chosen = False
        self._sizes = sizes
        self._replayed = replayed
        self._unmasked: dict[Tensor, Tensor] = {}  # Some routers first mask all but a few groups of experts.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _SIGMOID + _SOFTMAX and not self._has_chosen:
            self.has_sigmoid = function in _SIGMOID
            if args[0].shape[-1] == self._sizes.experts:
                self.logits = args[0]
        elif function in _MASKED_FILL:
            self._unmasked[result] = args[0]
        elif function in _TOP_K:
            self._has_chosen = True
            return self._with_replayed(result, self._unmasked.get(args[0], args[0]))
        return result

    def _with_replayed(self, chosen: torch.return_types.topk, scores: Tensor) -> torch.return_types.topk:
        """Any top-k but that of a token's experts, such as one of their groups, stays as it is."""
        replayed = self._replayed
        if replayed is None or chosen.indices.shape != replayed.shape or scores.shape[-1] != self._sizes.experts:
            return chosen
        self.choices += 1
        indices = torch.where(replayed < 0, chosen.indices, replayed)
        return torch.return_types.topk((scores.gather(1, indices), indices))


class _WithLoss(torch.autograd.Function):
    """Passes a tensor on, and starts a loss's backward pass when the tensor's own comes by.

    So it runs on any pipeline stage, and while FSDP has the layer's weights gathered.
    """

    @staticmethod
    def forward(context: Any, carrier: Tensor, loss: Tensor) -> Tensor:
        context.dtype = loss.dtype
        return carrier.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=context.dtype)
