"""The kinds of recurrence, computed by the functions of `transformers`, each in the same form.

Rows of tokens go in with the states before them, and outputs come out with the states after them.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from types import ModuleType
from typing import Any, ClassVar, Self, cast

import torch
from torch import Tensor
from torch.nn import functional

Function = Callable[..., Any]


def torch_code_of(function: Function) -> Function:
    """A function of `transformers` runs a fused kernel where it finds one, and else the torch code that it wraps."""
    return cast(Function, inspect.unwrap(function))


@dataclass(frozen=True)
class Scan(ABC):
    """One call of a layer, on all the tokens of a pass."""

    FUNCTION: ClassVar[str]  # The one that the layer calls.
    PRODUCTS: ClassVar[int] = 0  # Of a vector with the state matrix, for one token.

    code: ModuleType  # The layer's modeling file.
    inputs: tuple[Tensor, ...]  # Each is [tokens, heads or channels, ...].
    may_fuse: bool = field(default=True, kw_only=True)

    @property
    def weights(self) -> dict[str, Tensor]:
        """Each is [heads or channels, ...]."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, Tensor)}

    def with_tensors(self, inputs: Iterable[Tensor], weights: Mapping[str, Any]) -> Self:
        return replace(self, inputs=tuple(inputs), **weights)

    def function(self, name: str) -> Function:
        function: Function = getattr(self.code, name)
        return function if self.may_fuse else torch_code_of(function)

    @abstractmethod
    def zero_state(self) -> Tensor:
        """Of one row, before its first token."""

    @abstractmethod
    def run(self, inputs: Sequence[Tensor], states: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and outputs are [rows, tokens, ...]. Inputs are zero after a row's length."""

    @abstractmethod
    def step(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """Each of its tokens is a row of its own. `states` stay as they are."""


@dataclass(frozen=True)
class Convolution(Scan):
    """A short causal one, of each channel alone. Its state is the last inputs."""

    FUNCTION = "causal_conv1d_fn"

    weight: Tensor  # [channels, taps]
    bias: Tensor | None
    activation: str | None

    def zero_state(self) -> Tensor:
        channels, taps = self.weight.shape
        return self.inputs[0].new_zeros(1, taps - 1, channels)

    def run(self, inputs: Sequence[Tensor], states: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        remembered = states.shape[1]
        extended = torch.cat([states, inputs[0]], dim=1)
        outputs = self.function(self.FUNCTION)(extended.mT, self.weight, self.bias, activation=self.activation)
        last = lengths[:, None] + torch.arange(remembered, device=lengths.device)
        return outputs.mT[:, remembered:], extended.gather(1, last[..., None].expand_as(states))

    def step(self, states: Tensor) -> tuple[Tensor, Tensor]:
        states = states.clone()
        update = self.function("causal_conv1d_update")
        outputs = update(self.inputs[0][..., None], states.mT, self.weight, self.bias, activation=self.activation)
        return outputs[..., 0], states


@dataclass(frozen=True)
class GatedDelta(Scan):
    """Its inputs are the query, key, value, log of the decay, and rate. At zero, the last two leave a state alone."""

    FUNCTION = "torch_chunk_gated_delta_rule"
    PRODUCTS = 3

    normalizes: bool

    def zero_state(self) -> Tensor:
        _, key, value, *_ = self.inputs
        return key.new_zeros(1, value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)

    def run(self, inputs: Sequence[Tensor], states: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return self._through(self.FUNCTION, inputs, states)

    def step(self, states: Tensor) -> tuple[Tensor, Tensor]:
        rows = [each[:, None] for each in self.inputs]
        outputs, states = self._through("torch_recurrent_gated_delta_rule", rows, states)
        return outputs[:, 0], states

    def _through(self, name: str, inputs: Sequence[Tensor], states: Tensor) -> tuple[Tensor, Tensor]:
        query, key, value, log_decay, rate = inputs
        outputs, states = self.function(name)(
            query,
            key,
            value,
            g=log_decay,
            beta=rate,
            initial_state=states,
            output_final_state=True,
            use_qk_l2norm_in_kernel=self.normalizes,
        )
        return outputs, states


@dataclass(frozen=True)
class Mamba2(Scan):
    """Its inputs are x, the time step, B and C. A time step of zero leaves a state alone."""

    FUNCTION = "mamba2_chunk_scan"
    PRODUCTS = 2

    decay_rates: Tensor  # A, for each head.
    skips: Tensor  # D, for each head.
    chunk_size: int

    @staticmethod
    def time_steps(raw: Tensor, bias: Tensor, limits: tuple[float, float]) -> Tensor:
        """The kernels could do this, but then no input would stand for a step of zero."""
        return functional.softplus(raw.float() + bias.float()).clamp(*limits)

    def zero_state(self) -> Tensor:
        values, _, keys, _ = self.inputs
        return values.new_zeros(1, *values.shape[1:], keys.shape[2], dtype=torch.float32)

    def run(self, inputs: Sequence[Tensor], states: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        values, time_steps, keys, queries = inputs
        outputs, states = self.function(self.FUNCTION)(
            values,
            time_steps,
            self.decay_rates,
            keys,
            queries,
            chunk_size=self.chunk_size,
            D=self.skips,
            initial_states=states,
            dt_limit=(0.0, math.inf),
            return_final_states=True,
        )
        return outputs, states

    def step(self, states: Tensor) -> tuple[Tensor, Tensor]:
        values, time_steps, keys, queries = self.inputs
        states = states.clone()
        outputs = self.function("mamba2_selective_state_update")(
            states,
            values,
            time_steps[..., None].expand_as(values),
            self.decay_rates[:, None, None].expand(states.shape[1:]),
            keys,
            queries,
            self.skips[:, None].expand(values.shape[1:]),
            dt_bias=torch.zeros_like(self.decay_rates)[:, None].expand(values.shape[1:]),  # The fused one needs one.
        )
        return outputs, states
