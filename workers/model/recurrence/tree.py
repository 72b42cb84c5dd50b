"""Recurrence over a prefix tree. Each node starts from the state that its parent ends with.

Nodes that do not wait for one another run together, as the rows of one padded batch: a wave.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from workers.model.recurrence.scans import Scan
from workers.tokens.arrays import Ints
from workers.tokens.padding import of_like_length
from workers.tokens.upload import upload


@dataclass(frozen=True)
class _Node:
    tokens: range
    parent: int | None  # Its last token.


@dataclass(frozen=True)
class _Wave:
    rows: int
    width: int
    lengths: Tensor
    sources: Tensor  # For each row, the state that it starts from.
    has_children: bool


class TreeRecurrence:
    def __init__(self, paths: Sequence[Ints], device: torch.device, may_fuse: bool) -> None:
        """`paths` say where each sequence's tokens are, in depth-first order."""
        self._paths = paths
        self._device = device
        self._may_fuse = may_fuse

    def recur(self, scan: Scan) -> Tensor:
        return self._run(scan, None)[0]

    def recur_to_ends(self, scan: Scan, first_states: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Also gives each sequence's last state. Sequences that are given `first_states` must share no token."""
        outputs, states = self._run(scan, first_states)
        return outputs, torch.cat(states).index_select(0, self._plan.ends)

    @functools.cached_property
    def _plan(self) -> "_Plan":
        """Most models never ask for it."""
        return _Plan(self._paths, self._device)

    def _run(self, scan: Scan, first_states: Tensor | None) -> tuple[Tensor, list[Tensor]]:
        plan = self._plan
        scan = replace(scan, may_fuse=self._may_fuse)
        if first_states is None:
            zero = scan.zero_state()
            first_states = zero.expand(len(self._paths), *zero.shape[1:])
        states = [first_states]
        parent_states = first_states
        outputs = []
        inputs_by_wave = zip(*map(plan.in_waves, scan.inputs), strict=True)
        for wave, inputs in zip(plan.waves, inputs_by_wave, strict=True):
            output, last = scan.run(inputs, parent_states.index_select(0, wave.sources), wave.lengths)
            outputs.append(output.flatten(0, 1))
            states.append(last)
            if wave.has_children:
                parent_states = torch.cat([parent_states, last])
        return torch.cat(outputs).index_select(0, plan.places), states


class _Plan:
    """States are numbered: first the one before each sequence, and then the one after each row of each wave."""

    def __init__(self, paths: Sequence[Ints], device: torch.device) -> None:
        nodes = _nodes(paths)
        size = nodes[-1].tokens.stop
        parents = {node.parent for node in nodes}
        before_root = {int(path[0]): sequence for sequence, path in enumerate(paths)}
        after_token: dict[int, int] = {}
        self.waves = []
        grids = []
        for wave in _waves(nodes):
            sources = []
            for node in wave:
                sources.append(before_root[node.tokens.start] if node.parent is None else after_token[node.parent])
                after_token[node.tokens[-1]] = len(paths) + len(after_token)
            starts = np.array([node.tokens.start for node in wave])
            lengths = np.array([len(node.tokens) for node in wave])
            columns = np.arange(lengths.max())
            grids.append(np.where(columns < lengths[:, None], starts[:, None] + columns, size).ravel())
            has_children = wave[0].tokens[-1] in parents
            self.waves.append(
                _Wave(len(wave), len(columns), upload(lengths, device), upload(sources, device), has_children)
            )
        padded = np.concatenate(grids)
        self._padded = upload(padded, device)  # Padding reads a token of zeros, after the last.
        self.places = upload(np.argsort(padded, kind="stable")[:size], device)
        self.ends = upload([after_token[int(path[-1])] for path in paths], device)

    def in_waves(self, per_token: Tensor) -> list[Tensor]:
        """One gather for all of them, since the backward pass of each gather fills a tensor of every token."""
        with_zeros = torch.cat([per_token, per_token.new_zeros(1, *per_token.shape[1:])])
        parts = with_zeros.index_select(0, self._padded).split([wave.rows * wave.width for wave in self.waves])
        return [part.unflatten(0, (wave.rows, wave.width)) for part, wave in zip(parts, self.waves, strict=True)]


def _nodes(paths: Sequence[Ints]) -> list[_Node]:
    """A node ends where the tree branches, and also where a sequence ends, since its last state may be wanted."""
    size = max(int(path[-1]) for path in paths) + 1
    parents = np.full(size, -1)
    for path in paths:
        parents[path[1:]] = path[:-1]
    is_last = np.bincount(parents[parents >= 0], minlength=size) != 1
    is_last[[path[-1] for path in paths]] = True
    nodes = []
    for start, stop in pairwise([0, *(np.flatnonzero(is_last) + 1).tolist()]):
        nodes.append(_Node(range(start, stop), int(parents[start]) if parents[start] >= 0 else None))
    return nodes


def _waves(nodes: list[_Node]) -> Iterator[list[_Node]]:
    """Nodes with children go by depth. Nothing waits for the others, so they all go last."""
    parents = {node.parent for node in nodes}
    depths: dict[int | None, int] = {None: -1}
    by_depth = defaultdict(list)
    leaves = []
    for node in nodes:
        last = node.tokens[-1]
        depths[last] = depths[node.parent] + 1
        if last in parents:
            by_depth[depths[last]].append(node)
        else:
            leaves.append(node)
    for independent in [*(by_depth[depth] for depth in sorted(by_depth)), leaves]:
        for together in of_like_length([len(node.tokens) for node in independent]):
            yield [independent[index] for index in together]
