"""Tensor parallelism: a model's own plan from `transformers`, carried out with DTensor."""

import re
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from transformers import PreTrainedModel

from configs.errors import LockstepError

_SPLITS: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
}
_SEES_OWN_HEADS = "replicated_with_grad_allreduce"
STYLES = {*_SPLITS, _SEES_OWN_HEADS}


def tensor_plan(config: Any) -> dict[str, str]:
    """The entries for layers. Experts stay whole on each TP rank, and are sharded by FSDP alone."""
    plan = config.base_model_tp_plan or {}
    return {name: style for name, style in plan.items() if ".*." in name and not re.search(r"\.experts\b", name)}


def split_tensors(backbone: PreTrainedModel, mesh: DeviceMesh) -> list[nn.Module]:
    """Returns the modules that stay whole but see only this rank's heads. Their gradients must be summed over TP."""
    plan, partial = tensor_plan(backbone.config.get_text_config()), []
    for name, module in list(backbone.named_modules()):
        style = plan.get(re.sub(r"\.\d+\.", ".*.", name))
        if style == _SEES_OWN_HEADS:
            partial.append(module)
        elif style:
            parallelize_module(module, mesh, _SPLITS[style](), src_data_rank=None)
    if not any(isinstance(parameter, DTensor) for parameter in backbone.parameters()):
        raise LockstepError(
            "The model's tensor-parallel plan names none of its layers. Set tensor_model_parallel_size=1."
        )
    return partial
