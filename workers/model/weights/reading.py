"""Finds a model's weights in its files.

Which stored tensors make a weight, and how, is what `transformers` itself would do.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import _get_resolved_checkpoint_files, load_state_dict

from workers.model.files import stored_quantization
from workers.model.weights.quantized import plain_weights
from workers.model.weights.stored import Region, StoredWeight


@dataclass(frozen=True)
class _Conversion:
    """Stored tensors that become one or several weights together."""

    model: PreTrainedModel
    converter: WeightConverter
    first_name: str  # Of those weights.
    sources: dict[str, list[StoredWeight]]  # By the converter's patterns.

    @property
    def stacks_experts(self) -> bool:
        """Whether each expert of the result is made from one tensor of each pattern."""
        first, *others = self.converter.operations
        stacks = isinstance(first, MergeModulelist) and first.dim == 0
        return stacks and all(isinstance(each, Concatenate) and each.dim > 0 for each in others)

    def run(self, chosen: slice = slice(None), is_blank: bool = False) -> dict[str, Tensor]:
        """On the chosen tensors of each pattern."""
        for pattern, weights in self.sources.items():
            for weight in weights[chosen]:
                tensor = weight.blank() if is_blank else weight.read()
                self.converter.add_tensor(self.first_name, pattern, pattern, cast(Any, tensor))
        results = self.converter.convert(self.first_name, model=self.model, config=self.model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


class _ConvertedWeight(StoredWeight):
    def __init__(self, conversion: _Conversion, name: str, blank: Tensor) -> None:
        self._conversion = conversion
        self._name = name
        self.shape = blank.shape
        self.dtype = blank.dtype

    def read(self) -> Tensor:
        return self._conversion.run()[self._name]

    def copy_region(self, region: Region, target: Tensor) -> None:
        if not self._conversion.stacks_experts:
            super().copy_region(region, target)
            return
        experts, *within = region
        for place, expert in enumerate(range(experts.start, experts.stop)):
            fused = self._conversion.run(slice(expert, expert + 1))[self._name]
            target[place].copy_(fused[0][tuple(within)])


@dataclass(frozen=True)
class StoredFiles:
    weights: dict[str, StoredWeight]  # By their names in the model's state.
    keys: dict[str, str]  # In the files, of those that are stored as they are.
    unread: dict[str, StoredWeight]  # By key: those for which the model has no place.


def read_files(model: PreTrainedModel, path: str) -> StoredFiles:
    """Only their headers are read yet."""
    state = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    files = StoredFiles({}, {}, {})
    conversions: dict[str, _Conversion] = {}
    tensors = weights_by_key(model, path)
    for key in sorted(tensors, key=dot_natural_key):  # Expert 2 comes before expert 10.
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, state)
        if name not in state:
            files.unread[key] = tensors[key]
            continue
        if pattern is None:
            files.weights[name] = tensors[key]
            files.keys[name] = key
            continue
        if name not in conversions:
            conversions[name] = _Conversion(model, converter_of[pattern], name, defaultdict(list))
        conversions[name].sources[pattern].append(tensors[key])
    for conversion in conversions.values():
        for name, blank in conversion.run(is_blank=True).items():
            files.weights[name] = _ConvertedWeight(conversion, name, blank)
    return files


def weights_by_key(model: PreTrainedModel, path: str) -> dict[str, StoredWeight]:
    files, _ = _get_resolved_checkpoint_files(
        path,
        variant=None,
        gguf_file=None,
        use_safetensors=None,
        user_agent=None,
        is_remote_code=model.is_remote_code(),
        transformers_explicit_filename=getattr(model.config, "transformers_weights", None),
    )
    tensors: dict[str, Tensor] = {}
    for file in files or ():
        tensors |= load_state_dict(file)
    return plain_weights(tensors, stored_quantization(path))
