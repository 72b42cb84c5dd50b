"""Expert parallelism: each rank holds some of a layer's experts, and tokens travel to them and back.

Its groups run through all the ranks of a stage, each of which sends the tokens that it holds.
"""

import copy
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from workers.model.experts.blocks import ExpertBlock
from workers.model.lora.experts import AdaptedExperts
from workers.parallel.collectives import exchanged_rows


def split_experts(block: ExpertBlock, mesh: DeviceMesh) -> None:
    stacked = block.stacked
    adapter = block.experts if isinstance(block.experts, AdaptedExperts) else None
    stacked.forward = _SplitExperts(stacked, adapter, mesh).forward
    for name, whole in list(stacked.named_parameters()):
        split = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None)
        stacked.register_parameter(name, nn.Parameter(split, whole.requires_grad))
    if adapter:  # Its change is made to this rank's experts alone.
        adapter.forward = stacked.__call__  # type: ignore[method-assign]


def fsdp_placement(weight: nn.Parameter, shards: int) -> Shard:
    """A rank may hold fewer experts than FSDP makes shards, which would then be mostly padding."""
    experts, rows, *_ = cast(DTensor, weight).to_local().shape
    return Shard(1 if experts % shards and rows % shards == 0 else 0)


class _SplitExperts:
    def __init__(self, stacked: nn.Module, adapter: AdaptedExperts | None, mesh: DeviceMesh) -> None:
        self._stacked = stacked
        self._adapter = adapter
        self._mesh = mesh
        self._count = cast(int, stacked.num_experts)
        self._own_count = self._count // mesh.size()
        # The model's own code, which multiplies by groups, on as many experts as this rank has.
        self._own = cast(Any, copy.deepcopy(stacked, {id(stacked.config): stacked.config}))
        self._own.num_experts = self._own_count

    def forward(self, hidden_states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Each token's sum over its experts, wherever they are."""
        ranks = self._mesh.size()
        experts = chosen.flatten()
        order = experts.argsort(stable=True)
        sent = experts.new_zeros(self._count).index_add_(0, experts, torch.ones_like(experts))
        received = torch.empty_like(sent)  # From each rank in turn, for each of this rank's experts.
        dist.all_to_all_single(received, sent, group=self._mesh.get_group())
        # The one time in a layer that the host waits for the device.
        to_ranks, from_ranks = torch.stack([sent, received]).view(2, ranks, -1).sum(-1).tolist()

        rows = hidden_states.repeat_interleave(chosen.shape[1], dim=0)[order]
        rows = exchanged_rows(rows, sum(from_ranks), to_ranks, from_ranks, self._mesh)
        own_experts = torch.arange(self._own_count, device=rows.device).repeat(ranks)
        rows = self._through_own(rows, own_experts.repeat_interleave(received, output_size=len(rows)))
        rows = exchanged_rows(rows, len(order), from_ranks, to_ranks, self._mesh)
        by_token = rows[order.argsort()].unflatten(0, chosen.shape)
        return (by_token * weights[..., None]).sum(1).to(hidden_states.dtype)

    def _through_own(self, rows: Tensor, experts: Tensor) -> Tensor:
        weights = {name: cast(DTensor, weight).to_local() for name, weight in self._stacked.named_parameters()}
        if self._adapter:
            first = self._mesh.get_local_rank() * self._own_count
            weights |= self._adapter.changed(weights, slice(first, first + self._own_count))
        # With a spare row, a rank that got no tokens runs the same operations, and so the same collectives backward.
        rows = nn.functional.pad(rows, (0, 0, 0, 1))
        experts = nn.functional.pad(experts, (0, 1))[:, None]
        outputs = torch.func.functional_call(self._own, weights, (rows, experts, rows.new_ones(len(rows), 1)))
        return cast(Tensor, outputs[:-1])
