"""Parks weights and the optimizer's state in host memory between phases, and fetches them while a pass runs.

The host's buffers are kept, since pinning memory takes longer than copying into it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from workers.training.ferry import Arrival, Ferry
from workers.training.moments import replace_state


class ParkedWeights:
    def __init__(self, network: nn.Module, layers: Sequence[nn.Module], ferry: Ferry) -> None:
        self._network = network
        self._layers = layers
        self._ferry = ferry
        self._on_host: dict[str, Tensor] = {}
        self._is_parked = False
        self._arrivals: dict[nn.Module, Arrival] = {}
        for module in (network, *layers):
            module.register_forward_pre_hook(self._wait_for, prepend=True)  # Before FSDP gathers them.

    def park(self) -> None:
        if self._is_parked:
            return
        self.wait()
        weights = dict(self._network.named_parameters())
        changed = [name for name, weight in weights.items() if weight.requires_grad or name not in self._on_host]
        if not self._on_host:
            self._on_host = {name: self._ferry.blank_on_host(weight) for name, weight in weights.items()}
        self._ferry.send((self._on_host[name], weights[name]) for name in changed)()
        self._replace({weight: self._on_host[name] for name, weight in weights.items()})
        self._is_parked = True

    def fetch(self) -> None:
        """Starts the copies, in the order in which a pass needs them."""
        if not self._is_parked:
            return
        self._replace({weight: self._ferry.blank_on_device(weight) for weight in self._network.parameters()})
        self._is_parked = False
        sources = {weight: self._on_host[name] for name, weight in self._network.named_parameters()}
        of_layers = {
            layer: [(weight, sources.pop(weight)) for weight in layer.parameters() if weight in sources]
            for layer in self._layers
        }
        for module, pairs in {self._network: list(sources.items()), **of_layers}.items():
            self._arrivals[module] = self._ferry.send(pairs)

    def wait(self) -> None:
        for module in list(self._arrivals):
            self._wait_for(module)

    def _wait_for(self, module: nn.Module, *_: Any) -> None:
        if arrival := self._arrivals.pop(module, None):
            arrival()

    def _replace(self, replacements: dict[nn.Parameter, Tensor]) -> None:
        """As `Module.to` does, so FSDP and the optimizer follow. Buffers are small, and stay."""
        by_id = {id(weight): tensor for weight, tensor in replacements.items()}
        self._network._apply(lambda tensor: by_id.get(id(tensor), tensor))


class ParkedMoments:
    def __init__(self, optimizer: torch.optim.Optimizer, ferry: Ferry) -> None:
        self._optimizer = optimizer
        self._ferry = ferry
        self._on_host: dict[tuple[Tensor, str], Tensor] = {}  # By parameter and kind.
        self._is_parked = False
        self._arrival: Arrival | None = None

    def park(self) -> None:
        if self._is_parked:
            return
        self.wait()
        live = {(weight, kind): each for weight, own in self._optimizer.state.items() for kind, each in own.items()}
        for key in live.keys() - self._on_host.keys():
            self._on_host[key] = self._ferry.blank_on_host(live[key])
        self._ferry.send((self._on_host[key], tensor) for key, tensor in live.items())()
        replace_state(self._optimizer, self._on_host)
        self._is_parked = True

    def fetch(self) -> None:
        """Starts the copies."""
        if not self._is_parked:
            return
        live = {key: self._ferry.blank_on_device(tensor) for key, tensor in self._on_host.items()}
        replace_state(self._optimizer, live)
        self._is_parked = False
        self._arrival = self._ferry.send((live[key], tensor) for key, tensor in self._on_host.items())

    def wait(self) -> None:
        if self._arrival:
            self._arrival()
            self._arrival = None
