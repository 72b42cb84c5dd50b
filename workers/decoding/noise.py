"""Gumbel noise that is a hash of a request's seed, the token's position and the column, on any device.

The hash is SplitMix64's output function. torch has no unsigned arithmetic, but signed sums and products wrap around
to the same bits.
"""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from workers.tokens.upload import upload

_INCREMENT, _FIRST_FACTOR, _SECOND_FACTOR = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def gumbel_noise(
    seeds: Sequence[int], positions: Sequence[int], width: int, device: torch.device, made_there: bool = True
) -> Tensor:
    """[responses, width] in fp32. Only one key for each response comes from the host."""
    keys = _mixed(_mixed(np.array(seeds, np.uint64)) ^ np.array(positions, np.uint64))
    if made_there and device.type != "cpu":
        return noise_by_torch(keys, width, device)
    return upload(noise_by_numpy(keys, width), device, torch.float32)


def noise_by_numpy(keys: NDArray[np.uint64], width: int) -> NDArray[np.float32]:
    bits = _mixed(keys[:, None] ^ _mixed(np.arange(width, dtype=np.uint64)))
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2.0**52
    return (-np.log(-np.log(uniform))).astype(np.float32)


def noise_by_torch(keys: NDArray[np.uint64], width: int, device: torch.device) -> Tensor:
    state = upload(keys.view(np.int64), device)[:, None] ^ _column_keys(width, device)
    state += _INCREMENT - 2**64
    state = (state ^ _shifted(state, 30)) * (_FIRST_FACTOR - 2**64)
    state = (state ^ _shifted(state, 27)) * (_SECOND_FACTOR - 2**64)
    uniform = (_shifted(state ^ _shifted(state, 31), 12).double() + 0.5) / 2.0**52
    return (-(-uniform.log()).log()).float()


def _mixed(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(_INCREMENT)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(_FIRST_FACTOR)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(_SECOND_FACTOR)
    return state ^ (state >> np.uint64(31))


def _shifted(state: Tensor, bits: int) -> Tensor:
    """To the right, with zeros coming in whatever the sign."""
    return (state >> bits) & (2 ** (64 - bits) - 1)


@functools.cache
def _column_keys(width: int, device: torch.device) -> Tensor:
    return upload(_mixed(np.arange(width, dtype=np.uint64)).view(np.int64), device)
