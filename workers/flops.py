"""The floating-point operations that a batch needs, and the rate at which a device can do them."""

import time
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from workers.arrays import Ints
from workers.batch import TokenBatch
from workers.cluster.device import Device
from workers.model.family import family_of

# The makers' dense bf16 figures, which MFU is quoted against. The first name that matches counts.
_GPU_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


@dataclass(frozen=True)
class Work:
    """Of one forward pass, with the tokens that a group's sequences share counted once."""

    tokens: int
    unshared_tokens: int
    pairs: int  # Of a token and one that it may attend to.
    actions: int

    @classmethod
    def of(cls, batch: TokenBatch, sequences: Ints) -> "Work":
        order = batch.order.select(sequences)
        unshared = int(order.lengths.sum())
        pairs = int((order.lengths * (order.lengths + 1)).sum() - (order.shared * (order.shared + 1)).sum()) // 2
        return cls(unshared - int(order.shared.sum()), unshared, pairs, int(batch.action_counts[sequences].sum()))


@dataclass(frozen=True)
class Cost:
    """Of a model's matrix products. Sliding windows and adapters are left out."""

    per_token: float
    per_pair: float
    per_action: float

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Cost":
        family = family_of(model.config)
        layers = family.layers(model)
        weights: float = 0
        for layer in layers:
            for name, weight in layer.named_parameters():
                if weight.dim() > 1 and "lora_" not in name:
                    share = family.visited_share if family.is_of_experts(name) else 1
                    weights += weight.numel() * share
        head = family.head(model)
        per_action = 0 if head is None else 2 * head.weight.numel()
        return cls(2 * weights, 4 * len(layers) * family.heads * family.head_size, per_action)

    def forward(self, work: Work) -> float:
        return self.per_token * work.tokens + self.per_pair * work.pairs + self.per_action * work.actions


def peak_rate(device: Device) -> float:
    """In FLOP/s: the published figure of a known GPU, or else a quick measurement."""
    if device.torch_device.type == "cuda" and device.dtype == torch.bfloat16:
        name = torch.cuda.get_device_name()
        for model, rate in _GPU_TFLOPS.items():
            if model in name:
                return rate * 1e12
    return product_rate(device.torch_device, device.dtype, seconds=0.05)


def product_rate(device: torch.device, dtype: torch.dtype, seconds: float, size: int | None = None) -> float:
    """The best FLOP/s of a square matrix product in that time."""
    if size is None:
        size = 8192 if device.type == "cuda" else 768
    matrix = torch.full((size, size), 0.01, dtype=dtype, device=device)
    best = 0.0
    deadline = None
    while deadline is None or time.perf_counter() < deadline:
        started = time.perf_counter()
        float(torch.nn.functional.linear(matrix, matrix)[0, 0])
        best = max(best, 2 * size**3 / (time.perf_counter() - started))
        if deadline is None:  # The first product sets the library up.
            deadline = time.perf_counter() + seconds
    return best
