"""Opens models. Their parameters are on `meta`, and each rank then reads the parts that it needs."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from configs.errors import LockstepError
from configs.schema import ModelConfig
from configs.sections import CRITIC, MODEL
from workers.model.attention.interface import PACKED_ATTENTION
from workers.model.family import family_of
from workers.model.fast_paths import FastPaths
from workers.model.files import load_model_config, reading, refuse_quantized, stored_quantization
from workers.model.networks import PolicyNetwork, ValueNetwork
from workers.model.weights.origin import ModelOrigin
from workers.model.weights.reading import read_files, weights_by_key
from workers.model.weights.stored import StoredWeight, StoredWeights

POLICY_KEY = f"{MODEL}.path"
CRITIC_KEY = f"{CRITIC}.model.path"
_CLASSIFIERS = {
    "ForTokenClassification": transformers.AutoModelForTokenClassification,
    "ForSequenceClassification": transformers.AutoModelForSequenceClassification,
}


@dataclass(frozen=True)
class OpenModel:
    model: PreTrainedModel  # In fp32. Its buffers have their values.
    stored: StoredWeights
    read_origin: Callable[[], ModelOrigin]  # Only a model that may be exported needs it.
    score: nn.Linear | None = None  # A critic's head, with its values. `model` is then the backbone.


def open_language_model(settings: ModelConfig, key: str = POLICY_KEY) -> OpenModel:
    config = load_model_config(settings, key)
    return _open(language_model_loader(config, settings), settings, config, key)


def language_model_loader(config: PreTrainedConfig, settings: ModelConfig) -> Any:
    """Where `transformers` has a class for the text alone, a run without images takes that."""
    if family_of(config).vision and (settings.use_images or not has_text_class(config)):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def has_text_class(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def open_critic(settings: ModelConfig, key: str = CRITIC_KEY) -> OpenModel:
    """A one-label classifier brings its own head. A language model gets a head of zeros."""
    config = load_model_config(settings, key)
    family = family_of(config)
    classifier = next((loader for suffix, loader in _CLASSIFIERS.items() if family.architecture.endswith(suffix)), None)
    if classifier and config.num_labels != 1:
        raise LockstepError(f"{key}: {settings.path} has {config.num_labels} labels. A critic needs one.")
    opened = _open(classifier or language_model_loader(config, settings), settings, config, key)
    model = opened.model
    if classifier:
        own_head = cast(nn.Linear, model.get_submodule(family.classifier_head_name(model)))
        score = _head_of_zeros(own_head.in_features)
        for name, own in own_head.named_parameters():
            score.get_parameter(name).data = opened.stored[own].read().float().clone()
    else:
        score = _head_of_zeros(cast(nn.Linear, family.head(model)).in_features)
    return OpenModel(family.backbone(model), opened.stored, opened.read_origin, score)


def _head_of_zeros(width: int) -> nn.Linear:
    head = nn.Linear(width, 1)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


def load_policy(settings: ModelConfig, fast_paths: FastPaths, temperature: float, with_entropy: bool) -> PolicyNetwork:
    opened = open_language_model(settings)
    choose_attention(opened.model, fast_paths)
    fast_paths = replace(fast_paths, sharing=settings.share_prefixes)
    network = PolicyNetwork(opened.model, opened.stored, fast_paths, temperature, with_entropy)
    network.origin = opened.read_origin()
    network.vision = network.family.vision if settings.use_images else None
    return network


def load_critic(settings: ModelConfig, fast_paths: FastPaths) -> ValueNetwork:
    opened = open_critic(settings)
    choose_attention(opened.model, fast_paths)
    fast_paths = replace(fast_paths, sharing=settings.share_prefixes)
    network = ValueNetwork(opened.model, opened.stored, fast_paths, cast(nn.Linear, opened.score))
    network.origin = opened.read_origin()
    network.vision = network.family.vision if settings.use_images else None
    return network


def load_generator(settings: ModelConfig, key: str, fast_paths: FastPaths, dtype: torch.dtype) -> PreTrainedModel:
    """Whole. Buffers, such as rotary frequencies, stay in fp32."""
    opened = open_language_model(settings, key)
    choose_attention(opened.model, fast_paths)
    replace_parameters(opened.model, lambda blank: nn.Parameter(opened.stored[blank].read().to(dtype), False))
    return opened.model


def load_classifier(settings: ModelConfig, key: str, dtype: torch.dtype) -> PreTrainedModel:
    """Whole."""
    config = load_model_config(settings, key)
    model = _from_pretrained(transformers.AutoModelForSequenceClassification, settings, config, key, dtype=dtype)
    # A decoder would score its last token that is not a pad, and many use their end-of-sequence token as the pad.
    model.config.pad_token_id = None
    family_of(model.config).text_config.pad_token_id = None
    return model


def blank_model(config: PreTrainedConfig, settings: ModelConfig) -> PreTrainedModel:
    """On meta, from the config alone. Of a classifier, only the backbone."""
    loader: Any = transformers.AutoModel if family_of(config).classifies else language_model_loader(config, settings)
    with torch.device("meta"):
        blank = loader.from_config(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)
    return cast(PreTrainedModel, blank)


def replace_parameters(root: nn.Module, replacement_of: Callable[[nn.Parameter], nn.Parameter]) -> None:
    """Those that are tied stay tied."""
    replacements = {parameter: replacement_of(parameter) for parameter in root.parameters()}
    for module in root.modules():
        for name, parameter in module._parameters.items():
            if parameter is not None:
                module._parameters[name] = replacements[parameter]


def choose_attention(model: PreTrainedModel, fast_paths: FastPaths) -> None:
    if fast_paths.packing:
        family_of(model.config).attention_config._attn_implementation = PACKED_ATTENTION


def _open(loader: Any, settings: ModelConfig, config: PreTrainedConfig, key: str) -> OpenModel:
    model = _from_pretrained(loader, settings, config, key, dtype=torch.float32, device_map="meta")
    with reading(key, settings.path, "the weights") as path:
        by_name = read_files(model, path).weights
        _tie_equal_copies(model, by_name)
        _fill_buffers(model, by_name)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    stored: StoredWeights = {each: by_name[name] for name, each in parameters.items() if name in by_name}
    _require_none_missing([name for name, each in parameters.items() if each not in stored], settings, key)
    return OpenModel(model, stored, functools.partial(ModelOrigin.of, model, settings, key))


def _from_pretrained(
    loader: Any, settings: ModelConfig, config: PreTrainedConfig, key: str, **placement: Any
) -> PreTrainedModel:
    transformers.logging.disable_progress_bar()
    refuse_quantized(settings.path, key, "Give the unquantized model.")  # Its scales would go unread.
    with reading(key, settings.path, "the weights") as path:
        source: str | None = path
        if stored_quantization(path):  # transformers is shown the weights that the files stand for.
            with torch.device("meta"):
                blank = loader.from_config(copy.deepcopy(config), trust_remote_code=settings.trust_remote_code)
            is_on_meta = placement.get("device_map") == "meta"
            weights = weights_by_key(blank, path).items()
            placement["state_dict"] = {name: each.blank() if is_on_meta else each.read() for name, each in weights}
            loader, source, config = type(blank), None, blank.config
        model, report = loader.from_pretrained(
            source,
            config=config,
            attn_implementation="eager" if family_of(config).needs_eager_attention else None,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            use_kernels=False,  # It would fetch the Hub's kernels for inference, and for the device that it loads on.
            **placement,
        )
    _require_none_missing(sorted(report["missing_keys"]), settings, key)
    # Training stays in eval mode, which turns off dropout and router jitter: they would change the ratio.
    return cast(PreTrainedModel, model.eval())


def _require_none_missing(missing: list[str], settings: ModelConfig, key: str) -> None:
    if missing:
        raise LockstepError(
            f"{key}: {settings.path} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "They would start at random. Give a complete model of the right kind."
        )


def _tie_equal_copies(model: PreTrainedModel, stored: dict[str, StoredWeight]) -> None:
    """Where the files hold both of two tied weights, transformers ties them if they are equal. On meta it cannot."""
    for target, source in model.all_tied_weights_keys.items():
        if target in stored and source in stored and torch.equal(stored[target].read(), stored[source].read()):
            parent, _, name = target.rpartition(".")
            setattr(model.get_submodule(parent), name, model.get_parameter_or_buffer(source))


def _fill_buffers(model: PreTrainedModel, stored: dict[str, StoredWeight]) -> None:
    """From the files, or else as the model computes them when it is built."""

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if parameter is None or parameter.is_meta:
            return None  # It stays as it is.
        return nn.Parameter(parameter.to("meta"), False)

    with nn.modules.module.register_module_parameter_registration_hook(cast(Any, without_memory)):
        blank = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    for name, computed in blank.named_buffers(remove_duplicate=False):
        parent, _, own_name = name.rpartition(".")
        value = stored[name].read().to(computed.dtype, copy=True) if name in stored else computed
        model.get_submodule(parent)._buffers[own_name] = value
