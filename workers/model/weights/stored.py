"""A weight in a model's files, from which any region can be read without the rest."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

Region = tuple[slice, ...]


class StoredWeight(ABC):
    shape: torch.Size
    dtype: torch.dtype  # One that holds it exactly.

    @abstractmethod
    def read(self) -> Tensor:
        """It may be a view of a file."""

    def copy_region(self, region: Region, target: Tensor) -> None:
        target.copy_(self.read()[region])

    def blank(self) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device="meta")


class PlainWeight(StoredWeight):
    """One tensor of the files, or any other that is already there."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.shape = tensor.shape
        self.dtype = tensor.dtype

    def read(self) -> Tensor:
        return self._tensor


StoredWeights = dict[Tensor, StoredWeight]  # By the parameter on meta that stands for each.
