"""Runs inside vLLM's workers: a backend for its weight transfer API."""

from dataclasses import dataclass
from typing import Any

import torch
from lockstep_transport import Ticket, receive
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload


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
        self.model.load_weights(receive(update_info.ticket, device))

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        torch.cuda.empty_cache()  # The buckets' memory, which the cache is about to need.

    def shutdown(self) -> None:
        """The pair's group ends with the process."""


class WorkerExtension:
    """Naming this class makes every worker import the module, which registers the backend."""


WeightTransferEngineFactory.register_engine("lockstep", BucketReceiver)
