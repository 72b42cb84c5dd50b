"""One rank's part of a model in its layout: forward passes, and updates if it is trained."""

import contextlib
import copy
import functools
import math
import re
import resource
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint, noop_context_fn
from transformers import PreTrainedModel

from configs.errors import LockstepError, summarize
from configs.schema import FrozenShardingConfig, ModelConfig, OptimizerConfig, ShardingConfig
from workers.cluster.devices.device import Device
from workers.model.cpu_layers import use_cpu_kernels
from workers.model.experts.routing import Routers
from workers.model.fast_paths import FastPaths
from workers.model.flops import Cost
from workers.model.lora.injection import switched_off, without_adapter
from workers.model.networks import Network, Outputs
from workers.model.packing import pack
from workers.parallel import schedule
from workers.parallel.dims import ParallelDims
from workers.parallel.sharded import ShardedNetwork, Weight, local
from workers.parallel.share import Share
from workers.tokens.batch import TokenBatch
from workers.tokens.columns import Columns
from workers.training.activations import offloading
from workers.training.changes import Extent, weights_to_send
from workers.training.compiling import compiled
from workers.training.ferry import Ferry
from workers.training.objective import Objective
from workers.training.parking import ParkedMoments, ParkedWeights
from workers.training.router_passes import RouterPasses, RouterReport, RouterTask
from workers.training.streaming import StreamedOptimizer

# How torch's operators refuse their inputs' types. A compiler's error can quote any source, so it never counts.
_DTYPE_MISMATCH = re.compile(r"same (d|data )?type|scalar type|mixed dtype|dtypes (must )?match|not implemented for '")
_NO_TASK = RouterTask()


@dataclass
class RankReport:
    outputs: Columns  # In the order of the rank's micro-batches. A rank without any, or on an earlier stage, has none.
    weighted_sums: dict[str, float] = field(default_factory=dict)
    plain_sums: dict[str, float] = field(default_factory=dict)
    ranges: dict[str, list[float]] = field(default_factory=dict)  # The ends of each micro-batch's.
    grad_norm: float = math.nan
    routers: RouterReport | None = None  # None for a dense model.


class ModelShard:
    def __init__(
        self,
        device: Device,
        network: Network,
        dims: ParallelDims,
        sharding: FrozenShardingConfig,
        pad_id: int,
    ) -> None:
        self.device, self.network, self._pad_id = device, network, pad_id
        self.skeleton = _without_weights(network.model)
        self.cost = Cost.of(network.model)
        self.expert_layers = [block.layer for block in network.family.expert_blocks(network.model)]
        self.expert_sizes = network.family.expert_sizes if self.expert_layers else None
        self.sharded = ShardedNetwork(network, dims, device, sharding)
        if device.torch_device.type == "cpu":
            use_cpu_kernels(network.model)
        self.routers = Routers(network.model, self.expert_sizes) if self.expert_sizes else None
        if network.fast_paths.compiled_layers:
            for layer in self.sharded.layers:
                layer.forward = compiled(layer.forward)
        self._ferry = Ferry.to(device.torch_device, network.fast_paths.pinned_offload) if sharding.offloads else None
        self._parked_weights = None
        if self._ferry and sharding.param_offload:
            self._parked_weights = ParkedWeights(network, self.sharded.layers, self._ferry)
        if device.dtype != torch.float32:
            self._check_precision()

    def _check_precision(self) -> None:
        """A few older models mix fp32 buffers into their activations."""
        try:
            self.forward([TokenBatch.of([], [], [], [])])
        except RuntimeError as error:
            if isinstance(error, TorchDynamoException) or not _DTYPE_MISMATCH.search(str(error)):
                raise
            raise LockstepError(
                f"This model cannot run in bf16. Set trainer.precision=fp32. {summarize(error)}"
            ) from None

    def fast_paths(self) -> FastPaths:
        return self.network.fast_paths

    @torch.no_grad()
    def forward(self, micro_batches: list[TokenBatch], task: RouterTask = _NO_TASK) -> RankReport:
        outputs: list[Outputs] = []

        def keep(index: int, own: Outputs) -> Tensor:
            outputs.append(own)
            return next(iter(own.values()))  # The last stage sends nothing on, so any tensor will do.

        routers = self._run(schedule.forward_only, micro_batches, keep, task)
        return _report(outputs, routers)

    def forward_without_adapter(self, micro_batches: list[TokenBatch], task: RouterTask = _NO_TASK) -> RankReport:
        with switched_off(self.network):
            return self.forward(micro_batches, task)

    def whole_weights(
        self, dtype: torch.dtype, repeat_tied: bool = False, part: str = "model", extent: Extent = Extent.ALL
    ) -> Iterator[tuple[str, Tensor]]:
        """The parameters and stored buffers of a part of the network, with any adapter merged into them.

        They come one at a time, and every rank must take them all. Without an adapter, any extent is all of them.
        """
        self.wake()
        prefix, adapter = f"{part}.", self.network.adapter
        of_part = [weight for weight in self.sharded.weights if weight.names[0].startswith(prefix)]
        weights = {weight.names[0].removeprefix(prefix): weight for weight in of_part}
        buffers = dict(self.stored_buffers() if part == "model" else ())

        def gathered(weight: Weight, as_dtype: torch.dtype) -> list[tuple[str, Tensor]]:
            [(_, tensor)] = self.sharded.whole_weights(as_dtype, [weight])
            return [(name.removeprefix(prefix), tensor) for name in (weight.names if repeat_tied else weight.names[:1])]

        if adapter is None:
            yield from (each for weight in weights.values() for each in gathered(weight, dtype))
            yield from buffers.items()
            return
        plain = adapter.plain_names(weights)
        changed = {plain[name] for name, weight in weights.items() if weight.trains}
        wanted = weights_to_send([*plain.values(), *buffers], changed, extent)
        tensors = (
            each
            for name, weight in weights.items()
            if plain[name] in wanted
            for each in gathered(weight, torch.float32 if plain[name] in changed else dtype)
        )
        yield from ((name, each.to(dtype)) for name, each in adapter.merging(tensors))
        yield from ((name, each) for name, each in buffers.items() if name in wanted)

    def stored_buffers(self) -> Iterator[tuple[str, Tensor]]:
        stored = self.skeleton.state_dict().keys()
        return (
            (name, each.to(self.device.torch_device)) for name, each in self.skeleton.named_buffers() if name in stored
        )

    def wake(self) -> None:
        if self._parked_weights:
            self._parked_weights.fetch()
            self._parked_weights.wait()

    def rest(self) -> None:
        """Ends a phase: offloads what the config asks for, and hands cached memory back."""
        if self._parked_weights:
            self._parked_weights.park()
        self.device.release_memory()

    def _run(
        self,
        run_schedule: Callable[[ParallelDims, int, schedule.MakeBuffer, schedule.Forward], None],
        micro_batches: list[TokenBatch],
        finish: Callable[[int, Outputs], Tensor],
        task: RouterTask,
    ) -> RouterReport | None:
        """`finish` gets each micro-batch's outputs, on the last stage."""
        device = self.device
        dims = self.sharded.dims
        routers = RouterPasses(self.routers, dims, device.torch_device, task) if self.routers else None

        @functools.lru_cache(dims.pipeline + 1)
        def share_of(index: int) -> Share:
            whole = pack(
                micro_batches[index], self._pad_id, device.torch_device, self.fast_paths(), self.network.vision
            )
            return Share(whole, dims, self.sharded.is_sequence_parallel)

        def make_buffer(index: int) -> Tensor:
            shape = (*share_of(index).packed.token_rows.shape, self.network.family.width)
            return torch.empty(shape, dtype=device.dtype, device=device.torch_device)

        def forward(index: int, received: Tensor | None) -> Tensor:
            share = share_of(index)
            with routers.forward(micro_batches[index], share) if routers else contextlib.nullcontext():
                result = self.network(share.packed, received)
            return result.to(device.dtype) if isinstance(result, Tensor) else finish(index, share.whole_outputs(result))

        if self._parked_weights:
            self._parked_weights.fetch()  # Each layer waits for its own.
        run_schedule(dims, len(micro_batches), make_buffer, forward)
        self.wake()  # A layer may not have run.
        self.sharded.reshard()
        return routers.report() if routers else None


class TrainedShard(ModelShard):
    def __init__(
        self,
        device: Device,
        network: Network,
        dims: ParallelDims,
        sharding: ShardingConfig,
        pad_id: int,
        optim: OptimizerConfig,
        model: ModelConfig,
    ) -> None:
        # Frozen routers step at a rate of 0. So they keep their master weights and their place in checkpoints.
        self._frozen = _names_of_routers(network) if model.freeze_moe_router else set()
        super().__init__(device, network, dims, sharding, pad_id)
        if model.enable_gradient_checkpointing:
            contexts = self.routers.checkpoint_contexts if self.routers else noop_context_fn
            # transformers' own switch works only in training mode, which would turn dropout on.
            for layer in self._recomputed_layers(model):
                layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, context_fn=contexts)
        if model.enable_activation_offload:
            for layer in self.sharded.layers:
                layer.forward = offloading(layer)
        self._clip_grad = optim.clip_grad
        groups = defaultdict(list)  # One fused step takes tensors of one mesh.
        for name, parameter in self.sharded.trained_parameters().items():
            groups[cast(DTensor, parameter).device_mesh, name in self._frozen].append(parameter)
        self.optimizer = torch.optim.AdamW(
            [{"params": own, "is_frozen": is_frozen} for (_, is_frozen), own in groups.items()] or [{"params": []}],
            optim.lr,
            optim.betas,
            eps=1e-8,
            weight_decay=optim.weight_decay,
            fused=True,
        )
        self._parked_moments = None
        self._streamed = None
        if self._ferry and sharding.optimizer_streaming:
            self._streamed = StreamedOptimizer(self.optimizer, self._ferry)
        elif self._ferry and sharding.optimizer_offload:
            self._parked_moments = ParkedMoments(self.optimizer, self._ferry)

    def _recomputed_layers(self, model: ModelConfig) -> list[nn.Module]:
        """A tower's, and the first of the others: the backward pass has freed the later ones when it comes to them."""
        in_towers = set(nn.ModuleList(self.network.family.tower_parts(self.network.model)).modules())
        of_text = [layer for layer in self.sharded.layers if layer not in in_towers]
        kept = of_text[model.recomputed_of(len(of_text)) :]
        return [layer for layer in self.sharded.layers if layer not in kept]

    def update(
        self, micro_batches: list[TokenBatch], objective: Objective, learning_rate: float, task: RouterTask = _NO_TASK
    ) -> RankReport:
        """One optimizer step. It is skipped if the gradient's norm is not finite."""
        all_outputs: list[Outputs] = []
        weighted_sums: dict[str, Any] = defaultdict(float)
        plain_sums: dict[str, Any] = defaultdict(float)
        ranges: dict[str, list[Tensor]] = defaultdict(list)

        def loss_of(index: int, outputs: Outputs) -> Tensor:
            loss = objective.evaluate(outputs, micro_batches[index])
            for name, total in loss.weighted_sums.items():
                weighted_sums[name] += total
            for name, total in loss.plain_sums.items():
                plain_sums[name] += total
            for name, ends in loss.ranges.items():
                ranges[name].append(ends)
            # Those of candidates are wide, and only the loss reads them.
            all_outputs.append({column: tensor.detach() for column, tensor in outputs.items() if tensor.dim() == 1})
            return loss.total * self.sharded.dims.loss_scale

        def before_backward(is_last: bool) -> None:
            self.sharded.before_backward(is_last)
            if is_last and self._parked_moments:
                self._parked_moments.fetch()  # They travel during that pass.

        run_schedule = functools.partial(schedule.forward_and_backward, before_backward=before_backward)
        routers = self._run(run_schedule, micro_batches, loss_of, task)
        report = _report(all_outputs, routers)
        report.grad_norm = self._step(learning_rate)
        report.weighted_sums = {name: float(total) for name, total in weighted_sums.items()}
        report.plain_sums = {name: float(total) for name, total in plain_sums.items()}
        report.ranges = {name: torch.cat(ends).tolist() for name, ends in ranges.items()}
        return report

    def rest(self) -> None:
        if self._parked_moments:
            self._parked_moments.park()
        super().rest()

    def wake_optimizer(self) -> None:
        """Afterwards its state can be read and written."""
        if self._streamed:
            self._streamed.make_state()
        if self._parked_moments:
            self._parked_moments.fetch()
            self._parked_moments.wait()

    def peak_memory(self) -> dict[str, float]:
        """In GiB, since the process started."""
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peaks = {"cpu_memory_used_gb": resident}
        if self.device.torch_device.type == "cuda":
            peaks["max_memory_allocated_gb"] = torch.cuda.max_memory_allocated()
            peaks["max_memory_reserved_gb"] = torch.cuda.max_memory_reserved()
        return {name: size / 2**30 for name, size in peaks.items()}

    def _step(self, learning_rate: float) -> float:
        norm = self.sharded.finish_gradients(zeroed=self._frozen)
        if math.isfinite(norm):
            gradients = [local(parameter.grad) for parameter in self.sharded.trained_parameters().values()]
            shrink = self._clip_grad / (norm + 1e-6)
            if gradients and shrink < 1:
                torch._foreach_mul_(gradients, shrink)
            self.wake_optimizer()
            for group in self.optimizer.param_groups:
                group["lr"] = 0.0 if group.get("is_frozen") else learning_rate
            (self._streamed or self.optimizer).step()
        self.optimizer.zero_grad()
        return norm


def _names_of_routers(network: Network) -> set[str]:
    routers = nn.ModuleList(block.router for block in network.family.expert_blocks(network.model))
    of_routers = set(routers.parameters())
    return {name for name, parameter in network.named_parameters() if parameter in of_routers}


def _report(outputs: list[Outputs], routers: RouterReport | None) -> RankReport:
    joined = {}
    for column in outputs[0] if outputs else ():
        joined[column] = torch.cat([own[column] for own in outputs]).cpu().numpy()
    return RankReport(Columns(joined), routers=routers)


def _without_weights(model: PreTrainedModel) -> PreTrainedModel:
    """An unsharded copy with no adapter and empty parameters. Buffers are copied, and tied parameters stay tied."""
    empty = {id(parameter): nn.Parameter(torch.empty(0), requires_grad=False) for parameter in model.parameters()}
    return without_adapter(copy.deepcopy(model, empty))
