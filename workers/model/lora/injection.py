"""Puts an adapter into a model, switches it off, and takes it out."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from configs.errors import LockstepError
from configs.schema import ModelConfig
from workers.model.lora.adapter import ADAPTER_NAME, Adapter
from workers.model.lora.experts import AdaptedExperts
from workers.model.lora.peft_format import AdapterFiles
from workers.model.lora.targets import choose_targets


def add_adapter(
    model: PreTrainedModel, settings: ModelConfig, section: str, seed: int, head: nn.Module | None
) -> Adapter:
    """Freezes all else. A critic passes its backbone and its head, which a saved adapter may fill too."""
    key = f"{section}.lora_adapter_path"
    saved = None
    if settings.lora_adapter_path:
        adapter, saved = AdapterFiles.read(settings.lora_adapter_path, key).fitted_to(model, settings.location)
        if not adapter.weights:
            raise LockstepError(f"{key}: it adapts none of the linear layers or experts of {settings.path}.")
    else:
        layers, experts = choose_targets(model, settings, section)
        adapter = Adapter(settings.lora_rank, settings.lora_alpha, layers, experts, settings.location)
    model.requires_grad_(False)
    with torch.random.fork_rng(devices=[]):
        _adapt_layers(model, adapter)
        _adapt_experts(model, adapter)
        torch.manual_seed(seed)  # Every rank draws the same.
        for weight in adapter.weights:
            _initialize(model, adapter, weight, settings)
    model.eval()
    if saved:
        _fill(model, head, saved, key)
    return adapter


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """By a scale of 0: peft's own switch changes requires_grad, which a sharded model must keep."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.set_scale(ADAPTER_NAME, 0.0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER_NAME, 1.0)


def without_adapter(model: PreTrainedModel) -> PreTrainedModel:
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            model.set_submodule(name, module.get_submodule("base_layer"))
    return model


def parts_to_split(module: nn.Module, by_output: bool) -> list[nn.Module]:
    """What tensor parallelism splits of a linear layer. An adapter's other matrix stays whole on each rank."""
    if not hasattr(module, "lora_A"):
        return [module]
    matrix = "lora_B" if by_output else "lora_A"
    return [module.get_submodule("base_layer"), module.get_submodule(f"{matrix}.{ADAPTER_NAME}")]


def _adapt_layers(model: Any, adapter: Adapter) -> None:
    if not adapter.layers:
        return
    from peft import LoraConfig, inject_adapter_in_model  # It takes a second, which other runs need not spend.

    config = LoraConfig(
        r=adapter.rank,
        lora_alpha=cast(int, adapter.alpha),
        target_modules="|".join(map(re.escape, adapter.layers)),
        fan_in_fan_out=any(adapter.layers.values()),
    )
    model_type = model.config.model_type
    model.config.model_type = "adapted"  # peft rewrites the targets for some model types.
    try:
        inject_adapter_in_model(config, model, ADAPTER_NAME)
    finally:
        model.config.model_type = model_type


def _adapt_experts(model: nn.Module, adapter: Adapter) -> None:
    by_module: dict[str, dict[str, bool]] = defaultdict(dict)
    for weight, is_transposed in adapter.experts.items():
        module, _, own_name = weight.rpartition(".")
        by_module[module][own_name] = is_transposed
    for module, own in by_module.items():
        model.set_submodule(module, AdaptedExperts(model.get_submodule(module), own, adapter.rank, adapter.alpha))


def _initialize(model: nn.Module, adapter: Adapter, weight: str, settings: ModelConfig) -> None:
    """The matrices were put beside their weight, on meta."""
    first_name, second_name = adapter.matrices_of(weight)
    first = cast(nn.Linear, model.get_submodule(first_name.removesuffix(".weight")))
    second = cast(nn.Linear, model.get_submodule(second_name.removesuffix(".weight")))
    first.to_empty(device="cpu").reset_parameters()
    if settings.lora_init == "xavier":
        for of_one_expert in first.weight.detach().split(adapter.rank):
            nn.init.xavier_normal_(of_one_expert)
    nn.init.zeros_(second.to_empty(device="cpu").weight)


def _fill(model: nn.Module, head: nn.Module | None, saved: dict[str, Tensor], key: str) -> None:
    wanted = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    if head:
        for name, parameter in head.named_parameters():
            wanted |= {own: parameter for own in (f"score.{name}", f"classifier.{name}") if own in saved}
    for name in sorted(wanted.keys() | saved.keys()):
        if name not in wanted or name not in saved or wanted[name].shape != saved[name].shape:
            raise LockstepError(
                f"{key}: its {name.replace(f'.{ADAPTER_NAME}.', '.')} does not fit. It must be for this model, "
                "and adapt only its blocks' linear layers and experts."
            )
        wanted[name].data = saved[name].float()
