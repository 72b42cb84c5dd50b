"""Runs inside vLLM's workers: a backend for its weight transfer API."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lockstep_transport import Ticket, receive
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload
from vllm.model_executor.model_loader.reload.meta import SKIP_LOAD_TENSORS, SKIP_TENSORS

# During a reload vLLM's parameters are on meta, and only what goes through their loaders arrives. Its gpt-oss writes
# straight to them. So the sinks stay off meta, and the experts go one by one, which is the form that has a loader.
SKIP_TENSORS.add("sinks")
SKIP_LOAD_TENSORS.add("sinks")
_GPT_OSS_EXPERTS = ("gate_up_proj", "gate_up_proj_bias", "down_proj", "down_proj_bias")


def _with_single_experts(tensors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors:
        module, _, own_name = name.rpartition(".")
        if own_name in _GPT_OSS_EXPERTS:
            yield from ((f"{module}.{expert}.{own_name}", own) for expert, own in enumerate(tensor))
        else:
            yield name, tensor


@dataclass
class Update:
    ticket: Ticket


class BucketReceiver(WeightTransferEngine):
    init_info_cls = dict
    update_info_cls = Update

    def init_transfer_engine(self, init_info: Any) -> None:
        """Each ticket says all there is to know."""

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def receive_weights(self, update_info: Update) -> None:
        device = torch.device("cuda", torch.cuda.current_device()) if self.device.type == "cuda" else self.device
        tensors = receive(update_info.ticket, device)
        is_gpt_oss = self.model_config.hf_config.model_type == "gpt_oss"
        self.model.load_weights(_with_single_experts(tensors) if is_gpt_oss else tensors)

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        torch.cuda.empty_cache()  # The buckets' memory, which the cache is about to need.

    def shutdown(self) -> None:
        """The pair's group ends with the process."""


class WorkerExtension:
    """Naming this class makes every worker import the module, which registers the backend."""


WeightTransferEngineFactory.register_engine("lockstep", BucketReceiver)
