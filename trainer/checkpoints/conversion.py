"""Writes one role of a checkpoint as a Hugging Face folder, without holding all its weights at once."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from configs.errors import LockstepError, summarize
from configs.schema import ModelConfig
from trainer.checkpoints.foreign import refuse_if_verls
from trainer.checkpoints.manifest import MANIFEST, MARKER, Manifest, saved_steps, step_folder
from workers.model.fast_paths import FastPaths
from workers.model.files import load_model_config, reading
from workers.model.loading import load_critic, load_policy, value_head_name
from workers.model.lora import Adapter, AdapterFiles
from workers.model.networks import Network
from workers.training.export import blank_classifier, write_model
from workers.training.safe_reading import stored_tensors
from workers.training.storage import BUFFER_PREFIX

Tensors = Iterator[tuple[str, Tensor]]


def convert(checkpoint: Path, role: str, output: Path, dtype: str, base_model: str | None, trusts_code: bool) -> int:
    """Returns the step. The output appears whole, or not at all."""
    folder = _step_in(checkpoint)
    saved = Manifest.read(folder)
    small_files = folder / role / "huggingface"
    if not small_files.is_dir():
        raise LockstepError(f"{folder} has no {role}: the run had none, or a keep limit has removed it.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise LockstepError(f"{output} is in use. Give a new or empty folder.")
    settings = ModelConfig(str(small_files), trusts_code)
    kind = getattr(torch, dtype)
    model = _blank(settings, role)
    tensors = _weights(folder, role, saved, settings, base_model)
    if role == "critic":
        tensors = _as_token_classifier(model, tensors)
    else:
        tensors = ((name.removeprefix("model."), tensor) for name, tensor in tensors)
    try:
        output.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=output.absolute().parent) as scratch:
            partial = shutil.copytree(
                small_files, Path(scratch, "model"), ignore=shutil.ignore_patterns("*.safetensors*")
            )
            write_model(model, _cast(tensors, kind), kind, partial)
            partial.rename(output)
    except OSError as error:
        raise LockstepError(f"Cannot write {output}. {summarize(error)}") from None
    return saved.progress.step


def _step_in(path: Path) -> Path:
    for folder in (path, path.parent, *sorted(path.glob("global_step_*"), reverse=True)):
        refuse_if_verls(folder, "start a new run")
    if (path / MANIFEST).exists():
        return path
    if steps := saved_steps(path):
        with contextlib.suppress(OSError, ValueError):
            return step_folder(path, int((path / MARKER).read_text()))
        return step_folder(path, steps[-1])
    raise LockstepError(f"{path} is not a checkpoint. Give a global_step_N folder, or the folder that holds them.")


def _blank(settings: ModelConfig, role: str) -> Any:
    config = load_model_config(settings, "the checkpoint")
    if role == "critic":
        if type(config) not in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING:
            raise LockstepError(f"transformers has no token classifier for {config.model_type} to export a critic as.")
        return blank_classifier(config)
    with reading("the checkpoint", settings.path, "the model") as path, torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=settings.trust_remote_code)
        model.generation_config = transformers.GenerationConfig.from_pretrained(path)
    return model


def _weights(folder: Path, role: str, saved: Manifest, own: ModelConfig, base_model: str | None) -> Tensors:
    """By their names in the role's network."""
    if (folder / role / "lora_adapter").is_dir():
        saved.verify(folder, [f"{role}/lora_adapter"])
        adapter = AdapterFiles.read(str(folder / role / "lora_adapter"), "the checkpoint")
        section = saved.settings["critic"] if role == "critic" else saved.settings["actor_rollout_ref"]
        path = base_model or adapter.config["base_model_name_or_path"]
        try:
            network = _open(ModelConfig(path, own.trust_remote_code, section["model"]["override_config"]), role)
        except LockstepError as error:
            raise LockstepError(
                f"{error}\nAn adapter needs its base model. Give its folder with --base-model."
            ) from None
        return _merged(network, adapter, role)
    if saved.has(f"{role}/model"):
        saved.verify(folder, [f"{role}/model"])
        stored = stored_tensors(folder / role / "model")
        return (
            (name.replace(BUFFER_PREFIX, "model.", 1) if name.startswith(BUFFER_PREFIX) else name, each)
            for name, each in stored
        )
    if any(Path(own.path).glob("*.safetensors")):
        return _named(_open(own, role))
    raise LockstepError(f"{folder} has no weights of the {role}: checkpoint.save_contents left them out.")


def _open(settings: ModelConfig, role: str) -> Network:
    """It is read, and never run."""
    plain = FastPaths(packing=False, chunked_head=False)
    return load_critic(settings, plain) if role == "critic" else load_policy(settings, plain, 1.0, with_entropy=False)


def _named(network: Network) -> Tensors:
    """One at a time. A tied weight comes once."""
    repeats = dict(network.named_parameters(remove_duplicate=False)).keys() - dict(network.named_parameters()).keys()
    for name, tensor in network.state_dict(keep_vars=True).items():
        if name not in repeats:
            yield name, network.source_of(tensor).read()


def _merged(network: Any, files: AdapterFiles, role: str) -> Tensors:
    prefix = f"{network.model.base_model_prefix}." if role == "critic" else ""
    trained = {f"model.{name.removeprefix(prefix)}": tensor for name, tensor in files.tensors.items()}
    layers = [name.removesuffix(".lora_A.weight") for name in trained if name.endswith(".lora_A.weight")]
    try:
        transposed = {name: isinstance(network.get_submodule(name), Conv1D) for name in layers}
        adapter = Adapter(files.config["r"], files.alpha, transposed, "")
        for name, tensor in _named(network):
            layer, _, kind = name.rpartition(".")
            if layer in transposed and kind == "weight":
                tensor = adapter.merged(layer, tensor, *(trained[f"{layer}.lora_{part}.weight"] for part in "AB"))
            elif layer == "score":
                tensor = files.tensors[f"{files.config['modules_to_save'][0]}.{kind}"]
            yield name, tensor
    except (AttributeError, RuntimeError) as error:
        raise LockstepError(f"The adapter does not fit that base model. {summarize(error)}") from None


def _as_token_classifier(classifier: Any, tensors: Tensors) -> Tensors:
    parts = {"model": classifier.base_model_prefix, "score": value_head_name(classifier)}
    for name, tensor in tensors:
        part, _, rest = name.partition(".")
        yield f"{parts[part]}.{rest}", tensor


def _cast(tensors: Tensors, dtype: torch.dtype) -> Tensors:
    for name, tensor in tensors:
        cast = tensor.to(dtype) if tensor.is_floating_point() else tensor
        if dtype == torch.float16 and cast.isinf().any() and not tensor.isinf().any():
            raise LockstepError(f"{name} has values beyond the range of fp16. Use --precision bf16.")
        yield name, cast
