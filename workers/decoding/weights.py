"""Replicas of the policy, by where their weights come from."""

from collections.abc import Iterable

import torch
from transformers import PreTrainedModel

from configs.schema import RolloutConfig
from workers.cluster.devices.device import Device
from workers.decoding.replica import Replica
from workers.model.fast_paths import FastPaths
from workers.training.bridge import Inlet
from workers.training.shard import ModelShard


class PolicyReplica(Replica):
    """On a pool of its own it is sent the weights. `skeleton` is the model with empty parameters."""

    def __init__(self, device: Device, skeleton: PreTrainedModel, fast_paths: FastPaths, config: RolloutConfig) -> None:
        super().__init__(device, torch.nn.Module.to(skeleton, device.torch_device), fast_paths, config)

    def load_bucket(self, inlet: Inlet) -> None:
        self._take(inlet.next() or ())

    def _take(self, weights: Iterable[tuple[str, torch.Tensor]]) -> None:
        self.end_rounds()
        self._pasts.clear()
        self._prepacked = None
        parameters = dict(self.model.named_parameters())
        for name, weight in weights:
            if name in parameters:  # Its buffers never change.
                self._put(parameters[name], weight)

    def _put(self, parameter: torch.nn.Parameter, weight: torch.Tensor) -> None:
        """Later weights go where the first are, since one that is not sent again keeps its whole bucket in memory."""
        parameter.data = parameter.data.copy_(weight) if parameter.numel() else weight


class ActorReplica(PolicyReplica):
    """On one of the actor's devices."""

    def __init__(self, device: Device, actor: ModelShard, config: RolloutConfig) -> None:
        super().__init__(device, actor.skeleton, actor.fast_paths(), config)
        self._actor = actor

    def load_weights(self) -> None:
        """Where they are whole and of the compute precision, their memory is shared."""
        self._take(self._actor.whole_weights(self.device.dtype))
        self._actor.rest()

    def release(self) -> None:
        self._take((name, parameter.new_empty(0)) for name, parameter in self.model.named_parameters())
        self.device.release_memory()

    def _put(self, parameter: torch.nn.Parameter, weight: torch.Tensor) -> None:
        parameter.data = weight
