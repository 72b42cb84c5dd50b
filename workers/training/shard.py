"""One rank's part of a model under FSDP2: forward passes, and updates if it is trained."""

import copy
import functools
import math
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from configs.errors import LockstepError, summarize
from configs.schema import FrozenShardingConfig, OptimizerConfig, ShardingConfig
from workers.batch import Floats, TokenBatch
from workers.cluster.device import Device
from workers.model.networks import ActionOutputs, FastPaths, Network
from workers.model.packing import pack
from workers.training.losses import Objective


@dataclass
class RankReport:
    """Scores and entropy per action, in the order of the rank's micro-batches."""

    scores: Floats
    entropy: Floats | None
    weighted_sums: dict[str, float] = field(default_factory=dict)
    plain_sums: dict[str, float] = field(default_factory=dict)
    grad_norm: float = math.nan


class ModelShard:
    def __init__(self, device: Device, network: Network, sharding: FrozenShardingConfig, pad_id: int) -> None:
        self.device, self.network, self._pad_id = device, network, pad_id
        self._offload = sharding.param_offload
        self.skeleton = _without_weights(network.model)
        policy = MixedPrecisionPolicy(device.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        # Embeddings and head stay together in the root's group, which keeps tied weights one parameter.
        for module in [*_layers(network), network]:
            fully_shard(module, mesh=device.mesh, mp_policy=policy)
        self._parked = False
        if device.dtype != torch.float32:
            self._check_precision()

    def _check_precision(self) -> None:
        """A few older models mix fp32 buffers into their activations."""
        try:
            self.forward([TokenBatch.from_rows([], [], [], [])])
        except RuntimeError as error:
            if "BFloat16" not in str(error) and "dtype" not in str(error):
                raise
            raise LockstepError(
                f"This model cannot run in bf16. Set trainer.precision=fp32. {summarize(error)}"
            ) from None

    def fast_paths(self) -> FastPaths:
        return self.network.fast_paths

    @torch.no_grad()
    def forward(self, micro_batches: list[TokenBatch]) -> RankReport:
        self.wake()
        outputs = [self._run(batch) for batch in micro_batches]
        cast(FSDPModule, self.network).reshard()  # Otherwise only a backward pass frees the root's group.
        return _report(outputs)

    def whole_weights(self, dtype: torch.dtype, repeat_tied: bool = False) -> Iterator[tuple[str, Tensor]]:
        """The model's parameters one at a time. Every rank must take them all."""
        self.wake()
        for name, parameter in self.network.model.named_parameters(remove_duplicate=not repeat_tied):
            yield name, whole(parameter.detach().to(dtype))

    def wake(self) -> None:
        if self._parked:
            self.network.to(self.device.torch_device)
            self._parked = False

    def rest(self) -> None:
        """Ends a phase: offloads what the config asks for, and hands cached memory back."""
        if self._offload:
            self.network.cpu()
            self._parked = True
        self.device.release_memory()

    def _run(self, batch: TokenBatch) -> ActionOutputs:
        return cast(ActionOutputs, self.network(pack(batch, self._pad_id, self.device.torch_device)))


class TrainedShard(ModelShard):
    def __init__(
        self,
        device: Device,
        network: Network,
        sharding: ShardingConfig,
        pad_id: int,
        optim: OptimizerConfig,
        recompute_layers: bool,
    ) -> None:
        super().__init__(device, network, sharding, pad_id)
        if recompute_layers:
            # transformers' own switch works only in training mode, which would turn dropout on.
            for layer in _layers(network):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
        self._clip_grad, self._offload_optimizer = optim.clip_grad, sharding.optimizer_offload
        self.optimizer = torch.optim.AdamW(
            network.parameters(), optim.lr, optim.betas, eps=1e-8, weight_decay=optim.weight_decay, fused=True
        )

    def update(self, micro_batches: list[tuple[TokenBatch, Objective]], learning_rate: float) -> RankReport:
        """One optimizer step. It is skipped if the gradient's norm is not finite."""
        self.wake()
        all_outputs = []
        weighted_sums: dict[str, Any] = defaultdict(float)
        plain_sums: dict[str, Any] = defaultdict(float)
        for batch, objective in micro_batches:
            outputs = self._run(batch)
            terms, weights = objective.terms(outputs), outputs.scores.new_tensor(objective.weights)
            # FSDP averages gradients over the ranks, but the weights already hold the whole divisor.
            ((terms.weighted["loss"] * weights).sum() * self.device.world_size).backward()
            for name, term in terms.weighted.items():
                weighted_sums[name] += (term.detach().double() * weights).sum()
            for name, term in terms.averaged.items():
                plain_sums[name] += term.detach().double().sum()
            all_outputs.append(outputs.detached())
        report = _report(all_outputs)
        report.grad_norm = self._step(learning_rate)
        report.weighted_sums = {name: float(total) for name, total in weighted_sums.items()}
        report.plain_sums = {name: float(total) for name, total in plain_sums.items()}
        return report

    def rest(self) -> None:
        if self._offload_optimizer:
            self.move_optimizer(torch.device("cpu"))
        super().rest()

    def move_optimizer(self, target: torch.device) -> None:
        for state in self.optimizer.state.values():
            state.update({name: tensor.to(target) for name, tensor in state.items()})

    def peak_memory(self) -> dict[str, float]:
        """In GiB, since the process started."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peaks = {"cpu_memory_used_gb": resident}
        if self.device.torch_device.type == "cuda":
            peaks["max_memory_allocated_gb"] = torch.cuda.max_memory_allocated()
            peaks["max_memory_reserved_gb"] = torch.cuda.max_memory_reserved()
        return {name: size / 2**30 for name, size in peaks.items()}

    def _step(self, learning_rate: float) -> float:
        for parameter in self.network.parameters():
            if parameter.grad is None:  # AdamW would skip it, and its momentum and weight decay with it.
                parameter.grad = torch.zeros_like(parameter)
        grads = [cast(DTensor, parameter.grad).to_local() for parameter in self.network.parameters()]
        # Row by row and then in fp64: one fp32 sum over an embedding matrix loses digits on the CPU.
        squares = torch.cat([torch.linalg.vector_norm(grad, dim=-1).flatten() for grad in grads]).double().square()
        total = squares.sum()
        dist.all_reduce(total, group=self.device.mesh.get_group())
        norm = math.sqrt(total)
        if math.isfinite(norm):
            if (shrink := self._clip_grad / (norm + 1e-6)) < 1:
                torch._foreach_mul_(grads, shrink)
            if self._offload_optimizer:
                self.move_optimizer(self.device.torch_device)
            self.optimizer.param_groups[0]["lr"] = learning_rate
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm


def whole(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor. On one device the result shares its memory."""
    if not isinstance(tensor, DTensor):
        return tensor
    return tensor.to_local() if tensor.device_mesh.size() == 1 else tensor.full_tensor()


def _report(outputs: list[ActionOutputs]) -> RankReport:
    def joined(parts: list[Tensor]) -> Floats:
        return torch.cat(parts or [torch.empty(0)]).cpu().numpy()

    entropies = [output.entropy for output in outputs if output.entropy is not None]
    return RankReport(joined([output.scores for output in outputs]), joined(entropies) if entropies else None)


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """The repeated blocks: members of the outermost module lists."""
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            yield from (layer for layer in child if not isinstance(layer, nn.ModuleList | nn.Embedding))
        else:
            yield from _layers(child)


def _without_weights(model: PreTrainedModel) -> PreTrainedModel:
    """An unsharded copy whose parameters are empty. Buffers are copied, and tied parameters stay tied."""
    empty = {id(parameter): nn.Parameter(torch.empty(0), requires_grad=False) for parameter in model.parameters()}
    return copy.deepcopy(model, empty)
