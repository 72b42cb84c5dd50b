"""Writes one role of a checkpoint as a Hugging Face folder, without holding all its weights at once."""

import contextlib
import copy
import json
import logging
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch import Tensor

from configs.errors import LockstepError, summarize
from configs.leaves import leaves_of
from configs.schema import ModelConfig
from configs.sections import CRITIC, MODEL
from trainer.checkpoints.exports.locating import step_in
from trainer.checkpoints.identity.weight_digest import model_digest
from trainer.checkpoints.manifest import Manifest
from workers.model.family import family_of
from workers.model.fast_paths import FastPaths
from workers.model.files import load_model_config, reading
from workers.model.loading import language_model_loader, load_critic, load_policy
from workers.model.lora.peft_format import AdapterFiles
from workers.model.networks import Network
from workers.model.weights.origin import ModelOrigin
from workers.training.export import BASE_FILE, has_token_classifier, write_critic, write_policy
from workers.training.safe_reading import stored_tensors
from workers.training.storage import BUFFER_PREFIX

logger = logging.getLogger("lockstep")

Tensors = Iterator[tuple[str, Tensor]]


def convert(checkpoint: Path, role: str, output: Path, dtype: str, base_model: str | None, trusts_code: bool) -> int:
    """Returns the step. The output appears whole, or not at all."""
    folder = step_in(checkpoint)
    saved = Manifest.read(folder)
    small_files = folder / role / "huggingface"
    if not small_files.is_dir():
        raise LockstepError(f"{folder} has no {role}: the run had none, or a keep limit has removed it.")
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise LockstepError(f"{output} is in use. Give a new or empty folder.")
    trained = _model_settings(saved, role)
    tower: dict[str, Any] = {name: bool(trained.get(name)) for name in ("use_images", "freeze_vision_tower")}
    own = ModelConfig(str(small_files), trusts_code, **tower)
    adapter = _adapter_in(folder, role, saved)
    is_exported = any(small_files.glob("*.safetensors")) and not (adapter or base_model)
    base = _open(own, role) if is_exported else _open_base(own, role, saved, adapter, base_model)
    config = load_model_config(own, "the checkpoint")
    origin = base.origin if base else ModelOrigin(config)
    _check_base(origin, config, role)
    if base and not is_exported:
        _check_weights_of_base(str(origin.path), saved, role, small_files)
    if base and adapter:
        tensors = _merged(base, adapter)
    elif base and is_exported and (origin.unused or not saved.has(f"{role}/model")):
        tensors = _named(base)
    elif base:
        tensors = _fitting(base, _trained(folder, role, saved))
    else:
        tensors = _trained(folder, role, saved)
    with _building(output, small_files) as partial:
        if role == "critic":
            write_critic(origin, tensors, bool(adapter), getattr(torch, dtype), partial)
        else:
            model = base.model if base else _blank_policy(own, origin)
            write_policy(model, origin, tensors, bool(adapter), getattr(torch, dtype), partial)
    return saved.progress.step


def _model_settings(saved: Manifest, role: str) -> dict[str, Any]:
    settings: dict[str, Any] = saved.settings["critic" if role == "critic" else "actor_rollout_ref"]["model"]
    return settings


def _check_base(origin: ModelOrigin, checkpoints_config: Any, role: str) -> None:
    base_kind = family_of(origin.config).text_config.model_type
    own_kind = family_of(checkpoints_config).text_config.model_type
    if base_kind != own_kind:
        raise LockstepError(f"{origin.path} is a {base_kind} model, and the checkpoint is of a {own_kind} model.")
    if role == "critic" and not has_token_classifier(origin.config):
        raise LockstepError(
            f"transformers has no token classifier for {origin.config.model_type} to export a critic as."
        )


def _check_weights_of_base(path: str, saved: Manifest, role: str, small_files: Path) -> None:
    """Any model of the same shape would fit, and give an export that was never trained."""
    key = f"{CRITIC}.model.path" if role == "critic" else f"{MODEL}.path"
    trained_from = leaves_of(saved.settings)[key]
    expected = saved.origin.get(key)
    if expected is None and path != trained_from:  # Format 1 knows only the path.
        expected = model_digest(trained_from, may_download=False)
    if expected is None:
        logger.warning("The checkpoint has no digest of its base model. Make sure that %s is the run's own.", path)
    elif model_digest(path, may_download=False) != expected:
        has_export = any(small_files.glob("*.safetensors"))
        ready = f" Or take the export that the run wrote, in {small_files}." if has_export else ""
        raise LockstepError(
            f"{path} holds other weights than {key}={trained_from} held when this {role} was trained. "
            f"Give the run's own base model with --base-model.{ready}"
        )


@contextlib.contextmanager
def _building(output: Path, small_files: Path) -> Iterator[Path]:
    """Gives a folder with the small files, which becomes the output if the block ends well."""
    try:
        output.absolute().parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".exporting-", dir=output.absolute().parent) as scratch:
            left_out = shutil.ignore_patterns("*.safetensors*", BASE_FILE)
            partial = shutil.copytree(small_files, Path(scratch, "model"), ignore=left_out)
            yield partial
            partial.rename(output)
    except OSError as error:
        raise LockstepError(f"Cannot write {output}. {summarize(error)}") from None


def _adapter_in(folder: Path, role: str, saved: Manifest) -> AdapterFiles | None:
    if not (folder / role / "lora_adapter").is_dir():
        return None
    saved.verify(folder, [f"{role}/lora_adapter"])
    return AdapterFiles.read(str(folder / role / "lora_adapter"), "the checkpoint")


def _open_base(
    own: ModelConfig, role: str, saved: Manifest, adapter: AdapterFiles | None, given: str | None
) -> Network | None:
    """The model whose files give all that the checkpoint lacks. None if it lacks nothing."""
    note = Path(own.path, BASE_FILE)
    if given:
        path = given
    elif adapter:
        path = adapter.config["base_model_name_or_path"]
    elif note.exists():
        path = json.loads(note.read_text())["path"]
    else:
        return None
    try:
        return _open(replace(own, path=path, override_config=_model_settings(saved, role)["override_config"]), role)
    except LockstepError as error:
        who = "An adapter" if adapter else "For the tensors that were not trained, this checkpoint"
        raise LockstepError(f"{error}\n{who} needs its base model. Give its folder with --base-model.") from None


def _blank_policy(own: ModelConfig, origin: ModelOrigin) -> transformers.PreTrainedModel:
    loader = language_model_loader(origin.config, own)
    with reading("the checkpoint", own.path, "the model"), torch.device("meta"):
        model = loader.from_config(copy.deepcopy(origin.config), trust_remote_code=own.trust_remote_code)
    return cast(transformers.PreTrainedModel, model)


def _trained(folder: Path, role: str, saved: Manifest) -> Tensors:
    """By their names in the role's network."""
    if not saved.has(f"{role}/model"):
        raise LockstepError(f"{folder} has no weights of the {role}: checkpoint.save_contents left them out.")
    saved.verify(folder, [f"{role}/model"])
    for name, tensor in stored_tensors(folder / role / "model"):
        if name.startswith(BUFFER_PREFIX):
            yield name.replace(BUFFER_PREFIX, "model.", 1), tensor
        else:
            yield name, tensor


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


def _merged(base: Network, files: AdapterFiles) -> Tensors:
    adapter, matrices = files.fitted_to(base.model, "")
    adapted = set(adapter.weights)
    try:
        for name, tensor in _named(base):
            part, _, own_name = name.partition(".")
            if part == "score":
                tensor = matrices.pop(f"{files.config['modules_to_save'][0]}.{own_name}")
            elif own_name in adapted:
                tensor = adapter.merged(own_name, tensor, *map(matrices.pop, adapter.matrices_of(own_name)))
            yield name, tensor
    except (KeyError, RuntimeError) as error:
        raise LockstepError(f"The adapter does not fit that base model. {summarize(error)}") from None
    if matrices:
        raise LockstepError(f"The adapter does not fit that base model, which has no place for {min(matrices)}.")


def _fitting(base: Network, tensors: Tensors) -> Tensors:
    shapes = {name: tensor.shape for name, tensor in base.state_dict().items()}
    missing = dict(base.named_parameters())
    for name, tensor in tensors:
        if shapes.get(name) != tensor.shape:
            raise LockstepError(f"The checkpoint's {name} does not fit that base model. Give the run's own.")
        missing.pop(name, None)
        yield name, tensor
    for name in list(missing):
        if name.removeprefix("model.") in base.origin.unused:  # A frozen tower is in no checkpoint.
            yield name, base.source_of(missing.pop(name)).read()
    if missing:
        raise LockstepError(f"The checkpoint lacks that base model's {min(missing)}. Give the run's own.")
