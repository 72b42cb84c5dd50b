"""Whether a server can make drafts for a model, from the model's small files alone."""

import json
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from safetensors import safe_open
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from configs.errors import LockstepError
from configs.schema import PolicyModelConfig
from configs.sections import MODEL, MTP, ROLLOUT
from workers.model.family import family_of
from workers.model.files import is_stored_quantized, reading

_PATH_KEY = f"{MODEL}.path"
# Qwen and MiMo name the layers. DeepSeek and GLM number them after the model's own, and only they have this projection.
_DRAFT_WEIGHT = re.compile(r"(^|\.)(mtp[._]|eh_proj\.)")


def check_drafts(model: PolicyModelConfig, engine: str, model_config: Any) -> None:
    """Call once `use_images` is decided."""
    if engine == "embedded" or not model.mtp.is_on:
        return
    if engine == "vllm" and model.use_images:
        raise LockstepError(
            f"{MTP}.enable_rollout cannot go with images on vllm, which takes no logit bias with drafts and so could "
            f"sample an image's placeholder. Set {ROLLOUT}.name=sglang, or {MTP}.enable_rollout=false."
        )
    if model.mtp.uses_draft_layers(engine):
        _require_draft_layers(model, model_config)


def _require_draft_layers(model: PolicyModelConfig, model_config: Any) -> None:
    """A config may promise layers that the files lack, and a server may then draft with random ones."""
    is_disowned = getattr(family_of(model_config).text_config, "num_nextn_predict_layers", None) == 0
    if is_disowned or not any(map(_DRAFT_WEIGHT.search, _stored_names(model))):
        raise LockstepError(
            f"{MTP}.method=mtp needs a checkpoint with draft layers, and {model.path} has none. "
            f"Set {MTP}.method=ngram, which needs no weights."
        )
    if is_stored_quantized(model, _PATH_KEY):
        raise LockstepError(
            f"{MTP}.method=mtp: a server reads the draft layers from the files, and {model.path} is stored quantized "
            f"while its server is not. Give a copy of the model in bf16, or set {MTP}.method=ngram."
        )


def _stored_names(model: PolicyModelConfig) -> list[str]:
    """It downloads no weights."""
    with reading(_PATH_KEY, model.path, "the names of the weights") as path:
        if index := cached_file(path, SAFE_WEIGHTS_INDEX_NAME, _raise_exceptions_for_missing_entries=False):
            return list(json.loads(Path(index).read_text())["weight_map"])
        single = Path(str(cached_file(path, "config.json"))).with_name(SAFE_WEIGHTS_NAME)
        if single.exists():
            with safe_open(single, "pt") as file:
                return list(file.keys())
        return [] if Path(path).is_dir() else list(huggingface_hub.get_safetensors_metadata(path).weight_map)
