"""The user's own policy loss as a term. Its parameters and its decorator say what it needs."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from configs.schema import ActorConfig, CorrectionConfig
from configs.sections import ACTOR
from workers.tokens.arrays import Floats
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import ADVANTAGES, ENTROPY, Column
from workers.training.losses import PolicyLoss
from workers.training.objective import Needs, TermInputs, TermLoss, action_weights
from workers.training.policy_losses import LOSS_KEY, Actions, Diagnosed, LossByName, gpg, loss_called
from workers.training.users.parameters import OFFERED, Parameters, blaming, on_the_host

F = TypeVar("F", bound=Callable[..., Any])

KWARGS_KEY = f"{ACTOR}.loss_kwargs"
_FOR_THE_LOSS: Mapping[str, Column[Any]] = {**OFFERED, "entropy": ENTROPY}
_FOR_THE_WEIGHTS: Mapping[str, Column[Any]] = {**OFFERED, "advantages": ADVANTAGES}
_OWN_WEIGHTS: Column[Floats] = Column("policy_loss_weights")


@dataclass(frozen=True)
class _Declaration:
    weights: Callable[..., ArrayLike] | None = None
    zero_advantage_has_no_gradient: bool = False


def policy_loss(
    *, weights: Callable[..., ArrayLike] | None = None, zero_advantage_has_no_gradient: bool = False
) -> Callable[[F], F]:
    """Declares more of a loss than its parameters can.

    `weights` sees the whole mini-batch, in NumPy, and says for each action how much it counts in the policy loss and
    in its divisor. With `zero_advantage_has_no_gradient`, sequences of zero advantage may skip their training pass.
    """

    def declare(function: F) -> F:
        vars(function)["loss_declaration"] = _Declaration(weights, zero_advantage_has_no_gradient)
        return function

    return declare


def _declaration_of(function: Callable[..., Any]) -> _Declaration:
    """A partial has its function's."""
    if isinstance(function, functools.partial) and "loss_declaration" not in vars(function):
        return _declaration_of(function.func)
    return getattr(function, "loss_declaration", _Declaration())


@dataclass(frozen=True)
class UserPolicyLoss(PolicyLoss):
    """It holds only names and values, since each rank imports the user's file itself."""

    function: LossByName
    of_loss: Parameters
    of_weights: Parameters | None
    zero_advantage_has_no_gradient: bool

    @classmethod
    def of(cls, config: ActorConfig, correction: CorrectionConfig) -> "UserPolicyLoss":
        name = config.policy_loss.loss_mode
        title = f"{LOSS_KEY}={name}"
        function = loss_called(name)
        settings = config.loss_kwargs
        of_loss = Parameters.of(function, title, ("actions", "config"), _FOR_THE_LOSS, settings, KWARGS_KEY)
        of_weights = None
        declared = _declaration_of(function)
        if weights := declared.weights:
            offered = [*_FOR_THE_WEIGHTS, "sequences"]
            with blaming(title):
                of_weights = Parameters.of(weights, f"{title}'s weights=", (), offered, settings, KWARGS_KEY)
        return cls(LossByName(name), config, correction, of_loss, of_weights, declared.zero_advantage_has_no_gradient)

    @property
    def parameters(self) -> list[Parameters]:
        return [self.of_loss, self.of_weights] if self.of_weights else [self.of_loss]

    @property
    def needs(self) -> Needs:
        usual = super().needs
        asked = [_FOR_THE_LOSS[name] for name in self.of_loss.asked]
        for_weights = self.of_weights.asked if self.of_weights else ()
        return Needs(
            outputs=(*usual.outputs, *(column for column in asked if column == ENTROPY)),
            columns=(*usual.columns, *(column for column in asked if column != ENTROPY)),
            zero_advantage_has_no_gradient=self.zero_advantage_has_no_gradient,
            ahead=tuple(_FOR_THE_WEIGHTS[name] for name in for_weights if name != "sequences"),
        )

    def prepare(self, mini_batch: TokenBatch) -> Mapping[Column[Any], Any]:
        if self.of_weights is None:
            return {}
        acted = np.flatnonzero(mini_batch.action_counts)
        arguments = dict(self.of_weights.values)
        for name in self.of_weights.asked:
            if name == "sequences":
                arguments[name] = np.repeat(np.arange(len(acted)), mini_batch.action_counts[acted])
            else:
                arguments[name] = on_the_host(_FOR_THE_WEIGHTS[name], mini_batch, acted)
        weights = _declaration_of(loss_called(self.function.name)).weights
        assert weights
        with blaming(self.of_weights.title):
            counted = _checked_weights(weights(**arguments), mini_batch.num_actions)
        return {_OWN_WEIGHTS: action_weights(mini_batch, self.config, counted=counted)}

    def loss(self, inputs: TermInputs) -> TermLoss:
        loss = super().loss(inputs)
        return dataclasses.replace(loss, weights=_OWN_WEIGHTS) if self.of_weights else loss

    def _apply(self, actions: Actions, inputs: TermInputs) -> Tensor | Diagnosed:
        if not len(actions.log_probs):  # This rank only joins the pass. A user's loss need not cope with that.
            return gpg(actions, self.config)
        acted = np.flatnonzero(inputs.batch.action_counts)
        arguments = dict(self.of_loss.values)
        for name in self.of_loss.asked:
            column = _FOR_THE_LOSS[name]
            arguments[name] = on_the_host(column, inputs.batch, acted) if column.per_sequence else inputs[column]
        with blaming(self.of_loss.title):
            result = _checked(self.function(actions, self.config, **arguments), actions.log_probs)
            if self.zero_advantage_has_no_gradient and self.config.skip_zero_advantage:
                self._check_zero_advantage(actions, arguments)
        return result

    def _check_zero_advantage(self, actions: Actions, arguments: Mapping[str, Any]) -> None:
        """The sequences that were skipped never get here, so these stand in for them. The model takes no part."""
        log_probs = actions.log_probs.detach().requires_grad_()
        leaves = {name: arguments[name].detach().requires_grad_() for name in self.of_loss.asked if name == "entropy"}
        idle = dataclasses.replace(actions, log_probs=log_probs, advantages=torch.zeros_like(actions.advantages))
        result = self.function(idle, self.config, **{**arguments, **leaves})
        loss = result[0] if isinstance(result, tuple) else result
        tensors = [loss]
        if loss.requires_grad:
            tensors += torch.autograd.grad(loss.sum(), [log_probs, *leaves.values()], materialize_grads=True)
        if torch.stack(tensors).any():
            raise ValueError(
                "it declares zero_advantage_has_no_gradient, but its loss or gradient is not 0 where the advantages "
                "are. Remove the declaration"
            )


def _checked(result: Tensor | Diagnosed, log_probs: Tensor) -> Diagnosed:
    loss, diagnostics = result if isinstance(result, tuple) else (result, {})
    for each in [loss, *diagnostics.values()]:
        if not isinstance(each, Tensor) or each.shape != log_probs.shape:
            raise ValueError("a loss or a diagnostic must be a tensor with one entry per action, and not their mean")
    if log_probs.requires_grad and not loss.requires_grad:
        raise ValueError("the loss has no gradient: it must follow from actions.log_probs")
    return loss, diagnostics


def _checked_weights(result: ArrayLike, actions: int) -> Floats:
    weights = np.asarray(result, np.float64)
    if weights.shape != (actions,):
        raise ValueError(f"it gave the shape {weights.shape}, not one number for each of {actions} actions")
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("it gave weights that are negative or not finite")
    return weights
