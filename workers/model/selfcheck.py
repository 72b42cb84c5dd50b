"""Decides at start-up which fast paths a model may take, by comparing them with its own forward in fp32."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from configs.errors import summarize
from workers.model.attention import PACKED_ATTENTION, backbone_of, packed_hidden_states
from workers.model.head import OutputHead
from workers.model.layers import layers_of
from workers.model.networks import FastPaths
from workers.model.tiled_tree import TiledTreeLayout
from workers.prefix_tree import build_tree

_TOLERANCE = 5e-4


def choose_fast_paths(model: PreTrainedModel, packing_allowed: bool, max_length: int) -> FastPaths:
    """Also switches the model to packed attention if it may pack."""
    with _sample_of_layers_in_fp32(model):
        return _choose(model, packing_allowed, max_length)


@contextlib.contextmanager
def _sample_of_layers_in_fp32(model: PreTrainedModel) -> Iterator[None]:
    """Only the first two layers and the first of each other kind run, so the rest is never read."""
    layers, kinds, skipped = list(layers_of(model)), set(), []
    types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    for index, layer in enumerate(layers):
        kind = (type(layer), tuple(types[index : index + 1]), *((n, p.shape) for n, p in layer.named_parameters()))
        if index >= 2 and kind in kinds:
            skipped.append(layer)
        kinds.add(kind)
    unread = {id(parameter) for layer in skipped for parameter in layer.parameters()}
    unread -= {id(parameter) for layer in layers if layer not in skipped for parameter in layer.parameters()}
    stored = [(parameter, parameter.data) for parameter in model.parameters() if id(parameter) not in unread]
    first_output: list[Any] = [None]

    def pass_through(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        is_tuple = isinstance(first_output[0], tuple)
        return (hidden_states, *first_output[0][1:]) if is_tuple else hidden_states

    with contextlib.ExitStack() as undo:
        for parameter, data in stored:
            parameter.data = data.float()
            undo.callback(setattr, parameter, "data", data)
        for layer in skipped:
            layer.forward = pass_through
            undo.callback(delattr, layer, "forward")
        if skipped:
            undo.enter_context(
                layers[0].register_forward_hook(lambda _, __, output: first_output.__setitem__(0, output))
            )
        yield


def _choose(model: PreTrainedModel, packing_allowed: bool, max_length: int) -> FastPaths:
    has_head = model.get_output_embeddings() is not None
    if has_head and (problem := _problem(lambda: _check_head(model))):
        return FastPaths(packing=False, chunked_head=False, why_not=problem)
    if not packing_allowed:
        return FastPaths(packing=False, chunked_head=True, why_not="use_remove_padding is false")
    own_attention = model.config._attn_implementation
    problem = _problem(lambda: _check_packing(model, max_length))
    model.config._attn_implementation = own_attention if problem else PACKED_ATTENTION
    return FastPaths(packing=not problem, chunked_head=True, why_not=problem)


def _problem(check: Callable[[], None]) -> str:
    try:
        with torch.no_grad():
            check()
    except NotImplementedError as error:
        return str(error)
    except Exception as error:  # A model that was not written for packed input can fail in any way.
        return f"the check raised {summarize(error)}"
    return ""


def _sample_sequences(model: PreTrainedModel) -> list[np.ndarray[Any, Any]]:
    tokens = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=28)
    return [tokens[:14], np.concatenate([tokens[:6], tokens[14:22]]), tokens[22:]]


def _require_close(ours: Tensor, theirs: Tensor, what: str) -> None:
    gap = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)).max())
    if not gap <= _TOLERANCE:
        raise NotImplementedError(f"{what} differ from its own by {gap:.1e}")


def _check_head(model: PreTrainedModel) -> None:
    tokens = torch.from_numpy(_sample_sequences(model)[-1])[None]
    hidden = backbone_of(model)(input_ids=tokens, use_cache=False)[0][0]
    head = OutputHead.of(model)
    # A cap shows only on large logits, so both sides get a magnified input.
    gain = 100 / float((hidden @ head.weight.T).abs().max())
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0] * gain):
        theirs = model(input_ids=tokens, use_cache=False).logits[0]
    _require_close(head.logits(hidden * gain), theirs, "the chunked head's logits")


def _check_packing(model: PreTrainedModel, max_length: int) -> None:
    config = model.config.get_text_config()
    backbone = backbone_of(model)
    if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
        raise NotImplementedError(f"it has {' and '.join(sorted(others))} layers")
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and max_length > rope["original_max_position_embeddings"]:
        raise NotImplementedError("its rotary frequencies depend on the longest sequence in a pass")
    sequences = _sample_sequences(model)
    tree = build_tree(sequences)
    with _narrow_window(config):
        theirs = [backbone(input_ids=torch.from_numpy(row)[None], use_cache=False)[0][0] for row in sequences]
        model.config._attn_implementation = PACKED_ATTENTION
        tokens = torch.from_numpy(tree.tokens)
        positions = torch.from_numpy(tree.positions)
        ours = packed_hidden_states(backbone, tokens, positions, TiledTreeLayout(tree))
    _require_close(ours[np.concatenate(tree.paths)], torch.cat(theirs), "packed hidden states")


@contextlib.contextmanager
def _narrow_window(config: Any) -> Iterator[None]:
    """Brings a sliding window within reach of the short sample."""
    window = getattr(config, "sliding_window", None)
    if window:
        config.sliding_window = 4
    try:
        yield
    finally:
        if window:
            config.sliding_window = window
