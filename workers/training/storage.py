"""Saves and restores one model's state. Every rank makes each call, and writes or reads only its own part."""

import copy
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from configs.errors import LockstepError, summarize
from workers.model.loading import value_head_name
from workers.model.networks import ValueNetwork
from workers.training.shard import TrainedShard, whole

_STATES = ("model", "optimizer")


def save_state(shard: TrainedShard, folder: Path, contents: Collection[str]) -> None:
    for content in _STATES:
        if content in contents:
            try:
                dcp.save(_state(shard, content), checkpoint_id=folder / content)
            except CheckpointException as error:
                raise LockstepError(f"Cannot write {folder / content}. {_first_cause(error)}") from None


def load_state(shard: TrainedShard, folder: Path, contents: Collection[str]) -> None:
    for content in _STATES:
        if content not in contents:
            continue
        state = _state(shard, content)
        try:
            saved = dcp.FileSystemReader(folder / content).read_metadata().state_dict_metadata
            # Loading fills only what it is asked for, so a deeper saved model would pass unnoticed.
            if different := sorted(saved.keys() ^ state.keys()):
                raise ValueError(f"only one of the two has {different[0]}")
            dcp.load(state, checkpoint_id=folder / content)
        except (Exception, CheckpointException) as error:
            raise LockstepError(
                f"Cannot load {folder / content}: it is damaged, or is of another model. {_first_cause(error)}\n"
                "To start afresh, change trainer.experiment_name or set trainer.resume_mode=disable."
            ) from None


def export_model(shard: TrainedShard, folder: Path, with_weights: bool) -> None:
    """Writes a Hugging Face folder. Weights are the fp32 master copy: bf16 would round small updates away."""
    weights, is_writer = {}, shard.device.rank == 0
    if with_weights:
        shard.wake()
        tied = {name for name, _ in shard.network.named_parameters(remove_duplicate=False)}
        tied -= {name for name, _ in shard.network.named_parameters()}
        for name, tensor in shard.network.state_dict().items():
            if name not in tied:
                gathered = whole(tensor)
                if is_writer:
                    weights[name] = gathered.cpu()
    if not is_writer:
        return
    config, is_critic = copy.deepcopy(shard.skeleton.config), isinstance(shard.network, ValueNetwork)
    if not with_weights:
        config.save_pretrained(folder)
    elif is_critic:
        config.num_labels = 1
        model = _on_meta(transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)], config)
        _save(model, weights, {"model": f"{model.base_model_prefix}.", "score": f"{value_head_name(model)}."}, folder)
    else:
        _save(_on_meta(type(shard.skeleton), config), weights, {"model": ""}, folder)
    if not is_critic:
        shard.skeleton.generation_config.to_json_file(folder / "generation_config.json")


def _on_meta(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return model_class._from_config(config, dtype=torch.float32, attn_implementation="eager")


def _save(model: Any, weights: dict[str, Tensor], prefixes: dict[str, str], folder: Path) -> None:
    """Saves a network's weights under the model's names. `prefixes` replaces the first part of each name."""
    renamed = {}
    for name, tensor in weights.items():
        part, _, rest = name.partition(".")
        renamed[prefixes[part] + rest] = tensor
    # save_pretrained refuses generation configs that many published models have. The real one is written afterwards.
    model.generation_config = transformers.GenerationConfig()
    model.save_pretrained(folder, state_dict=renamed)


def _state(shard: TrainedShard, content: str) -> dict[str, Tensor]:
    """The live tensors by name, so loading into them is all it takes. Settings such as the rate are not state."""
    shard.wake()
    parameters = dict(shard.network.named_parameters())
    if content == "model":
        return {name: parameter.detach() for name, parameter in parameters.items()}
    shard.move_optimizer(shard.device.torch_device)
    state = {}
    for name, parameter in parameters.items():
        moments = shard.optimizer.state[parameter]
        if not moments:  # AdamW makes them in its first step.
            moments["step"] = torch.zeros((), device=parameter.device)
            moments["exp_avg"], moments["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        state.update({f"{name}.{kind}": tensor for kind, tensor in moments.items()})
    return state


def _first_cause(error: BaseException) -> str:
    return summarize(next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error)
