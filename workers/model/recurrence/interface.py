"""Does for recurrent layers what `transformers.AttentionInterface` does for attention.

A layer hands its keyword arguments on to the functions that carry its state. Those are wrapped, so that a call with a
`PackedRecurrence` among them goes to it. Any other call runs as before.
"""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType
from typing import Any, Protocol

from torch import Tensor

from workers.model.family import ModelFamily
from workers.model.recurrence.scans import Convolution, Function, GatedDelta, Mamba2, Scan, torch_code_of


class PackedRecurrence(Protocol):
    def recur(self, scan: Scan) -> Tensor:
        """Called for each scan of each layer. Its output is [tokens, ...]."""


def _convolution(
    recurrence: PackedRecurrence,
    code: ModuleType,
    inputs: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    return recurrence.recur(Convolution(code, (inputs[0].T,), weight, bias, options.get("activation"))).T[None]


def _gated_delta(
    recurrence: PackedRecurrence, code: ModuleType, query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, None]:
    inputs = tuple(each[0] for each in (query, key, value, options["g"], options["beta"]))
    return recurrence.recur(GatedDelta(code, inputs, options["use_qk_l2norm_in_kernel"]))[None], None


def _mamba2(recurrence: PackedRecurrence, code: ModuleType, *tensors: Tensor, **options: Any) -> Tensor:
    values, raw_steps, decay_rates, keys, queries = tensors
    time_steps = Mamba2.time_steps(raw_steps, options["dt_bias"], options["dt_limit"])
    inputs = tuple(each[0] for each in (values, time_steps, keys, queries))
    return recurrence.recur(Mamba2(code, inputs, decay_rates, options["D"], options["chunk_size"]))[None]


_REPLACEMENTS: dict[type[Scan], Function] = {Convolution: _convolution, GatedDelta: _gated_delta, Mamba2: _mamba2}


def intercept_scans(family: ModelFamily) -> None:
    for kind in family.scans:
        _intercept(family.code, kind)


@functools.cache
def _intercept(code: ModuleType, kind: type[Scan]) -> None:
    if not hasattr(code, kind.FUNCTION):
        raise NotImplementedError(f"the code of its recurrent layers has no {kind.FUNCTION}")
    original = getattr(code, kind.FUNCTION)

    @functools.wraps(original)
    def intercepted(*args: Any, lockstep_recurrence: PackedRecurrence | None = None, **kwargs: Any) -> Any:
        if lockstep_recurrence is None:
            return original(*args, **kwargs)
        return _REPLACEMENTS[kind](lockstep_recurrence, code, *args, **kwargs)

    setattr(code, kind.FUNCTION, intercepted)


@contextlib.contextmanager
def without_fused_scans(family: ModelFamily) -> Iterator[None]:
    """For the model's own forward, with no cache."""
    with contextlib.ExitStack() as undo:
        for kind in family.scans:
            function = getattr(family.code, kind.FUNCTION)
            undo.callback(setattr, family.code, kind.FUNCTION, function)
            setattr(family.code, kind.FUNCTION, torch_code_of(function))
        yield
