"""What a base model's files hold besides the weights that train. An export puts it all back."""

import copy
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from configs.schema import ModelConfig
from workers.model.family import family_of
from workers.model.files import load_model_config, reading
from workers.model.weights.reading import read_files
from workers.model.weights.stored import StoredWeight

Tensors = Iterable[tuple[str, Tensor]]

# Older files hold constants that a model now computes.
_OLD_BUFFERS = (".inv_freq", ".attn.bias", ".attention.bias", ".masked_bias")


@dataclass(frozen=True)
class ModelOrigin:
    config: PreTrainedConfig  # The whole one, with the user's overrides.
    path: str = ""
    wraps: bool = False  # Whether transformers loads only the language model that is inside it.
    keys: Mapping[str, str] = field(default_factory=dict)  # In the files, by the model's names for the same tensors.
    unread: Mapping[str, StoredWeight] = field(default_factory=dict)  # By key. They are no part of the loaded model.
    unused: Mapping[str, StoredWeight] = field(default_factory=dict)  # By name. They are loaded, and never train.

    @classmethod
    def of(cls, model: PreTrainedModel, settings: ModelConfig, key: str) -> "ModelOrigin":
        """It maps the files afresh and reads nothing, so it takes no memory, and outlasts their removal."""
        config = load_model_config(settings, key)
        family = family_of(config)
        with reading(key, settings.path, "the weights") as path:
            files = read_files(model, path)
        unread = {each: weight for each, weight in files.unread.items() if not each.endswith(_OLD_BUFFERS)}
        stored_config = load_model_config(dataclasses.replace(settings, override_config={}), key)
        if family.depth != family_of(stored_config).depth:
            # The layers that were cut off go, and with them any for multi-token prediction, which follow them.
            layer_lists = {_layer_list_of(each) for each in files.keys.values()}
            unread = {each: weight for each, weight in unread.items() if _layer_list_of(each) not in layer_lists}
            family.drop_prediction_layers()
        if family.classifies:
            unread = {}  # The head of another kind of model has no place in an export.
        wraps = type(config).model_type != type(model.config).model_type
        towers = () if settings.trains_tower else family.towers(model)
        unused = {name: weight for name, weight in files.weights.items() if name.startswith(towers)}
        return cls(config, settings.location, wraps, files.keys, unread, unused)

    def in_file_form(self, model: PreTrainedModel, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """transformers holds some weights in another form than the files, such as all experts in one tensor."""
        for _, layer in itertools.groupby(tensors, key=lambda item: _layer_of(item[0])):
            converted = {}
            for name, tensor in layer:
                if name in self.keys:
                    yield self.keys[name], tensor
                else:
                    converted[name] = tensor
            yield from revert_weight_conversion(model, converted).items()

    def with_unused_as_stored(self, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
        """Weight decay shrinks a tower that never runs, and one that is frozen may be held in bf16."""
        for name, tensor in tensors:
            if name in self.unused:
                tensor = self.unused[name].read()
            yield name, tensor

    def config_of(self, model: PreTrainedModel) -> PreTrainedConfig:
        """For an export of this language model."""
        config = copy.deepcopy(self.config)
        if not self.wraps:
            config.architectures = [type(model).__name__]
        return config


def _layer_of(name: str) -> str:
    match = re.match(r".*?\.\d+\.", name)
    return match[0] if match else name


def _layer_list_of(name: str) -> str:
    return re.split(r"\.\d+\.", name)[0]
