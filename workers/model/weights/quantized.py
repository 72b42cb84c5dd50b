"""The two quantized forms in which large models are published: gpt-oss's MXFP4, and DeepSeek's FP8 in blocks.

Each such weight is read as the plain one that it stands for, a slice at a time.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from workers.model.weights.stored import PlainWeight, Region, StoredWeight

Quantization = Mapping[str, Any]  # A config's `quantization_config`.

_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_VALUES = (*_FP4_MAGNITUDES, *(-magnitude for magnitude in _FP4_MAGNITUDES))
_EXPONENT_BIAS = 127
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_NUMBERS_AT_A_TIME = 2**24


def can_dequantize(quantization: Quantization) -> bool:
    if quantization.get("quant_method") == "fp8":
        has_no_other_scales = quantization.get("activation_scheme", "dynamic") == "dynamic"
        return bool(quantization.get("weight_block_size")) and has_no_other_scales
    return quantization.get("quant_method") == "mxfp4"


def plain_weights(tensors: Mapping[str, Tensor], quantization: Quantization | None) -> dict[str, StoredWeight]:
    """By the keys that files without quantization would have. A ValueError names a weight that lacks its scales."""
    method = quantization.get("quant_method") if quantization else None
    weights: dict[str, StoredWeight] = {}
    scales = set()

    def scales_called(name: str, key: str) -> Tensor:
        if name not in tensors:
            raise ValueError(f"{key} is quantized, but its scales, {name}, are missing")
        scales.add(name)
        return tensors[name]

    for key, tensor in tensors.items():
        if method == "mxfp4" and key.endswith("_blocks"):
            name = key.removesuffix("_blocks")
            weights[name] = _Mxfp4Weight(key, tensor, scales_called(f"{name}_scales", key))
        elif quantization and method == "fp8" and tensor.dtype in _FP8:
            block = quantization["weight_block_size"]
            weights[key] = _BlockFp8Weight(key, tensor, scales_called(f"{key}_scale_inv", key), *block)
        elif tensor.dtype in _FP8:
            raise ValueError(f"{key} is in FP8, but config.json has no quantization_config that says how to read it")
        else:
            weights[key] = PlainWeight(tensor)
    return {key: weight for key, weight in weights.items() if key not in scales}


class _QuantizedWeight(StoredWeight):
    def read(self) -> Tensor:
        whole = torch.empty(self.shape, dtype=self.dtype)
        self.copy_region(tuple(slice(0, size) for size in self.shape), whole)
        return whole

    def copy_region(self, region: Region, target: Tensor) -> None:
        first, *others = region
        step = max(_NUMBERS_AT_A_TIME // math.prod(self.shape[1:]), 1)
        for start in range(first.start, first.stop, step):
            stop = min(start + step, first.stop)
            target[start - first.start : stop - first.start].copy_(self._slice(start, stop)[:, *others])

    @abstractmethod
    def _slice(self, start: int, stop: int) -> Tensor:
        """Along its first dimension."""


class _Mxfp4Weight(_QuantizedWeight):
    """A layer's experts, as [experts, in, out]. Every 32 inputs share a power of two, and a byte holds two of them."""

    dtype = torch.bfloat16

    def __init__(self, key: str, blocks: Tensor, scales: Tensor) -> None:
        if blocks.dim() != 4 or blocks.dtype != torch.uint8 or blocks.shape[:-1] != scales.shape:
            raise ValueError(f"{key} and its scales are not MXFP4 experts")
        experts, outputs, groups, pairs = blocks.shape
        self.shape = torch.Size([experts, groups * pairs * 2, outputs])
        self._blocks = blocks
        self._scales = scales

    def _slice(self, start: int, stop: int) -> Tensor:
        pairs = self._blocks[start:stop]
        codes = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
        exponents = self._scales[start:stop, :, :, None].view(torch.uint8).int() - _EXPONENT_BIAS
        return torch.ldexp(torch.tensor(_FP4_VALUES)[codes.int()], exponents).flatten(-2).mT


class _BlockFp8Weight(_QuantizedWeight):
    """Each block of its last two dimensions has a factor. The blocks at the far edges may be smaller."""

    dtype = torch.float32

    def __init__(self, key: str, values: Tensor, scales: Tensor, rows: int, columns: int) -> None:
        blocks = (*values.shape[:-2], math.ceil(values.shape[-2] / rows), math.ceil(values.shape[-1] / columns))
        if scales.shape != blocks:
            raise ValueError(f"{key} has {tuple(scales.shape)} scales, but blocks of {rows} x {columns} need {blocks}")
        self.shape = values.shape
        self._values = values
        self._scales = scales
        self._block = (rows, columns)

    def _slice(self, start: int, stop: int) -> Tensor:
        rows, columns = (torch.arange(size) // block for size, block in zip(self.shape[-2:], self._block, strict=True))
        scales = self._scales.float()
        by_row = scales[rows[start:stop]] if len(self.shape) == 2 else scales[start:stop][..., rows, :]
        return self._values[start:stop].float() * by_row[..., columns]
