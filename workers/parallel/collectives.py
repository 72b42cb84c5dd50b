"""Collectives that gradients pass through.

Where several ranks hold the same tensor, each gets only a part of its gradient, and the parts add up to the whole. So
the backward pass of each collective is its transpose.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

_Move = Callable[[Tensor], Tensor]
# torch 2.13 renamed them, and warns of the old names.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def summed(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    move = functools.partial(_all_reduce, mesh=mesh)
    return _moved(tensor, move, move)


def gathered_rows(rows: Tensor, mesh: DeviceMesh) -> Tensor:
    """Each rank gives as many."""
    return _moved(rows, functools.partial(_all_gather, mesh=mesh), functools.partial(_reduce_scatter, mesh=mesh))


def own_rows_of_sum(rows: Tensor, mesh: DeviceMesh) -> Tensor:
    return _moved(rows, functools.partial(_reduce_scatter, mesh=mesh), functools.partial(_all_gather, mesh=mesh))


def exchanged_rows(rows: Tensor, count: int, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    """For `count` others. The lists say how many go to each rank, and how many come from each."""
    there = functools.partial(_all_to_all, count=count, sent=sent, received=received, mesh=mesh)
    back = functools.partial(_all_to_all, count=len(rows), sent=received, received=sent, mesh=mesh)
    return _moved(rows, there, back)


def resized(tensor: Tensor, dimension: int, size: int) -> Tensor:
    """With zeros at the end, since most collectives need equal parts."""
    missing = size - tensor.shape[dimension]
    return functional.pad(tensor, (0, 0) * (tensor.dim() - 1 - dimension) + (0, missing)) if missing else tensor


def _moved(tensor: Tensor, there: _Move, back: _Move) -> Tensor:
    return cast(Tensor, _Moved.apply(tensor, there, back))


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, there: _Move, back: _Move) -> Tensor:
        context.back = back
        return there(tensor.contiguous())

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(gradient.contiguous()), None, None


def _all_reduce(tensor: Tensor, mesh: DeviceMesh) -> Tensor:
    result = tensor.clone()
    dist.all_reduce(result, group=mesh.get_group())
    return result


def _all_gather(rows: Tensor, mesh: DeviceMesh) -> Tensor:
    result = rows.new_empty(len(rows) * mesh.size(), *rows.shape[1:])
    all_gather_into(result, rows, group=mesh.get_group())
    return result


def _reduce_scatter(rows: Tensor, mesh: DeviceMesh) -> Tensor:
    result = rows.new_empty(len(rows) // mesh.size(), *rows.shape[1:])
    _reduce_scatter_into(result, rows, group=mesh.get_group())
    return result


def _all_to_all(rows: Tensor, count: int, sent: list[int], received: list[int], mesh: DeviceMesh) -> Tensor:
    result = rows.new_empty(count, *rows.shape[1:])
    dist.all_to_all_single(result, rows, received, sent, group=mesh.get_group())
    return result
