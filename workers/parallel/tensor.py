"""Tensor parallelism, by the plan of a model's family.

A block is a module whose linear layers are split, such as a layer's attention. With sequence parallelism a rank holds
only its own tokens between blocks: one gather gives a block all of them, and one reduction deals them out again.
Without it, only the reduction is left. Either way a whole parameter gets a part of its gradient on each rank.
"""

import functools
import re
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn import functional
from transformers import PreTrainedModel

from configs.errors import LockstepError
from workers.model.family import ModelFamily
from workers.model.lora.injection import parts_to_split
from workers.parallel.collectives import gathered_rows, own_rows_of_sum, resized, summed

_BY_OUTPUT = ("colwise", "colwise_gather_output")
_BY_INPUT = ("rowwise", "rowwise_split_input")
STYLES = {*_BY_OUTPUT, *_BY_INPUT, "replicated_with_grad_allreduce"}


def split_tensors(family: ModelFamily, model: PreTrainedModel, mesh: DeviceMesh, splits_tokens: bool) -> None:
    decoder = family.decoder(model)
    plan = family.tensor_plan
    ends_in_a_sum: dict[nn.Module, bool] = {}  # By block.
    for name, module in list(decoder.named_modules()):
        style = plan.get(re.sub(r"\.\d+\.", ".*.", name))
        if style in _BY_OUTPUT:
            _split_by_output(module, mesh, gathers_output=style == "colwise_gather_output")
        elif style in _BY_INPUT:
            _split_by_input(module, mesh, splits_tokens, splits_input=style == "rowwise_split_input")
        else:
            continue
        block = decoder.get_submodule(name.rpartition(".")[0])
        ends_in_a_sum[block] = ends_in_a_sum.get(block, False) or style in _BY_INPUT
    if not ends_in_a_sum:
        raise LockstepError(
            "The model's tensor-parallel plan names none of its layers. Set tensor_model_parallel_size=1."
        )
    for block in ends_in_a_sum if splits_tokens else ():
        block.register_forward_pre_hook(functools.partial(_gather_tokens, mesh), with_kwargs=True)
        if not ends_in_a_sum[block]:
            block.register_forward_hook(lambda _, inputs, output: _own_part(output, -2, mesh))


def _split_by_output(module: nn.Module, mesh: DeviceMesh, gathers_output: bool) -> None:
    features = cast(nn.Linear, module).out_features
    for linear in parts_to_split(module, by_output=True):
        for name in dict(linear.named_parameters()):
            _distribute(linear, name, mesh, dimension=0)
        linear.forward = functools.partial(_own_outputs, linear)
    if gathers_output:
        module.register_forward_hook(lambda _, inputs, output: _gathered_features(output, features, mesh))


def _split_by_input(module: nn.Module, mesh: DeviceMesh, splits_tokens: bool, splits_input: bool) -> None:
    """An adapter's part is added to that of its base before the one sum."""
    for linear in parts_to_split(module, by_output=False):
        _distribute(linear, "weight", mesh, dimension=1)
        linear.forward = functools.partial(_part_of_outputs, linear, mesh.size())
    if splits_input:
        module.register_forward_pre_hook(lambda _, inputs: _own_part(inputs[0], -1, mesh))
    reduce = _own_tokens_of_sum if splits_tokens else summed
    module.register_forward_hook(lambda _, inputs, output: reduce(output, mesh))


def _distribute(linear: nn.Module, name: str, mesh: DeviceMesh, dimension: int) -> None:
    whole = linear.get_parameter(name)
    split = distribute_tensor(whole.detach(), mesh, [Shard(dimension)], src_data_rank=None)
    linear.register_parameter(name, nn.Parameter(split, whole.requires_grad))


def _own_outputs(linear: Any, inputs: Tensor) -> Tensor:
    bias = None if linear.bias is None else linear.bias.to_local()
    return functional.linear(inputs, cast(DTensor, linear.weight).to_local(), bias)


def _part_of_outputs(linear: Any, ranks: int, inputs: Tensor) -> Tensor:
    bias = None if linear.bias is None else linear.bias / ranks
    return functional.linear(inputs, cast(DTensor, linear.weight).to_local(), bias)


def _own_part(tensor: Tensor, dimension: int, mesh: DeviceMesh) -> Tensor:
    return tensor.chunk(mesh.size(), dimension)[mesh.get_local_rank()]


def _gathered_features(own: Tensor, features: int, mesh: DeviceMesh) -> Tensor:
    each = -(-features // mesh.size())  # The last ranks may have fewer.
    return gathered_rows(resized(own.movedim(-1, 0), 0, each), mesh)[:features].movedim(0, -1).contiguous()


def _gather_tokens(
    mesh: DeviceMesh, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    own = args[0] if args else kwargs["hidden_states"]
    every = gathered_rows(own.flatten(0, -2), mesh).view(*own.shape[:-2], -1, own.shape[-1])
    return ((every, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": every})


def _own_tokens_of_sum(part: Tensor, mesh: DeviceMesh) -> Tensor:
    return own_rows_of_sum(part.flatten(0, -2), mesh).view(*part.shape[:-2], -1, part.shape[-1])
