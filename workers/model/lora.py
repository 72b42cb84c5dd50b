"""LoRA through `peft`: puts adapters into a model, and relates its parameters to the plain model's."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from configs.errors import LockstepError
from configs.schema import ModelConfig
from workers.model.files import reading
from workers.model.layers import layers_of

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_NAME, _FILE_PREFIX = "default", "base_model.model."
_PART = re.compile(rf"(.+)\.(base_layer|lora_[AB]\.{_NAME})\.(\w+)")
# Fields of peft's config under which an adapter is more than scale x B x A.
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "alora_invocation_tokens")


@dataclass(frozen=True)
class Adapter:
    rank: int
    alpha: float
    layers: Mapping[str, bool]  # By name: whether its weight is stored transposed, as in GPT-2.
    base_path: str

    def merged(self, layer: str, weight: Tensor, first: Tensor, second: Tensor) -> Tensor:
        change = second.float() @ first.float() * (self.alpha / self.rank)
        return weight.float() + (change.T if self.layers[layer] else change)


@dataclass(frozen=True)
class AdapterFiles:
    config: dict[str, Any]
    tensors: dict[str, Tensor]  # By the names in the model that it was made for.

    @classmethod
    def read(cls, location: str, key: str) -> "AdapterFiles":
        with reading(key, location, "the adapter") as path:
            config = json.loads(Path(str(cached_file(path, CONFIG_FILE))).read_text())
            tensors = load_file(str(cached_file(path, WEIGHTS_FILE)))
        variants = [name for name in _VARIANTS if config.get(name)]
        if str(config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq")):
            variants.append("init_lora_weights")  # Such an adapter belongs to a base that was changed.
        if variants or config.get("peft_type") != "LORA":
            raise LockstepError(
                f"{key}: only plain LoRA is built, but {location} sets {', '.join(variants) or 'peft_type'}."
            )
        return cls(config, {name.removeprefix(_FILE_PREFIX): tensor for name, tensor in tensors.items()})

    @property
    def alpha(self) -> float:
        """Such that the scale is alpha over the rank."""
        return float(self.config["lora_alpha"] * (self.config["r"] ** 0.5 if self.config.get("use_rslora") else 1))


def add_adapter(
    model: PreTrainedModel, settings: ModelConfig, section: str, seed: int, head: nn.Module | None
) -> Adapter:
    """Freezes all else. A critic passes its backbone and its head, which a saved adapter may fill too."""
    from peft import LoraConfig, inject_adapter_in_model  # It takes a second, which other runs need not spend.

    in_layers = {id(module) for layer in layers_of(model) for module in layer.modules()}
    linear = {
        name: isinstance(module, Conv1D)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and id(module) in in_layers
    }
    saved, key = None, f"{section}.lora_adapter_path"
    if settings.lora_adapter_path:
        saved = AdapterFiles.read(settings.lora_adapter_path, key)
        prefix = f"{model.base_model_prefix}." if head else ""
        tensors = {name.removeprefix(prefix): tensor for name, tensor in saved.tensors.items()}
        chosen = [name for name in linear if f"{name}.lora_A.weight" in tensors]
    else:
        chosen = _choose_layers(model, linear, settings, section)
    rank, alpha = (saved.config["r"], saved.alpha) if saved else (settings.lora_rank, settings.lora_alpha)
    if not chosen:
        raise LockstepError(f"{key}: it adapts none of the linear layers of {settings.path}.")
    # As a pattern: peft would take a list for names of an older form of the model, and adapt fused experts too.
    pattern = "|".join(map(re.escape, chosen))
    config = LoraConfig(r=rank, lora_alpha=cast(int, alpha), target_modules=pattern, fan_in_fan_out=linear[chosen[0]])
    with torch.random.fork_rng(devices=[]), _as_unknown_type(model):
        inject_adapter_in_model(config, model, _NAME).eval()
        torch.manual_seed(seed)  # Every rank draws the same.
        for name in chosen:
            _initialize(model.get_submodule(name), settings)
    trained = {name.replace(f".{_NAME}.", "."): each for name, each in model.named_parameters() if each.requires_grad}
    if saved:
        _fill(trained, tensors, head, key)
    return Adapter(rank, alpha, {name: linear[name] for name in chosen}, settings.location)


@contextlib.contextmanager
def switched_off(model: nn.Module) -> Iterator[None]:
    """By a scale of 0: peft's own switch changes requires_grad, which a sharded model must keep."""
    layers: list[Any] = [module for module in model.modules() if hasattr(module, "lora_A")]
    for layer in layers:
        layer.set_scale(_NAME, 0.0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(_NAME, 1.0)


def without_adapter(model: PreTrainedModel) -> PreTrainedModel:
    for name, module in list(model.named_modules()):
        if hasattr(module, "lora_A"):
            model.set_submodule(name, module.get_submodule("base_layer"))
    return model


def parts_to_split(module: nn.Module, by_output: bool) -> list[nn.Module]:
    """What tensor parallelism splits of a linear layer. An adapter's other matrix stays whole on each rank."""
    if not hasattr(module, "lora_A"):
        return [module]
    return [module.get_submodule("base_layer"), module.get_submodule(f"lora_{'B' if by_output else 'A'}.{_NAME}")]


def merging(adapter: Adapter, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """An adapted model's parameters, as those of the plain model that computes the same."""
    held: dict[str, Tensor] = {}
    for name, tensor in tensors:
        if not (match := _PART.fullmatch(name)):
            yield name, tensor
        elif match[3] != "weight":
            yield f"{match[1]}.{match[3]}", tensor
        else:
            held[match[2]] = tensor
            if len(held) == 3:
                yield f"{match[1]}.weight", adapter.merged(match[1], *map(held.pop, sorted(held)))


def write_adapter(adapter: Adapter, tensors: Mapping[str, Tensor], folder: Path, prefix: str, head: str | None) -> None:
    """In peft's format. `tensors` are named as in the model that loads it, which puts `prefix` before a layer."""
    folder.mkdir(parents=True, exist_ok=True)
    named = {_FILE_PREFIX + name.replace(f".{_NAME}.", "."): each.cpu().contiguous() for name, each in tensors.items()}
    save_file(named, folder / WEIGHTS_FILE, {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "TOKEN_CLS" if head else "CAUSAL_LM",
        "base_model_name_or_path": adapter.base_path,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "target_modules": [prefix + name for name in adapter.layers],
        "fan_in_fan_out": any(adapter.layers.values()),
        "modules_to_save": [head] if head else None,
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))


@contextlib.contextmanager
def _as_unknown_type(model: Any) -> Iterator[None]:
    """peft rewrites the targets for some model types."""
    own = model.config.model_type
    model.config.model_type = "adapted"
    try:
        yield
    finally:
        model.config.model_type = own


def _initialize(layer: nn.Module, settings: ModelConfig) -> None:
    """peft has put the adapter beside its layer's weight, on meta."""
    first, second = (cast(nn.Linear, layer.get_submodule(f"lora_{part}.{_NAME}")) for part in "AB")
    first.to_empty(device="cpu").reset_parameters()
    if settings.lora_init == "xavier":
        nn.init.xavier_normal_(first.weight)
    nn.init.zeros_(second.to_empty(device="cpu").weight)


def _choose_layers(model: nn.Module, linear: Mapping[str, bool], settings: ModelConfig, section: str) -> list[str]:
    def matches(name: str, wanted: str | tuple[str, ...]) -> bool:
        names = [wanted] if isinstance(wanted, str) else wanted
        is_named = any(f".{name}".endswith(f".{each}") for each in names)
        return is_named or (isinstance(wanted, str) and re.fullmatch(wanted, name) is not None)

    targets = settings.target_modules
    excluded = settings.exclude_modules or ()
    is_all = targets in ("all-linear", ("all-linear",))
    chosen = [name for name in linear if (is_all or matches(name, targets)) and not matches(name, excluded)]
    # A list written for several families may name layers that this model lacks.
    others = [
        name
        for name, _ in model.named_modules()
        if name not in linear and isinstance(targets, tuple) and matches(name, targets)
    ]
    if others or not chosen:
        kinds = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        problem = f"{others[0]} cannot take an adapter" if others else "it names no layer"
        raise LockstepError(f"{section}.target_modules: {problem}. Choose among the linear layers {kinds}.")
    return chosen


def _fill(trained: dict[str, nn.Parameter], tensors: dict[str, Tensor], head: nn.Module | None, key: str) -> None:
    wanted = dict(trained)
    for name, parameter in head.named_parameters() if head else ():
        wanted |= {own: parameter for own in (f"score.{name}", f"classifier.{name}") if own in tensors}
    for name in sorted(wanted.keys() | tensors.keys()):
        if name not in wanted or name not in tensors or wanted[name].shape != tensors[name].shape:
            raise LockstepError(
                f"{key}: its {name} does not fit. It must be for this model, and adapt only its blocks' linear layers."
            )
        wanted[name].data = tensors[name].float()
