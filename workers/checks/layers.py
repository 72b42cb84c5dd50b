"""Compares a model's first layer, compiled, with the same layer as it is, on the device and in its precision."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from configs.roles import RoleSpec
from configs.schema import ModelConfig
from workers.checks.verdict import Part, Verdict, judge, relative_error
from workers.cluster.devices.device import Device
from workers.model.family import family_of
from workers.model.fast_paths import FastPaths
from workers.model.loading import OpenModel, choose_attention, replace_parameters
from workers.model.lora.injection import add_adapter
from workers.model.packing import tree_attention
from workers.tokens.prefix_tree import build_tree
from workers.tokens.upload import upload
from workers.training.compiling import compiled

_LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.05}  # In bf16 both sides round, and in different places.
# The compiler tunes its kernels for the first size that it sees. The second must be right in the same kernels.
_LENGTHS = (2000, 75)


def check_layers(
    device: Device, open_model: Callable[[ModelConfig, str], OpenModel], spec: RoleSpec, fast_paths: FastPaths
) -> list[Verdict]:
    opened = open_model(spec.model, spec.path_key)
    choose_attention(opened.model, fast_paths)
    opened.model.requires_grad_(spec.trains)
    if spec.trains and spec.model.uses_lora:
        add_adapter(opened.model, spec.model, spec.model_section, spec.seed, opened.score)
    limit = _LIMITS[device.dtype]
    return [judge(Part.COMPILED_LAYERS, device, limit, lambda: _errors(device, opened.model, fast_paths, spec.trains))]


def _errors(device: Device, model: PreTrainedModel, fast_paths: FastPaths, trains: bool) -> Iterator[float]:
    family = family_of(model.config)
    decoder = family.decoder(model)
    layer = _keep_first_layer(decoder, device)
    forwards = (layer.forward, compiled(layer.forward))
    weights = [weight for weight in layer.parameters() if weight.requires_grad]
    generator = torch.Generator(device.torch_device).manual_seed(1)

    def errors_at(length: int) -> Iterator[float]:
        prompt = np.arange(length // 2)
        tree = build_tree([np.r_[prompt, np.full(length // 4, response)] for response in (1, 2)])
        attention = tree_attention(tree, device.torch_device, fast_paths.tree_kernel)
        size = (1, len(tree.tokens), family.width)
        inputs = _drawn(size, device, generator).requires_grad_(torch.is_grad_enabled())
        direction = _drawn(size, device, generator)
        positions = upload(tree.positions, device.torch_device)[None]
        results = []
        for forward in forwards:
            layer.forward = forward
            [output] = decoder(
                inputs_embeds=inputs, position_ids=positions, use_cache=False, lockstep_attention=attention
            )[:1]
            gradients = torch.autograd.grad(output, [inputs, *weights], direction) if inputs.requires_grad else ()
            results.append([output.detach(), *gradients])
        plain, ours = results
        yield from map(relative_error, ours, plain)

    for with_gradients in (False, True) if trains else (False,):
        for length in _LENGTHS:
            with torch.set_grad_enabled(with_gradients):
                errors = list(errors_at(length))
            yield from errors


def _keep_first_layer(decoder: PreTrainedModel, device: Device) -> nn.Module:
    """With random weights: trained ones have outliers, which magnify rounding, and a new adapter changes nothing."""
    generator = torch.Generator(device.torch_device).manual_seed(0)

    def drawn(blank: nn.Parameter) -> nn.Parameter:
        values = _drawn(blank.shape, device, generator)
        values = values * blank.shape[1] ** -0.5 if blank.dim() == 2 else 0.5 + 0.1 * values
        return nn.Parameter(values, blank.requires_grad)

    layer, *others = family_of(decoder.config).layers(decoder)
    for other in others:
        other.forward = lambda hidden_states, *args, **kwargs: hidden_states
    replace_parameters(layer, drawn)
    decoder.norm = nn.Identity()
    decoder.get_submodule("rotary_emb").to(device.torch_device)
    return layer


def _drawn(size: tuple[int, ...], device: Device, generator: torch.Generator) -> Tensor:
    return torch.randn(size, generator=generator, device=device.torch_device, dtype=device.dtype)
