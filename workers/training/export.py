"""Writes a sharded model as a Hugging Face folder, one file of weights at a time."""

import contextlib
import copy
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from configs.errors import LockstepError, summarize
from workers.model.loading import value_head_name
from workers.model.lora import write_adapter
from workers.model.networks import ValueNetwork
from workers.training.buckets import NamedTensors, in_buckets, in_file_form
from workers.training.shard import ModelShard

FILE_BYTES = 2 * 2**30


def export_model(shard: ModelShard, folder: Path, with_weights: bool) -> None:
    """Every rank must call it. Weights are the fp32 master copy: bf16 would round small updates away."""
    model = shard.skeleton
    tensors = shard.whole_weights(torch.float32)
    if with_weights and isinstance(shard.network, ValueNetwork):
        model = blank_classifier(model.config)
        tensors = _as_classifier(model, tensors, shard.whole_weights(torch.float32, part="score"))
    tensors = _at_the_writers_pace(tensors)
    if shard.device.rank == 0:
        write_model(model, tensors if with_weights else None, torch.float32, folder)
    elif with_weights:
        for _ in tensors:
            pass


def export_adapter(shard: ModelShard, folder: Path) -> None:
    """Every rank must call it. A critic's holds its head too, and is for a token classifier."""
    if not (adapter := shard.network.adapter):
        return
    trained = shard.sharded.whole_weights(torch.float32, [weight for weight in shard.sharded.weights if weight.trains])
    tensors = {weight.names[0]: tensor for weight, tensor in trained}
    prefix, head = "", None
    if isinstance(shard.network, ValueNetwork):
        has_classifier = type(shard.skeleton.config) in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING
        head = value_head_name(blank_classifier(shard.skeleton.config)) if has_classifier else "score"
        prefix = f"{shard.skeleton.base_model_prefix}."
    if shard.device.rank == 0:
        renamed = {
            re.sub(r"^model\.|^score", lambda part: prefix if part[0] == "model." else str(head), name): each
            for name, each in tensors.items()
        }
        with _writing(folder):
            write_adapter(adapter, renamed, folder, prefix, head)


def write_model(model: Any, tensors: Iterable[tuple[str, Tensor]] | None, dtype: torch.dtype, folder: Path) -> None:
    """`model` gives the config, and need have no weights."""
    config = copy.deepcopy(model.config)
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if tensors is not None:
            # Copies, since safetensors refuses tensors that share memory.
            on_host = ((name, each.to("cpu", copy=True).contiguous()) for name, each in in_file_form(model, tensors))
            _write_weights(in_buckets(on_host, FILE_BYTES), folder)
            config.architectures = [type(model).__name__]
            config.dtype = dtype
        config.save_pretrained(folder)
        if getattr(model, "_auto_class", None):  # It came with its own code.
            custom_object_save(model, folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")


def blank_classifier(config: Any) -> Any:
    config = copy.deepcopy(config)
    config.num_labels = 1
    kind: Any = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)]
    with torch.device("meta"):
        return kind._from_config(config, dtype=torch.float32, attn_implementation="eager")


def _at_the_writers_pace(tensors: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Ranks meet on the host after each tensor, so that none queues a gather while rank 0 writes a file.

    On a GPU a gather returns at once. The other ranks would queue them all, and NCCL times each from when it is queued.
    """
    for named in tensors:
        yield named
        dist.all_reduce(torch.zeros(1))  # A tensor on the host goes by gloo.


def _as_classifier(
    classifier: Any, backbone: Iterable[tuple[str, Tensor]], head: Iterable[tuple[str, Tensor]]
) -> Iterator[tuple[str, Tensor]]:
    yield from ((f"{classifier.base_model_prefix}.{name}", tensor) for name, tensor in backbone)
    yield from ((f"{value_head_name(classifier)}.{name}", tensor) for name, tensor in head)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise LockstepError(f"Cannot write {folder}. {summarize(error)}") from None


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
