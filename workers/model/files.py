"""Reads a model's small files: config, tokenizer and stop tokens. No weights, so mistakes show in seconds."""

import contextlib
import dataclasses
import fnmatch
import json
import logging
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import huggingface_hub
import torch
from transformers import (
    MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    ProcessorMixin,
)
from transformers.utils import cached_file

from configs.errors import LockstepError, summarize
from configs.schema import CriticConfig, ModelConfig, PolicyModelConfig
from configs.sections import MODEL
from workers.model.family import family_of
from workers.model.weights.quantized import Quantization, can_dequantize

logger = logging.getLogger("lockstep")

_GIVE_PLAIN_WEIGHTS = "Give the unquantized model, or a copy of this one in bf16."


@contextlib.contextmanager
def reading(key: str, path: str, what: str) -> Iterator[str]:
    """Yields the path to load from, and turns a failure to load into a message that names the key."""
    expanded = Path(path).expanduser()
    is_hub_id = path.count("/") <= 1 and not path.startswith(("/", ".", "~"))
    if not expanded.is_dir() and not is_hub_id:
        raise LockstepError(f"{key}: there is no folder {expanded}. Give a model folder or a Hugging Face id.")
    try:
        yield str(expanded) if expanded.is_dir() else path
    except LockstepError:
        raise
    except Exception as error:
        hint = "" if expanded.is_dir() else " It is not a folder here, so check the id and your access to the hub."
        raise LockstepError(f"{key}: cannot load {what} of {path}.{hint}\n{summarize(error)}") from None


def load_model_config(settings: ModelConfig, key: str) -> PreTrainedConfig:
    """Of a model that is dequantized as it loads, it describes the result."""
    section = key.rpartition(".")[0]
    with reading(key, settings.path, "the config") as path:
        config = AutoConfig.from_pretrained(path, trust_remote_code=settings.trust_remote_code)
        if isinstance(settings, PolicyModelConfig):
            refuse_quantized(settings.path, key, _GIVE_PLAIN_WEIGHTS)
        if settings.override_config:
            # Built anew from the edited file, since a config derives some fields from others as it is built.
            stored = PreTrainedConfig.get_config_dict(path)[0]
            edited = _edited(stored, settings.override_config, config, f"{section}.override_config")
            try:
                config = type(config).from_dict(edited)
            except Exception as error:
                raise LockstepError(f"{section}.override_config gives no valid config. {summarize(error)}") from None
    for part in (config, family_of(config).text_config):
        quantization = getattr(part, "quantization_config", None)
        if quantization and can_dequantize(quantization):
            del part.quantization_config
            if quantization["quant_method"] == "fp8":  # Only fp32 holds a value times its scale.
                config.dtype = torch.float32
    return cast(PreTrainedConfig, config)


def stored_quantization(path: str) -> Quantization | None:
    """What config.json says of the files, whatever a run overrides. `path` is one that `reading` gave."""
    stored = PreTrainedConfig.get_config_dict(path)[0]
    return stored.get("quantization_config") or (stored.get("text_config") or {}).get("quantization_config")


def refuse_quantized(location: str, key: str, advice: str) -> None:
    """Unless it is in a form that is dequantized as it loads."""
    with reading(key, location, "the config") as path:
        quantization = stored_quantization(path)
    if quantization and not can_dequantize(quantization):
        raise LockstepError(
            f"{key}: {location} is quantized by {quantization.get('quant_method')}, and only MXFP4 and FP8 in blocks "
            f"with dynamic activations can be read. {advice}"
        )


def is_stored_quantized(settings: ModelConfig, key: str) -> bool:
    with reading(key, settings.path, "the config") as path:
        return bool(stored_quantization(path))


def write_unquantized_config(settings: ModelConfig, key: str, folder: Path) -> None:
    """With the model's other settings and its code, but no weights: all that a server needs if it is sent those."""
    with reading(key, settings.location, "the config") as path:
        files = read_small_files(path, ["*config.json", "*.py"])
    config = json.loads(files["config.json"])
    for part in (config, config.get("text_config") or {}):
        part.pop("quantization_config", None)
    folder.mkdir(exist_ok=True)
    for name, content in (files | {"config.json": json.dumps(config).encode()}).items():
        (folder / name).write_bytes(content)


def read_small_files(path: str, patterns: list[str]) -> dict[str, bytes]:
    if not Path(path).is_dir():
        try:
            huggingface_hub.snapshot_download(path, allow_patterns=patterns, ignore_patterns="*/*")
        except OSError as error:
            logger.warning("Only those small files of %s that are in the cache can be read. %s", path, summarize(error))
    files = {}
    for file in Path(str(cached_file(path, "config.json"))).parent.iterdir():
        if file.is_file() and any(fnmatch.fnmatchcase(file.name, pattern) for pattern in patterns):
            files[file.name] = file.read_bytes()
    return files


def changes_for_servers(settings: ModelConfig, key: str) -> dict[str, Any]:
    """The fields that a server must set after it has read config.json, so as to run the same model as the trainer.

    A server only assigns them. So they come merged, and with the fields that are derived from them.
    """
    stored = load_model_config(dataclasses.replace(settings, override_config={}), key)
    config = load_model_config(settings, key)
    family = family_of(config)
    limit = family.position_limit
    if limit != getattr(family.text_config, "max_position_embeddings", None):  # vLLM does not apply YaRN's factor.
        family.text_config.max_position_embeddings = limit
    return _differences(stored, config)


def _differences(before: PreTrainedConfig, after: PreTrainedConfig) -> dict[str, Any]:
    old_values = before.to_dict()
    changes = {}
    for name, value in after.to_dict().items():
        if name.startswith("_"):
            continue
        part = getattr(before, name, None)
        if isinstance(part, PreTrainedConfig):
            inner = _differences(part, getattr(after, name))
            if inner:
                changes[name] = inner
        elif value != old_values.get(name):
            changes[name] = value
    return changes


def _edited(stored: dict[str, Any], values: Mapping[str, Any], config: PreTrainedConfig, key: str) -> dict[str, Any]:
    edited = dict(stored)
    text_config = getattr(config, "text_config", None) if "text_config" in stored else None  # Older files are flat.
    if of_text := {name: values[name] for name in values if not hasattr(config, name) and hasattr(text_config, name)}:
        # verl's scripts name a vision-language model's text fields without their section.
        values = {name: values[name] for name in values if name not in of_text}
        values["text_config"] = {**of_text, **values.get("text_config", {})}
    if values.keys() & {"num_hidden_layers", "use_sliding_window", "max_window_layers"}:
        edited.pop("layer_types", None)
    # rope_theta last, or the merging of the other RoPE fields would bring the old one back.
    for name, value in sorted(values.items(), key=lambda item: item[0] == "rope_theta"):
        if not hasattr(config, name) and name not in stored:
            raise LockstepError(f"{key}.{name}: a {config.model_type} config has no such field. Remove it.")
        current = getattr(config, name, None)
        if isinstance(current, PreTrainedConfig):
            edited[name] = _edited(stored.get(name) or {}, value, current, f"{key}.{name}")
        elif name in ("rope_scaling", "rope_parameters") and isinstance(value, Mapping):  # Two names of one field.
            given = dict(value)
            if "type" in given:
                given["rope_type"] = given.pop("type")
            edited.pop("rope_scaling", None)
            edited["rope_parameters"] = {**(current or {}), **given}
        elif name == "rope_theta" and "rope_parameters" in edited:
            edited["rope_parameters"] = {**edited["rope_parameters"], name: value}
        else:
            edited[name] = value
    return edited


def read_tokenizer(location: str, trust_remote_code: bool, key: str, fix: str) -> PreTrainedTokenizerBase:
    with reading(key, location, "the tokenizer") as path:
        tokenizer = AutoTokenizer.from_pretrained(path, trust_remote_code=trust_remote_code)
    # Without tokenizer files, transformers makes a tokenizer of special tokens only.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise LockstepError(f"{key}: {path} has no tokenizer. {fix}")
    return cast(PreTrainedTokenizerBase, tokenizer)


def load_tokenizer(settings: PolicyModelConfig) -> PreTrainedTokenizerBase:
    key = f"{MODEL}.path" if settings.tokenizer_path == settings.path else f"{MODEL}.tokenizer_path"
    fix = "Set actor_rollout_ref.model.tokenizer_path."
    tokenizer = read_tokenizer(settings.tokenizer_path, settings.trust_remote_code, key, fix)
    if settings.custom_chat_template is not None:
        tokenizer.chat_template = settings.custom_chat_template
    elif settings.use_images:
        take_processors_template(tokenizer, settings.tokenizer_path, key)
    return tokenizer


def take_processors_template(tokenizer: PreTrainedTokenizerBase, location: str, key: str) -> None:
    """Some tokenizers come with their language model's template, which knows no images."""
    with reading(key, location, "the processor's settings") as path:
        template = ProcessorMixin.get_processor_dict(path)[0].get("chat_template")
    tokenizer.chat_template = template or tokenizer.chat_template


def pad_id_of(tokenizer: PreTrainedTokenizerBase) -> int:
    return cast(int | None, tokenizer.pad_token_id) or 0


def eos_ids(
    settings: ModelConfig, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, key: str
) -> tuple[int, ...]:
    """Every id that the tokenizer, the model's config or its generation config names as an end."""
    family = family_of(config)
    named: list[Any] = [tokenizer.eos_token_id, getattr(family.text_config, "eos_token_id", None)]
    with reading(key, settings.path, "the generation config") as path, contextlib.suppress(OSError):  # It is optional.
        named.append(GenerationConfig.from_pretrained(path).eos_token_id)
    ids: set[int] = set()
    for entry in named:
        if isinstance(entry, list):
            ids.update(entry)
        elif entry is not None:
            ids.add(entry)
    return tuple(sorted(token for token in ids if token is not None and token < family.vocabulary_size))


def load_critic_config(
    critic: CriticConfig, actor: PolicyModelConfig, actor_config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> PreTrainedConfig:
    """Also checks that the critic can read the actor's token ids, and can be exported if that is asked for."""
    config = load_model_config(critic.model, "critic.model.path")
    path = critic.model.path
    refuse_quantized(path, "critic.model.path", _GIVE_PLAIN_WEIGHTS)
    if "hf_model" in critic.checkpoint.save_contents and type(config) not in MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
        raise LockstepError(
            f"critic.checkpoint.save_contents: transformers has no token classifier for {config.model_type} "
            "to export the critic as. Remove hf_model."
        )
    if path == actor.path:
        return config
    fits = family_of(config).vocabulary_size >= family_of(actor_config).vocabulary_size
    with contextlib.suppress(LockstepError):  # A critic need not come with a tokenizer.
        own = load_tokenizer(dataclasses.replace(actor, tokenizer_path=path)).get_vocab()
        fits &= all(own.get(token) == index for token, index in tokenizer.get_vocab().items())
    if not fits:
        raise LockstepError(f"critic.model.path: {path} has another vocabulary than the actor, whose ids it must read.")
    return config
