"""An adapter's place in a model, and how its matrices change the plain model's weights."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

ADAPTER_NAME = "default"


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    layers: Mapping[str, bool]  # Linear ones, by name: whether the weight is stored transposed, as in GPT-2.
    experts: Mapping[str, bool]  # Likewise the weights that hold all of a layer's experts, in the model's order.
    base_path: str

    @property
    def weights(self) -> list[str]:
        """Those of the plain model that it changes."""
        return [*(f"{layer}.weight" for layer in self.layers), *self.experts]

    def matrices_of(self, weight: str) -> list[str]:
        """The names of A and B in the adapted model."""
        module, _, own_name = weight.rpartition(".")
        key = own_name if weight in self.experts else ADAPTER_NAME
        return [f"{module}.lora_{part}.{key}.weight" for part in "AB"]

    def plain_names(self, adapted_names: Iterable[str]) -> dict[str, str]:
        """For each of an adapted model's parameters, that of the plain model which it goes into."""
        weight_of = {matrix: weight for weight in self.weights for matrix in self.matrices_of(weight)}
        return {name: weight_of.get(name, name.replace(".base_layer.", ".")) for name in adapted_names}

    def merged(self, name: str, weight: Tensor, first: Tensor, second: Tensor) -> Tensor:
        scale = self.alpha / self.rank
        if name in self.experts:
            return changed_experts(weight.float(), first.float(), second.float(), scale, self.experts[name])
        change = second.float() @ first.float() * scale
        is_transposed = self.layers[name.removesuffix(".weight")]
        return weight.float() + (change.T if is_transposed else change)

    def merging(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """An adapted model's parameters, as those of the plain model that computes the same."""
        parts_of = {weight: [weight, *self.matrices_of(weight)] for weight in self.weights}
        weight_of: dict[str, str] = {}
        for weight, parts in parts_of.items():
            weight_of |= dict.fromkeys(parts, weight)
        held: dict[str, Tensor] = {}
        for adapted_name, tensor in tensors:
            name = adapted_name.replace(".base_layer.", ".")
            if name not in weight_of:
                yield name, tensor
                continue
            held[name] = tensor
            weight = weight_of[name]
            if all(part in held for part in parts_of[weight]):
                yield weight, self.merged(weight, *map(held.pop, parts_of[weight]))


def changed_experts(weight: Tensor, first: Tensor, second: Tensor, scale: float, is_transposed: bool) -> Tensor:
    """Each expert has an A and a B of its own. As in peft, A is [experts x rank, in] and B is [out, rank x experts]."""
    left = second.unflatten(1, (-1, len(weight))).permute(2, 0, 1)
    right = first.unflatten(0, (len(weight), -1))
    if is_transposed:
        left, right = right.mT, left.mT
    return torch.baddbmm(weight, left, right, alpha=scale)
