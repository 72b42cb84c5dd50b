"""An adapter's own folder, as `peft` reads and writes it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.utils import cached_file

from configs.errors import LockstepError
from workers.model.files import reading
from workers.model.lora.adapter import Adapter
from workers.model.lora.targets import adaptable

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_FILE_PREFIX = "base_model.model."
# Fields of peft's config under which an adapter is more than scale x B x A.
_VARIANTS = ("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication", "alora_invocation_tokens")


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

    def fitted_to(self, model: PreTrainedModel, base_path: str) -> tuple[Adapter, dict[str, Tensor]]:
        """Also returns the tensors, by their names in the adapted model. Those of no layer of it keep theirs."""
        prefix = self._prefix_before(model)
        tensors = {name.removeprefix(prefix): tensor for name, tensor in self.tensors.items()}
        every = adaptable(model)
        layers = {name: flag for name, flag in every.layers.items() if f"{name}.lora_A.weight" in tensors}
        named_weights = tuple(f".{name}" for name in self.config.get("target_parameters") or ())
        experts = {name: flag for name, flag in every.experts.items() if f".{prefix}{name}".endswith(named_weights)}
        rank = self.config["r"]
        alpha = self.config["lora_alpha"] * (rank**0.5 if self.config.get("use_rslora") else 1)
        adapter = Adapter(rank, float(alpha), layers, experts, base_path)
        own_names = {in_file: own for own, in_file in _names_in_file(adapter).items()}
        return adapter, {own_names.get(name, name): tensor for name, tensor in tensors.items()}

    def _prefix_before(self, model: PreTrainedModel) -> str:
        """A critic is a backbone, and its adapter names the layers of the classifier around that."""
        matrix = next((name for name in self.tensors if ".lora_A." in name), "")
        layer = matrix.partition(".lora_A.")[0].replace(".base_layer", "")
        endings = [name for name, _ in model.named_modules() if f".{layer}".endswith(f".{name}")]
        return layer.removesuffix(max(endings, key=len, default=layer))


def write_adapter(
    adapter: Adapter, matrices: Mapping[str, Tensor], folder: Path, prefix: str, head: Mapping[str, Tensor]
) -> None:
    """The model that loads it puts `prefix` before a layer's name. A critic's `head` has that model's names."""
    tensors = {prefix + in_file: matrices[own] for own, in_file in _names_in_file(adapter).items()} | dict(head)
    named = {_FILE_PREFIX + name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(named, folder / WEIGHTS_FILE, {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "TOKEN_CLS" if head else "CAUSAL_LM",
        "base_model_name_or_path": adapter.base_path,
        "r": adapter.rank,
        "lora_alpha": int(adapter.alpha) if float(adapter.alpha).is_integer() else adapter.alpha,
        "target_modules": [prefix + name for name in adapter.layers],
        "target_parameters": [prefix + name for name in adapter.experts] or None,
        "fan_in_fan_out": any(adapter.layers.values()),
        "modules_to_save": sorted({name.partition(".")[0] for name in head}) or None,
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2))


def _names_in_file(adapter: Adapter) -> dict[str, str]:
    """By the matrices' names in the adapted model. peft wraps a module once for each of its adapted weights."""
    names = {}
    wrappers: dict[str, str] = {}
    for weight in reversed(adapter.weights):
        module = weight.rpartition(".")[0]
        wrapper = wrappers.get(module, module)
        wrappers[module] = f"{wrapper}.base_layer"
        first, second = adapter.matrices_of(weight)
        names[first] = f"{wrapper}.lora_A.weight"
        names[second] = f"{wrapper}.lora_B.weight"
    return names
