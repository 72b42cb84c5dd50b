"""The one attention function that Lockstep registers with `transformers`.

The model reads its tokens as one sequence. A `PackedAttention`, passed along with them, knows which token sees which.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from workers.model.attention.softmax import Softmax
from workers.model.family import ModelFamily, family_of
from workers.model.recurrence.interface import PackedRecurrence, intercept_scans
from workers.model.vision.packed import PackedPictures

PACKED_ATTENTION = "lockstep"

# A module's family is asked at every decoding step, and finding it would take longer than its answer.
_FAMILIES: WeakKeyDictionary[nn.Module, ModelFamily] = WeakKeyDictionary()


class PackedAttention(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        """Called once per layer. Inputs and output are [1, heads, tokens, head size]. Values may be narrower."""


@contextlib.contextmanager
def using_attention(model: PreTrainedModel, name: str | None) -> Iterator[None]:
    config = family_of(model.config).attention_config
    before = config._attn_implementation
    config._attn_implementation = name
    try:
        yield
    finally:
        config._attn_implementation = before


def packed_hidden_states(
    backbone: PreTrainedModel,
    tokens: Tensor,
    positions: Tensor,
    attention: PackedAttention,
    recurrence: PackedRecurrence,
    pictures: PackedPictures | None = None,
) -> Tensor:
    family = _family_of(backbone)
    intercept_scans(family)
    inputs = pictures.decoder_inputs(backbone, tokens) if pictures else {"input_ids": tokens[None]}
    output = family.decoder_in(backbone)(
        **inputs,
        position_ids=positions.unsqueeze(-2),
        use_cache=False,
        lockstep_attention=attention,
        lockstep_recurrence=recurrence,
    )
    return cast(Tensor, output[0][0])


def _family_of(module: Any) -> ModelFamily:
    if module not in _FAMILIES:
        _FAMILIES[module] = family_of(module.config)
    return _FAMILIES[module]


def _packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    lockstep_attention: PackedAttention,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    # Their effect can be too small for the start-up check to see.
    for option in ("position_bias", "indices", "block_indices", "sinks"):
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention uses {option}")
    if attention_mask is not None:
        raise NotImplementedError("it builds its own attention mask")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    softmax = Softmax(scale, _family_of(module).window_of(module), softcap, s_aux)
    output = lockstep_attention.attend(query.to(value.dtype), key.to(value.dtype), value, softmax)
    return output.transpose(1, 2).contiguous(), None


# A compiled layer stops here. Its graphs then depend on neither the tree nor the layer's window.
AttentionInterface.register(PACKED_ATTENTION, torch.compiler.disable(_packed_attention))
