"""Frozen models on one device: they never update, and leave the device while they sleep."""

import torch
from transformers import PreTrainedModel

from configs.roles import RoleSpec
from configs.schema import RolloutConfig
from workers.cluster.devices.device import Device
from workers.decoding.replica import Replica
from workers.model.fast_paths import FastPaths
from workers.model.loading import load_classifier, load_generator


class FrozenModel:
    def __init__(self, device: Device, model: PreTrainedModel) -> None:
        self.device = device
        self.model = model

    def wake(self) -> None:
        torch.nn.Module.to(self.model, self.device.torch_device)

    def sleep(self) -> None:
        self.model.cpu()
        self.device.release_memory()


class FrozenClassifier(FrozenModel):
    def __init__(self, device: Device, role: RoleSpec, dtype: str) -> None:
        super().__init__(device, load_classifier(role.model, role.path_key, getattr(torch, dtype)))

    @torch.no_grad()
    def logits(self, ids: list[int]) -> list[float]:
        """One sequence per pass: there is no padding to read by mistake, and no bit depends on other samples."""
        output = self.model(input_ids=torch.tensor([ids], device=self.device.torch_device))
        logits: list[float] = output.logits[0].float().tolist()
        return logits


class FrozenGenerator(FrozenModel, Replica):
    def __init__(
        self, device: Device, role: RoleSpec, config: RolloutConfig, dtype: str, fast_paths: FastPaths
    ) -> None:
        model = load_generator(role.model, role.path_key, fast_paths, getattr(torch, dtype))
        FrozenModel.__init__(self, device, model)
        Replica.__init__(self, device, model, fast_paths, config)
