"""The pictures among packed tokens. Each goes through the tower once, however many places it has."""

import dataclasses
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workers.media.refs import Media, MediaRef
from workers.model.vision.kinds import Pixels, Vision
from workers.model.vision.processor import pixels_of
from workers.tokens.arrays import Ints, offsets_of
from workers.tokens.prefix_tree import PrefixTree
from workers.tokens.upload import upload

_TEXT = -1


def _processed(ref: MediaRef, vision: Vision) -> Pixels:
    return pixels_of(ref.picture.open(), ref.layout.processor, vision)


@dataclass(frozen=True)
class PackedPictures:
    vision: Vision
    refs: Sequence[MediaRef]  # One for each distinct picture.
    owners: Ints  # Per token: which of them it is a placeholder of, or -1.
    rows: Ints  # Per token: which of that picture's placeholders it is.
    read_pixels: Callable[[MediaRef, Vision], Pixels] = _processed

    @property
    def are_none(self) -> bool:
        return not (self.owners != _TEXT).any()

    def among(self, tokens: slice) -> "PackedPictures":
        """Of a run of the tokens, which may reach into filler after the last."""
        filler = (0, max(tokens.stop - len(self.owners), 0))
        owners = np.pad(self.owners, filler, constant_values=_TEXT)
        return dataclasses.replace(self, owners=owners[tokens], rows=np.pad(self.rows, filler)[tokens])

    def decoder_inputs(self, backbone: Any, tokens: Tensor) -> dict[str, Any]:
        """In place of the ids. Without a picture the tower runs on a sample, of which nothing is used."""
        device = tokens.device
        places = np.flatnonzero(self.owners != _TEXT)
        present, owners = np.unique(self.owners[places], return_inverse=True)
        refs = [self.refs[index] for index in present]
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            pixels = list(threads.map(self.read_pixels, refs, [self.vision] * len(refs)))
        features = self.vision.encode(backbone, pixels or [self.vision.sample().pixels], device)
        offsets = offsets_of([ref.layout.tokens for ref in refs])
        if refs and len(features.embeddings) != offsets[-1]:
            raise ValueError(
                f"the tower gave {len(features.embeddings)} features for {offsets[-1]} placeholders. "
                "The image processor's settings do not fit the model"
            )
        rows = upload(offsets[owners] + self.rows[places], device)
        embeddings = backbone.get_input_embeddings()(tokens[None])
        of_pictures = features.embeddings[rows][None].to(embeddings.dtype)
        inputs = {"inputs_embeds": embeddings.index_copy(1, upload(places, device), of_pictures)}
        if not features.after_layers:
            return inputs
        is_picture = upload(self.owners != _TEXT, device, torch.bool)
        added = [each[rows] for each in features.after_layers]
        return inputs | {"visual_pos_masks": is_picture[None], "deepstack_visual_embeds": added}


class PackedTree(NamedTuple):
    tree: PrefixTree  # With the model's ids.
    positions: Ints  # As the model takes them: [tokens], or [axes, tokens].
    pictures: PackedPictures | None


def with_pictures(tree: PrefixTree, vision: Vision | None, media: Sequence[Media]) -> PackedTree:
    """`tree` is of keyed ids, and `media` are by its sequences. A path may lack its sequence's first tokens."""
    if vision is None:
        return PackedTree(tree, tree.positions, None)
    tokens = np.where(tree.tokens < 0, vision.placeholder, tree.tokens)
    owners = np.full(len(tokens), _TEXT)
    rows = np.zeros(len(tokens), np.int64)
    positions = tree.positions
    numbers: dict[str, int] = {}
    refs: list[MediaRef] = []
    runs: set[range] = set()
    for path, own in zip(tree.paths, media, strict=False):
        skipped = int(tree.positions[path[0]])
        read = tuple(ref for ref in own if ref.start < skipped + len(path))
        with_axes = vision.positions(skipped + len(path), read) if read else None
        if with_axes is not None:
            if positions.ndim == 1:
                positions = np.tile(positions, (len(with_axes), 1))
            positions[:, path] = with_axes[:, skipped:]
        for ref in (ref for ref in read if ref.stop > skipped):
            span = path[max(ref.start - skipped, 0) : ref.stop - skipped]
            places = span[tokens[span] == vision.placeholder]
            if ref.picture.name not in numbers:
                numbers[ref.picture.name] = len(refs)
                refs.append(ref)
            owners[places] = numbers[ref.picture.name]
            rows[places] = np.arange(ref.layout.tokens - len(places), ref.layout.tokens)
            runs.update(_runs(places) if vision.attends_both_ways else ())
    two_way = tuple(sorted(runs, key=lambda run: run.start))
    tree = dataclasses.replace(tree, tokens=tokens, two_way=two_way)
    return PackedTree(tree, positions, PackedPictures(vision, refs, owners, rows))


def _runs(places: Ints) -> list[range]:
    pieces = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    return [range(int(piece[0]), int(piece[-1]) + 1) for piece in pieces]
