"""Steps an optimizer whose moments stay in host memory. The device holds only a part of them at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from workers.parallel.sharded import local
from workers.training.ferry import Ferry
from workers.training.moments import MOMENTS, make_missing_state, replace_state

PART_PARAMETERS = 2**27  # Their moments take 1 GiB.


class StreamedOptimizer:
    """AdamW treats each weight by itself, so the result has the same bits as one step of all."""

    def __init__(self, optimizer: torch.optim.AdamW, ferry: Ferry) -> None:
        self._optimizer = optimizer
        self._ferry = ferry
        self._weights: list[Tensor] = [weight for group in optimizer.param_groups for weight in group["params"]]

    def make_state(self) -> None:
        make_missing_state(self._optimizer, self._ferry.zeros_on_host)

    def step(self) -> None:
        """After `make_state`. It leaves no weight with a gradient."""
        gradients = {weight: weight.grad for weight in self._weights}
        self._optimizer.zero_grad()  # AdamW passes over a weight without a gradient.
        for part in self._parts():
            for weight in part:
                weight.grad = gradients.pop(weight)
            self._step_part(part)
            self._optimizer.zero_grad()

    def _step_part(self, weights: list[Tensor]) -> None:
        ferry = self._ferry
        on_host = {(weight, kind): self._optimizer.state[weight][kind] for weight in weights for kind in MOMENTS}
        on_device = {key: ferry.blank_on_device(tensor) for key, tensor in on_host.items()}
        ferry.send((on_device[key], tensor) for key, tensor in on_host.items())()
        replace_state(self._optimizer, on_device)
        self._optimizer.step()
        ferry.send((on_host[key], tensor) for key, tensor in on_device.items())()
        replace_state(self._optimizer, on_host)

    def _parts(self) -> Iterator[list[Tensor]]:
        """A weight over the size is a part of its own."""
        part: list[Tensor] = []
        size = 0
        for weight in self._weights:
            if part and size + local(weight).numel() > PART_PARAMETERS:
                yield part
                part = []
                size = 0
            part.append(weight)
            size += local(weight).numel()
        yield part
