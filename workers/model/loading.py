"""Loads weights into host memory."""

from typing import Any, cast

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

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
    fast_paths = choose_fast_paths(model, settings.use_remove_padding, max_length)
    return PolicyNetwork(model, fast_paths, temperature, with_entropy)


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
    score.weight.data = own_head.weight.data if classifier else torch.zeros_like(score.weight)
    score.bias.data = own_head.bias.data if classifier and own_head.bias is not None else torch.zeros(1)
    backbone = backbone_of(model)
    return ValueNetwork(backbone, choose_fast_paths(backbone, settings.use_remove_padding, max_length), score)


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


def _load(
    loader: Any, settings: ModelConfig, config: PreTrainedConfig, key: str, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    transformers.logging.disable_progress_bar()
    # SDPA has no cap on attention scores, and some versions of transformers drop it without a word.
    attention = "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
    with reading(key, settings.path, "the weights") as path:
        model, report = loader.from_pretrained(
            path,
            config=config,
            dtype=dtype,
            attn_implementation=attention,
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise LockstepError(
            f"{key}: {settings.path} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "They would start at random. Give a complete model of the right kind."
        )
    # Training stays in eval mode, which turns off dropout and router jitter: they would change the ratio.
    return cast(PreTrainedModel, model.eval())
