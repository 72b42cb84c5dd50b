"""Writes a sharded model as a Hugging Face folder, one file of weights at a time."""

import copy
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from workers.model.loading import value_head_name
from workers.model.networks import ValueNetwork
from workers.training.buckets import NamedTensors, in_buckets, in_file_form
from workers.training.shard import ModelShard

FILE_BYTES = 2 * 2**30


def export_model(shard: ModelShard, folder: Path, with_weights: bool) -> None:
    """Every rank must call it. Weights are the fp32 master copy: bf16 would round small updates away."""
    is_writer, is_critic = shard.device.rank == 0, isinstance(shard.network, ValueNetwork)
    model, config = shard.skeleton, copy.deepcopy(shard.skeleton.config)
    if with_weights:
        tensors = shard.whole_weights(torch.float32)
        if is_critic:
            config.num_labels = 1
            model = _on_meta(transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)], config)
            tensors = _as_classifier(shard, model)
        if is_writer:
            folder.mkdir(parents=True, exist_ok=True)
            # Copies, since safetensors refuses tensors that share memory.
            on_host = (
                (name, tensor.to("cpu", copy=True).contiguous()) for name, tensor in in_file_form(model, tensors)
            )
            _write_weights(in_buckets(on_host, FILE_BYTES), folder)
        else:
            for _ in tensors:
                pass
        config.architectures, config.dtype = [type(model).__name__], torch.float32
    if is_writer:
        config.save_pretrained(folder)
        if getattr(model, "_auto_class", None):  # It came with its own code.
            custom_object_save(model, folder)
        if not is_critic:
            model.generation_config.to_json_file(folder / "generation_config.json")


def _on_meta(model_class: Any, config: Any) -> Any:
    with torch.device("meta"):
        return model_class._from_config(copy.deepcopy(config), dtype=torch.float32, attn_implementation="eager")


def _as_classifier(shard: ModelShard, classifier: Any) -> Iterator[tuple[str, Tensor]]:
    yield from ((f"{classifier.base_model_prefix}.{name}", each) for name, each in shard.whole_weights(torch.float32))
    for name, tensor in shard.whole_weights(torch.float32, part="score"):
        yield f"{value_head_name(classifier)}.{name}", tensor


def _write_weights(files: Iterator[NamedTensors], folder: Path) -> None:
    contents, size = [], 0
    for number, tensors in enumerate(files):
        save_file(dict(tensors), folder / f"{number}.part", {"format": "pt"})
        contents.append([name for name, _ in tensors])
        size += sum(tensor.nbytes for _, tensor in tensors)
        tensors.clear()
    if len(contents) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05}-of-{len(contents):05}.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        weight_map |= dict.fromkeys(names, file)
    index = {"metadata": {"total_size": size}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
