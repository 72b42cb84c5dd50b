"""Which of a model's weights `target_modules` and `exclude_modules` mean."""

import re
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from configs.errors import LockstepError
from configs.schema import ModelConfig
from configs.sections import MODEL
from workers.model.family import ModelFamily, family_of
from workers.model.files import reading
from workers.model.loading import blank_model


class Targets(NamedTuple):
    """As in `Adapter`."""

    layers: dict[str, bool]
    experts: dict[str, bool]


class _Pattern(NamedTuple):
    """The end of a name. One that is not part of a list may also be a regular expression for the whole name."""

    text: str
    is_in_list: bool

    def matches(self, name: str) -> bool:
        if self.text == "all-linear" or f".{name}".endswith(f".{self.text}"):
            return True
        return not self.is_in_list and re.fullmatch(self.text, name) is not None


def adaptable(model: PreTrainedModel) -> Targets:
    family = family_of(model.config)
    in_layers = set(nn.ModuleList(family.layers(model)).modules())
    layers = {
        name: isinstance(module, Conv1D)
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and module in in_layers
    }
    return Targets(layers, family.fused_experts(model))


def check_targets(settings: ModelConfig, config: PreTrainedConfig, section: str) -> None:
    """From the config alone, before any weights load."""
    if not settings.lora_rank or settings.lora_adapter_path:
        return
    with reading(f"{section}.path", settings.path, "the model"):
        model = blank_model(config, settings)
    if section != MODEL:  # A critic has a head of its own.
        model = family_of(config).backbone(model)
    choose_targets(model, settings, section)


def choose_targets(model: PreTrainedModel, settings: ModelConfig, section: str) -> Targets:
    """The model needs no weights."""
    key = f"{section}.target_modules"
    wanted = _patterns(settings.target_modules, key)
    unwanted = _patterns(settings.exclude_modules or (), f"{section}.exclude_modules")
    every = adaptable(model)
    towers = family_of(model.config).towers(model)
    if settings.use_images and settings.freeze_vision_tower:
        every = Targets(
            {name: flag for name, flag in every.layers.items() if not name.startswith(towers)}, every.experts
        )
    idle = () if settings.use_images else towers  # An adapter on these alone would learn nothing.
    for pattern in wanted:
        _require_a_match(model, every, idle, pattern, key)
    chosen = Targets({}, {})
    for name, is_transposed in every.layers.items():
        if _any_match(wanted, [name]) and not _any_match(unwanted, [name]):
            chosen.layers[name] = is_transposed
    for name, is_transposed in every.experts.items():
        parts = _names_by_part(family_of(model.config), name)
        is_chosen = [_any_match(wanted, names) and not _any_match(unwanted, names) for names in parts]
        if all(is_chosen):
            chosen.experts[name] = is_transposed
        elif any(is_chosen):
            raise LockstepError(
                f"{key}: the experts' gate_proj and up_proj are one weight, {name}. Adapt both or neither."
            )
    if all(name.startswith(idle) for name in [*chosen.layers, *chosen.experts]):
        raise LockstepError(f"{key}: no layer is left to adapt. Name more, or fewer in exclude_modules.")
    return chosen


def _patterns(setting: str | tuple[str, ...], key: str) -> list[_Pattern]:
    if not isinstance(setting, str):
        return [_Pattern(text, is_in_list=True) for text in setting]
    try:
        re.compile(setting)
    except re.error as error:
        raise LockstepError(f"{key}: {setting} is no regular expression ({error}). Mend it, or give a list.") from None
    return [_Pattern(setting, is_in_list=False)]


def _any_match(patterns: list[_Pattern], names: list[str]) -> bool:
    return any(any(map(pattern.matches, names)) for pattern in patterns)


def _names_by_part(family: ModelFamily, weight: str) -> list[list[str]]:
    """For each layer that a fused weight stands for, all that a user may call it."""
    module, _, own_name = weight.rpartition(".")
    names_by_part = []
    for spellings in family.parts_of_fused_experts.get(own_name, [(own_name,)]):
        names = [weight, module]
        for spelling in spellings:
            names += [f"{module}.{spelling}", f"{module}.0.{spelling}"]  # In the files, each expert has a number.
        names_by_part.append(names)
    return names_by_part


def _require_a_match(
    model: PreTrainedModel, every: Targets, idle: tuple[str, ...], pattern: _Pattern, key: str
) -> None:
    names = [name for name in every.layers if not name.startswith(idle)]
    for weight in every.experts:
        for own in _names_by_part(family_of(model.config), weight):
            names += own
    if _any_match([pattern], names):
        return
    others = [name for name, _ in model.named_modules() if name and pattern.matches(name)]
    problem = f"{others[0]} cannot take an adapter" if others else f"{pattern.text} names no layer of this model"
    kinds = ", ".join(sorted({name.rpartition(".")[2] for name in names}))
    raise LockstepError(f"{key}: {problem}. Choose among the language model's {kinds}.")
