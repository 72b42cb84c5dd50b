"""Writes a sharded model as a Hugging Face folder, one file of weights at a time."""

import contextlib
import copy
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from configs.errors import LockstepError, summarize
from workers.model.family import family_of
from workers.model.lora.peft_format import write_adapter
from workers.model.networks import ValueNetwork
from workers.model.weights.origin import ModelOrigin, Tensors
from workers.training.buckets import NamedTensors, in_buckets
from workers.training.shard import ModelShard

FILE_BYTES = 2 * 2**30
BASE_FILE = "base_model.json"  # In a folder without weights, if a later export will need the base model.


def export_model(shard: ModelShard, folder: Path, with_weights: bool) -> None:
    """Every rank must call it. Weights are the fp32 master copy: bf16 would round small updates away."""
    network = shard.network
    tensors: Tensors = _at_the_writers_pace(_network_weights(shard))
    if shard.device.rank > 0:
        if with_weights:
            for _ in tensors:  # It takes part in each gather.
                pass
    elif not with_weights:
        _write_without_weights(shard, folder)
    elif isinstance(network, ValueNetwork):
        write_critic(network.origin, tensors, bool(network.adapter), torch.float32, folder)
    else:
        write_policy(shard.skeleton, network.origin, tensors, bool(network.adapter), torch.float32, folder)


def export_adapter(shard: ModelShard, folder: Path) -> None:
    """Every rank must call it. A critic's holds its head too, and is for a token classifier."""
    network = shard.network
    if not network.adapter:
        return
    trained = [weight for weight in shard.sharded.weights if weight.trains]
    tensors = {weight.names[0]: tensor for weight, tensor in shard.sharded.whole_weights(torch.float32, trained)}
    if shard.device.rank > 0:
        return
    matrices = {name.removeprefix("model."): tensor for name, tensor in tensors.items()}
    prefix = ""
    head = {}
    if isinstance(network, ValueNetwork):
        names = {"model": shard.skeleton.base_model_prefix, "score": "score"}
        if has_token_classifier(network.origin.config):
            names = _names_in(_blank_classifier(network.origin.config), network.origin)
        prefix = f"{names['model']}."
        head = {f"{names['score']}.{kind}": tensors[f"score.{kind}"] for kind in ("weight", "bias")}
    with _writing(folder):
        write_adapter(network.adapter, matrices, folder, prefix, head)


def write_policy(
    model: PreTrainedModel, origin: ModelOrigin, tensors: Tensors, is_adapted: bool, dtype: torch.dtype, folder: Path
) -> None:
    """`model` needs no weights. `tensors` have their names in the network."""
    own: Tensors = ((name.removeprefix("model."), tensor) for name, tensor in tensors)
    if not is_adapted:
        own = origin.with_unused_as_stored(own)
    unread = ((key, weight.read()) for key, weight in origin.unread.items())
    in_files = itertools.chain(origin.in_file_form(model, own), unread)
    _write(model, origin.config_of(model), in_files, dtype, folder)


def write_critic(origin: ModelOrigin, tensors: Tensors, is_adapted: bool, dtype: torch.dtype, folder: Path) -> None:
    """As a token classifier. `tensors` have their names in the network."""
    classifier = _blank_classifier(origin.config)
    names = _names_in(classifier, origin)

    def renamed() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            part, _, rest = name.partition(".")
            yield f"{names[part]}.{rest}", tensor

    own = renamed() if is_adapted else origin.with_unused_as_stored(renamed())
    needed = classifier.state_dict().keys()
    towers = ((key, weight.read()) for key, weight in origin.unread.items() if origin.wraps and key in needed)
    as_classifier = ModelOrigin(classifier.config)
    in_files = itertools.chain(as_classifier.in_file_form(classifier, own), towers)
    _write(classifier, as_classifier.config_of(classifier), in_files, dtype, folder)


def has_token_classifier(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING


def _blank_classifier(config: PreTrainedConfig) -> Any:
    config = copy.deepcopy(config)
    config.num_labels = 1
    kind: Any = transformers.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING[type(config)]
    with torch.device("meta"):
        return kind._from_config(config, dtype=torch.float32, attn_implementation="eager")


def _names_in(classifier: Any, origin: ModelOrigin) -> dict[str, str]:
    """Of the two parts of a critic's network."""
    family = family_of(origin.config)
    backbone = family.language_model_name(classifier) if origin.wraps else classifier.base_model_prefix
    return {"model": backbone, "score": family.classifier_head_name(classifier)}


def _network_weights(shard: ModelShard) -> Iterator[tuple[str, Tensor]]:
    for part in ("model", "score"):
        for name, tensor in shard.whole_weights(torch.float32, part=part):
            yield f"{part}.{name}", tensor


def _at_the_writers_pace(tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Ranks meet on the host after each tensor, so that none queues a gather while rank 0 writes a file.

    On a GPU a gather returns at once. The other ranks would queue them all, and NCCL times each from when it is queued.
    """
    for named in tensors:
        yield named
        dist.all_reduce(torch.zeros(1))  # A tensor on the host goes by gloo.


def _write_without_weights(shard: ModelShard, folder: Path) -> None:
    origin = shard.network.origin
    keeps_unread = not isinstance(shard.network, ValueNetwork)
    with _writing(folder):
        _write_config(shard.skeleton, copy.deepcopy(origin.config), folder)
        if origin.wraps or origin.unused or (origin.unread and keeps_unread):
            (folder / BASE_FILE).write_text(json.dumps({"path": origin.path}))


def _write(model: PreTrainedModel, config: Any, tensors: Tensors, dtype: torch.dtype, folder: Path) -> None:
    # AutoModelForCausalLM reads only the text part of some configs.
    parts = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    for part in filter(None, parts):
        part.dtype = dtype
    family = family_of(config)
    if family.needs_eager_attention:
        config.attn_implementation = "eager"
        family.text_config.attn_implementation = "eager"
    with _writing(folder):
        _write_config(model, config, folder)
        _write_weights(in_buckets(_on_host(tensors, dtype), FILE_BYTES), folder)


def _write_config(model: PreTrainedModel, config: PreTrainedConfig, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    config.save_pretrained(folder)
    if getattr(model, "_auto_class", None):  # It came with its own code.
        custom_object_save(model, folder)


def _on_host(tensors: Tensors, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        # A copy, since safetensors refuses tensors that share memory.
        copied = tensor.to("cpu", dtype if tensor.is_floating_point() else None, copy=True).contiguous()
        if dtype == torch.float16 and copied.isinf().any() and not tensor.isinf().any():
            raise LockstepError(f"{name} has values beyond the range of fp16. Use --precision bf16.")
        yield name, copied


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
