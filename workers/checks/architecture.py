"""Decides which fast paths an architecture allows, by comparing them with its own forward, on the CPU in fp32."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from configs.errors import summarize
from workers.checks.recurrence import shape_of
from workers.cluster.faults import is_out_of_memory
from workers.decoding.plain import PlainDecoder
from workers.media.picture import Picture
from workers.media.refs import Media, MediaRef, PictureLayout, keyed
from workers.model.attention.interface import PACKED_ATTENTION, packed_hidden_states, using_attention
from workers.model.attention.sdpa_tree import SdpaTreeAttention
from workers.model.attention.softmax import Softmax
from workers.model.family import family_of
from workers.model.fast_paths import AttentionShape, FastPaths, HeadShape, ScanShape
from workers.model.head import OutputHead
from workers.model.loading import OpenModel, replace_parameters
from workers.model.recurrence.scans import Scan
from workers.model.recurrence.tree import TreeRecurrence
from workers.model.vision.packed import with_pictures
from workers.tokens.prefix_tree import PrefixTree, build_tree

_TOLERANCE = 5e-4
_NARROW_WINDOW = 4
# Longer than the blocks that some layers work in, whose edges the padding would shift.
_PADDED_LENGTH = 190
_SHORT_PADDED_LENGTH = 7


def choose_fast_paths(
    opened: OpenModel, packing_allowed: bool, max_length: int, with_images: bool = False
) -> FastPaths:
    """The model is of no further use afterwards."""
    model = opened.model
    _make_runnable(opened)
    paths = _packed_paths(model, packing_allowed, max_length)
    if with_images and paths.packing and (problem := _problem(lambda: _check_pictures(model))):
        return replace(paths, packing=False, why_not=problem)
    if paths.packing or family_of(model.config).positions_depend_on_length(max_length):
        return paths
    sequences = _unequal_sequences(model, max_length)
    pads_passes = not _problem(lambda: _check_padded_pass(model, sequences))
    pads_decoding = _has_head(model) and not _problem(lambda: _check_padded_decoding(model, *sequences))
    # Padding that leaks into a state shows only before it is forgotten.
    short = _unequal_sequences(model, _SHORT_PADDED_LENGTH)
    pads_decoding = pads_decoding and not _problem(lambda: _check_padded_decoding(model, *short))
    return replace(paths, pads_passes=pads_passes, pads_decoding=pads_decoding)


def _has_head(model: PreTrainedModel) -> bool:
    return family_of(model.config).head(model) is not None


def _packed_paths(model: PreTrainedModel, packing_allowed: bool, max_length: int) -> FastPaths:
    head_shape = None
    if _has_head(model):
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
        own_attention=family_of(model.config).attention_config._attn_implementation,
        attention_shapes=tuple(recorder.attention_shapes),
        scan_shapes=tuple(recorder.scan_shapes),
        head_shape=head_shape,
    )


def _make_runnable(opened: OpenModel) -> None:
    """Only the first two layers and the first of each other kind run, and only one of them is in memory at a time."""
    model = opened.model
    family = family_of(model.config)
    of_tower = [layer for part in family.tower_parts(model) for layer in family.layers(part)]
    layers = [layer for layer in family.layers(model) if layer not in of_tower]
    in_layers = set(nn.ModuleList([*layers, *of_tower]).parameters())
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
    for block in of_tower:
        if block is not of_tower[0] and type(block) is type(of_tower[0]):
            block.forward = lambda hidden_states, *args, **kwargs: hidden_states
        else:
            read_while_running(block)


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
    family = family_of(model.config)
    tokens = np.random.default_rng(0).integers(family.vocabulary_size, size=28)
    if family.vision:
        tokens[np.isin(tokens, family.vision.banned_ids)] = 0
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


def _check_pictures(model: PreTrainedModel) -> None:
    """Two sequences share a picture, and a third has it in another place."""
    family = family_of(model.config)
    backbone = family.backbone(model)
    vision = family.vision
    assert vision
    pixels, count = vision.sample()
    layout = PictureLayout("", count, vision.grid(pixels))
    picture = Picture("0" * 32, bytes)
    starts = [3, 3, 2]
    sequences = []
    media: list[Media] = []
    for words, start in zip(_sample_sequences(model), starts, strict=True):
        sequences.append(np.insert(words, start, [vision.placeholder] * count))
        media.append((MediaRef(picture, layout, start, start + count),))
    tree, positions, pictures = with_pictures(build_tree(list(map(keyed, sequences, media))), vision, media)
    assert pictures
    pictures = replace(pictures, read_pixels=lambda ref, vision: pixels)
    recorder = _Recorder(tree)
    with family.narrowed_window(_NARROW_WINDOW):
        theirs = []
        for ids in (torch.from_numpy(each)[None] for each in sequences):
            theirs.append(backbone(input_ids=ids, use_cache=False, **vision.own_inputs(ids, pixels))[0][0])
        tokens = torch.from_numpy(tree.tokens)
        with using_attention(model, PACKED_ATTENTION):
            ours = packed_hidden_states(backbone, tokens, torch.from_numpy(positions), recorder, recorder, pictures)
    _require_close(ours[np.concatenate(tree.paths)], torch.cat(theirs), "packed hidden states with an image")


def _unequal_sequences(model: PreTrainedModel, max_length: int) -> tuple[Tensor, Tensor]:
    """The shorter one is still long enough to share a padded batch with the other."""
    family = family_of(model.config)
    length = min(_PADDED_LENGTH, max_length, family.position_limit or max_length)
    tokens = torch.from_numpy(np.random.default_rng(0).integers(family.vocabulary_size, size=(2, length)))
    return tokens[0], tokens[1, : length * 3 // 4]


def _check_padded_pass(model: PreTrainedModel, sequences: tuple[Tensor, Tensor]) -> None:
    """The padding is on the right and has no mask, so a model in which no token sees a later one passes."""
    backbone = family_of(model.config).backbone(model)
    theirs = [backbone(input_ids=each[None], use_cache=False)[0][0] for each in sequences]
    rows = backbone(input_ids=nn.utils.rnn.pad_sequence(list(sequences), batch_first=True), use_cache=False)[0]
    ours = [row[: len(sequence)] for row, sequence in zip(rows, sequences, strict=True)]
    _require_close(torch.cat(ours), torch.cat(theirs), "padded hidden states")


def _check_padded_decoding(model: PreTrainedModel, long: Tensor, short: Tensor) -> None:
    """The shorter prompt has two responses, and one of them outlives the others."""
    of_long, of_short = (model(input_ids=each[None], use_cache=False).logits[0] for each in (long, short))
    decoder = PlainDecoder(model, torch.device("cpu"), pads=True)
    ours = [decoder.start([long[:-2].tolist(), short[:-2].tolist()], [1, 2], [None, None])]
    ours.append(decoder.advance(torch.stack([long[-2], long[-2], short[-2]]))[[0, 2]])
    decoder.keep([2])
    ours.append(decoder.advance(short[-1:]))
    theirs = [of_long[-3], of_short[-3], of_short[-3], of_long[-2], of_short[-2], of_short[-1]]
    _require_close(torch.cat(ours), torch.stack(theirs), "padded logits")
