"""The options of torch's GPU allocator in training. They stay out of the environment, which servers inherit."""

import contextlib
import os
from collections.abc import Iterator

import torch


def prefer_expandable_segments() -> None:
    """Passes of varying size would fragment a GPU's memory. A user's own choice stands."""
    users = _users_options()
    if "expandable_segments" in users:
        _set_options(users)
    else:
        _set_options(users, "expandable_segments:True")


@contextlib.contextmanager
def without_expandable_segments() -> Iterator[None]:
    """For memory that goes by CUDA IPC. Sharing such a segment takes pidfd_getfd, which containers often forbid."""
    _set_options(_users_options(), "expandable_segments:False")
    try:
        yield
    finally:
        prefer_expandable_segments()


def _users_options() -> str:
    """Where torch reads them, in its order. In 2.11 it cannot be asked for them."""
    return os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))


def _set_options(*options: str) -> None:
    """The user's must be among them each time, since torch resets some that are left out."""
    torch._C._accelerator_setAllocatorSettings(",".join(filter(None, options)))
