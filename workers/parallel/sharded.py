"""A network as one rank holds it. It is laid out without weights, and then reads its own slices of them."""

import functools
import logging
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from configs.schema import FrozenShardingConfig, ShardingConfig
from workers.cluster.devices.device import Device
from workers.model.loading import replace_parameters
from workers.model.networks import Network
from workers.model.weights.stored import StoredWeight
from workers.parallel import stages
from workers.parallel.collectives import gathered_rows, resized
from workers.parallel.dims import ParallelDims
from workers.parallel.experts import fsdp_placement, split_experts
from workers.parallel.tensor import split_tensors

# It warns that gathering over two mesh dimensions in turn is slower, and may round sums differently. We sum nothing.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


@dataclass(frozen=True)
class Weight:
    """A parameter of the whole network. Its first name is the one in checkpoints, whatever the layout."""

    names: tuple[str, ...]  # Several if it is tied.
    shape: torch.Size
    stages: tuple[int, ...]  # Those that hold it: both ends, for embeddings that are tied to the head.
    trains: bool


def uses_fsdp(devices: int, dtype: torch.dtype, device_type: str) -> bool:
    """On one fp32 CPU it would shard nothing and cast nothing, and yet copy each weight and gradient in a pass."""
    return devices > 1 or dtype != torch.float32 or device_type != "cpu"


class ShardedNetwork:
    def __init__(self, network: Network, dims: ParallelDims, device: Device, config: FrozenShardingConfig) -> None:
        self.network = network
        self.dims = dims.on(device)
        self._device = device
        self._config = config
        self._uses_fsdp = uses_fsdp(dims.devices, device.dtype, device.torch_device.type)

        sources = _take_sources(network, device.dtype, "meta" if self._uses_fsdp else "cpu")
        network.always_runs_tower = dims.devices > 1
        self.weights = self._cut_into_stages()
        family = network.family
        self.is_sequence_parallel = network.fast_paths.packing and family.tensor_plan_splits_attention
        if self.dims.meshes.tensor:
            split_tensors(family, network.model, self.dims.meshes.tensor, self.is_sequence_parallel)
        self._split_experts: list[nn.Module] = []
        if self.dims.meshes.expert:
            for block in family.expert_blocks(network.model):
                split_experts(block, self.dims.meshes.expert)
                self._split_experts.append(block.stacked)
        layers = family.layers(network.model)
        self.layers = [layer for layer in layers if list(layer.parameters())]  # This stage's.
        if self._uses_fsdp:
            self._apply_fsdp()
        network._apply(self._allocated)
        # Optimizer, checkpoints and exports see one kind of parameter. These share the memory of the network's.
        self._as_shards: dict[str, nn.Parameter] = {}
        if not self._uses_fsdp:
            for name, parameter in self._in_network().items():
                self._as_shards[name] = nn.Parameter(self._as_shard(parameter.detach()), parameter.requires_grad)
        self._fill(sources)

    def parameters(self) -> dict[str, nn.Parameter]:
        """This rank's, by their names in checkpoints."""
        return self._in_network() if self._uses_fsdp else self._as_shards

    def trained_parameters(self) -> dict[str, nn.Parameter]:
        return {name: parameter for name, parameter in self.parameters().items() if parameter.requires_grad}

    def before_backward(self, is_last: bool) -> None:
        """Of each micro-batch of an update. Copies of a shard always wait for the last to add up their gradients."""
        if isinstance(self.network, FSDPModule) and isinstance(self._config, ShardingConfig):
            self.network.set_reshard_after_backward(is_last or not self._config.keep_gathered)
            self.network.set_requires_gradient_sync(is_last or not self._config.reduce_once)
            self.network.set_requires_all_reduce(is_last)

    def reshard(self) -> None:
        """After the last micro-batch. Without a backward pass, nothing else frees what is still gathered."""
        for module in self.network.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def whole_weights(self, dtype: torch.dtype, weights: Iterable[Weight]) -> Iterator[tuple[Weight, Tensor]]:
        """One at a time. Every rank must take them all."""
        parameters = self.parameters()
        for weight in weights:
            is_ours = self.dims.stage == weight.stages[0]
            tensor = whole(parameters[weight.names[0]].detach().to(dtype)).contiguous() if is_ours else None
            yield weight, self._on_all_stages(weight, tensor, dtype)

    def _on_all_stages(self, weight: Weight, held: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Each rank passes on only a part, and the other stages gather those. So a node receives the weight once."""
        dims = self.dims
        stage = dims.meshes.stage
        if stage is None:
            return cast(Tensor, held)
        each = -(-weight.shape.numel() // stage.size())
        if held is None:
            part = torch.empty(each, dtype=dtype, device=self._device.torch_device)
        else:
            part = resized(held.flatten()[stage.get_local_rank() * each :][:each], 0, each)
        dist.broadcast(part, dims.rank_of_stage(weight.stages[0]), dims.pipeline_group)
        return gathered_rows(part, stage)[: weight.shape.numel()].view(weight.shape) if held is None else held

    def finish_gradients(self, zeroed: Collection[str] = ()) -> float:
        """Adds up the gradients that several ranks hold parts of, and returns the norm of the whole network's."""
        parameters = self.trained_parameters()
        if not self._uses_fsdp:
            self._move_gradients_to_shards()
        for name, parameter in parameters.items():
            if parameter.grad is None or name in zeroed:  # Without one, AdamW would skip its momentum and decay too.
                parameter.grad = torch.zeros_like(parameter)
        for parameter in nn.ModuleList(self._split_experts).parameters():
            if parameter.requires_grad:
                local(parameter.grad).mul_(self.dims.expert_gradient_scale)
        gradients = {name: cast(DTensor, parameter.grad) for name, parameter in parameters.items()}
        weights = [weight for weight in self.weights if weight.names[0] in gradients]
        self._sum_over_tensor_ranks(gradients)
        for weight in weights:
            if len(weight.stages) > 1:
                self.dims.sum_over_end_stages(local(gradients[weight.names[0]]))
        return self._norm(weights, gradients)

    def _move_gradients_to_shards(self) -> None:
        for name, parameter in self._in_network().items():
            if parameter.grad is not None:
                self._as_shards[name].grad = self._as_shard(parameter.grad)
                parameter.grad = None

    def _sum_over_tensor_ranks(self, gradients: dict[str, DTensor]) -> None:
        meshes = self.dims.meshes
        for gradient in gradients.values() if meshes.tensor else ():
            if gradient.device_mesh == meshes.layers:
                self.dims.sum_over_tensor_ranks(local(gradient))
            elif gradient.device_mesh == meshes.outer:  # FSDP has averaged over those ranks too.
                local(gradient).mul_(self.dims.tensor)

    def _norm(self, weights: list[Weight], gradients: dict[str, DTensor]) -> float:
        squares = [torch.zeros((), dtype=torch.float64, device=self._device.torch_device)]
        for weight in weights:
            gradient = gradients[weight.names[0]]
            copies = len(weight.stages) * self.dims.copies_in_stage(gradient)
            # Row by row and then in fp64: one fp32 sum over an embedding matrix loses digits on the CPU.
            squares.append(torch.linalg.vector_norm(local(gradient), dim=-1).double().square().sum() / copies)
        total = torch.stack(squares).sum()
        self.dims.sum_over_pool(total)
        return float(total.sqrt())

    def _cut_into_stages(self) -> list[Weight]:
        """Empties the modules of other stages, and returns the weights of all."""
        if self.dims.pipeline == 1:
            return _list_weights(self.network, [[self.network]])
        by_stage = stages.modules_by_stage(self.network, self.dims.pipeline)
        weights = _list_weights(self.network, by_stage)
        stages.keep_stage(self.network, by_stage, self.dims.stage)
        # NCCL wants a group's first call to include all its ranks.
        dist.all_reduce(torch.zeros(1, device=self._device.torch_device), group=self.dims.pipeline_group)
        return weights

    def _apply_fsdp(self) -> None:
        reduces_in_bf16 = isinstance(self._config, ShardingConfig) and self._config.reduce_dtype == "bf16"
        reduce_dtype = torch.bfloat16 if reduces_in_bf16 else torch.float32
        policy = MixedPrecisionPolicy(self._device.dtype, reduce_dtype, cast_forward_inputs=False)
        shard = functools.partial(fully_shard, mp_policy=policy, reshard_after_forward=not self._config.keep_gathered)
        placement = functools.partial(fsdp_placement, shards=self.dims.expert_shards)
        for experts in self._split_experts:
            shard(experts, mesh=self.dims.meshes.same_experts, shard_placement_fn=placement)
        for layer in self.layers:
            shard(layer, mesh=self.dims.meshes.layers)
        # Embeddings and head stay together in the root's group, which keeps tied weights one parameter.
        fully_shard(self.network, mesh=self.dims.meshes.outer, mp_policy=policy)

    def _allocated(self, tensor: Tensor) -> Tensor:
        """A blank parameter gets memory on the device, and a buffer moves there with its values."""
        target = self._device.torch_device
        return torch.empty_like(tensor, device=target) if tensor.is_meta else tensor.to(target)

    def _in_network(self) -> dict[str, nn.Parameter]:
        """A stage may hold a tied weight only under its second name."""
        held = dict(self.network.named_parameters(remove_duplicate=False))
        parameters = {}
        for weight in self.weights:
            for name in weight.names:
                if name in held:
                    parameters[weight.names[0]] = held[name]
        return parameters

    def _as_shard(self, tensor: Tensor) -> DTensor:
        return DTensor.from_local(tensor, self.dims.meshes.pool, [Shard(0)])

    @torch.no_grad()
    def _fill(self, sources: dict[str, StoredWeight]) -> None:
        for name, parameter in self.parameters().items():
            [chunk] = cast(DTensor, parameter).__create_chunk_list__()
            region = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            if local(parameter).numel():
                sources[name].copy_region(region, local(parameter))


def local(tensor: Tensor | None) -> Tensor:
    return cast(DTensor, tensor).to_local()


def whole(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor. On one device the result shares its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.to_local() if tensor.device_mesh.size() == 1 else tensor.full_tensor()


def _take_sources(network: Network, compute_dtype: torch.dtype, blank_on: str) -> dict[str, StoredWeight]:
    """Leaves the network with blank parameters of the dtypes that they are held in, and without its files."""
    parameters = dict(network.named_parameters())
    sources = {name: network.source_of(parameter) for name, parameter in parameters.items()}
    network.stored = {}
    # What never updates needs no master copy. But the base of an adapter is exported, so it must not be rounded.
    stored_dtypes = {sources[name].dtype for name, parameter in parameters.items() if not parameter.requires_grad}
    would_round_the_base = network.adapter is not None and stored_dtypes != {compute_dtype}
    frozen_dtype = torch.float32 if would_round_the_base else compute_dtype

    def blank(parameter: nn.Parameter) -> nn.Parameter:
        dtype = torch.float32 if parameter.requires_grad else frozen_dtype
        return nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device=blank_on), parameter.requires_grad)

    replace_parameters(network, blank)
    return sources


def _list_weights(network: Network, by_stage: list[list[nn.Module]]) -> list[Weight]:
    names: dict[nn.Parameter, list[str]] = defaultdict(list)
    for name, parameter in network.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    holders: dict[nn.Parameter, list[int]] = defaultdict(list)
    for stage, modules in enumerate(by_stage):
        for parameter in nn.ModuleList(modules).parameters():
            holders[parameter].append(stage)
    return [
        Weight(tuple(names[parameter]), parameter.shape, tuple(holders[parameter]), parameter.requires_grad)
        for parameter in network.parameters()
    ]
