"""What vLLM's CPU build needs on top of the weight receiver."""

import os
from typing import Any

import torch
from lockstep_vllm import BucketReceiver
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.sample import rejection_sampler
from vllm.v1.worker.cpu_worker import CPUWorker


class CpuBucketReceiver(BucketReceiver):
    def update_weights(self, update_info: dict[str, Any]) -> None:
        """The base class would go on to wait for an accelerator."""
        self.receive_weights(self.parse_update_info(update_info))

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        # A tied head keeps a packed copy of the embeddings, which a reload leaves as it was.
        language_model = getattr(self.model, "language_model", self.model)
        head = getattr(language_model, "lm_head", None)
        if self.model_config.hf_text_config.tie_word_embeddings and hasattr(head, "quant_method"):
            head.quant_method.process_weights_after_loading(head)


class WorkerExtension:
    """Naming this class makes every worker import the module, which registers the backend."""


def _warm_up(worker: Any, original: Any = CPUWorker.compile_or_warm_up_model) -> Any:
    """Eager mode skips the warm-up run, which is what makes the buffer between pipeline stages."""
    runner = worker.model_runner
    if worker.parallel_config.pipeline_parallel_size > 1:
        runner.intermediate_tensors = runner.model.make_empty_intermediate_tensors(
            runner.max_num_tokens, worker.model_config.dtype, runner.device
        )
    return original(worker)


def _set_up_experts(
    method: Any, layer: Any, w13: Any, w2: Any, original: Any = UnquantizedFusedMoEMethod._setup_kernel
) -> None:
    """The CPU's kernel reads experts in a layout of its own, which vLLM makes only for the first weights."""
    is_update = method.moe_kernel is not None
    original(method, layer, w13, w2)
    if is_update:
        method.moe_kernel.fused_experts.process_weights_after_loading(layer)


def _gather_rows(group: Any, own: Any, dim: int, sizes: list[int]) -> Any:
    """With this and the next, data-parallel ranks share their experts. The CPU build has neither."""
    if isinstance(own, list):
        return [_gather_rows(group, each, dim, sizes) for each in own]
    rows = own.new_zeros(sum(sizes), *own.shape[1:])
    rows.split(sizes)[group.rank_in_group].copy_(own)
    torch.distributed.all_reduce(rows, group=group.device_group)
    return rows


def _scatter_sums(group: Any, rows: torch.Tensor, dim: int, sizes: list[int]) -> Any:
    sums = rows.clone()
    torch.distributed.all_reduce(sums, group=group.device_group)
    return torch.split(sums, sizes)[group.rank_in_group]


def _for_each_drafted_token(
    values: torch.Tensor, ends: torch.Tensor, count: int, replace_from: int = 0, replace_to: int = 0
) -> torch.Tensor:
    """The CPU's kernel for this fills only int64, so drafts would be verified at whatever temperature memory held."""
    lengths = ends.diff(prepend=ends.new_zeros(1))
    return values.masked_fill(values == replace_from, replace_to).repeat_interleave(lengths)


rejection_sampler.expand_batch_to_tokens = _for_each_drafted_token
CpuCommunicator.all_gatherv = _gather_rows
CpuCommunicator.reduce_scatterv = _scatter_sums
# Across nodes, vLLM tells by this count which workers share one. Its CPU build always counts 1.
CpuPlatform.device_count = staticmethod(lambda: int(os.environ.get("LOCKSTEP_NODE_DEVICES", "1")))
CPUWorker.compile_or_warm_up_model = _warm_up
UnquantizedFusedMoEMethod._setup_kernel = _set_up_experts
WeightTransferEngineFactory.register_engine("lockstep_cpu", CpuBucketReceiver)
