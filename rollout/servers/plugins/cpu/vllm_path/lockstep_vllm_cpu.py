"""The weight receiver, with what vLLM's CPU build needs on top."""

from typing import Any

from lockstep_vllm import BucketReceiver
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory


class CpuBucketReceiver(BucketReceiver):
    def update_weights(self, update_info: dict[str, Any]) -> None:
        """The base class would go on to wait for an accelerator."""
        self.receive_weights(self.parse_update_info(update_info))

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        # A tied head keeps a packed copy of the embeddings, which a reload leaves as it was.
        head = getattr(self.model, "lm_head", None)
        if self.model_config.hf_text_config.tie_word_embeddings and hasattr(head, "quant_method"):
            head.quant_method.process_weights_after_loading(head)


class WorkerExtension:
    """Naming this class makes every worker import the module, which registers the backend."""


WeightTransferEngineFactory.register_engine("lockstep_cpu", CpuBucketReceiver)
