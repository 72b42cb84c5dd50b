"""Runs inside SGLang's workers, as a custom weight loader."""

import json
from typing import Any

from lockstep_transport import receive
from torch import Tensor


def load_bucket(model: Any, named_tensors: list[tuple[str, Tensor]]) -> None:
    """The route carries only named tensors, so the ticket comes as the name of one that is on the worker's device."""
    [(ticket, marker)] = named_tensors
    model.load_weights(receive(json.loads(ticket), marker.device))
