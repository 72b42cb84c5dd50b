"""Decides which fast paths an architecture allows, by comparing them with its own forward, on the CPU in fp32."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from configs.errors import summarize
from workers.checks.recurrence import shape_of
from workers.cluster.faults import is_out_of_memory
from workers.model.attention.interface import PACKED_ATTENTION, packed_hidden_states, using_attention
from workers.model.attention.sdpa_tree import SdpaTreeAttention
from workers.model.attention.softmax import Softmax
from workers.model.family import family_of
from workers.model.fast_paths import AttentionShape, FastPaths, HeadShape, ScanShape
from workers.model.head import OutputHead
from workers.model.loading import OpenModel, replace_parameters
from workers.model.recurrence.scans import Scan
from workers.model.recurrence.tree import TreeRecurrence
from workers.tokens.prefix_tree import PrefixTree, build_tree

_TOLERANCE = 5e-4
_NARROW_WINDOW = 4


def choose_fast_paths(opened: OpenModel, packing_allowed: bool, max_length: int) -> FastPaths:
    """The model is of no further use afterwards."""
    model = opened.model
    _make_runnable(opened)
    head_shape = None
    if family_of(model.config).head(model) is not None:
        problem = _problem(lambda: _check_head(model))
        if problem:
            return FastPaths(packing=False, chunked_head=False, why_not=problem)
        head = OutputHead.of(model)
        head_shape = HeadShape(len(head.weight), head.bias is not None, head.scale, head.cap)
    recorder = _Recorder(build_tree(_sample_sequences(model)))
    problem = "use_remove_padding is false"
    if packing_allowed:
        problem = _problem(lambda: _check_packing(model, max_length, recorder))
    return FastPaths(
        packing=not problem,
        chunked_head=True,
        why_not=problem,
        own_attention=model.config._attn_implementation,
        attention_shapes=tuple(recorder.attention_shapes),
        scan_shapes=tuple(recorder.scan_shapes),
        head_shape=head_shape,
    )


def _make_runnable(opened: OpenModel) -> None:
    """Only the first two layers and the first of each other kind run, and only one of them is in memory at a time."""
    model = opened.model
    family = family_of(model.config)
    layers = family.layers(model)
    in_layers = set(nn.ModuleList(layers).parameters())
    first_output: Any = None

    def read(blank: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(opened.stored[blank].read().float(), False)

    def read_while_running(layer: nn.Module) -> None:
        forward = layer.forward

        def run(*args: Any, **kwargs: Any) -> Any:
            nonlocal first_output
            blanks = iter(list(layer.parameters()))
            replace_parameters(layer, read)
            output = forward(*args, **kwargs)
            replace_parameters(layer, lambda _: next(blanks))
            if layer is layers[0]:
                first_output = output
            return output

        layer.forward = run

    def pass_through(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return (hidden_states, *first_output[1:]) if isinstance(first_output, tuple) else hidden_states

    replace_parameters(model, lambda blank: blank if blank in in_layers else read(blank))
    kinds = set()
    for index, layer in enumerate(dict.fromkeys(layers)):
        shapes = tuple((name, parameter.shape) for name, parameter in layer.named_parameters())
        kind = (type(layer), tuple(family.layer_kinds[index : index + 1]), shapes)
        if index < 2 or kind not in kinds:
            read_while_running(layer)
        else:
            layer.forward = pass_through
        kinds.add(kind)


class _Recorder:
    """Attends and recurs over a tree, and notes each shape that it is asked for."""

    def __init__(self, tree: PrefixTree) -> None:
        self.tree = tree
        self.attention_shapes: dict[AttentionShape, None] = {}
        self.scan_shapes: dict[ScanShape, None] = {}

    def recur(self, scan: Scan) -> Tensor:
        self.scan_shapes[shape_of(scan)] = None
        return TreeRecurrence(self.tree.paths, torch.device("cpu"), may_fuse=False).recur(scan)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        if value.shape[:3] != key.shape[:3] or value.shape[3] > key.shape[3]:
            raise NotImplementedError("its values do not match its keys in number, or are wider")
        shape = AttentionShape(
            heads=query.shape[1],
            key_heads=key.shape[1],
            head_size=query.shape[3],
            has_window=softmax.window is not None,
            value_size=value.shape[3] if value.shape != key.shape else 0,
            has_cap=softmax.cap is not None,
            has_sinks=softmax.sinks is not None,
        )
        self.attention_shapes[shape] = None
        return SdpaTreeAttention(self.tree).attend(query, key, value, softmax)


def _problem(check: Callable[[], None]) -> str:
    try:
        with torch.no_grad():
            check()
    except NotImplementedError as error:
        return str(error)
    except Exception as error:  # A model that was not written for packed input can fail in any way.
        if is_out_of_memory(error):
            raise
        return f"the check raised {summarize(error)}"
    return ""


def _sample_sequences(model: PreTrainedModel) -> list[np.ndarray[Any, Any]]:
    tokens = np.random.default_rng(0).integers(family_of(model.config).vocabulary_size, size=28)
    return [tokens[:14], np.concatenate([tokens[:6], tokens[14:22]]), tokens[22:]]


def _require_close(ours: Tensor, theirs: Tensor, what: str) -> None:
    gap = float(((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)).max())
    if not gap <= _TOLERANCE:
        raise NotImplementedError(f"{what} differ from its own by {gap:.1e}")


def _check_head(model: PreTrainedModel) -> None:
    tokens = torch.from_numpy(_sample_sequences(model)[-1])[None]
    family = family_of(model.config)
    hidden = family.backbone(model)(input_ids=tokens, use_cache=False)[0][0]
    head = OutputHead.of(model)
    # A cap shows only on large logits, so both sides get a magnified input.
    gain = 100 / float((hidden @ head.weight.T).abs().max())
    with cast(nn.Linear, family.head(model)).register_forward_pre_hook(lambda _, inputs: inputs[0] * gain):
        theirs = model(input_ids=tokens, use_cache=False).logits[0]
    _require_close(head.logits(hidden * gain), theirs, "the chunked head's logits")


def _check_packing(model: PreTrainedModel, max_length: int, recorder: _Recorder) -> None:
    family = family_of(model.config)
    backbone = family.backbone(model)
    if family.unpackable_layer_kinds:
        raise NotImplementedError(f"it has {' and '.join(sorted(family.unpackable_layer_kinds))} layers")
    if family.positions_depend_on_length(max_length):
        raise NotImplementedError("its rotary frequencies depend on the longest sequence in a pass")
    sequences = _sample_sequences(model)
    tree = recorder.tree
    with family.narrowed_window(_NARROW_WINDOW):
        theirs = [backbone(input_ids=torch.from_numpy(each)[None], use_cache=False)[0][0] for each in sequences]
        tokens = torch.from_numpy(tree.tokens)
        positions = torch.from_numpy(tree.positions)
        with using_attention(model, PACKED_ATTENTION):
            ours = packed_hidden_states(backbone, tokens, positions, recorder, recorder)
    if not recorder.attention_shapes:
        raise NotImplementedError("none of its layers calls the attention function")
    # A state that leaks can be too small for the comparison to see.
    if {shape.function for shape in recorder.scan_shapes} != {kind.FUNCTION for kind in family.scans}:
        raise NotImplementedError("its recurrent layers do not pass their arguments on, in this version of its code")
    _require_close(ours[np.concatenate(tree.paths)], torch.cat(theirs), "packed hidden states")
