"""A network as one rank holds it. It is laid out without weights, and then reads its own slices of them."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from configs.schema import Layout
from workers.cluster.device import Device
from workers.model.attention import backbone_of
from workers.model.layers import layers_of
from workers.model.loading import replace_parameters
from workers.model.networks import Network
from workers.model.stored import StoredWeight
from workers.parallel import stages
from workers.parallel.place import place_in
from workers.parallel.schedule import add_across_ends
from workers.parallel.tensor import require_equal_copies, split_tensors

# It warns that gathering over two mesh dimensions in turn is slower, and may round sums differently. We sum nothing.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Weight:
    """A parameter of the whole network. Its first name is the one in checkpoints, whatever the layout."""

    names: tuple[str, ...]  # Several if it is tied.
    shape: torch.Size
    stages: tuple[int, ...]  # Those that hold it: both ends, for embeddings that are tied to the head.
    trains: bool


class ShardedNetwork:
    def __init__(self, network: Network, layout: Layout, device: Device) -> None:
        self.network = network
        self.place = place_in(layout, device)
        self._device = device
        # There FSDP would shard nothing and cast nothing, and yet copy every weight and gradient in each pass.
        self._is_whole = device.world_size == 1 and device.dtype == torch.float32 and device.torch_device.type == "cpu"
        place = self.place
        sources = _take_sources(network, device.dtype, "cpu" if self._is_whole else "meta")
        by_stage: list[list[nn.Module]] = (
            stages.modules_by_stage(network, place.stages) if place.pipeline_mesh else [[network]]
        )
        backbone = backbone_of(network.model)
        self.weights = _list_weights(network, by_stage)
        if place.pipeline_mesh:
            stages.keep_stage(network, by_stage, place.stage)
            # NCCL wants a group's first call to include all its ranks.
            dist.all_reduce(torch.zeros(1, device=device.torch_device), group=place.pipeline_mesh.get_group())
        self._partial_modules = split_tensors(backbone, place.tensor_mesh) if place.tensor_mesh else []
        self.layers = [layer for layer in layers_of(network) if any(True for _ in layer.parameters())]
        if not self._is_whole:
            policy = MixedPrecisionPolicy(device.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            for layer in self.layers:
                fully_shard(layer, mesh=place.layer_mesh, mp_policy=policy)
            # Embeddings and head stay together in the root's group, which keeps tied weights one parameter.
            fully_shard(network, mesh=place.outer_mesh, mp_policy=policy)
        target = device.torch_device
        network._apply(lambda each: torch.empty_like(each, device=target) if each.is_meta else each.to(target))
        # Optimizer, checkpoints and exports see one kind of parameter. These share the memory of the network's.
        self._as_shards = {
            name: nn.Parameter(self._as_shard(each.detach()), each.requires_grad)
            for name, each in (self._in_network() if self._is_whole else {}).items()
        }
        self._fill(sources)

    def parameters(self) -> dict[str, nn.Parameter]:
        """This rank's, by their names in checkpoints."""
        return self._as_shards or self._in_network()

    def reshard(self) -> None:
        """After a pass without gradients. Otherwise only a backward pass frees the root's group."""
        if isinstance(self.network, FSDPModule):
            self.network.reshard()

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.parameters().items() if parameter.requires_grad}

    def whole_weights(self, dtype: torch.dtype, weights: Iterable[Weight]) -> Iterator[tuple[Weight, Tensor]]:
        """One at a time. Every rank must take them all."""
        own, place = self.parameters(), self.place
        for weight in weights:
            if place.stage == weight.stages[0]:
                tensor = whole(own[weight.names[0]].detach().to(dtype)).contiguous()
            else:
                tensor = torch.empty(weight.shape, dtype=dtype, device=self._device.torch_device)
            if place.pipeline_mesh:
                dist.broadcast(tensor, place.rank_of_stage(weight.stages[0]), place.pipeline_mesh.get_group())
            yield weight, tensor

    def finish_gradients(self) -> float:
        """Adds up the gradients that several ranks hold parts of, and returns the norm of the whole network's."""
        own, place = self.trained_parameters(), self.place
        for name, parameter in self._in_network().items() if self._is_whole else ():
            if parameter.grad is not None:
                own[name].grad = self._as_shard(parameter.grad)
                parameter.grad = None
        for parameter in own.values():
            if parameter.grad is None:  # AdamW would skip it, and its momentum and weight decay with it.
                parameter.grad = torch.zeros_like(parameter)
        for parameter in (
            each for module in self._partial_modules for each in module.parameters() if each.requires_grad
        ):
            dist.all_reduce(local(parameter.grad), group=place.tensor_mesh and place.tensor_mesh.get_group())
        if place.tensor_mesh:
            copied = {name: each for name, each in own.items() if cast(DTensor, each).device_mesh == place.layer_mesh}
            require_equal_copies({name: local(each.grad) for name, each in copied.items()}, place.tensor_mesh)
        squares = [torch.zeros((), dtype=torch.float64, device=self._device.torch_device)]
        for weight in (weight for weight in self.weights if weight.trains and place.stage in weight.stages):
            gradient = cast(DTensor, own[weight.names[0]].grad)
            if len(weight.stages) > 1:
                add_across_ends(place, local(gradient))
            copies = len(weight.stages) * place.outer_mesh.size() // _shard_count(gradient)
            # Row by row and then in fp64: one fp32 sum over an embedding matrix loses digits on the CPU.
            squares.append(torch.linalg.vector_norm(local(gradient), dim=-1).double().square().sum() / copies)
        dist.all_reduce(total := torch.stack(squares).sum(), group=self._device.mesh.get_group())
        return float(total.sqrt())

    def _in_network(self) -> dict[str, nn.Parameter]:
        own = dict(self.network.named_parameters(remove_duplicate=False))
        return {weight.names[0]: own[name] for weight in self.weights for name in weight.names if name in own}

    def _as_shard(self, tensor: Tensor) -> DTensor:
        return DTensor.from_local(tensor, self._device.mesh, [Shard(0)])

    @torch.no_grad()
    def _fill(self, sources: dict[str, StoredWeight]) -> None:
        for name, parameter in self.parameters().items():
            [chunk] = cast(DTensor, parameter).__create_chunk_list__()
            own = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            if local(parameter).numel():
                sources[name].copy_region(own, local(parameter))


def local(tensor: Tensor | None) -> Tensor:
    return cast(DTensor, tensor).to_local()


def whole(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor. On one device the result shares its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.to_local() if tensor.device_mesh.size() == 1 else tensor.full_tensor()


def _shard_count(tensor: DTensor) -> int:
    count = 1
    for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
        count *= 1 if placement.is_replicate() else size
    return count


def _take_sources(network: Network, compute_dtype: torch.dtype, blank_on: str) -> dict[str, StoredWeight]:
    """Leaves the network with blank parameters of the dtypes that they are kept in, and without its files."""
    sources = {name: network.source_of(parameter) for name, parameter in network.named_parameters()}
    frozen = {sources[name].dtype for name, parameter in network.named_parameters() if not parameter.requires_grad}
    network.stored = {}
    # What never updates needs no master copy. But the base of an adapter is exported, so it must not be rounded.
    frozen_dtype = compute_dtype if not network.adapter or frozen == {compute_dtype} else torch.float32

    def blank(parameter: nn.Parameter) -> nn.Parameter:
        dtype = torch.float32 if parameter.requires_grad else frozen_dtype
        return nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device=blank_on), parameter.requires_grad)

    replace_parameters(network, blank)
    return sources


def _list_weights(network: Network, by_stage: list[list[nn.Module]]) -> list[Weight]:
    held = [{id(each) for module in modules for each in module.parameters()} for modules in by_stage]
    names: dict[int, list[str]] = {}
    for name, parameter in network.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name)
    return [
        Weight(
            tuple(names[id(each)]),
            each.shape,
            tuple(stage for stage, own in enumerate(held) if id(each) in own),
            each.requires_grad,
        )
        for each in network.parameters()
    ]
