"""Decoding that computes and stores each prompt once, however many responses it has."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from workers.decoding.cache import Past, SlotCache, compacted
from workers.decoding.graphs import Capture, ReplayedStep
from workers.decoding.routes import RouteRecorder
from workers.decoding.states import PrefillRecurrence, SlotStates, StepRecurrence
from workers.decoding.step import Step, StepAttention, StepShape
from workers.media.refs import Media
from workers.model.attention.blocks import attend_along_path, widened
from workers.model.attention.interface import PackedAttention, packed_hidden_states
from workers.model.attention.softmax import Softmax
from workers.model.family import family_of
from workers.model.fast_paths import FastPaths
from workers.model.head import OutputHead
from workers.model.packing import tree_attention
from workers.model.recurrence.interface import PackedRecurrence
from workers.model.recurrence.tree import TreeRecurrence
from workers.model.vision.packed import PackedPictures, PackedTree, with_pictures
from workers.tokens.arrays import Ints, offsets_of
from workers.tokens.columns import blank
from workers.tokens.prefix_tree import PrefixTree, build_tree
from workers.tokens.upload import upload


class _Prefilled(NamedTuple):
    prompt: tuple[int, ...]
    logits: Tensor
    routes: Ints | None
    next_position: int


class SharedPromptDecoder:
    def __init__(
        self,
        model: PreTrainedModel,
        device: torch.device,
        fast_paths: FastPaths,
        capture: Capture | None,
        recorder: RouteRecorder | None = None,
    ) -> None:
        family = family_of(model.config)
        self._backbone = family.backbone(model)
        self._vision = family.vision
        self._head = dataclasses.replace(OutputHead.of(model), product=family.head(model))
        self._replayed = ReplayedStep(capture) if capture else None
        self.device = device
        self.fast_paths = fast_paths
        self.prompts = SlotCache()
        self.responses = SlotCache()
        self._prompt_states = SlotStates()
        self._response_states = SlotStates()
        self.prompt_lengths: Ints = np.empty(0, np.int64)  # Per prompt slot.
        self.prompt_slots: Ints = np.empty(0, np.int64)  # Per response.
        self.response_lengths: Ints = np.empty(0, np.int64)
        self._in_slots: list[_Prefilled] = []  # Per prompt slot.
        self._recorder = recorder
        self._step_routes: Tensor | None = None  # A graph's replay writes them to the same place.

    def start(
        self,
        prompts: Sequence[Sequence[int]],
        counts: Sequence[int],
        pasts: Sequence[Past | None],
        media: Sequence[Media] = (),
    ) -> Tensor:
        """A prompt that is in a slot already is joined, and one with a past runs only from where that ends."""
        slots = self._slots_by_prompt()
        given = dict(zip(map(tuple, prompts), pasts, strict=True))
        new = {prompt: past for prompt, past in given.items() if prompt not in slots}
        resumed = {prompt: past for prompt, past in new.items() if past and past.usable_for(prompt)}
        fresh = [prompt for prompt in new if prompt not in resumed]
        media_of = dict(zip(map(tuple, prompts), media, strict=False))
        if fresh:
            packed = self._packed(build_tree([np.array(prompt) for prompt in fresh]), fresh, media_of)
            self._prefill(fresh, packed, _Prefill(self, packed.tree, len(self._in_slots)))
        if resumed:
            packed = self._packed(_tree_after(resumed), list(resumed), media_of)
            resume = _Resume(self.prompts, packed.tree, list(resumed.values()), len(self._in_slots))
            self._prefill(list(resumed), packed, resume, list(resumed.values()))
        slots = self._slots_by_prompt()
        own_slots = np.repeat([slots[tuple(prompt)] for prompt in prompts], counts)
        self._response_states.copy_from(self._prompt_states, own_slots, len(self.prompt_slots))
        self.prompt_slots = np.concatenate([self.prompt_slots, own_slots])
        self.response_lengths = np.concatenate([self.response_lengths, np.zeros(sum(counts), np.int64)])
        if self._recorder:
            self._recorder.of_prompts = [cast(Ints, self._in_slots[slots[tuple(prompt)]].routes) for prompt in prompts]
        return torch.stack([self._in_slots[slot].logits for slot in own_slots])

    def _slots_by_prompt(self) -> dict[tuple[int, ...], int]:
        return {prefilled.prompt: slot for slot, prefilled in enumerate(self._in_slots)}

    def _packed(
        self, tree: PrefixTree, prompts: list[tuple[int, ...]], media_of: Mapping[tuple[int, ...], Media]
    ) -> PackedTree:
        media = [media_of.get(prompt, ()) for prompt in prompts]
        return with_pictures(tree, self._vision if any(media) else None, media)

    def _prefill(
        self, prompts: list[tuple[int, ...]], packed: PackedTree, attention: PackedAttention, pasts: Sequence[Past] = ()
    ) -> None:
        tree = packed.tree
        self.prompt_lengths = np.concatenate([self.prompt_lengths, [len(prompt) for prompt in prompts]])
        self.prompts.reserve(len(self.prompt_lengths), int(self.prompt_lengths.max()))
        self._prompt_states.reserve(len(self.prompt_lengths))
        over_tree = TreeRecurrence(tree.paths, self.device, self.fast_paths.fused_scans)
        past_states = [past.states for past in pasts]
        recurrence = PrefillRecurrence(over_tree, self._prompt_states, len(self._in_slots), past_states)
        tokens = upload(tree.tokens, self.device)
        positions = upload(packed.positions, self.device)
        pictures = packed.pictures if packed.pictures and not packed.pictures.are_none else None
        hidden, routes = self._hidden_states(tokens, positions, attention, recurrence, pictures)
        lasts = [path[-1] for path in tree.paths]
        logits = self._head.logits(hidden[upload(lasts, self.device)])
        next_positions = np.atleast_2d(packed.positions)[:, lasts].max(axis=0) + 1
        by_prompt = self._by_prompt(routes, prompts, tree, pasts)
        self._in_slots += map(_Prefilled, prompts, logits, by_prompt, next_positions.tolist())

    def _hidden_states(
        self,
        tokens: Tensor,
        positions: Tensor,
        attention: PackedAttention,
        recurrence: PackedRecurrence,
        pictures: PackedPictures | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """With the tokens' routes, if they are recorded."""
        arguments = (self._backbone, tokens, positions, attention, recurrence, pictures)
        forward = functools.partial(packed_hidden_states, *arguments)
        return self._recorder.run(forward, tokens) if self._recorder else (forward(), None)

    def _by_prompt(
        self, routes: Tensor | None, prompts: list[tuple[int, ...]], tree: PrefixTree, pasts: Sequence[Past]
    ) -> list[Ints | None]:
        """The routes of a prefill, whose tree has only the tokens that no past spared."""
        if not self._recorder or routes is None:
            return [None] * len(prompts)
        in_tree = self._recorder.on_host(routes)
        by_prompt: list[Ints | None] = []
        for index, (prompt, path) in enumerate(zip(prompts, tree.paths, strict=True)):
            spared = len(prompt) - len(path)
            known = pasts[index].routes if pasts else None
            earlier = blank(in_tree, spared) if known is None else known[:spared]
            by_prompt.append(np.concatenate([earlier, in_tree[path]]))
        return by_prompt

    def past(self, response: int, tokens: Sequence[int]) -> Past | None:
        slot = int(self.prompt_slots[response])
        own = len(tokens) - 1 - int(self.prompt_lengths[slot])  # A burst may have gone past its last token.
        if self._response_states.scans and own != self.response_lengths[response]:
            return None
        states = [each[response].clone() for each in self._response_states.scans]
        parts = [self.prompts.entries(slot, int(self.prompt_lengths[slot]))]
        if own:
            parts.append(self.responses.entries(response, own))
        layers = [torch.cat(layer, dim=2) for layer in zip(*parts, strict=True)]
        return Past(np.array(tokens[: layers[0].shape[2]]), layers, states)

    @property
    def _next_step(self) -> Step:
        next_positions = np.array([each.next_position for each in self._in_slots])
        return Step(self.prompt_slots, self.response_lengths, self.prompt_lengths, next_positions)

    def advance(self, tokens: Tensor) -> Tensor:
        step = self._next_step
        shape = self._replayed.shape_for(step.shape) if self._replayed else step.shape
        self.responses.reserve(shape.responses, shape.own_width)
        self.prompts.reserve(shape.prompts, shape.prompt_width)
        self._response_states.reserve(shape.responses)
        indices = upload(step.indices(shape), self.device)
        self.response_lengths = self.response_lengths + 1
        if self._replayed:
            storage = (self.prompts.size, self.responses.size, self._response_states.size)
            logits = self._replayed.run(self._step, shape, tokens, indices, storage)
        else:
            logits = self._step(shape, tokens, indices)
        if self._recorder and self._step_routes is not None:
            self._recorder.of_step = self._step_routes[: len(tokens)].clone()
        return logits

    def read_ahead(self, tokens: Tensor) -> Tensor:
        """Logits for several tokens of each response. `keep_read` must follow. There may be no recurrent layer."""
        step = self._next_step
        width = tokens.shape[1]
        shape = step.shape._replace(own_width=step.shape.own_width + width - 1)
        self.responses.reserve(shape.responses, shape.own_width)
        logits = self._step(shape, tokens.flatten(), upload(step.indices(shape), self.device), width)
        if self._recorder and self._step_routes is not None:
            self._recorder.of_step = self._step_routes.unflatten(0, tokens.shape)
        return logits.unflatten(0, tokens.shape)

    def keep_read(self, counts: Ints) -> None:
        """How many of those tokens each response has. The keys of the others stay hidden until they are overwritten."""
        self.response_lengths = self.response_lengths + counts

    def _step(self, shape: StepShape, tokens: Tensor, indices: Tensor, width: int = 1) -> Tensor:
        uses_kernel = self.fast_paths.attention_in_c and tokens.is_cpu and not self._replayed
        attention = StepAttention(shape, indices, self.prompts, self.responses, width, uses_kernel)
        advances = attention.advances if self._replayed else None
        recurrence = StepRecurrence(self._response_states, advances, self.fast_paths.fused_scans)
        hidden, self._step_routes = self._hidden_states(tokens, attention.positions, attention, recurrence)
        return self._head.logits(hidden)

    def close(self) -> None:
        """A graph refers back to its decoder, and their memory must not wait for the garbage collector."""
        self._replayed = None

    def keep(self, order: Sequence[int]) -> None:
        self.prompt_slots = self.prompt_slots[list(order)]
        self.response_lengths = self.response_lengths[list(order)]
        self._response_states.keep(order)
        # A response that has only its first token has nothing in the cache, and may lie beyond its slots.
        self.responses.keep(
            [old if self.response_lengths[new] else new for new, old in enumerate(order)],
            int(self.response_lengths.max(initial=0)),
        )
        prompt_order = compacted(np.isin(np.arange(len(self.prompt_lengths)), self.prompt_slots).tolist())
        new_slots = np.zeros(len(self.prompt_lengths), np.int64)
        new_slots[prompt_order] = np.arange(len(prompt_order))
        self.prompt_slots = new_slots[self.prompt_slots]
        self.prompt_lengths = self.prompt_lengths[prompt_order]
        self._in_slots = [self._in_slots[slot] for slot in prompt_order]
        self.prompts.keep(prompt_order, int(self.prompt_lengths.max(initial=0)))
        self._prompt_states.keep(prompt_order)


class _Prefill:
    """Attends over the tree of new prompts, and copies each prompt's keys and values into its slot."""

    def __init__(self, decoder: SharedPromptDecoder, tree: PrefixTree, first_slot: int) -> None:
        self._cache = decoder.prompts
        self._attention = tree_attention(tree, decoder.device, decoder.fast_paths.tree_kernel)
        self._layer = 0
        index = np.concatenate(tree.paths)
        slots = np.repeat(first_slot + np.arange(len(tree.paths)), [len(path) for path in tree.paths])
        self._index = upload(index, decoder.device)
        self._slots = upload(slots, decoder.device)
        self._offsets = upload(tree.positions[index], decoder.device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        keys = key[0].transpose(0, 1)[self._index]
        values = widened(value, key)[0].transpose(0, 1)[self._index]
        self._cache.write(self._layer, self._slots, self._offsets, keys, values)
        self._layer += 1
        return self._attention.attend(query, key, value, softmax)


def _tree_after(pasts: Mapping[tuple[int, ...], Past]) -> PrefixTree:
    """Of the tokens that each prompt adds to its past, with nothing shared."""
    spans = [np.arange(past.usable_for(prompt), len(prompt)) for prompt, past in pasts.items()]
    tokens = np.concatenate([np.array(prompt)[span] for prompt, span in zip(pasts, spans, strict=True)])
    offsets = offsets_of([len(span) for span in spans])
    paths: list[Ints] = np.split(np.arange(len(tokens)), offsets[1:-1])
    return PrefixTree(tokens, np.concatenate(spans), np.repeat(offsets[1:], np.diff(offsets)), paths)


class _Resume:
    """Each prompt's new tokens attend to its past and to themselves. Both go into its slot."""

    def __init__(self, cache: SlotCache, tree: PrefixTree, pasts: Sequence[Past], first_slot: int) -> None:
        self._cache = cache
        self._tree = tree
        self._pasts = pasts
        self._first_slot = first_slot
        self._layer = 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, softmax: Softmax) -> Tensor:
        outputs = []
        for index, (past, path) in enumerate(zip(self._pasts, self._tree.paths, strict=True)):
            own = slice(int(path[0]), int(path[-1]) + 1)
            known = int(self._tree.positions[own.start])
            added = torch.cat([key[:, :, own], widened(value[:, :, own], key)])
            keys, values = torch.cat([past.layers[self._layer][:, :, :known], added], dim=2)
            places = torch.arange(keys.shape[1], device=keys.device)
            slots = torch.full_like(places, self._first_slot + index)
            self._cache.write(self._layer, slots, places, keys.transpose(0, 1), values.transpose(0, 1))
            for piece, both_ways in self._tree.pieces(range(own.start, own.stop), len(path)):
                seen = slice(known + piece.stop - own.start)
                outputs.append(
                    attend_along_path(
                        query[:, :, piece], keys[None, :, seen], values[None, :, seen], softmax, both_ways
                    )
                )
        self._layer += 1
        return torch.cat(outputs, dim=2)[..., : value.shape[3]]
