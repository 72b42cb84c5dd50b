"""One model's state, and its restoring. Every rank makes each call, and reads only its own part."""

import itertools
from collections.abc import Collection
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException

from configs.errors import LockstepError, summarize
from workers.model.lora.adapter import ADAPTER_NAME
from workers.training.moments import MOMENTS, make_missing_state
from workers.training.safe_reading import StateReader
from workers.training.shard import TrainedShard

STATES = ("model", "optimizer")
BUFFER_PREFIX = "buffer."


def load_state(shard: TrainedShard, folder: Path, contents: Collection[str]) -> None:
    for content in STATES:
        if content in contents:
            _load(shard, content, folder / content)


def _load(shard: TrainedShard, content: str, folder: Path) -> None:
    state = live_state(shard, content)
    expected = _all_keys(shard, content)
    reader = StateReader(folder)
    try:
        saved = {name for name in reader.read_metadata().state_dict_metadata if not name.startswith(BUFFER_PREFIX)}
        # An adapter that was saved without the experts' matrices gets new ones, which change nothing at first.
        new = {name for name in expected - saved if _adapts_experts(name)}
        # Loading fills only what it is asked for, so a deeper saved model would pass unnoticed.
        if different := (saved | new) ^ expected:
            raise ValueError(f"only one of the two has {min(different)}")
        dcp.load({name: tensor for name, tensor in state.items() if name not in new}, storage_reader=reader)
    except (Exception, CheckpointException) as error:
        raise LockstepError(
            f"Cannot load {folder}: it is damaged, or is of another model. {first_cause(error)}\n"
            "Give the model and LoRA settings that it was trained with. "
            "To start afresh, change trainer.experiment_name or set trainer.resume_mode=disable."
        ) from None


def _adapts_experts(name: str) -> bool:
    return ".lora_" in name and f".{ADAPTER_NAME}." not in name


def _all_keys(shard: TrainedShard, content: str) -> set[str]:
    """Those of other pipeline stages too."""
    names = {weight.names[0] for weight in shard.sharded.weights if weight.trains}
    if content == "model":
        return names
    return {f"{name}.{kind}" for name, kind in itertools.product(names, ("step", *MOMENTS))}


def live_state(shard: TrainedShard, content: str) -> dict[str, Tensor]:
    """The live tensors by name, so loading into them is all it takes. Settings such as the rate are not state."""
    shard.wake()
    parameters = shard.sharded.trained_parameters()
    if content == "model":
        return {name: parameter.detach() for name, parameter in parameters.items()}
    shard.wake_optimizer()
    make_missing_state(shard.optimizer, torch.zeros_like)
    return {
        f"{name}.{kind}": tensor
        for name, parameter in parameters.items()
        for kind, tensor in shard.optimizer.state[parameter].items()
    }


def first_cause(error: BaseException) -> str:
    cause = next(iter(error.failures.values()))[0] if isinstance(error, CheckpointException) else error
    # torch's writer reports a full disk as a wrong position, with the real error behind it.
    return summarize(cause.__context__ if isinstance(cause.__context__, OSError) else cause)
