"""The small files that go with a role's weights, so that an export is served as the run validated it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from configs.schema import PolicyModelConfig, RolloutConfig
from workers.model.files import eos_ids, load_model_config, read_small_files, reading
from workers.model.loading import POLICY_KEY
from workers.model.vision.processor import settings_of
from workers.model.vision.tokens import PictureTokens

# The processors' settings, and the code that comes with a model.
_OF_THE_MODEL = ["*processor*.json", "audio_tokenizer_config.json", "*.py"]
# The terms that its copies must carry, in upper or lower case.
_TERMS = ["*license*", "*licence*", "copying*", "notice*", "use_policy*"]
# What other programs read in place of tokenizer.json.
_OF_THE_TOKENIZER = ["*.model", "*.model.v?", "*.tiktoken", "tekken.json", "vocab.json", "vocab.txt", "merges.txt"]
_OF_THE_TOKENIZER += ["special_tokens_map.json", "added_tokens.json"]
_PROCESSORS_TEMPLATE = "chat_template.json"  # A processor prefers it to the tokenizer's.
_IMAGE_PROCESSOR = "preprocessor_config.json"
_PROCESSOR = "processor_config.json"


class Companions:
    """They are read at the start, so that no save depends on the hub or on the base model's folder."""

    def __init__(
        self,
        model: PolicyModelConfig,
        rollout: RolloutConfig,
        template_kwargs: Mapping[str, Any],
        tokenizer: Any,
        pictures: PictureTokens | None = None,
    ) -> None:
        self._tokenizer = tokenizer
        self._template = _with_defaults(tokenizer.chat_template, template_kwargs)
        self._generation_config = _as_in_validation(model, rollout, tokenizer)
        patterns = [*_OF_THE_MODEL, *map(_in_any_case, _TERMS)]
        if model.tokenizer_path == model.path:
            patterns += _OF_THE_TOKENIZER
            if model.custom_chat_template is None and not template_kwargs:
                patterns.append(_PROCESSORS_TEMPLATE)
        with reading(POLICY_KEY, model.path, "the small files") as path:
            self._of_the_base = read_small_files(path, patterns)
        if pictures:
            self._of_the_base |= _processor_files(self._of_the_base, pictures)
            self._generation_config.suppress_tokens = list(pictures.vision.banned_ids)

    def write(self, folder: Path, role: str) -> None:
        if role == "actor":
            for name, content in self._of_the_base.items():
                (folder / name).write_bytes(content)
            self._generation_config.to_json_file(folder / "generation_config.json")
        own_template = self._tokenizer.chat_template
        self._tokenizer.chat_template = self._template  # It renders the run's prompts as its own does.
        try:
            self._tokenizer.save_pretrained(folder)
        finally:
            self._tokenizer.chat_template = own_template


def _processor_files(of_the_base: Mapping[str, bytes], pictures: PictureTokens) -> dict[str, bytes]:
    """With the run's settings of the image processor, in whichever of the two places the base has them."""
    if not pictures.options:
        return {}
    settings = settings_of(pictures.processor)
    files = {}
    if _IMAGE_PROCESSOR in of_the_base:
        files[_IMAGE_PROCESSOR] = {"processor_class": json.loads(of_the_base[_IMAGE_PROCESSOR]).get("processor_class")}
        files[_IMAGE_PROCESSOR] |= settings
    whole = json.loads(of_the_base.get(_PROCESSOR, "{}"))
    if "image_processor" in whole:
        files[_PROCESSOR] = whole | {"image_processor": settings}
    return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}


def _in_any_case(pattern: str) -> str:
    """The Hub's patterns have no switch for that."""
    return "".join(f"[{letter}{letter.upper()}]" if letter.isalpha() else letter for letter in pattern)


def _with_defaults(template: Any, values: Mapping[str, Any]) -> Any:
    """A template, or several by name, that takes these values unless its caller gives others."""
    if isinstance(template, dict):
        return {name: _with_defaults(text, values) for name, text in template.items()}
    if template is None:
        return None
    # transformers drops the line break after a tag, and Jinja reads Python's literals.
    lines = [
        f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
        for name, value in values.items()
        if name.isidentifier()
    ]
    return "".join(lines) + template


def _as_in_validation(model: PolicyModelConfig, rollout: RolloutConfig, tokenizer: Any) -> Any:
    """The base model's own advice on sampling never reached the engine, so all of it is dropped."""
    config = load_model_config(model, POLICY_KEY)
    settings: dict[str, Any] = {
        "bos_token_id": tokenizer.bos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": list(eos_ids(model, config, tokenizer, POLICY_KEY)) or None,
        "max_new_tokens": rollout.response_length,
        "repetition_penalty": rollout.repetition_penalty,
        "do_sample": False,
    }
    sampling = rollout.val_kwargs
    if sampling.sampling_temperature > 0:
        top_k = max(sampling.top_k, 0)  # Left out, it would be 50.
        settings.update(do_sample=True, temperature=sampling.sampling_temperature, top_k=top_k, top_p=sampling.top_p)
    return GenerationConfig(**settings)
