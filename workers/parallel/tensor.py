"""Tensor parallelism: the plan of a model's family, carried out with DTensor."""

import itertools
import re
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, ParallelStyle, RowwiseParallel, parallelize_module
from transformers import PreTrainedModel

from configs.errors import LockstepError
from workers.model.family import ModelFamily
from workers.model.lora.injection import parts_to_split

_SPLITS: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
}
_SEES_OWN_HEADS = "replicated_with_grad_allreduce"
STYLES = {*_SPLITS, _SEES_OWN_HEADS}
_COMPARED_ENTRIES = 1024


def split_tensors(family: ModelFamily, model: PreTrainedModel, mesh: DeviceMesh) -> list[nn.Module]:
    """Returns the modules that stay whole but see only this rank's heads. Their gradients must be summed over TP."""
    backbone = family.backbone(model)
    plan = family.tensor_plan
    left_out = family.left_out_of_tensor_plans
    partial = []
    for name, module in list(backbone.named_modules()):
        parent, _, own_name = re.sub(r"\.\d+\.", ".*.", name).rpartition(".")
        style = plan.get(f"{parent}.{own_name}")
        follows_a_split = own_name in left_out and plan.get(f"{parent}.{left_out[own_name]}") == "colwise"
        if style == _SEES_OWN_HEADS or (style is None and follows_a_split):
            partial.append(module)
        elif style:
            for part in parts_to_split(module, by_output=style.startswith("colwise")):
                parallelize_module(part, mesh, _SPLITS[style](), src_data_rank=None)
    if not any(isinstance(parameter, DTensor) for parameter in backbone.parameters()):
        raise LockstepError(
            "The model's tensor-parallel plan names none of its layers. Set tensor_model_parallel_size=1."
        )
    return partial


def require_equal_copies(gradients: Mapping[str, Tensor], mesh: DeviceMesh) -> None:
    """Each TP rank has a copy of what is not split. If their gradients differ, each has only a part of the true one."""
    own = [gradient.flatten()[:_COMPARED_ENTRIES] for gradient in gradients.values()]
    if not own:
        return
    total = torch.cat(own)
    dist.all_reduce(total, group=mesh.get_group())
    means = (total / mesh.size()).split([len(each) for each in own])
    # Loosely, since some CUDA kernels add in any order.
    differs = torch.stack([(each - mean).norm() > 0.1 * mean.norm() for each, mean in zip(own, means, strict=True)])
    if names := list(itertools.compress(gradients, differs.tolist())):
        raise LockstepError(
            f"The gradient of {names[0]} differs between tensor-parallel ranks, so the model's plan in transformers is "
            "incomplete. No update was made. Set tensor_model_parallel_size=1."
        )
