"""Gives the product's own calls of `torch.compile` another backend."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.attention import flex_attention

from workers.model import head
from workers.model.attention import flex_tree


@contextlib.contextmanager
def compiled_by(backend: str | Callable[..., Any]) -> Iterator[None]:
    """Starts with no graphs. Every other argument of `torch.compile` stays the product's."""
    compile_with_backend = functools.partial(torch.compile, backend=backend)
    torch._dynamo.reset()
    with (
        patch("torch.compile", compile_with_backend),
        patch.object(flex_tree, "_kernel", functools.cache(flex_tree._kernel.__wrapped__)),
        patch.object(head, "_compiled", functools.cache(compile_with_backend)),
        patch.object(flex_attention, "_validate_device", lambda *_: None),
    ):
        yield
