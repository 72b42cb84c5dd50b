"""Tells one model's weights from another's by a sample of them, which is a few MB however large the model is."""

import hashlib
from collections.abc import Sequence

import torch
from torch import Tensor
from transformers.modeling_utils import _get_resolved_checkpoint_files, load_state_dict
from transformers.utils import cached_file

from configs.errors import LockstepError
from workers.model.files import reading
from workers.model.lora.peft_format import WEIGHTS_FILE

_TENSORS = 1024
_VALUES_PER_PLACE = 1024


def model_digest(location: str, may_download: bool) -> str | None:
    """None if the weights are not at hand. Loading them gives the better message."""
    try:
        with reading("the model", location, "the weights") as path:
            files, _ = _get_resolved_checkpoint_files(
                path,
                variant=None,
                gguf_file=None,
                use_safetensors=None,
                user_agent=None,
                is_remote_code=False,
                download_kwargs={"local_files_only": not may_download},
            )
            return _digest(files or ())
    except LockstepError:
        return None


def adapter_digest(location: str, may_download: bool) -> str | None:
    try:
        with reading("the adapter", location, "the weights") as path:
            return _digest([str(cached_file(path, WEIGHTS_FILE, local_files_only=not may_download))])
    except LockstepError:
        return None


def _digest(files: Sequence[str]) -> str:
    """The same however the tensors are split into files, and for a copy in a wider dtype."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        tensors |= load_state_dict(file, disable_mmap=False)
    # By a hash, since every n-th name could miss one kind of layer throughout.
    names = sorted(tensors, key=lambda name: hashlib.sha256(name.encode()).digest())
    digest = hashlib.sha256()
    for name in names[:_TENSORS]:
        digest.update(f"{name}{list(tensors[name].shape)}".encode())
        digest.update(_sample(tensors[name]).numpy().tobytes())
    return digest.hexdigest()[:32]


def _sample(tensor: Tensor) -> Tensor:
    """Its start, middle and end."""
    values = tensor.detach().reshape(-1)
    starts = (0, len(values) // 2, max(len(values) - _VALUES_PER_PLACE, 0))
    return torch.cat([values[start : start + _VALUES_PER_PLACE].float() for start in starts])
