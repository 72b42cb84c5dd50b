"""Compares a replica's decoder with its model's own forward, on the device and with the weights that it holds."""

import dataclasses
import functools
from collections.abc import Collection, Iterator

import numpy as np
import torch
from torch import Tensor

from workers.checks.attention import block_errors, check_tree_attention
from workers.checks.cpu_kernels import check_cpu_kernels
from workers.checks.noise import check_noise
from workers.checks.recurrence import check_recurrence
from workers.checks.verdict import Part, Verdict, failed_parts, judge, kernel_limit, without_parts
from workers.decoding.decoder import Decoder
from workers.decoding.graphs import Capture
from workers.decoding.replica import Replica
from workers.model.attention.interface import using_attention
from workers.model.family import family_of
from workers.model.recurrence.interface import without_fused_scans
from workers.tokens.upload import upload

# Both sides round in every layer: on small real models, a sound decoder differs by 0.05 to 0.08.
_BF16_LIMIT = 0.3

Places = list[tuple[int, int]]  # Each is a sequence and a position in it.


@torch.no_grad()
def check_decoder(replica: Replica) -> list[Verdict]:
    """Each part is tried with what would replace the failed ones before it."""
    verdicts = check_noise(replica.device)
    device = dataclasses.replace(replica.device, dtype=replica.model.dtype)
    if not replica.fast_paths.packing:
        return verdicts + check_cpu_kernels(device, ())
    shapes = replica.fast_paths.attention_shapes
    if replica.fast_paths.tree_kernel:
        verdicts += check_tree_attention(device, shapes, trains=False)
    verdicts += check_cpu_kernels(device, shapes)
    if replica.fast_paths.scan_shapes and replica.fast_paths.fused_scans:
        verdicts += check_recurrence(device, replica.fast_paths.scan_shapes, trains=False)
    avoid_parts(replica, failed_parts(verdicts))
    if not replica.fast_paths.packing:
        return verdicts
    limit = kernel_limit(device.dtype) if device.dtype == torch.float32 else _BF16_LIMIT
    comparison = _Comparison(replica)
    decoder = judge(Part.DECODER, device, kernel_limit(device.dtype), lambda: block_errors(device, shapes))
    if not decoder.problem:
        decoder = judge(Part.DECODER, device, limit, lambda: comparison.errors(None))
    verdicts.append(decoder)
    if not decoder.problem and replica.capture is not None:
        verdicts.append(judge(Part.GRAPHS, device, limit, lambda: comparison.errors(replica.capture)))
    return verdicts


def avoid_parts(replica: Replica, failed: Collection[Part]) -> None:
    replica.fast_paths = without_parts(replica.fast_paths, failed)
    if Part.GRAPHS in failed:
        replica.capture = None


class _Comparison:
    """Of a replica's logits on three short sequences with those of its model's own forward, which runs once."""

    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._device = replica.device.torch_device
        tokens = np.random.default_rng(0).integers(family_of(replica.model.config).vocabulary_size, size=(3, 16))
        tokens[1, :6] = tokens[0, :6]  # The first two answer one prompt, and the third's prompt begins like it.
        tokens[2, :3] = tokens[0, :3]
        self._tokens = tokens

    @functools.cached_property
    def _exact(self) -> Tensor:
        model = self._replica.model
        with (
            using_attention(model, self._replica.fast_paths.own_attention),
            without_fused_scans(family_of(model.config)),
        ):
            logits: Tensor = model(input_ids=upload(self._tokens, self._device), use_cache=False).logits
        return logits.float()

    def errors(self, capture: Capture | None) -> Iterator[float]:
        """One for each kind of call: the median of its tokens, since a rounding can send one to another expert."""
        if not self._exact.isfinite().all():  # No decoder would do better. Sampling says what is wrong.
            yield 0.0
            return
        with self._replica.decoder(capture) as decoder:
            for logits, places in _decoded(decoder, self._tokens.tolist(), self._device):
                theirs = _centered(torch.stack([self._exact[place] for place in places]))
                errors = (_centered(logits) - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=1e-12)
                yield float(errors.median())


def _decoded(decoder: Decoder, sequences: list[list[int]], device: torch.device) -> Iterator[tuple[Tensor, Places]]:
    """Logits, with the place of each: of a prefill, of steps as a response leaves, and of a second turn."""

    def steps(places: Places, count: int) -> tuple[Tensor, Places]:
        logits = []
        read = []
        for _ in range(count):
            places = [(sequence, position + 1) for sequence, position in places]
            fed = upload([sequences[sequence][position] for sequence, position in places], device)
            logits.append(decoder.advance(fed).clone())  # A graph's next replay overwrites them.
            read += places
        return torch.cat(logits), read

    first, second, third = sequences
    yield decoder.start([first[:6], third[:4]], [2, 1], [None, None]), [(0, 5), (1, 5), (2, 3)]
    yield steps([(0, 5), (1, 5), (2, 3)], 2)
    pasts = [decoder.past(0, first[:9]), decoder.past(1, second[:9]), decoder.past(2, third[:7])]
    decoder.keep([2, 1])
    yield steps([(2, 5), (1, 7)], 2)
    yield decoder.start([each[:13] for each in sequences], [1, 1, 1], pasts), [(0, 12), (1, 12), (2, 12)]


def _centered(logits: Tensor) -> Tensor:
    """A shift of all of a token's logits changes no probability."""
    return logits - logits.mean(-1, keepdim=True)
