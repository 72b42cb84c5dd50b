"""A layout on a pool: its sizes, its meshes, and all that follows from them.

Ranks run through TP first, so that its groups stay in a node, and then through CP, DP and PP. EP takes no ranks
of its own: it groups those of a stage anew, neighbours first.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.distributed_c10d import _set_pg_timeout
from torch.distributed.tensor import DTensor

from configs.schema import Layout
from workers.cluster.devices.device import Device

T = TypeVar("T")


@dataclass(frozen=True)
class Meshes:
    """One rank's. A dimension of size 1 has none."""

    pool: DeviceMesh
    layers: DeviceMesh  # FSDP shards a layer over it, and averages the layer's gradients over it.
    # The same for the embeddings and the head. TP does not split them, so its ranks take a shard too.
    outer: DeviceMesh
    tensor: DeviceMesh | None = None
    pipeline: DeviceMesh | None = None
    stage: DeviceMesh | None = None  # With PP, all the ranks of this one's.
    context: DeviceMesh | None = None
    of_pass: DeviceMesh | None = None  # The CP and TP ranks that share a micro-batch in a stage.
    expert: DeviceMesh | None = None
    same_experts: DeviceMesh | None = None  # With EP, what `layers` is for the experts.


@dataclass(frozen=True)
class ParallelDims:
    """The sizes need no device, so the driver and the dry run use them too. `on` adds a rank's meshes."""

    layout: Layout
    devices: int
    _meshes: Meshes | None = field(default=None, compare=False, repr=False, kw_only=True)

    def __str__(self) -> str:
        experts = f" with EP {self.expert}" if self.expert > 1 else ""
        context = f" x CP {self.context}" if self.context > 1 else ""
        return f"TP {self.tensor} x PP {self.pipeline}{context} x DP {self.data}{experts}"

    # Sizes

    @property
    def tensor(self) -> int:
        return self.layout.tensor

    @property
    def pipeline(self) -> int:
        return self.layout.pipeline

    @property
    def expert(self) -> int:
        return self.layout.expert

    @property
    def context(self) -> int:
        return self.layout.context

    @property
    def devices_per_pass(self) -> int:
        """Those that work on one micro-batch."""
        return self.tensor * self.context * self.pipeline

    @property
    def devices_per_stage(self) -> int:
        return self.devices // self.pipeline

    @property
    def data(self) -> int:
        """The micro-batches that run side by side."""
        return self.devices // self.devices_per_pass

    @property
    def fsdp_ranks(self) -> int:
        """Those that hold the same part of a layer, whether as shards or as copies of shards."""
        return self.devices_per_stage // self.tensor

    @property
    def shards(self) -> int:
        """Into which FSDP cuts that part."""
        return self.layout.fsdp_size if self.layout.fsdp_size > 0 else self.fsdp_ranks

    @property
    def expert_shards(self) -> int:
        """Into which FSDP cuts a rank's experts. With EP, a copy of them spans the ranks that one of a layer does."""
        if self.expert == 1:
            return self.shards
        return math.lcm(self.shards * self.tensor, self.expert) // self.expert

    @property
    def fills_pool(self) -> bool:
        return self.devices % self.devices_per_pass == 0

    @property
    def loss_scale(self) -> int:
        """FSDP averages gradients over its ranks, but a loss already holds its whole divisor."""
        return self.fsdp_ranks

    @property
    def expert_gradient_scale(self) -> float:
        """With EP, FSDP averages the experts' gradients over another number of ranks than `loss_scale` undoes."""
        return self.devices_per_stage / self.expert / self.loss_scale

    # Work and reports

    def data_rank_of(self, rank: int) -> int:
        return rank // (self.tensor * self.context) % self.data

    def work_by_rank(self, by_data_rank: Sequence[T]) -> list[T]:
        """All the ranks of one data-parallel copy hold its work."""
        return [by_data_rank[self.data_rank_of(rank)] for rank in range(self.devices)]

    def whole_of(self, reports_by_rank: Sequence[T]) -> list[T]:
        """The reports that make a whole, by data-parallel rank. Of each copy, the first of its last stage counts."""
        chosen: dict[int, T] = {}
        for rank in range(self.devices - self.devices_per_stage, self.devices):
            chosen.setdefault(self.data_rank_of(rank), reports_by_rank[rank])
        return [chosen[data_rank] for data_rank in range(self.data)]

    # On a rank

    def on(self, device: Device) -> Self:
        """Every rank of the pool must call it."""
        meshes = self._with_pass(self._make_meshes(device), device)
        return dataclasses.replace(self, _meshes=self._with_experts(meshes, device))

    @property
    def meshes(self) -> Meshes:
        assert self._meshes, "only a rank has meshes"
        return self._meshes

    @property
    def stage(self) -> int:
        return self.meshes.pool.get_local_rank() // self.devices_per_stage

    @property
    def pipeline_group(self) -> dist.ProcessGroup:
        assert self.meshes.pipeline, "there is one stage"
        return self.meshes.pipeline.get_group()

    def rank_of_stage(self, stage: int) -> int:
        """The rank that has this one's place in that stage."""
        return stage * self.devices_per_stage + self.meshes.pool.get_local_rank() % self.devices_per_stage

    def _make_meshes(self, device: Device) -> Meshes:
        if self.shards == self.devices:
            return Meshes(device.mesh, device.mesh, device.mesh)
        copies = self.fsdp_ranks // self.shards
        across_copies = ("replicate",) if copies > 1 else ()
        whole = _mesh(device, pipeline=self.pipeline, replicate=copies, shard=self.shards, tensor=self.tensor)
        layers = whole[*across_copies, "shard"]
        pipeline = stage = None
        if self.pipeline > 1:
            pipeline = whole["pipeline"]
            stage = _mesh(device, pipeline=self.pipeline, stage=self.devices_per_stage)["stage"]
        if self.tensor == 1:
            return Meshes(device.mesh, layers, layers, None, pipeline, stage)
        widened = _mesh(device, pipeline=self.pipeline, replicate=copies, wide=self.shards * self.tensor)
        return Meshes(device.mesh, layers, widened[*across_copies, "wide"], whole["tensor"], pipeline, stage)

    def _with_pass(self, meshes: Meshes, device: Device) -> Meshes:
        if self.context == 1:
            return dataclasses.replace(meshes, of_pass=meshes.tensor)
        others = self.pipeline * self.data
        context = _mesh(device, others=others, context=self.context, tensor=self.tensor)["context"]
        if self.tensor == 1:
            return dataclasses.replace(meshes, context=context, of_pass=context)
        of_pass = _mesh(device, others=others, of_pass=self.context * self.tensor)["of_pass"]
        return dataclasses.replace(meshes, context=context, of_pass=of_pass)

    def _with_experts(self, meshes: Meshes, device: Device) -> Meshes:
        if self.expert == 1:
            return meshes
        shards = self.expert_shards
        copies = self.devices_per_stage // self.expert // shards
        whole = _mesh(device, pipeline=self.pipeline, expert_copy=copies, expert_shard=shards, expert=self.expert)
        same_experts = whole["expert_copy", "expert_shard"] if copies > 1 else whole["expert_shard"]
        return dataclasses.replace(meshes, expert=whole["expert"], same_experts=same_experts)

    # The sums that FSDP does not make. Each is in place.

    def reduce_over_pass(self, tensor: Tensor, operation: dist.ReduceOp.RedOpType) -> None:
        """For what each rank of a pass knows of its own layers and tokens."""
        for mesh in (self.meshes.of_pass, self.meshes.pipeline):
            if mesh:
                dist.all_reduce(tensor, operation, mesh.get_group())

    def sum_over_tensor_ranks(self, gradient: Tensor) -> None:
        """For a parameter that is whole on each of them, and so sees only that rank's tokens or heads."""
        assert self.meshes.tensor, "there is no TP"
        dist.all_reduce(gradient, group=self.meshes.tensor.get_group())

    def sum_over_end_stages(self, gradient: Tensor) -> None:
        """For embeddings that are tied to the head. Only the first and the last stage call it."""
        peer = self.rank_of_stage(self.pipeline - 1 - self.stage)
        theirs = torch.empty_like(gradient)
        send = dist.P2POp(dist.isend, gradient, peer, self.pipeline_group)
        receive = dist.P2POp(dist.irecv, theirs, peer, self.pipeline_group)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        gradient += theirs

    def sum_over_pool(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self.meshes.pool.get_group())

    def copies_in_stage(self, tensor: DTensor) -> int:
        """How many ranks of a stage hold each of its entries."""
        pieces = 1
        for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
            if not placement.is_replicate():
                pieces *= size
        return self.devices_per_stage // pieces


def _mesh(device: Device, **sizes: int) -> DeviceMesh:
    """Roles of one layout share their process groups."""
    key = tuple(sizes.items())
    if key not in device.meshes:
        mesh = init_device_mesh(device.torch_device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in mesh.get_all_groups():
            _set_pg_timeout(device.timeout, group)
        device.meshes[key] = mesh
    return device.meshes[key]
