"""Opens models. Unless a dtype is asked for, the weights are views of their files, and nothing is read yet."""

import copy
import dataclasses
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import cached_file

from configs.errors import LockstepError
from configs.schema import ModelConfig
from workers.model.attention import backbone_of
from workers.model.files import load_model_config, reading
from workers.model.networks import FastPaths, PolicyNetwork, ValueNetwork
from workers.model.selfcheck import choose_fast_paths

_CLASSIFIERS = {
    "ForTokenClassification": transformers.AutoModelForTokenClassification,
    "ForSequenceClassification": transformers.AutoModelForSequenceClassification,
}


def load_policy(settings: ModelConfig, max_length: int, temperature: float, with_entropy: bool) -> PolicyNetwork:
    key = "actor_rollout_ref.model.path"
    model = _load(transformers.AutoModelForCausalLM, settings, load_model_config(settings, key), key)
    return PolicyNetwork(model, _fast_paths(model, settings, max_length), temperature, with_entropy)


def load_critic(settings: ModelConfig, max_length: int) -> ValueNetwork:
    """A one-label classifier brings its own head. A language model gets a head of zeros."""
    key = "critic.model.path"
    config = load_model_config(settings, key)
    architecture = (config.architectures or [""])[0]
    classifier = next((loader for suffix, loader in _CLASSIFIERS.items() if architecture.endswith(suffix)), None)
    if classifier and config.num_labels != 1:
        raise LockstepError(f"{key}: {settings.path} has {config.num_labels} labels. A critic needs one.")
    model = _load(classifier or transformers.AutoModelForCausalLM, settings, config, key)
    own_head = cast(nn.Linear, getattr(model, value_head_name(model)) if classifier else model.get_output_embeddings())
    score = nn.Linear(own_head.in_features, 1)
    score.weight.data = own_head.weight.data.float() if classifier else torch.zeros_like(score.weight)
    score.bias.data = own_head.bias.data.float() if classifier and own_head.bias is not None else torch.zeros(1)
    backbone = backbone_of(model)
    return ValueNetwork(backbone, _fast_paths(backbone, settings, max_length), score)


def load_classifier(settings: ModelConfig, key: str, dtype: torch.dtype) -> PreTrainedModel:
    config = load_model_config(settings, key)
    model = _load(transformers.AutoModelForSequenceClassification, settings, config, key, dtype)
    # A decoder would score its last token that is not a pad, and many use their end-of-sequence token as the pad.
    model.config.pad_token_id = model.config.get_text_config().pad_token_id = None
    return model


def load_generator(settings: ModelConfig, key: str, max_length: int) -> tuple[PreTrainedModel, FastPaths]:
    model = _load(transformers.AutoModelForCausalLM, settings, load_model_config(settings, key), key)
    return model, choose_fast_paths(model, True, max_length)


def value_head_name(classifier: PreTrainedModel) -> str:
    return "score" if hasattr(classifier, "score") else "classifier"


def _fast_paths(model: PreTrainedModel, settings: ModelConfig, max_length: int) -> FastPaths:
    possible = choose_fast_paths(model, settings.use_remove_padding, max_length)
    return dataclasses.replace(possible, sharing=settings.share_prefixes)


def _load(
    loader: Any, settings: ModelConfig, config: PreTrainedConfig, key: str, dtype: torch.dtype | None = None
) -> PreTrainedModel:
    transformers.logging.disable_progress_bar()
    # SDPA has no cap on attention scores, and some versions of transformers drop it without a word.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    with reading(key, settings.path, "the weights") as path:

        def open_as(own_dtype: torch.dtype | str) -> Any:
            options = {"attn_implementation": attention, "trust_remote_code": settings.trust_remote_code}
            return loader.from_pretrained(path, config=config, dtype=own_dtype, output_loading_info=True, **options)

        if not dtype and _stored_dtype(path) is None:
            open_as("auto")  # Downloads the files.
        # Not the config's dtype, which need not be the files': nothing may be rounded, or copied.
        model, report = open_as(dtype or (stored := _stored_dtype(path)) or torch.float32)
        if not dtype and stored and stored != _stored_dtype(path):  # Only some of the files had been downloaded.
            model, report = open_as(torch.float32)
        if not dtype and model.dtype != torch.float32:
            _make_buffers_in_fp32(model)
    if missing := sorted(report["missing_keys"]):
        raise LockstepError(
            f"{key}: {settings.path} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "They would start at random. Give a complete model of the right kind."
        )
    # Training stays in eval mode, which turns off dropout and router jitter: they would change the ratio.
    return cast(PreTrainedModel, model.eval())


def _stored_dtype(path: str) -> torch.dtype | None:
    """fp32 unless all the weights are of one narrower type. None if there are no safetensors here."""
    kinds = set()
    for file in Path(cast(str, cached_file(path, "config.json"))).parent.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            kinds |= {tensors.get_slice(name).get_dtype() for name in tensors.keys()}  # noqa: SIM118
    narrower = {frozenset(["BF16"]): torch.bfloat16, frozenset(["F16"]): torch.float16}
    return narrower.get(frozenset(kinds), torch.float32) if kinds else None


def _make_buffers_in_fp32(model: PreTrainedModel) -> None:
    """Those that are computed, such as a scale on the embeddings, were rounded to the files' dtype."""

    def without_memory(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        return None if parameter is None or parameter.is_meta else nn.Parameter(parameter.to("meta"), False)

    with nn.modules.module.register_module_parameter_registration_hook(cast(Any, without_memory)):
        blank = type(model)._from_config(copy.deepcopy(model.config), dtype=torch.float32)
    computed = dict(blank.named_buffers(remove_duplicate=False))
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_floating_point():
                is_computed = name in module._non_persistent_buffers_set
                module._buffers[name] = computed[f"{prefix}.{name}".lstrip(".")] if is_computed else buffer.float()
    model.config.dtype = torch.float32
